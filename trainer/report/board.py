"""TensorBoard: one run per training run, laid out for reading."""

import html
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

_LAYOUT = {
    "Learning": {
        "loss: training and validation": ["Multiline", ["^train/loss$", "^val(_averaged)?/loss$"]],
        "accuracy": ["Multiline", ["^val(_averaged)?/(accuracy|top5)$"]],
    },
    "Speed": {"milliseconds per step": ["Multiline", ["^time/(data|compute|waiting)_ms$"]]},
}
_GRID_COLUMNS, _GRID_IMAGES = 8, 32


def as_markdown(text: str) -> str:
    """Text that TensorBoard shows to the letter, whatever markup it holds."""
    escaped = html.escape(text).replace("`", "&#96;").replace("~", "&#126;").replace("\n", "&#10;")
    return f"<pre>{escaped}</pre>"


class Board:
    def __init__(self, folder: Path, steps_done: int = 0) -> None:
        # TensorBoard passes over a run's first purge marker, so a fresh run writes one as well.
        self.writer = SummaryWriter(
            str(folder), purge_step=steps_done + 1 if steps_done else 0, flush_secs=10
        )

    def describe_run(self, config_text: str, step: int) -> None:
        self.writer.add_custom_scalars(_LAYOUT)
        self.text(step, "config", config_text)

    def scalars(self, step: int, tags: dict[str, float]) -> None:
        for tag, value in tags.items():
            self.writer.add_scalar(tag, value, step)

    def text(self, step: int, tag: str, text: str) -> None:
        self.writer.add_text(tag, as_markdown(text), step)

    def hyperparameters(self, values: dict[str, Any], metric_tags: list[str]) -> None:
        """In this run and tied to its real curves; add_hparams would make a stray run of its own."""
        plain = {
            key: value if isinstance(value, int | float) else str(value) for key, value in values.items()
        }
        assert self.writer.file_writer
        for summary in hparams(plain, dict.fromkeys(metric_tags, 0)):
            self.writer.file_writer.add_summary(summary)

    def inputs(self, batch: Any, preprocessing: dict[str, Any]) -> None:
        """A grid of the first batch, if it is one of pictures."""
        values = (
            batch.values() if isinstance(batch, dict) else batch if isinstance(batch, list | tuple) else []
        )
        images = next(
            (v for v in values if isinstance(v, Tensor) and v.ndim == 4 and v.shape[1] in (1, 3)), None
        )
        if images is None:
            return
        images = images[:_GRID_IMAGES].detach().float().cpu().nan_to_num()
        if "mean" in preprocessing:
            mean, std = (torch.tensor(preprocessing[key]).view(-1, 1, 1) for key in ("mean", "std"))
            images = (images * std + mean).clamp(0, 1)
        else:
            images = (images - images.min()) / (images.max() - images.min()).clamp(min=1e-12)
        columns = min(len(images), _GRID_COLUMNS)
        blank = math.ceil(len(images) / columns) * columns - len(images)
        padded = nn.functional.pad(images, (1, 1, 1, 1, 0, 0, 0, blank), value=1.0)
        rows = [torch.cat(list(row), dim=2) for row in padded.split(columns)]
        self.writer.add_image("train/inputs", torch.cat(rows, dim=1), 1)

    def histograms(self, step: int, model: nn.Module) -> None:
        for name, parameter in model.named_parameters():
            for kind, tensor in (("weights", parameter), ("gradients", parameter.grad)):
                if tensor is not None and tensor.numel() and tensor.isfinite().all():
                    self.writer.add_histogram(f"{kind}/{name}", tensor.detach().float().cpu(), step)
