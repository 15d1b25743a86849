"""The model card of an exported folder. It names no path and shows no sample, since it may be published."""

import re
from pathlib import Path
from typing import Any

import yaml

from trainer.config.job import Job
from trainer.storage.files import read_json

_INHERITED = ("base_model", "license", "license_name", "license_link")
_OPENED_BY = {
    "transformers": "`from_pretrained` of transformers",
    "sentence-transformers": "`SentenceTransformer(FOLDER)`",
    "timm": '`timm.create_model("local-dir:FOLDER", pretrained=True)`',
}


def write_card(
    folder: Path, job: Job, library: str, *, base: str | None, step: int | None, code: str | None = None
) -> None:
    """Replace the base's card, if `folder` has it, and keep its licence. `base` is a name on the hub.

    `code` opens the export, if one call of its library does not.
    """
    card = folder / "README.md"
    header = {key: value for key, value in _header_of(card).items() if key in _INHERITED}
    header |= {"library_name": library, **({"base_model": base} if base else {})}
    config = job.config
    facts = {"base model": header.get("base_model"), "type of the weights": config.export.dtype}
    if job.folder:
        facts |= {"steps of this run": step, "optimizer": config.optimizer.name, "learning rate": config.optimizer.lr}
        # Adapters that include earlier stages have the sum of their ranks.
        facts["rank of the adapters"] = read_json(folder / "adapter_config.json").get(
            "r", config.model.get("lora_rank")
        )
        summary = read_json(job.folder.summary)
        scores = summary.get("val") if summary.get("step") == step and config.weights in (None, "best", "last") else {}
        facts |= {
            f"validation {name}": f"{value:.5g}" for name, value in (scores or {}).items() if type(value) is float
        }
    lines = ["---", yaml.safe_dump(header).strip(), "---", "", "# Model card", ""]
    if code:
        lines += ["These adapters were exported by ddp-trainer. Open them so:", "", "```python", code, "```", ""]
        if (folder / "tokenizer_config.json").exists():
            lines += ["Take the tokenizer from this folder too, as the base's may lack tokens or the template.", ""]
    else:
        lines += [f"This model was exported by ddp-trainer. Open it with {_OPENED_BY[library]}.", ""]
    if config.data.get("prefix"):
        lines += ["Begin each input with the `prefix` in `ddp_trainer.json`, as training did.", ""]
    lines += ["| | |", "|---|---|", *(f"| {name} | {value} |" for name, value in facts.items() if value is not None)]
    card.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _header_of(card: Path) -> dict[str, Any]:
    text = card.read_text(encoding="utf-8", errors="replace") if card.exists() else ""
    found = re.match(r"---\n(.*?)\n---", text, re.DOTALL)
    try:
        header = yaml.safe_load(found[1]) if found else {}
    except yaml.YAMLError:
        return {}
    if not isinstance(header, dict):
        return {}
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(header.get("base_model"))):  # peft writes a local path there
        header.pop("base_model", None)
    return header
