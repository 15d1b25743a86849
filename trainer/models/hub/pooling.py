"""The files in which sentence-transformers says how a model's token states become one vector."""

import json
from pathlib import Path
from typing import Any

from trainer.errors import UserError
from trainer.models.hub.files import Origin
from trainer.storage.files import read_json, write_json

_MODES = {"mean": "mean_tokens", "cls": "cls_token", "lasttoken": "lasttoken"}
_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}


def published_pooling(origin: Origin, folder: Path) -> str | None:
    if not (folder / "modules.json").exists():
        return None
    paths = {
        each["type"].rpartition(".")[2]: each["path"] for each in json.loads((folder / "modules.json").read_bytes())
    }
    if others := sorted(paths.keys() - _MODULES.keys()):
        raise UserError(f"{origin.name} has a {others[0]} module after its encoder, which is not supported.")
    settings = read_json(origin.file(folder, f"{paths.get('Pooling')}/config.json"))
    chosen = [key.removeprefix("pooling_mode_") for key, value in settings.items() if "mode_" in key and value]
    chosen = chosen or [str(settings.get("pooling_mode"))]
    if not (known := [name for name, long in _MODES.items() if chosen in ([name], [long])]):
        raise UserError(f"{origin.name} pools by {chosen}, and only {', '.join(_MODES)} are supported.")
    return known[0]


def published_length(origin: Origin, folder: Path, tokenizer: Any) -> int | None:
    """Return the length at which sentence-transformers cuts this model's texts."""
    settings = read_json(folder / "sentence_bert_config.json")
    if settings.get("do_lower_case") and tokenizer and tokenizer.tokenize("Ab") != tokenizer.tokenize("ab"):
        raise UserError(f"{origin.name} turns its texts to lower case outside its tokenizer, which is not supported.")
    return settings.get("max_seq_length")


def write_pooling(folder: Path, pooling: str, width: int, max_length: int) -> None:
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (kind, path) in enumerate(_MODULES.items())
    ]
    (folder / "modules.json").write_text(json.dumps(modules, indent=2))
    (folder / "1_Pooling").mkdir()
    modes = {f"pooling_mode_{long}": name == pooling for name, long in _MODES.items()}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": width, **modes})
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": max_length, "do_lower_case": False})
