"""Writes a timm model as the folder that timm loads, with the run's labels and preprocessing."""

import sys
from pathlib import Path
from typing import Any

import torch

from trainer.assembly.for_inference import Trained
from trainer.config.job import Job
from trainer.config.options import is_built_in
from trainer.errors import first_line
from trainer.export.answers import Differs, difference, require_same_weights
from trainer.export.card import write_card
from trainer.export.formats import TOLERANCE
from trainer.export.rounding import dtype_of, narrowed, round_weights
from trainer.interfaces.data_info import sides
from trainer.models.hub.pictures import is_prepared_as, trial_image


def is_timm_model(model: Any) -> bool:
    return "timm" in sys.modules and "architecture" in getattr(model, "pretrained_cfg", {})


@torch.no_grad()
def write(job: Job, parts: Trained, folder: Path) -> float:
    """Return how far the export's outputs for an image are from the model's."""
    import timm
    from timm.data import create_transform, resolve_model_data_config

    model: Any = parts.model
    steps = parts.info.preprocessing if is_built_in(job.config.data) and "size" in parts.info.preprocessing else {}
    published = model.pretrained_cfg.get("hf_hub_id") if job.config.model.get("pretrained") else None
    if steps:
        model.pretrained_cfg = {**model.pretrained_cfg, **_as_timm_has_it(steps)}
    round_weights(job, parts, model, list(model.parameters()))
    try:
        with narrowed(list(model.parameters()), dtype_of(job)):
            timm.models.save_for_hf(model, str(folder), {"label_names": parts.info.classes}, safe_serialization=True)
        exported = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    except (RuntimeError, ValueError, TypeError) as error:
        raise Differs(f"timm cannot build this model again ({first_line(error)[:200]}). Name a .pt2 file") from None
    require_same_weights(model, exported)
    settings = resolve_model_data_config(exported)
    pixels = create_transform(**settings)(trial_image().convert("L" if settings["input_size"][0] == 1 else "RGB"))
    if steps and not is_prepared_as(pixels.permute(1, 2, 0).numpy(), steps):
        raise Differs("timm cannot prepare images as the run does. Name a .pt2 file")
    distance = difference(exported(pixels[None]), model(pixels[None]))
    if not distance <= TOLERANCE:
        raise Differs(f"it differs from the model by {distance:.2g} of its output. Name a .pt2 file")
    if licence := model.pretrained_cfg.get("license"):
        (folder / "README.md").write_text(f"---\nlicense: {licence}\n---\n")
    write_card(folder, job, "timm", base=published, step=parts.checkpoint.get("step"))
    return distance


def _as_timm_has_it(steps: dict[str, Any]) -> dict[str, Any]:
    size = sides(steps["size"])
    resized = sides(steps.get("resize") or steps["size"])
    return {
        "input_size": (len(steps["mean"]), *size),
        "test_input_size": None,
        "crop_pct": 1.0 if resized[0] == size[0] else size[0] / (resized[0] + 1e-6),  # timm rounds the quotient down
        "test_crop_pct": None,
        "crop_mode": next((mode for mode in ("squash", "border") if steps.get(mode)), "center"),
        "interpolation": steps.get("interpolation", "bilinear"),
        "mean": tuple(steps["mean"]),
        "std": tuple(steps["std"]),
    }
