"""The records that the parts of a step hand to each other, and the interfaces that the Trainer knows them by."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from trainer.interfaces.rollouts import Figures
from trainer.loader.base import Loaded
from trainer.protocols import Phase
from trainer.step.padding import Padding


class Prepared(NamedTuple):
    """A micro-batch on the host, with what its pass gives the task as `state`."""

    loaded: Loaded
    state: Any = None
    # A stage that has made a batch of its own tells its tokens and its sequences.
    size: int | None = None
    samples: int | None = None


class PreparedStep(NamedTuple):
    """This rank's micro-batches of a step, with what is to be logged of their making."""

    micro_batches: Iterable[Prepared]
    passes: int
    figures: Figures | None = None
    text: str | None = None


class Staged(NamedTuple):
    """A micro-batch's inputs, on the device. A rank with no samples has no batch, or a batch of padding."""

    batch: Any = None
    state: Any = None
    padding: Padding | None = None
    samples: int = 0
    size: int = 0  # its tokens, or its samples if they have no lengths


class Executed(NamedTuple):
    """What the device half leaves behind. It may not have been computed yet, as a GPU runs behind its host."""

    figures: Tensor  # what DeviceHalf.result reads
    states: list[Any]  # each micro-batch's next recurrent state
    metric_names: list[str]


@dataclass
class StepResult:
    """A step's result. It is the same on every rank, so the loop may branch on it."""

    loss_sum: float
    weight: float
    gradient_norm: float
    skipped: bool
    non_finite: bool  # skipped for NaN or infinity, and not for an empty batch or while fp16's scale settles
    unreadable: int
    stop: bool
    save: bool
    own_metrics: dict[str, tuple[float, float]]  # the exception: this rank's sums and counts, for the log alone
    phases: tuple[tuple[Phase, "StepResult"], ...] = ()  # those that acted, with their own results


class PendingStep(NamedTuple):
    """A step that has been launched. The loop reads its result later, so that the GPU never waits for the host."""

    number: int  # counted from 1
    lr: float
    own_work: int  # this rank's samples, or their padded tokens
    own_tokens: int
    result: Callable[[], StepResult]  # on a GPU this waits for its own step, and for no later one
    figures: Figures | None = None  # this rank's, of its rollout
    answers: str | None = None  # some of that rollout's


class BatchStage(Protocol):
    """Work on all of a step's micro-batches that must come before the first training pass.

    A WholeBatch task embeds them here, and a task that learns from the model's answers samples them.
    """

    def begin(self, step: int, micro_batches: list[Loaded], passes: int) -> PreparedStep:
        """Return this rank's micro-batches as its passes will get them. All ranks call it.

        `passes` is how many the rank would make with the micro-batches as they are.
        """


class Graphed(Protocol):
    """What the Trainer asks of a step's CUDA graph."""

    replayed_steps: int
    given_up: str | None  # why no step will be replayed

    def review(self) -> None:
        """Drop the graph if anything that it reads has been replaced. All ranks must call it."""

    def summary(self) -> dict[str, Any]: ...


class Step(Protocol):
    """Takes optimizer steps: a TrainStep, or a PhasedStep that holds one for each phase."""

    @property
    def graphed(self) -> Graphed: ...

    def __call__(self, step: int, batches: Iterator[Loaded], stop: bool = False, save: bool = False) -> PendingStep:
        """`stop` and `save` are this rank's requests. The result tells every rank whether any rank made them."""
