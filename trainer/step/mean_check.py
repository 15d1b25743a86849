"""Tells whether a task returns a mean where a sum is due, by scoring some samples once and twice over.

A sum doubles with its count, and a mean does not. A loss that changes when its batch is cut is noticed as well.
The checks call a copy of the task.
"""

import functools
import io
import itertools
import logging
import math
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer import compat
from trainer.assembly.modes import evaluation_mode, is_random_or_batchwise
from trainer.assembly.parts import Parts
from trainer.assembly.task import BoundTask
from trainer.device.choice import autocast
from trainer.device.cuda import map_tensors
from trainer.errors import UserError
from trainer.loader.seeds import HostGenerators
from trainer.parallel.buffers import Buffers
from trainer.parallel.sync_batchnorm import sync_norms
from trainer.protocols import Outcome, Sums
from trainer.state.attributes import numbers_kept

log = logging.getLogger(__name__)

_LOSS = "loss"
# A task that draws random numbers is tried so often, and must differ by so many standard errors.
_TRIALS = 12
_DEVIATIONS = 5
# A figure's value for each item, in the doubled batch over that in the single one, is 1 for a sum and 0.5 for a mean.
# It is 2 for a sum that has been multiplied by its count.
_MEAN = (0.3, 0.7)
_SUM = 0.99
_WHOLE_ROWS = 16
_WHOLE_COPIES = 4
_CUT_ROWS = 16
_ROUNDING = {"fp32": 2e-3, "fp16": 1e-2, "bf16": 3e-2}  # of a loss; fp32 may be TensorFloat-32


class MeanCheck:
    """Looks at the first batch that it is shown. What is surely a mean is refused, and a doubt is a warning."""

    def __init__(self, parts: Parts, precision: str, device: torch.device, is_new: bool = False) -> None:
        self._parts = parts
        self._precision = precision
        self._device = device
        self._is_new = is_new  # the task is scored without having been trained with, so there is no graph to go by
        self.is_due = parts.task.is_users and not parts.task.is_composite
        self._doubts: dict[str, str] = {}
        self._has_warned = False
        self.is_whole_due = parts.task.is_users  # a WholeBatch shows its loss to `of_whole_batch`

    def before_forward(self, batch: Any, samples: int) -> None:
        self._batch = map_tensors(lambda tensor: tensor, batch)  # the task may pop a key
        self._samples = samples

    def before_backward(self, outcome: Outcome) -> None:
        self._count = float(outcome.weight or 0)
        self._doubts = {}
        is_trained = self._parts.model.training and outcome.loss is not None
        self._may_mix = is_trained and (isinstance(outcome.metrics, Sums) or compat.may_mix_samples(outcome.loss))
        if self._count <= 1:
            return
        self._is_scaled = isinstance(outcome.metrics, Sums)
        if outcome.loss is not None:
            evidence = compat.mean_in(outcome.loss, self._count) or ("possible" if self._is_new else None)
            self._doubts = {_LOSS: evidence} if evidence else {}
        for name, value in (outcome.metrics or {}).items():
            if not name.startswith("_") and (self._is_scaled or float(torch.as_tensor(value).detach()) % 1):
                self._doubts.setdefault(name, "possible")

    def after_backward(self) -> None:
        batch = self._batch
        self._batch = None
        self.is_due = False
        if self._doubts.get(_LOSS) == "certain":
            return self._report(_LOSS, "is a mean", True)
        ratios = self._ratios(batch) if self._doubts else {}
        for name, evidence in self._doubts.items():
            found = ratios.get(name, [])
            ratio, noise = (np.mean(found), np.std(found) / math.sqrt(len(found))) if found else (1.0, 0.0)
            if _MEAN[0] < ratio < min(_MEAN[1], 1 - _DEVIATIONS * noise):
                self._report(name, "is a mean", True)
            elif self._is_scaled and abs(ratio - 2) < 0.1 + noise and ratio > 1 + _DEVIATIONS * noise:
                self._report_sum(name)
            elif ratio < _SUM - _DEVIATIONS * noise:
                self._report(name, "seems to have a part that is a mean", False)
            elif evidence == "likely" and (not found or _MEAN[0] < ratio < _MEAN[1]):
                self._report(name, "seems to be a mean", False)
        if self._may_mix and self._samples > 1 and not self._has_warned and self._parts_differ(batch):
            log.warning(
                "the task's loss for a batch is not that of its parts, so the results depend on the number of "
                "ranks and on the micro-batches. Return the count that the loss is a mean over, make a loss that "
                "couples samples a WholeBatch, or set train.invariant=true."
            )

    def _parts_differ(self, batch: Any) -> bool:
        """Score some samples together and in parts. Dropout and BatchNorm are off, as the run names those."""
        rows = min(self._samples, _CUT_ROWS)
        # Halves may happen to have equally many boxes, so the first sample goes alone.
        cuts = sorted({0, 1, rows // 2, rows})
        parts = [slice(0, rows), *itertools.starmap(slice, itertools.pairwise(cuts))]
        gaps: list[float] = []
        sizes: list[float] = []
        with self._trials() as score, torch.no_grad(), ExitStack() as undo:
            for module in filter(is_random_or_batchwise, self._parts.model.modules()):
                undo.enter_context(evaluation_mode(module))
            while score and len(gaps) < _TRIALS:
                whole, *pieces = (score(_repeated(batch, self._samples, part, 1)) for part in parts)
                if not math.isclose(whole.count, sum(piece.count for piece in pieces)):
                    return False  # the batch could not be cut
                pooled = sum(float(piece.loss) for piece in pieces) / sum(float(piece.weight) for piece in pieces)
                gaps.append(float(whole.loss) / float(whole.weight) - pooled)
                sizes.append(abs(pooled))
                if abs(gaps[-1]) <= _ROUNDING[self._precision] * sizes[-1] and len(gaps) == 1:
                    return False
                if gaps[1:] == gaps[:1]:  # it draws no random numbers
                    break
            noise = _DEVIATIONS * np.std(gaps) / math.sqrt(len(gaps)) if gaps else math.inf
            return bool(gaps and abs(np.mean(gaps)) > noise + _ROUNDING[self._precision] * np.mean(sizes))
        return False

    @contextmanager
    def _trials(self) -> Iterator[Callable[[Any], Any] | None]:
        """Yield what scores a batch with a copy of the task, and leaves no trace. An error only ends the block."""
        parts = self._parts
        buffers = Buffers(self._parts.modules)
        if parts.equal_passes:  # the other ranks would not join its collectives
            yield None
            return
        before = buffers.snapshot()
        fresh_task = functools.cache(lambda: _copier(parts.task.source, parts.model))

        def score(batch: Any) -> Outcome:
            try:
                with autocast(self._precision, self._device), numbers_kept(parts.model):
                    return BoundTask.of(fresh_task()())(parts.model, batch, None)
            finally:
                buffers.restore(before)

        # The batch may have a layout of its own, such as a graph's.
        with HostGenerators().applied(), suppress(Exception), ExitStack() as undo:
            for norm in sync_norms(parts.modules):  # in eval mode it calls no collective
                undo.enter_context(evaluation_mode(norm))
            yield score

    def of_whole_batch(self, outcome: Outcome, embeddings: list[Tensor], score: Callable[..., Outcome]) -> None:
        """`score(loss, embeddings)` calls a WholeBatch's loss.

        Copies of a sample add a constant to a contrastive loss, so here the gradient stands in for the loss. They also
        act as negatives, so a batch that has copies already is compared with one that has twice as many.
        """
        self.is_whole_due = False
        self.before_backward(outcome)
        if (evidence := self._doubts.get(_LOSS)) == "certain":
            return self._report(_LOSS, "is a mean", True)
        ratios = self._whole_ratios(embeddings, score) if self._doubts else {}
        if evidence and not self._is_scaled and abs(ratios.get(_LOSS, 1) - 0.5) < 0.1:
            self._report(_LOSS, "is a mean", True)
        elif evidence and self._is_scaled and abs(ratios.get(_LOSS, 1) - 2) < 0.4:
            self._report_sum(_LOSS)
        elif evidence == "likely" and _LOSS not in ratios:
            self._report(_LOSS, "seems to be a mean", False)
        for name in self._doubts.keys() - {_LOSS}:
            if not self._is_scaled and ratios.get(name, 1) < _MEAN[1]:
                self._report(name, "seems to be a mean", False)

    def _whole_ratios(self, embeddings: list[Tensor], score: Callable[..., Outcome]) -> dict[str, float]:
        def figures(times: int) -> dict[str, float]:
            rows = [each[:_WHOLE_ROWS].detach().requires_grad_(each.requires_grad) for each in embeddings]
            with HostGenerators().applied():
                outcome = score(fresh_loss(), [torch.cat([each] * times) for each in rows])
            gradients = torch.autograd.grad(outcome.loss, [r for r in rows if r.requires_grad], materialize_grads=True)
            found = {name: value for name, value in (outcome.metrics or {}).items() if name in self._doubts}
            found[_LOSS] = torch.stack([each.norm() for each in gradients]).norm()
            return {name: torch.as_tensor(value).item() / float(outcome.count) for name, value in found.items()}

        try:
            fresh_loss = _copier(self._parts.task.source.loss, None)
            once = figures(_WHOLE_COPIES)
            twice = figures(2 * _WHOLE_COPIES)
        except Exception:  # the loss takes batches of one size only, or cannot be copied
            return {}
        return {name: twice[name] / once[name] for name in once.keys() & twice.keys() if once[name]}

    def _report_sum(self, name: str) -> None:
        text = f"the {name} that the task gives Outcome.of_mean is a sum, and must be a mean. Write .mean()."
        self._say(text, True)

    def _report(self, name: str, finding: str, refuses: bool) -> None:
        remedy = 'Write reduction="sum"' if name == _LOSS else "Write .sum()"
        self._say(
            f"the task's {name} {finding}, and must be the sum over its {self._count:g} items. {remedy}, or return "
            "trainer.protocols.Outcome.of_mean(loss, count, metrics) with means for all.",
            refuses,
        )

    def _say(self, text: str, refuses: bool) -> None:
        if refuses:
            raise UserError(text)
        self._has_warned = True
        log.warning("%s", text)

    def _ratios(self, batch: Any) -> dict[str, list[float]]:
        """Return each figure's ratio in each trial, or nothing if the batch cannot be doubled."""
        rows = self._samples // 2 if self._samples >= 4 else self._samples  # so that it needs no more memory
        ratios: dict[str, list[float]] = {}
        graph: AbstractContextManager[Any] = nullcontext() if self._parts.model.training else torch.no_grad()
        with self._trials() as score_batch, graph:
            if score_batch is None:
                return {}

            def score(times: int) -> tuple[float, dict[str, float]]:
                outcome = score_batch(_repeated(batch, self._samples, slice(rows), times))
                figures = {name: (outcome.metrics or {}).get(name) for name in self._doubts} | {_LOSS: outcome.loss}
                values = {name: torch.as_tensor(value).item() for name, value in figures.items() if value is not None}
                return float(outcome.count), values

            for _ in range(1 if score(1) == score(1) else _TRIALS):
                (count, once) = score(1)
                (doubled_count, twice) = score(2)
                if not math.isclose(doubled_count, 2 * count, rel_tol=0.25):
                    return {}
                for name in once.keys() & twice.keys():
                    if once[name] and math.isfinite(once[name] + twice[name]):
                        ratios.setdefault(name, []).append(twice[name] / once[name] * count / doubled_count)
            return ratios
        return {}


def _repeated(batch: Any, samples: int, rows: slice, times: int, is_top: bool = True) -> Any:
    """Return these `rows` of the batch's `samples`, `times` over."""
    if isinstance(batch, Tensor):
        return torch.cat([batch[rows]] * times) if batch.shape[:1] == (samples,) else batch
    if isinstance(batch, Mapping):
        parts = {key: _repeated(value, samples, rows, times, False) for key, value in batch.items()}
        copied = map_tensors(lambda tensor: tensor, batch)
        copied.update(parts)
        return copied
    if not isinstance(batch, list | tuple):
        return batch
    if len(batch) == samples and not is_top:
        return batch[rows] * times
    items = [_repeated(item, samples, rows, times, False) for item in batch]
    return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)


def _copier(task: Any, model: nn.Module | None) -> Callable[[], Any]:
    """Return a maker of copies that share only parameters with the task. deepcopy would share a function's closure."""
    import cloudpickle

    shared: list[Any] = []

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if item is not model and not isinstance(item, nn.Parameter):
                return None
            shared.append(item)
            return len(shared) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return shared[number]

    content = io.BytesIO()
    Pickler(content).dump(task)
    return lambda: Unpickler(io.BytesIO(content.getvalue())).load()
