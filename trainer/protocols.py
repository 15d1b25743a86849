"""The interfaces of tasks, datasets, data sources and hooks: all that users' code may need from the trainer."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeVar

from trainer import ambient

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

IGNORED_LABEL = -100

M = TypeVar("M", bound="nn.Module")


class Sums(dict[str, Any]):
    """The metrics that `Outcome.of_mean` has made. The class tells a message which mistake was made."""


class Outcome(NamedTuple):
    """A task's result for one batch. All figures are sums, which the trainer divides by the count over all ranks."""

    loss: Any  # a tensor; in evaluation it may be None
    count: Tensor | float  # type: ignore[assignment]
    # A metric whose name begins with _ is only for `summarize`: it may be a vector, and is not reported.
    metrics: Mapping[str, Tensor | float] | None = None
    # Recurrent state, passed back with the same streams' next batch. Its tensors have a row for each stream.
    state: Any = None
    # Divides the loss in place of `count`, as class weights require.
    weight: Tensor | float | None = None
    # A classifier's (logits, labels) in evaluation, from which command=evaluate makes its report.
    decisions: tuple[Tensor, Tensor] | None = None
    # In evaluation: the arguments for `update` of each metric in the config, such as (probabilities, labels).
    scored: tuple[Any, ...] | None = None
    # In evaluation: tensors or lists with an entry for each sample. `summarize` gets the whole split's, in order.
    per_sample: Mapping[str, Any] | None = None

    @classmethod
    def of_mean(
        cls, loss: Tensor, count: Tensor | float, metrics: Mapping[str, Tensor | float] | None = None
    ) -> Outcome:
        """Build an Outcome from a loss and metrics that are means over `count` items, as torch's losses are."""
        return cls(loss * count, count, Sums({name: mean * count for name, mean in (metrics or {}).items()}))


class Task(Protocol):
    """Turns a batch into an Outcome, or into a tuple of its first fields. `model.training` tells the mode.

    Optional methods:
      check(batch)       looks at the batch while it is still on the host, and may raise UserError
      summarize(means), or summarize(means, per_sample)   returns more metrics, from those of a whole evaluation
      show(model)        returns a text for TensorBoard, such as a language model's sample
      predict(output, top_k)   turns the model's output for a batch into a dict for each sample, for command=predict
      infer(model, batch)      takes its place if only the task knows how to call the model
      read(path)               turns a file that input= names into a sample like those of training

    A task or a module that calls collectives sets `equal_passes = True`. All ranks then call it equally often.
    """

    def __call__(self, model: nn.Module, batch: Any, state: Any) -> Outcome | tuple[Any, ...]: ...


@dataclass
class WholeBatch:
    """A task whose loss needs the whole global batch at once, as a contrastive loss does.

    `embed(model, batch)` returns a tuple of tensors with a row for each sample. `loss` is given those of all ranks
    and micro-batches, in order, and returns an Outcome.
    """

    embed: Callable[[Any, Any], Any]
    loss: Callable[..., Outcome | tuple[Any, ...]]

    def embeddings(self, model: nn.Module, batch: Any) -> tuple[Any, ...]:
        found = self.embed(model, batch)
        return tuple(found) if isinstance(found, tuple | list) else (found,)

    def __call__(self, model: nn.Module, batch: Any, state: Any) -> Outcome | tuple[Any, ...]:
        return self.loss(*self.embeddings(model, batch))


@dataclass
class Phase:
    """One of several updates in a step, with an optimizer of its own. A list of phases is a task."""

    name: str
    loss: Task
    parameters: str | Sequence[str] = "*"  # shell patterns over the parameters' names
    optimizer: Mapping[str, Any] = field(default_factory=dict)  # changes to the `optimizer` keys
    every: int = 1  # it acts in the first step, and then once in so many
    clip_norm: float | None = None  # None: train.clip_norm


def take_rows(tensors: Sequence[Tensor], indices: Tensor, seeds: Tensor) -> Any:
    return [tensor.index_select(0, indices) for tensor in tensors]


class Resident(NamedTuple):
    """A whole split as tensors. If they fit they are kept on the GPU, and a step sends only its indices."""

    tensors: Sequence[Tensor]
    # Builds the batch from the tensors, the samples' indices and their seeds, with tensor operations alone.
    take: Callable[[Sequence[Tensor], Tensor, Tensor], Any] = take_rows
    # Runs on the host, and turns indices and seeds into rows of integers, which `take` gets in place of the seeds.
    draw: Callable[[Any, Any], Any] | None = None
    # With `draw`: given the indices, returns as much of the batch as a task's `check` needs.
    checked: Callable[[Any], Any] | None = None


class Split(Protocol):
    """A map-style dataset, with `__getitem__` or `__getitems__`. An IterableDataset may stand in its place.

    Optional members:
      fetch_batch(indices, seeds)   returns a whole batch, given NumPy arrays of indices and of their seeds
      as_tensors()                  returns the whole split as a Resident
      collate_samples(samples)      replaces torch's default_collate
      decode_on_device(batch, device)   runs on a side stream; returns the batch, and unreadable samples by index
      finish_on_device(batch)       finishes a batch after its copy to the device
      sample_weights                draw training samples with replacement, in these proportions
      epoch_order(epoch)            returns the indices of an epoch's samples, in place of a shuffle
      stream_count                  sample i continues sample i - stream_count: keep the order, carry state
      without_augmentation()        called before the training split is scored
      sample_name(index)            names a sample in reports
      set_epoch(epoch)              called before an epoch's samples are read; evaluation is epoch 0
    """

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Any: ...


class RunView(Protocol):
    """What a hook is given. Hooks run on every rank; only rank 0's logs and state are kept.

    A hook has any of on_start(run), after_step(run) and after_validation(run), and to keep state in the checkpoint,
    state_dict() and load_state_dict(state). The model is in eval mode in after_validation, and else in training mode.
    """

    model: nn.Module
    device: torch.device
    rank: int
    metrics: dict[str, float]  # the latest of each, by tag, such as train/loss and val/accuracy

    @property
    def step(self) -> int: ...

    @property
    def epoch(self) -> int: ...

    def log_scalar(self, tag: str, value: float | Tensor) -> None: ...

    def log_image(self, tag: str, image: Any) -> None:
        """Log a Pillow image, or a (channel, row, column) tensor of bytes or of floats from 0 to 1.

        A batch of such tensors becomes a grid.
        """

    def evaluating(self, averaged: bool = False) -> AbstractContextManager[nn.Module]:
        """Within this block the model is in eval mode, with no gradients, and if asked has the EMA's weights."""

    def log_text(self, tag: str, text: str) -> None: ...

    def request_stop(self) -> None:
        """Ask to end the run. Any rank may call this; all ranks then validate, save and finish."""


class UnreadableSample(Exception):
    """Raised by a dataset to have one sample skipped and reported. The message names the sample."""


@dataclass
class DataInfo:
    """Describes a model's inputs and outputs, such as its classes and preprocessing. Every checkpoint holds it."""

    classes: list[str] | None = None
    # Other names for the same classes, such as ImageNet's synset ids.
    class_ids: list[str] | None = None
    vocabulary: list[str] | None = None
    input_shape: list[int] | None = None
    preprocessing: dict[str, Any] = field(default_factory=dict)
    # How many parts a training sample of the user's has, if it is a tuple. Those to predict may lack the target.
    sample_parts: int | None = None
    # The model's `tokenizer`, and its `processor` of images or sound, from transformers. Checkpoints leave them out.
    tokenizer: Any = field(default=None, repr=False, compare=False)
    processor: Any = field(default=None, repr=False, compare=False)

    def as_plain_values(self) -> dict[str, Any]:
        """Return the fields with no NumPy or torch objects, which would keep a checkpoint from loading safely."""
        values = {name: value for name, value in vars(self).items() if name not in ("tokenizer", "processor")}
        return json.loads(json.dumps(values, default=lambda array: array.tolist()))


# Why a run's record of its data is recalled: to continue it, to score it, or to start a new run from its weights.
Purpose = Literal["continue", "evaluate", "start"]


class DataSource(Protocol):
    """Describes and opens the splits. A source that holds out a part of its data by itself may also have:

    remember()                returns what was held out, as tensors and plain values, for each checkpoint
    recall(record, purpose)   receives that record again, before `describe` is called
    open_whole(info)          returns all samples never trained on, for command=evaluate; None on the run's own data
    """

    def describe(self, preferred: Mapping[str, Any]) -> DataInfo:
        """Describe the training data. `preferred` is the preprocessing that the model asks for."""

    def open(self, split: str, info: DataInfo) -> Split | None:
        """Open `train`, `val` or `test` as `info` prescribes; None if there is no such split."""


def report_progress() -> None:
    """Tell the watchdog that long work, such as building a cache, is moving."""
    for listener in ambient.progress_listeners:
        listener()


def is_padding() -> bool:
    """Whether the current batch is only padding for `equal_passes`. If so, leave its samples out of collectives."""
    return ambient.padding.get()


Draw = Callable[[], Sequence[float]]


def draw_on_host(draw: Draw, device: torch.device) -> Tensor:
    """Return the numbers from `draw` as a float64 tensor on the device.

    Use it for Python's or NumPy's random numbers in a model or task. A graphed step calls `draw` before each replay.
    """
    import torch

    if ambient.draw_handlers:
        return ambient.draw_handlers[-1](draw)
    return torch.tensor(draw(), dtype=torch.float64, pin_memory=device.type == "cuda").to(device, non_blocking=True)


def frozen(module: M) -> M:
    """Mark a teacher or a reference model that a task holds, and return it.

    It goes to the device, stays in eval mode and is sharded with the model. Checkpoints hold only its fingerprint.
    """
    module.requires_grad_(False).eval()
    vars(module)["_is_frozen"] = True
    return module
