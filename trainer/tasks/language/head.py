"""Runs a language model with its head on the scored tokens only.

The model's own forward still runs, so all that comes before the head is its own. What it does after the head is
measured at the start, by passing known logits through it.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.compat import forward_replaced
from trainer.compat.peft import bare_model
from trainer.compat.transformers import config_of, has_extra_loss
from trainer.interfaces.task import Setup
from trainer.protocols import IGNORED_LABEL
from trainer.tasks.language.log_probabilities import Scored, Transform, log_probabilities
from trainer.tasks.language.packing import TokenBatch, trial_batch

log = logging.getLogger(__name__)

_TINY = 2.0**-12  # a logit that shows the scale
_HUGE = 2.0**40  # and one that shows the cap
_TRIAL = [[1, 2, 3, 4, 5]]


class LazyLogits(NamedTuple):
    """The logits of the scored tokens, which `project` works out for any rows of `hidden`."""

    hidden: Tensor
    project: Callable[[Tensor], Tensor]


class Head(NamedTuple):
    """What a trial has shown of a model's output layer, so that the task can compute its logits in parts."""

    size: int  # of the vocabulary
    transform: Transform

    def at(self, temperature: float) -> "Head":
        return Head(self.size, self.transform.at(temperature))

    def score(self, model: Any, rows: TokenBatch, with_terms: bool = False) -> tuple[Scored, Any]:
        """Score each token. If asked, also return the terms that the model adds to its mean loss."""
        head = bare_model(model).get_output_embeddings()
        scoring = functools.partial(log_probabilities, head, head.forward, *self, targets=rows.targets)
        return self._in_place_of_head(model, rows, scoring, with_terms)

    def apply(self, model: Any, rows: TokenBatch, use: Callable[[LazyLogits], Tensor], with_terms: bool) -> Any:
        """Like `score`, but return what `use` makes of the logits."""
        forward = bare_model(model).get_output_embeddings().forward

        def project(hidden: Tensor) -> Tensor:
            return self.transform(forward(hidden))

        return self._in_place_of_head(model, rows, lambda hidden: use(LazyLogits(hidden, project)), with_terms)

    def for_later(self, model: Any, rows: TokenBatch, copies_weights: bool) -> LazyLogits:
        """Return a frozen model's logits. A sharded one has its head's weights only for a moment, unless copied."""
        head = bare_model(model).get_output_embeddings()
        weights: dict[str, Tensor] = {}

        def keep(hidden: Tensor) -> Tensor:
            weights.update({name: each.clone() if copies_weights else each for name, each in head.named_parameters()})
            return hidden

        def project(hidden: Tensor) -> Tensor:
            return self.transform(functional.linear(hidden, weights["weight"], weights.get("bias")))

        if type(head).forward is not nn.Linear.forward:
            return LazyLogits(self.apply(model, rows, lambda lazy: lazy.project(lazy.hidden), False)[0], Tensor.float)
        return LazyLogits(self._in_place_of_head(model, rows, keep, with_terms=False)[0], project)

    def _in_place_of_head(self, model: Any, rows: TokenBatch, work: Callable[[Tensor], Any], with_terms: bool) -> Any:
        scoring = functools.partial(_on_scored_tokens, work, rows)
        blank = rows.slots.new_zeros((1, 2, self.size), dtype=torch.float32)
        # Given no token to score, a model's loss consists of its other terms alone.
        labels = {"labels": rows.slots.new_full((1, 2), IGNORED_LABEL), "num_items_in_batch": 1} if with_terms else {}
        output, (found,) = _run(model, rows, scoring, blank, **labels)
        return found, output.loss if with_terms else None


@torch.compiler.disable
def _on_scored_tokens(work: Callable[[Tensor], Any], rows: TokenBatch, hidden: Tensor) -> Any:
    return work(hidden.flatten(0, 1).index_select(0, rows.places))


def _run(
    model: Any, rows: TokenBatch, forward: Callable[..., Any], logits: Tensor, **more: Any
) -> tuple[Any, list[Any]]:
    """Run the model with `forward` as its head's, and hand it `logits`. Return its output, and what `forward` gave."""
    head = bare_model(model).get_output_embeddings()
    found: list[Any] = []
    # A hook takes the result, because that must first pass the hooks by which a sharded head gathers its weight.
    with forward_replaced(head, forward), head.register_forward_hook(functools.partial(_exchange, found, logits)):
        return rows.run(model, **more), found


@torch.compiler.disable
def _exchange(found: list[Any], logits: Tensor, _module: nn.Module, _inputs: Any, output: Any) -> Tensor:
    found.append(output)
    return logits


def measure_head(model: Any, setup: Setup) -> Head | None:
    """Return None if the model's loss cannot be had from its head alone."""
    bare = bare_model(model)
    if config_of(bare) is None or bare.get_output_embeddings() is None:
        return None
    rows = trial_batch(_TRIAL, None, setup.device)
    head = _fitted(model, rows)
    is_usable = setup.agree(head is not None)
    if is_usable and head and has_extra_loss(model):
        is_usable = setup.agree(_adds_up(model, head, rows))
    if is_usable:
        return head
    log.info("this model's loss needs the logits of all tokens, which takes more memory")
    return None


def _fitted(model: Any, rows: TokenBatch) -> Head | None:
    module = bare_model(model).get_output_embeddings()
    size = len(getattr(getattr(module, "original_module", module), "weight", ()))  # peft's wrapper would merge its rows
    ramp = torch.linspace(-40, 40, max(size, 2), device=rows.slots.device)
    ramp[:2] = torch.tensor([_TINY, _HUGE])
    output, found = _run(model, rows, lambda hidden: hidden, ramp[None, None].clone())
    if [each.shape[:-1] for each in found] != [rows.labels.shape] or output.logits.shape != (1, 1, size):
        return None
    given = output.logits[0, 0].float()
    scale = float(given[0]) / _TINY
    top = float(given[1])
    transform = Transform(scale, top if top < scale * _HUGE / 2 else None)
    return Head(size, transform) if torch.allclose(transform(ramp), given, rtol=1e-5, atol=1e-6) else None


def _adds_up(model: Any, head: Head, rows: TokenBatch) -> bool:
    if getattr(bare_model(model).config.get_text_config(), "z_loss_coefficient", 0):  # it is a function of the logits
        return False
    found, terms = head.score(model, rows, with_terms=True)
    own_loss = rows.run(model, labels=rows.labels).loss.float()
    return bool(torch.isclose(terms - found.log_probabilities.mean(), own_loss, rtol=2e-3))
