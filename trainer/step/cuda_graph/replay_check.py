"""Taking a step twice from the same state, to see that a replay does what the eager step does."""

import math

import torch
from torch import Tensor

from trainer import compat
from trainer.state.train_state import TrainState
from trainer.step.types import Executed

# A share of the step's own change. Nondeterministic kernels differ by far less, and a frozen value by far more.
_TOLERANCE = 0.05


class ReplayCheck:
    """Keeps its copies of the state in host memory, since GPU memory is scarce."""

    def __init__(self, state: TrainState) -> None:
        self._live = state.live_tensors()
        self._before = {name: _on_host(tensors) for name, tensors in self._live.items()}

    @torch.no_grad()
    def keep_and_undo(self, replayed: Executed) -> None:
        self._replayed = {name: _on_host(tensors) for name, tensors in {**self._live, **_outputs(replayed)}.items()}
        for name, tensors in self._live.items():
            for live, before in zip(tensors, self._before[name], strict=True):
                live.copy_(before)

    def disagreement(self, eager: Executed, exact: bool) -> str | None:
        for name, tensors in {**self._live, **_outputs(eager)}.items():
            difference = change = size = 0.0
            for place, tensor in enumerate(tensors):
                (now,) = _on_host([tensor])
                difference += _distance(now, self._replayed[name][place])
                change += _distance(now, self._before[name][place] if name in self._before else 0)
                size += _distance(now, 0)
            if not math.sqrt(difference) <= (0 if exact else _TOLERANCE * math.sqrt(change) + 1e-7 * math.sqrt(size)):
                return f"the first replay and an eager pass over the same batch differ in the {name}"
        return None


def _outputs(executed: Executed) -> dict[str, list[Tensor]]:
    figures = {f"step's figure {place}": [figure] for place, figure in enumerate(executed.figures.unbind())}
    return {
        **figures,
        "recurrent state": [leaf for leaf in compat.tree_leaves(executed.states) if torch.is_tensor(leaf)],
    }


def _on_host(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.detach().to("cpu", copy=True) for tensor in tensors]


def _distance(tensor: Tensor, other: Tensor | int) -> float:
    """Return the squared distance. A value that is not finite, such as a mask's infinity, counts as zero."""
    first, second = (torch.as_tensor(t).double().nan_to_num(0.0, 0.0, 0.0) for t in (tensor, other))
    return float((first - second).square().sum())
