"""What the trainer knows of transformers' models, whoever has built them. Importing this does not import it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from trainer.compat.peft import bare_model

# These keys of a config say where a model is and how it is loaded, and not what it computes.
LOADING_KEYS = ("_name_or_path", "dtype", "transformers_version", "architectures", "use_cache", "tie_word_embeddings")


def is_transformers_model(model: Any) -> bool:
    transformers = sys.modules.get("transformers")  # if it is not imported, there is no such model
    return transformers is not None and isinstance(bare_model(model), transformers.PreTrainedModel)


def config_of(model: Any) -> Any:
    """Return the model's config if it is one of transformers', and otherwise None."""
    config = getattr(model, "config", None)
    return config if hasattr(config, "get_text_config") else None


def text_config(model: Any) -> Any:
    """Return the config of a transformers model that reads tokens, or None for any other model."""
    config = config_of(model)
    if config is None:
        return None
    text = config.get_text_config()
    return text if getattr(text, "vocab_size", None) else None


def has_extra_loss(model: Any) -> bool:
    """Whether the model adds terms of its own to its loss, as the router of a mixture of experts does."""
    config: Any = getattr(model, "config", None)
    if hasattr(config, "get_text_config"):
        config = config.get_text_config()
    return bool(getattr(config, "output_router_logits", False) or getattr(config, "z_loss_coefficient", 0))


def end_tokens(generation_config: Any) -> list[int]:
    """Return the tokens that stop generation. The config may hold one, several or none."""
    known = generation_config.eos_token_id
    if known is None:
        return []
    return known if isinstance(known, list) else [known]


def attention_of(config: Any) -> str | None:
    """Return the name of the attention function, such as sdpa. A config of another library counts as eager."""
    return getattr(config, "_attn_implementation", "eager")


def set_attention(config: Any, name: str | None) -> None:
    """Switch only what this config describes. `set_attn_implementation` would also switch a vision tower."""
    config._attn_implementation = name


def estimated_image_tokens(processor: Any, height: int, width: int) -> int | None:
    """Return about how many tokens an image of this size becomes, or None if the processor cannot tell."""
    try:
        return int(processor._get_num_multimodal_tokens(image_sizes=[(height, width)])["num_image_tokens"][0])
    except (AttributeError, ValueError, TypeError, KeyError, NotImplementedError):
        return None


def commit_of(config: Any) -> str | None:
    """Return the commit on the hub that the config was read from."""
    return getattr(config, "_commit_hash", None)


def from_config(maker: Any, config: Any, **options: Any) -> Any:
    """Build a model without published weights. Only the Auto classes have a public call for that."""
    build = getattr(maker, "from_config", None) or maker._from_config
    return build(config, **options)


def block_classes(module: nn.Module) -> list[str]:
    """Return the names of the classes that the model says must not be split between devices."""
    return list(getattr(module, "_no_split_modules", None) or ())


def kept_in_float32(model: Any) -> list[str]:
    """Return parts of the names of the parameters that are loaded in float32, whatever dtype is asked for."""
    return list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())


def initialize_only(model: Any, names: set[str]) -> None:
    """Draw the named parameters again, as `from_pretrained` draws those that a file lacks."""
    for name, parameter in model.named_parameters():
        parameter._is_hf_initialized = name not in names
    for path, module in model.named_modules():
        if any(f"{path}.{name}" in names for name, _ in module.named_parameters(recurse=False)):
            module._is_hf_initialized = False
    model.initialize_weights()


def save_every_weight(model: Any) -> None:
    """Have `save_pretrained` also write the weights that it takes for constants, such as tables of sines."""
    model._keys_to_ignore_on_save = None


def kernel_fetchers(model: nn.Module) -> list[Any]:
    """Return transformers' models that would download kernels at their next train() or eval() on a GPU.

    `from_pretrained` turns that on by default. A model with a `kernel_config` has asked for it, and is not listed.
    """
    return [
        part for part in model.modules() if vars(part).get("_use_kernels") and not getattr(part, "kernel_config", None)
    ]


def set_fetching(fetchers: list[Any], fetches: bool) -> None:
    for part in fetchers:
        part._use_kernels = fetches  # its public setter would fetch them


@contextmanager
def quietly() -> Iterator[None]:
    """Silence transformers, or every rank would print its own progress bars and its own report of the new head."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    has_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
