"""Gradients that training cannot go on with, found in the first step and named."""

from torch import Tensor, nn

from trainer.errors import UserError, some


class FirstGradients:
    def __init__(self, model: nn.Module, allows_unused: bool) -> None:
        self._named = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
        self._allows_unused = allows_unused
        self._reached: set[Tensor] = set()  # what has had a gradient in this pass
        self._hooks = [parameter.register_post_accumulate_grad_hook(self._reached.add) for _, parameter in self._named]

    def after_pass(self, last: bool) -> None:
        if not self._hooks:
            return
        if sparse := [name for name, p in self._named if p.grad is not None and p.grad.is_sparse]:
            raise UserError(f"{some(sparse)} has a sparse gradient, which fused optimizers refuse. Set sparse=False.")
        self._refuse([name for name, parameter in self._named if parameter not in self._reached])
        self._reached.clear()
        while last and self._hooks:
            self._hooks.pop().remove()

    def refuse_missing(self) -> None:
        self._refuse([name for name, parameter in self._named if parameter.grad is None])

    def _refuse(self, unused: list[str]) -> None:
        if unused and not self._allows_unused:
            raise UserError(
                f"these parameters got no gradient: {some(unused, 8)}. If the model skips them on purpose, set "
                "distributed.find_unused_parameters=true; if it never uses them, list them in optimizer.freeze."
            )
