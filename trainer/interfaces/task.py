"""What a built-in task can tell the core and ask of it, beyond `trainer.protocols.Task`."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import nn

from trainer.config.schema import Config, TargetKind
from trainer.interfaces.rollouts import Examiner, OnPolicy, RolloutSize


class TuningImitation(Protocol):
    """Changes an outline so that a pass of so many tokens keeps what the tuned step would, until `undo` closes."""

    def __call__(
        self, model: nn.Module, *, tokens: int, precision: str, kernel: Callable[..., torch.Tensor], undo: ExitStack
    ) -> None:
        """`kernel` stands for any fused kernel. It keeps its inputs, and returns a tensor like the first."""


@dataclass(frozen=True)
class TokenScoring:
    """What the memory estimate must know of a task that scores the tokens of a causal language model."""

    logit_width: int  # how many logits of a token its loss holds at once
    imitate_tuning: TuningImitation


@dataclass(frozen=True)
class TaskNeeds:
    """What must be known of a task before it is built, since the data and the model depend on it."""

    target: TargetKind = "class"  # decides how a table's target is read, and which head a hub model gets
    reference: bool = False  # whether it compares the model with a frozen copy from the run's start
    raw_inputs: bool = False  # whether command=predict gives it texts and rows, through its `predictor`
    scoring: TokenScoring | None = None  # if it scores a causal language model's tokens without holding all logits
    rollouts: RolloutSize | None = None  # if it trains on the model's own answers to prompts
    questions: bool = False  # whether each sample must come with its prompt and the cells of its row
    validation: bool = False  # whether it has rewards that only a validation uses
    learning_rate: float | None = None  # a default in place of the recipe's


class Companion(NamedTuple):
    """A published model that a task works with and never trains, such as a teacher."""

    role: str  # what the task knows it by
    key: str  # the setting that names it
    name: str  # a folder, or a name on the hub
    target: TargetKind


@dataclass
class Setup:
    """What a task's `prepare` is told, once the model is on its device."""

    config: Config
    device: torch.device
    is_sharded: bool
    agree: Callable[[bool], bool]  # whether it holds on all ranks; this is a collective
    undo: ExitStack  # for changes to the model that must not outlast the job
    first_batch: Callable[[int], Any] | None = None  # given a number, returns so many validation samples as a batch
    dtype: torch.dtype = torch.float32  # of the products; `prepare` runs under autocast
    abandon_pass: Callable[[], None] = lambda: None  # after an error in a pass, lets a sharded model begin another
    # Does work in which the ranks call this model unequally often, without gradients. All ranks must call it.
    at_own_pace: Callable[[nn.Module, Callable[[], Any]], Any] = lambda _model, work: work()
    rewarding: Callable[[], AbstractContextManager[Any]] = nullcontext  # the phase of one call of a reward
    # Within its block, a verdict shows this text as a reward's input. That is no sign of progress.
    showing: Callable[[str], AbstractContextManager[Any]] = nullcontext
    # Given a seed, returns a block in which the host's generators go on from it. The block may be entered again.
    seeded: Callable[[int], Callable[[], AbstractContextManager[Any]]] = lambda _seed: nullcontext
    rank: int = 0
    longest: int | None = None  # the tokens of the longest training sample, if they are known

    def __deepcopy__(self, _memo: Any) -> "Setup":
        """A task is copied for trial passes, and the copy belongs to the same job."""
        return self

    @property
    def tunes(self) -> bool:
        return wants_tuned_step(self.config, self.device.type == "cuda")


def wants_tuned_step(config: Config, on_gpu: bool) -> bool:
    return on_gpu and config.train.fast_paths and config.train.tuned_step


@dataclass
class Tuning:
    """The parts of the tuned step that a job uses, and those that have failed their trial."""

    used: list[str] = field(default_factory=list)
    gave_way: dict[str, str] = field(default_factory=dict)  # each with its reason


class Predictor(Protocol):
    """Answers raw inputs, such as texts or the rows of a table, for command=predict."""

    def ask(self, question: Any) -> Any:
        """Turn one raw input into what `answer` takes."""

    def answer(self, model: Any, inputs: list[Any], seeds: list[int], /) -> list[dict[str, Any]]:
        """Return a row of results for each input. Whatever is drawn for an input follows from its seed."""


class InputReader(Protocol):
    """Finds a model's inputs in a batch whose samples each have an input and a target."""

    def inputs(self, batch: Any, model: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the model's positional and keyword arguments."""


class BuiltInTask:
    """The base of the tasks in `trainer.tasks`. Its defaults do nothing, and stand in for a user's own task."""

    needs: TaskNeeds = TaskNeeds()
    monitor: ClassVar[str] = "auto"  # the metric that chooses best.pt, if it is not the usual one
    any_input: ClassVar[Any] = "a"  # what an idle rank of a sharded model gives its predictor
    # `prepare` may set these four. With no predictor, command=predict calls the model on samples of the data.
    tuning: Tuning | None = None
    predictor: Predictor | None = None
    on_policy: OnPolicy | None = None  # it must be set if `needs` has rollouts
    examiner: Examiner | None = None
    reference: nn.Module | None = None  # the copy that `needs` asks for; a model with adapters turns them off instead
    companion_models: Mapping[str, nn.Module] = {}  # those that `companions` asks for, by their roles

    @classmethod
    def needs_for(cls, settings: Mapping[str, Any]) -> TaskNeeds:
        """Return the needs of a task that is built with these `task` keys."""
        return cls.needs

    def users_functions(self) -> list[Any]:
        """Return the functions that the task's keys name. If they change, the run's scores are taken anew."""
        return []

    def companions(self) -> list[Companion]:
        """Name the published models that the task needs for training and for evaluation."""
        return []

    @property
    def is_users(self) -> bool:
        """Whether this is a user's subclass, of which nothing may be assumed."""
        return type(self).__module__.partition(".")[0] != "trainer"

    @property
    def packs(self) -> bool:
        """Whether a micro-batch's sequences lie end to end, so that padding costs nothing."""
        return False

    @property
    def logit_width(self) -> int | None:
        """How many logits of a token the loss holds at once, as `prepare` has found. None means all."""
        return None

    @property
    def prepares(self) -> bool:
        """Whether `prepare` does anything. If not, the model need not change its mode for it."""
        return type(self).prepare is not BuiltInTask.prepare

    def prepare(self, model: nn.Module, setup: Setup) -> None:
        """Try the model out before its first pass. It is in eval mode, and all ranks make this call."""

    def set_modes(self, model: nn.Module) -> None:
        """Change the modes of the model's parts for training, as to turn dropout off."""

    def arrange(self, batch: Any, model: nn.Module) -> Any:
        """Give a batch the form that the task computes on, while it is still on the host."""
        return batch

    def at_input_size(self, output: Any, inputs: Iterable[Any]) -> Any:
        """Give a model's output the size of its input, for command=predict."""
        return output


class SupervisedTask(BuiltInTask):
    """A built-in task whose samples each have an input and a target, which its `reader` tells apart."""

    reader: InputReader
