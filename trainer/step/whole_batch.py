"""Trains a WholeBatch task with the exact gradient, however its batch is cut.

All ranks gather the embeddings, and each works out the loss and its gradient for them. A micro-batch's pass then
returns the product of its embeddings with their part of that gradient, which the usual backward pass takes from there.
A rank with several micro-batches first embeds them all without gradients, as in GradCache (Gao and others, 2021).
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainer import compat
from trainer.assembly.parts import Parts
from trainer.assembly.task import checked
from trainer.device.choice import autocast
from trainer.device.cuda import map_tensors
from trainer.errors import UserError
from trainer.loader.base import Loaded, seed_micro_batch
from trainer.loader.sampler import MicroBatch
from trainer.parallel.buffers import Buffers
from trainer.parallel.world import World
from trainer.protocols import Outcome, WholeBatch, is_padding
from trainer.step.mean_check import MeanCheck
from trainer.step.padding import Padding

Embeddings = tuple[Tensor, ...]

_ONLY_EMBED = "only embed"
_ROUNDING = 0.02  # a pass without gradients may use other kernels


@dataclass
class Share:
    """A micro-batch's part of the whole batch's result."""

    gradients: list[Tensor | None]  # for each of its embeddings
    direct: list[tuple[Tensor, Tensor]]  # the parameters that the loss itself uses, with their gradients
    outcome: Outcome | None  # one micro-batch of the step carries it, and the direct gradients
    first_seen: Embeddings | None = None


def embedded(task: WholeBatch, model: nn.Module, batch: Any, samples: int | None) -> Embeddings:
    found = task.embeddings(model, batch)
    if not found or not all(isinstance(each, Tensor) and each.ndim for each in found):
        raise UserError(
            "WholeBatch's embed must return a tuple of tensors, each with a row for each sample. Anything else, such "
            "as a temperature, belongs in its loss."
        )
    if odd := [list(each.shape) for each in found if len(each) != (samples or len(found[0]))]:
        raise UserError(
            f"WholeBatch's embed returned a tensor of the shape {odd[0]} for {samples or len(found[0])} samples. Give "
            "each a row for each sample, and return two views of a sample as two tensors."
        )
    return found


def whole_loss(loss: Callable[..., Any], embeddings: Iterable[Tensor], device: torch.device, training: bool) -> Outcome:
    """The loss is taken in float32, where a temperature cannot magnify the rounding of 16 bits."""
    with torch.autocast(device.type, enabled=False):
        return checked(loss(*map(_widened, embeddings)), training)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


class _Store:
    """Copies micro-batches' embeddings into tensors that are allocated once.

    A view would keep the whole activation that it was cut from. Separate copies would lie between the freed
    activations on the host's heap, and so keep them from being used again.
    """

    def __init__(self, rows: int) -> None:
        self._rows, self._used = rows, 0
        self._tensors: Embeddings = ()

    def keep(self, found: Embeddings) -> Embeddings:
        self._tensors = self._tensors or tuple(each.new_empty((self._rows, *each.shape[1:])) for each in found)
        _require_one_form([_form(self._tensors), _form(found)])
        start, self._used = self._used, self._used + len(found[0])
        return tuple(room[start : self._used].copy_(each) for room, each in zip(self._tensors, found, strict=True))

    def kept(self) -> Embeddings:
        return tuple(each[: self._used] for each in self._tensors)


def _form(found: Embeddings) -> list[tuple[torch.Size, torch.dtype]]:
    return [(each.shape[1:], each.dtype) for each in found]


def _require_one_form(forms: Iterable[Any]) -> None:
    if len(known := set(map(repr, forms))) > 1:
        raise UserError(
            "WholeBatch's embed returns rows of other shapes for different micro-batches, so they cannot be "
            f"joined: {' and '.join(sorted(known)[:2])}. Pool them, or pad them to a fixed size."
        )


class Coupling:
    """Stands in for the task in training passes. `begin` must be called before those of each step."""

    def __init__(
        self, parts: Parts, finish_batch: Callable[[Any], Any], mean_check: MeanCheck, precision: str, world: World
    ) -> None:
        self._task, self._finish, self._precision, self._world = parts.task.source, finish_batch, precision, world
        self._buffers, self._is_first, self._mean_check = Buffers(parts.modules), True, mean_check
        self._passes, self._samples, self._seed, self._direct = 1, 0, 0, list[tuple[Tensor, Tensor]]()

    def begin(self, taken: list[Loaded], passes: int, seed: int, padding: Padding | None, replica: Any) -> list[Any]:
        """Return the state to pass with each of this rank's micro-batches."""
        self._passes, self._seed = passes, seed
        if passes == 1:
            return [len(loaded.samples) for loaded in taken]
        world, before, own = self._world, self._buffers.snapshot(), []
        store = _Store(sum(len(loaded.samples) for loaded in taken))
        for loaded in [*taken, *[None] * (passes - len(taken))]:
            world.heartbeat.enter("forward")
            found: Embeddings = ()
            if loaded and loaded.batch is not None:
                seed_micro_batch(loaded.micro_batch, world)
                self._samples = len(loaded.samples)
                batch = world.upload(map_tensors(Tensor.clone, loaded.batch))
                found = store.keep(self._embed(replica, batch, nullcontext()))
            elif padding:
                found = tuple(each[:0].clone() for each in self._embed(replica, padding.batch(), padding.applied()))
            own.append(found)
        self._buffers.restore(before)
        shares = self._shares(own)
        for share, found in zip(shares, own, strict=True):
            share.first_seen = found if self._is_first else None
        self._is_first = False
        return shares[: len(taken)]

    @torch.no_grad()
    def _embed(self, replica: Any, batch: Any, context: Any) -> Embeddings:
        with context, autocast(self._precision, self._world.device):
            return replica(self._finish(batch), _ONLY_EMBED)[1].state

    def __call__(self, model: nn.Module, batch: Any, state: Any) -> Outcome:
        if state is _ONLY_EMBED:
            found = embedded(self._task, model, batch, None if is_padding() else self._samples)
            return Outcome(found[0].new_zeros(()), 0, state=found)
        found = embedded(self._task, model, batch, state if isinstance(state, int) else None)
        if self._passes == 1:
            (state,) = self._shares([tuple(each.detach()[: 0 if is_padding() else None] for each in found)])
        if state is None or is_padding():
            state = Share([None] * len(found), self._direct, None)
        elif state.first_seen:
            _require_same(found, state.first_seen)
        outcome = state.outcome
        terms = [(each, gradient) for each, gradient in zip(found, state.gradients, strict=True) if each.requires_grad]
        # Every pass must reach every trained parameter, if only with zeros.
        terms += [(parameter, gradient if outcome else None) for parameter, gradient in state.direct]
        zero = found[0].new_zeros((), dtype=torch.float32)
        product = sum(((_widened(each) * (0 if part is None else part)).sum() for each, part in terms), zero)
        if outcome is None:
            return Outcome(product - product.detach(), 0)
        return Outcome(
            product - product.detach() + outcome.loss.detach(), outcome.count, outcome.metrics, weight=outcome.weight
        )

    def _shares(self, own: list[Embeddings]) -> list[Share]:
        world, forms = self._world, [_form(found) for found in own if found][:1]
        gathered = world.all_gather_object(([len(found[0]) if found else 0 for found in own], forms))
        _require_one_form(form for _, forms in gathered for form in forms)
        # Micro-batches are dealt in turn, so this is their order in the batch.
        ends = [0, *itertools.accumulate(rows[number] for number in range(len(own)) for rows, _ in gathered)]
        places = list(itertools.starmap(slice, itertools.pairwise(ends)))[world.rank :: world.size]
        if not ends[-1]:
            return [Share([None] * len(found), self._direct, None) for found in own]
        whole = [
            self._joined([found[n] if found else None for found in own], places, ends[-1], *form)
            for n, form in enumerate(forms[0])
        ]
        seed_micro_batch(MicroBatch(-1, 0, None, self._seed), world)  # a loss that draws must draw alike on all ranks
        with torch.enable_grad():
            score = functools.partial(whole_loss, device=world.device, training=True)
            outcome = score(self._task.loss, whole)
            if self._mean_check.is_whole_due:
                self._mean_check.of_whole_batch(outcome, whole, score)
            gradients = self._gradients(outcome, whole)
        outcome = compat.tree_map_only(Tensor, Tensor.detach, outcome._replace(metrics=dict(outcome.metrics or {})))
        return [
            Share(
                [None if gradient is None else gradient[place] for gradient in gradients],
                self._direct,
                outcome if place.start == 0 < place.stop else None,
            )
            for place in places
        ]

    def _joined(
        self, parts: list[Any], places: list[slice], rows: int, shape: torch.Size, dtype: torch.dtype
    ) -> Tensor:
        """Each rank fills in its rows among zeros, so a sum joins shares of any sizes."""
        wide = torch.promote_types(dtype, torch.float32 if dtype.is_floating_point else torch.int64)
        whole = torch.zeros((rows, *shape), dtype=wide, device=self._world.device)
        for part, place in zip(parts, places, strict=True):
            if part is not None:
                whole[place] = part
        self._world.all_reduce(whole)
        return whole.requires_grad_() if dtype.is_floating_point else whole.to(dtype)

    def _gradients(self, outcome: Outcome, whole: list[Tensor]) -> list[Tensor | None]:
        if not outcome.loss.requires_grad:
            raise UserError("the loss does not depend on any embedding. Look for detach or no_grad.")
        leaves = compat.leaves_of(outcome.loss)
        found = dict(zip(leaves, torch.autograd.grad(outcome.loss, leaves, materialize_grads=True), strict=True))
        gradients = [found.pop(each, None) for each in whole]
        self._direct = list(found.items())
        return gradients


def _require_same(now: Embeddings, before: Embeddings) -> None:
    for new, old in zip(now, before, strict=True):
        new, old = new.detach().double(), old.double()
        if new.shape != old.shape or (new.numel() and (new - old).abs().max() > _ROUNDING * old.abs().max()):
            raise UserError(
                "WholeBatch's embed gave other values when it was run again, so the gradient would be wrong. Draw only "
                "from torch's, NumPy's or Python's global generator, or raise train.micro_batch_size to a rank's share."
            )


class Groups:
    """Collects the embeddings of an evaluation's micro-batches, and scores each group once it is whole."""

    def __init__(self, parts: Parts, size: int, world: World) -> None:
        self._parts, self.size, self._world = parts, size, world
        self.clear()

    def add(self, batch: Any, samples: int | None) -> None:
        task = self._parts.task
        found = task.around(functools.partial(embedded, task.source, self._parts.model, batch, samples))
        if not is_padding():
            self._store.keep(found)

    def clear(self) -> None:
        self._store = _Store(self.size)

    def outcome(self) -> Outcome | None:
        held = self._store.kept()
        self.clear()
        return whole_loss(self._parts.task.source.loss, held, self._world.device, training=False) if held else None
