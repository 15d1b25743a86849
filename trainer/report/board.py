"""TensorBoard: one run per training run, laid out for reading."""

import html
import os
import socket
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import nn
from torch.utils.tensorboard import summary

from trainer.storage.files import GrowingFile

_EDGES = 1e-12 * 1.1 ** np.arange(774)  # up to 1e20, as TensorFlow has them
_BINS = np.concatenate([-_EDGES[::-1], [0], _EDGES])
_LAYOUT = {
    "Learning": {
        "loss: training and validation": ["Multiline", ["^train/loss$", "^val(_averaged)?/(.*/)?loss$"]],
        "validation accuracy": ["Multiline", ["^val(_averaged)?/(.*/)?accuracy$"]],
    },
    "Speed": {"ms per step: data, compute, waiting": ["Multiline", ["^time/(data|compute|waiting)_ms$"]]},
}


def as_markdown(text: str) -> str:
    """Escape the text so that TensorBoard shows it literally, whatever markup it holds."""
    escaped = html.escape(_valid(text)).replace("`", "&#96;").replace("~", "&#126;").replace("\n", "&#10;")
    return f"<pre>{escaped}</pre>"


def _valid(text: str) -> str:
    """Escape the characters that protobuf refuses, such as those of a file name that is not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


class Board:
    """Writes TensorBoard events. Unlike SummaryWriter, it survives a failed write and retries at the next flush."""

    def __init__(self, folder: Path, steps_done: int = 0) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard orders a run's files by name, and two launches may fall in one second.
        earlier = (path.name.split(".")[3] for path in folder.glob("events.out.tfevents.*"))
        second = max([int(time.time()), *(int(text) + 1 for text in earlier if text.isdigit())])
        self.file = GrowingFile(folder / f"events.out.tfevents.{second:010}.{socket.gethostname()}.{os.getpid()}")
        self._records = RecordWriter(self.file)
        self._add(0, file_version="brain.Event:2")
        # TensorBoard skips a run's first purge marker, so a fresh run writes one as well.
        self._add(steps_done + 1 if steps_done else 0, session_log=SessionLog(status=SessionLog.START))

    def _add(self, step: int, **content: Any) -> None:
        self._records.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())

    def describe_run(self, config_text: str, step: int) -> None:
        self._add(0, summary=summary.custom_scalars(_LAYOUT))
        self.text(step, "config", config_text)

    def scalars(self, step: int, tags: dict[str, float]) -> None:
        for tag, value in tags.items():
            self._add(step, summary=summary.scalar(_valid(tag), value))

    def text(self, step: int, tag: str, text: str) -> None:
        self._add(step, summary=summary.text(_valid(tag), as_markdown(text)))

    def hyperparameters(self, values: dict[str, Any], metric_tags: list[str]) -> None:
        """Log the hyperparameters in this run, tied to its curves. add_hparams would make a separate run."""
        plain = {key: value if isinstance(value, int | float) else _valid(str(value)) for key, value in values.items()}
        for part in summary.hparams(plain, dict.fromkeys(map(_valid, metric_tags), 0)):
            self._add(0, summary=part)

    def picture(self, step: int, tag: str, picture: Image.Image) -> None:
        self._add(step, summary=summary.image(_valid(tag), np.array(picture.convert("RGB")), dataformats="HWC"))

    def histograms(self, step: int, model: nn.Module) -> None:
        for name, parameter in model.named_parameters():
            for kind, tensor in (("weights", parameter), ("gradients", parameter.grad)):
                if tensor is not None and not tensor.is_sparse and tensor.numel() and tensor.isfinite().all():
                    self._add(step, summary=summary.histogram(f"{kind}/{name}", tensor.detach().float().cpu(), _BINS))
