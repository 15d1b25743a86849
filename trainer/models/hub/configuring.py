"""Applies model.config to a published config."""

import itertools
from pathlib import Path
from typing import Any

from trainer.errors import UserError, suggest
from trainer.storage.files import read_json

_REPLACED = ("id2label", "label2id")


def change(node: Any, changes: dict[str, Any], prefix: str = "model.config") -> None:
    """Set the keys that `changes` names in a config, and leave the other keys of a nested one as they are."""
    is_dict = isinstance(node, dict)
    depth = getattr(node, "num_hidden_layers", None)
    for key, value in changes.items():
        if not is_dict and not hasattr(node, key):
            raise UserError(f"the model's config has no {key} ({prefix}.{key}). {suggest(key, node.to_dict())}")
        old = node.get(key) if is_dict else getattr(node, key)
        if isinstance(value, dict) and key not in _REPLACED and (isinstance(old, dict) or hasattr(old, "to_dict")):
            change(old, value, f"{prefix}.{key}")
        elif is_dict:
            node[key] = value
        else:
            setattr(node, key, value)
    if depth and node.num_hidden_layers != depth:
        for key, value in list(vars(node).items()):
            if key not in changes and isinstance(value, list | tuple):
                setattr(node, key, _for_depth(key, list(value), depth, node.num_hidden_layers))


def check_own_file(config: Any, path: Path) -> None:
    """Refuse the slips in a config that a user has written, where transformers would keep a default or fail later."""
    typed = read_json(path)
    if "transformers_version" not in typed and not config.sub_configs:  # one of several parts may have no defaults
        defaults = type(config)()
        for key in typed.keys() & vars(config).keys():
            if not hasattr(defaults, key):
                raise UserError(f"the key {key} of {path.name} is not known. {suggest(key, vars(defaults))}")
    heads = getattr(config, "num_attention_heads", None)
    shared = getattr(config, "num_key_value_heads", None)
    if isinstance(heads, int) and isinstance(shared, int) and heads % shared:
        raise UserError(f"{path.name}: num_key_value_heads={shared} must divide num_attention_heads={heads}.")


def _for_depth(key: str, entries: list[Any], old: int, new: int) -> list[Any]:
    """Continue or cut the pattern of a list that describes the layers. Any other list is returned as it is."""
    if key == "moe_layers":  # the numbers of the layers that have experts
        has_experts = _continued([number in entries for number in range(old)], new)
        return [number for number in range(new) if has_experts[number]]
    has_one_for_each = len(entries) == old and "layer" in key and key != "mlp_only_layers"
    return _continued(entries, new) if has_one_for_each else entries


def _continued(entries: list[Any], length: int) -> list[Any]:
    period = next(size for size in range(1, len(entries) + 1) if entries[size:] == entries[:-size])
    return list(itertools.islice(itertools.cycle(entries[:period]), length))


def turn_off_layer_drop(config: Any) -> None:
    """Each rank would skip layers of its own choice, and the others would wait for those layers' gradients."""
    for key in vars(config):
        if key.endswith("layerdrop"):
            setattr(config, key, 0.0)


def context_of(config: Any) -> int:
    """Return the most tokens that the model takes, or 0 if its config sets no limit."""
    return max(getattr(config.get_text_config(), "max_position_embeddings", None) or 0, 0)
