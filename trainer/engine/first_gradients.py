"""Checks in the first step for a loss that is a mean, and for gradients that are sparse or missing."""

import logging

from torch import Tensor, nn

from trainer import compat
from trainer.checkpoint.progress import Progress
from trainer.errors import UserError, some
from trainer.protocols import Outcome

log = logging.getLogger(__name__)


class FirstGradients:
    def __init__(self, trained: dict[str, nn.Parameter], allows_unused: bool, progress: Progress) -> None:
        self._progress, self._has_seen_loss = progress, False
        self._named = list(trained.items())
        self._allows_unused = allows_unused
        self._reached: set[Tensor] = set()  # what has had a gradient in this pass
        self._hooks = [parameter.register_post_accumulate_grad_hook(self._reached.add) for _, parameter in self._named]

    def before_backward(self, outcome: Outcome) -> None:
        """Check that the loss is a sum and not a mean. The autograd graph shows that without a second call."""
        if self._has_seen_loss:
            return
        self._has_seen_loss, count = True, float(outcome.weight if outcome.weight is not None else 0)
        evidence = compat.mean_taken_last(outcome.loss, count) if count > 1 else None
        text = (
            f'the task\'s loss is a mean, and must be the sum over its {count:g} items. Write reduction="sum", '
            "or return trainer.protocols.Outcome.of_mean(loss, count)."
        )
        if evidence == "certain" and not self._progress.step:
            raise UserError(text)
        if evidence:
            log.warning("it seems that %s", text)

    def after_pass(self, last: bool) -> None:
        if not self._hooks:
            return
        if sparse := [name for name, p in self._named if p.grad is not None and p.grad.is_sparse]:
            raise UserError(f"{some(sparse)} has a sparse gradient. Make it an nn.Embedding, or set sparse=False.")
        self._refuse([name for name, parameter in self._named if parameter not in self._reached])
        self._reached.clear()
        if last:
            self.close()

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def refuse_missing(self) -> None:
        self._refuse([name for name, parameter in self._named if parameter.grad is None])

    def _refuse(self, unused: list[str]) -> None:
        if unused and not self._allows_unused:
            raise UserError(
                f"these parameters got no gradient: {some(unused, 8)}. If the model skips them on purpose, set "
                "distributed.find_unused_parameters=true; if it never uses them, list them in optimizer.freeze. "
                "Within torch.utils.checkpoint, pass use_reentrant=False."
            )
