"""Checks in the first step for gradients that are sparse, missing, or would be dropped."""

from torch import Tensor, nn

from trainer.errors import UserError, some


class FirstGradients:
    """Watches which parameters get a gradient in the first step's passes, and then removes its hooks."""

    def __init__(self, trained: dict[str, nn.Parameter], held: dict[str, nn.Parameter], allows_unused: bool) -> None:
        """`held` are the parameters that a task refers to, and that no optimizer has."""
        self._named = list(trained.items())
        self._held = held
        self._allows_unused = allows_unused
        self._reached: set[Tensor] = set()  # what has had a gradient in this pass
        watched = [*trained.values(), *held.values()]
        self._hooks = [parameter.register_post_accumulate_grad_hook(self._reached.add) for parameter in watched]

    def after_pass(self, last: bool) -> None:
        if not self._hooks:
            return
        if sparse := [name for name, p in self._named if p.grad is not None and p.grad.is_sparse]:
            raise UserError(f"{some(sparse)} has a sparse gradient. Make it an nn.Embedding, or set sparse=False.")
        if dropped := [name for name, parameter in self._held.items() if parameter in self._reached]:
            raise UserError(
                f"the task's {some(dropped, 3)} gets a gradient, but only a task that is an nn.Module has its "
                "parameters trained. Make it one, or freeze them with requires_grad_(False)."
            )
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
