"""Trains a WholeBatch task with the exact gradient, however its batch is cut.

All ranks gather the embeddings, and each works out the loss and its gradient for them. A micro-batch's pass then
returns the product of its embeddings with their part of that gradient, which the usual backward pass takes from there.
A rank with several micro-batches first embeds them all without gradients, as in GradCache (Gao and others, 2021).
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainer import compat
from trainer.assembly.task import checked
from trainer.device.choice import autocast
from trainer.device.cuda import map_tensors
from trainer.errors import UserError
from trainer.loader.base import Loaded, seed_micro_batch
from trainer.loader.sampler import MicroBatch
from trainer.loader.seeds import derive
from trainer.parallel.buffers import Buffers
from trainer.parallel.strategy import ModelWithLoss
from trainer.parallel.world import World
from trainer.protocols import Outcome, WholeBatch, is_padding
from trainer.step.mean_check import MeanCheck
from trainer.step.padding import Padding
from trainer.step.types import Prepared, PreparedStep

Embeddings = tuple[Tensor, ...]

_ROUNDING = 0.02  # a pass without gradients may use other kernels


@dataclass
class Share:
    """A micro-batch's part of the whole batch's result."""

    gradients: list[Tensor | None]  # for each of its embeddings
    direct: list[tuple[Tensor, Tensor]]  # the parameters that the loss itself uses, with their gradients
    outcome: Outcome | None  # one micro-batch of the step carries it, and the direct gradients
    first_seen: Embeddings | None = None


@dataclass
class _EmbedOnly:
    """The state of a pass without gradients, which only hands back its embeddings."""

    samples: int | None  # None for padding


@dataclass
class _OnlyPass:
    """The state of a rank's only pass in a step. It gathers the others' embeddings itself."""

    samples: int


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


class EmbeddingStore:
    """Copies micro-batches' embeddings into tensors that are allocated once.

    A view would keep the whole activation that it was cut from. Separate copies would lie between the freed
    activations on the host's heap, and so keep them from being used again.
    """

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._used = 0
        self._tensors: Embeddings = ()

    def keep(self, found: Embeddings) -> Embeddings:
        self._tensors = self._tensors or tuple(each.new_empty((self._rows, *each.shape[1:])) for each in found)
        _require_one_form([_form(self._tensors), _form(found)])
        start = self._used
        self._used = self._used + len(found[0])
        return tuple(room[start : self._used].copy_(each) for room, each in zip(self._tensors, found, strict=True))

    def kept(self) -> Embeddings:
        return tuple(each[: self._used] for each in self._tensors)


def _form(found: Embeddings) -> list[tuple[torch.Size, torch.dtype]]:
    return [(each.shape[1:], each.dtype) for each in found]


def _require_one_form(forms: Iterable[Any]) -> None:
    known = set(map(repr, forms))
    if len(known) > 1:
        raise UserError(
            "WholeBatch's embed returns rows of other shapes for different micro-batches, so they cannot be "
            f"joined: {' and '.join(sorted(known)[:2])}. Pool them, or pad them to a fixed size."
        )


@dataclass(kw_only=True)
class Coupling:
    """The BatchStage of a WholeBatch: it finds each micro-batch's share of the gradient before the training passes."""

    task: "CoupledTask"
    replica: ModelWithLoss
    buffers: Buffers
    padding: Padding | None
    finish_batch: Callable[[Any], Any]
    precision: str
    seed: int
    world: World
    _is_first: bool = True

    def begin(self, step: int, micro_batches: list[Loaded], passes: int) -> PreparedStep:
        self.task.begin_step(passes, derive(self.seed, step))
        if passes == 1:  # nothing needs to be embedded twice
            return PreparedStep([Prepared(loaded, _OnlyPass(len(loaded.samples))) for loaded in micro_batches], passes)
        own = self._embed_all(micro_batches, passes)
        shares = self.task.shares(own)
        if self._is_first:
            for share, found in zip(shares, own, strict=True):
                share.first_seen = found
        self._is_first = False
        return PreparedStep(list(map(Prepared, micro_batches, shares)), passes)

    def _embed_all(self, micro_batches: list[Loaded], passes: int) -> list[Embeddings]:
        """Return the embeddings of each pass. Those of padding have no rows."""
        before = self.buffers.snapshot()
        store = EmbeddingStore(sum(len(loaded.samples) for loaded in micro_batches))
        own = []
        for loaded, _ in itertools.zip_longest(micro_batches, range(passes)):
            self.world.heartbeat.enter("forward")
            found: Embeddings = ()
            if loaded and loaded.batch is not None:
                seed_micro_batch(loaded.micro_batch, self.world)
                batch = self.world.upload(map_tensors(Tensor.clone, loaded.batch))
                found = store.keep(self._embed(batch, len(loaded.samples)))
            elif self.padding:
                batch = self.padding.batch()
                with torch.no_grad(), self.padding.applied():
                    found = tuple(each[:0].clone() for each in self._embed(batch, None))
            own.append(found)
        self.buffers.restore(before)  # the training passes will see these samples again
        return own

    @torch.no_grad()
    def _embed(self, batch: Any, samples: int | None) -> Embeddings:
        with autocast(self.precision, self.world.device):
            _, outcome = self.replica(self.finish_batch(batch), _EmbedOnly(samples))
        return outcome.state


class CoupledTask:
    """Stands in for a WholeBatch in training passes, with a loss that has the pass's share of the true gradient."""

    def __init__(self, task: WholeBatch, mean_check: MeanCheck, world: World) -> None:
        self._task = task
        self._mean_check = mean_check
        self._world = world
        self._passes = 1
        self._seed = 0
        self._direct: list[tuple[Tensor, Tensor]] = []

    def begin_step(self, passes: int, seed: int) -> None:
        self._passes = passes
        self._seed = seed

    def __call__(self, model: nn.Module, batch: Any, state: _EmbedOnly | _OnlyPass | Share | None) -> Outcome:
        samples = state.samples if isinstance(state, _EmbedOnly | _OnlyPass) else None
        found = embedded(self._task, model, batch, samples)
        if isinstance(state, _EmbedOnly):
            return Outcome(found[0].new_zeros(()), 0, state=found)
        share = state if isinstance(state, Share) else None
        if self._passes == 1:
            rows = 0 if is_padding() else None
            (share,) = self.shares([tuple(each.detach()[:rows] for each in found)])
        if share is None or is_padding():
            share = Share([None] * len(found), self._direct, None)
        elif share.first_seen:
            _require_same(found, share.first_seen)
        product = _product(found, share)
        # Its value is zero, and its gradient is the share's. One pass of the step adds the loss's own value.
        loss = product - product.detach()
        if share.outcome is None:
            return Outcome(loss, 0)
        whole = share.outcome
        return Outcome(loss + whole.loss.detach(), whole.count, whole.metrics, weight=whole.weight)

    def shares(self, own: list[Embeddings]) -> list[Share]:
        """Gather all ranks' embeddings, take the loss, and return the share of each of this rank's passes."""
        world = self._world
        own_rows = [len(found[0]) if found else 0 for found in own]
        own_forms = [_form(found) for found in own if found][:1]
        gathered = world.all_gather_object((own_rows, own_forms))
        _require_one_form(form for _, forms in gathered for form in forms)
        # Micro-batches are dealt in turn, so this is their order in the batch.
        ends = [0, *itertools.accumulate(rows[number] for number in range(len(own)) for rows, _ in gathered)]
        places = list(itertools.starmap(slice, itertools.pairwise(ends)))[world.rank :: world.size]
        if not ends[-1]:
            return [Share([None] * len(found), self._direct, None) for found in own]
        whole = []
        for number, (shape, dtype) in enumerate(own_forms[0]):
            parts = [found[number] if found else None for found in own]
            whole.append(self._joined(parts, places, (ends[-1], *shape), dtype))
        outcome, gradients = self._score(whole)
        shares = []
        for place in places:
            own_gradients = [None if gradient is None else gradient[place] for gradient in gradients]
            is_first_of_batch = place.start == 0 < place.stop
            shares.append(Share(own_gradients, self._direct, outcome if is_first_of_batch else None))
        return shares

    def _score(self, whole: list[Tensor]) -> tuple[Outcome, list[Tensor | None]]:
        """Return the whole batch's outcome, and the gradient of each embedding."""
        # A loss that draws must draw alike on all ranks.
        seed_micro_batch(MicroBatch(-1, 0, None, self._seed), self._world)
        with torch.enable_grad():
            score = functools.partial(whole_loss, device=self._world.device, training=True)
            outcome = score(self._task.loss, whole)
            if self._mean_check.is_whole_due:
                self._mean_check.of_whole_batch(outcome, whole, score)
            gradients = self._gradients(outcome, whole)
        outcome = outcome._replace(metrics=dict(outcome.metrics or {}))
        return compat.tree_map_only(Tensor, Tensor.detach, outcome), gradients

    def _joined(
        self, parts: list[Tensor | None], places: list[slice], shape: tuple[int, ...], dtype: torch.dtype
    ) -> Tensor:
        """Each rank fills in its rows among zeros, so a sum joins shares of any sizes."""
        wide = torch.promote_types(dtype, torch.float32 if dtype.is_floating_point else torch.int64)
        whole = torch.zeros(shape, dtype=wide, device=self._world.device)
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


def _product(found: Embeddings, share: Share) -> Tensor:
    """Return the sum of each tensor times its wanted gradient. The gradient of that sum is the wanted one."""
    terms = [(each, gradient) for each, gradient in zip(found, share.gradients, strict=True) if each.requires_grad]
    # Every pass must reach every trained parameter, if only with zeros.
    terms += [(parameter, gradient if share.outcome else None) for parameter, gradient in share.direct]
    product = found[0].new_zeros((), dtype=torch.float32)
    for tensor, gradient in terms:
        product = product + (_widened(tensor) * (0 if gradient is None else gradient)).sum()
    return product


def _require_same(now: Embeddings, before: Embeddings) -> None:
    for new, old in zip(now, before, strict=True):
        new = new.detach().double()
        old = old.double()
        if new.shape != old.shape or (new.numel() and (new - old).abs().max() > _ROUNDING * old.abs().max()):
            raise UserError(
                "WholeBatch's embed gave other values when it was run again, so the gradient would be wrong. Draw only "
                "from torch's, NumPy's or Python's global generator, or raise train.micro_batch_size to a rank's share."
            )
