"""Any torch optimizer. It knows nothing of the divisor and the skip flag, so they are applied for it."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trainer import compat
from trainer.config.schema import OptimizerConfig
from trainer.errors import UserError, first_line, headline, is_out_of_memory
from trainer.optim.optimizer import Group, Optimizer
from trainer.storage.torch_files import copy_out

_GROUPS = "(groups)"  # the state's key for what an optimizer keeps in its groups, such as Lamb's step


class CustomOptimizer(Optimizer):
    """Runs the torch optimizer that optimizer._target_ names."""

    graph_obstacle = "optimizer=custom makes the host wait to learn whether a step is skipped"

    def __init__(
        self,
        groups: list[Group],
        names: dict[nn.Parameter, str],
        config: OptimizerConfig,
        make: Callable[..., torch.optim.Optimizer],
        sparse: set[nn.Parameter],
    ) -> None:
        kind = getattr(make, "func", make)
        self._has_stepped = False
        self._sparse = sparse if kind is torch.optim.SparseAdam else set()

        def takes(parameter: nn.Parameter) -> bool:
            if kind is torch.optim.Muon:
                return parameter.ndim == 2
            return kind is not torch.optim.SparseAdam or parameter in sparse

        def part(taken: bool) -> list[Group]:
            cut = [{**group, "params": [p for p in group["params"] if takes(p) == taken]} for group in groups]
            return [group for group in cut if group["params"]]

        try:
            self._inner = [make(part(True), lr=config.lr)]
        except (TypeError, ValueError) as error:
            raise UserError(f"cannot build the optimizer: {first_line(error)}. Check the optimizer.* keys.") from None
        self._check(self._inner[0], groups)
        if rest := part(False):
            self._inner.append(torch.optim.AdamW(rest))
        super().__init__([group for inner in self._inner for group in inner.param_groups], names, config)

    @staticmethod
    def _check(inner: Any, groups: list[Group]) -> None:
        kind = type(inner).__name__
        if not isinstance(inner, torch.optim.Optimizer):
            raise UserError(f"optimizer._target_ gave a {kind}, not a torch optimizer.")
        closure = inspect.signature(inner.step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise UserError(
                f"{kind} takes several passes for one step, which the trainer does not offer. Choose another."
            )
        if callable(getattr(inner, "train", None)) and callable(getattr(inner, "eval", None)):
            raise UserError(
                f"{kind} has train() and eval(), as a schedule-free optimizer does: it trains other weights than it "
                "scores, which the trainer does not offer. Choose another; train.ema_decay averages the weights."
            )
        if "weight_decay" not in inner.defaults and any(group["weight_decay"] for group in groups):
            raise UserError(f"{kind} has no weight decay. Set optimizer.weight_decay=0.")

    def _write_lrs(self, lrs: list[float]) -> None:
        for group, lr in zip(self.groups, lrs, strict=True):
            group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], Tensor) else lr

    def step(self, divisor: Tensor, skip: Tensor) -> None:
        if skip:  # a sync
            return
        compat.divide_all([parameter.grad for parameter in self._names if parameter.grad is not None], divisor)
        for parameter in self._sparse:
            parameter.grad = None if parameter.grad is None else parameter.grad.to_sparse(1)
        for inner in self._inner:
            try:
                inner.step()
            except Exception as error:
                if self._has_stepped or is_out_of_memory(error) or "CUDA error" in str(error):
                    raise
                raise UserError(
                    f"{type(inner).__name__} cannot take a step with this model ({headline(error)}). Check the "
                    "optimizer.* keys, or choose another optimizer."
                ) from None
        self._has_stepped = True

    def state_dict(self) -> dict[str, dict[str, Any]]:
        names: dict[Any, Any] = self._names
        entries = (entry for inner in self._inner for entry in inner.state.items())
        state: dict[str, Any] = {
            names.get(key, key): value for key, value in entries if torch.is_tensor(value) or value
        }
        state[_GROUPS] = {
            names[group["params"][0]]: {key: value for key, value in group.items() if _is_learned(key, value, base)}
            for group, base in zip(self.groups, self.base, strict=True)
        }
        return compat.tree_map_only(Tensor, compat.in_plain_tensors, state)

    def load_state_dict(self, saved: dict[str, dict[str, Any]]) -> None:
        for inner in self._inner:
            for group in inner.param_groups:
                first = group["params"][0]
                on_device = bool(group.get("fused") or group.get("capturable"))
                names = {parameter: self._names[parameter] for parameter in group["params"]}
                learned: Any = next((saved[_GROUPS][name] for name in names.values() if name in saved[_GROUPS]), {})
                group.update(_beside(learned, first, on_device=True))
                for parameter, name in names.items():
                    own = saved.get(name, {}).items()
                    if state := {key: _beside(value, parameter, key != "step" or on_device) for key, value in own}:
                        inner.state[parameter] = state
        of_parameters = {_GROUPS, *self._names.values()}
        shared: Any = {k: v for k, v in saved.items() if k not in of_parameters and not isinstance(v, dict)}
        self._inner[0].state.update(copy.deepcopy(shared))


def require_elementwise(make: Callable[..., torch.optim.Optimizer], device: torch.device) -> None:
    """Refuse an optimizer that does not treat a matrix as it treats its rows apart, since a rank holds only some."""
    generator = torch.Generator().manual_seed(0)
    start, *gradients = (
        torch.randn(4, 128, 128, generator=generator).mul(torch.logspace(-2, 1, 128)[:, None]).to(device)
    )

    def stepped(rows: slice) -> Tensor:
        parameter = nn.Parameter(start[rows].clone())
        optimizer = make([parameter], lr=0.01)
        for gradient in gradients:
            parameter.grad = gradient[rows].clone()
            optimizer.step()
        state = [value for value in optimizer.state[parameter].values() if isinstance(value, Tensor) and value.ndim]
        if any(type(value) is not Tensor or value.shape != parameter.shape for value in state):
            raise ValueError("its state has no entry for each weight")
        return parameter.detach() - start[rows]

    try:
        whole = stepped(slice(None))
        apart = torch.cat([stepped(slice(48)), stepped(slice(48, None))])
        problem = None if torch.allclose(whole, apart, rtol=1e-3, atol=1e-7) else "its update needs whole matrices"
    except Exception as error:
        problem = first_line(error)
    if problem:
        name = getattr(getattr(make, "func", make), "__name__", "this optimizer")
        raise UserError(
            f"{name} cannot train a sharded model, of which a rank holds only some rows: {problem}. Choose one that "
            "treats each weight alone, such as AdamW, or set distributed.strategy=ddp."
        )


def _is_learned(key: str, value: Any, base: Group) -> bool:
    if key in ("params", "lr", "weight_decay", "momentum", "betas"):  # the config and the schedule set these
        return False
    return key not in base or isinstance(value, Tensor) or value != base[key]


def _beside(value: Any, parameter: Tensor, on_device: bool) -> Any:
    def move(tensor: Tensor) -> Tensor:
        like = parameter if tensor.shape == parameter.shape and on_device else tensor
        room = torch.empty_like(like, dtype=tensor.dtype, device=parameter.device if on_device else "cpu")
        return copy_out(tensor, room)

    return compat.from_plain_tensors(compat.tree_map_only(Tensor, move, value))
