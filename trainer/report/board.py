"""TensorBoard: one run per training run, laid out for reading."""

import html
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import nn
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

_LAYOUT = {
    "Learning": {
        "loss: training and validation": ["Multiline", ["^train/loss$", "^val(_averaged)?/loss$"]],
        "validation accuracy": ["Multiline", ["^val(_averaged)?/accuracy$"]],
    },
    "Speed": {"ms per step: data, compute, waiting": ["Multiline", ["^time/(data|compute|waiting)_ms$"]]},
}


def as_markdown(text: str) -> str:
    """Text that TensorBoard shows to the letter, whatever markup it holds."""
    escaped = html.escape(text).replace("`", "&#96;").replace("~", "&#126;").replace("\n", "&#10;")
    return f"<pre>{escaped}</pre>"


class Board:
    def __init__(self, folder: Path, steps_done: int = 0) -> None:
        # TensorBoard passes over a run's first purge marker, so a fresh run writes one as well.
        self.writer = SummaryWriter(str(folder), purge_step=steps_done + 1 if steps_done else 0, flush_secs=10)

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
        plain = {key: value if isinstance(value, int | float) else str(value) for key, value in values.items()}
        assert self.writer.file_writer
        for summary in hparams(plain, dict.fromkeys(metric_tags, 0)):
            self.writer.file_writer.add_summary(summary)

    def picture(self, step: int, tag: str, picture: Image.Image) -> None:
        self.writer.add_image(tag, np.array(picture), step, dataformats="HWC")

    def histograms(self, step: int, model: nn.Module) -> None:
        for name, parameter in model.named_parameters():
            for kind, tensor in (("weights", parameter), ("gradients", parameter.grad)):
                if tensor is not None and tensor.numel() and tensor.isfinite().all():
                    self.writer.add_histogram(f"{kind}/{name}", tensor.detach().float().cpu(), step)
