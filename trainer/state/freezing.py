"""The parameters that users' code has frozen or thawed in the course of a run, and the modes that it has set."""

from typing import Any

from torch import nn

from trainer.errors import UserError, some
from trainer.parallel.world import World

Flags = dict[str, dict[str, bool]]  # under requires_grad by parameter name, and under training by module name


class Freezing:
    """Notices changes to requires_grad and to modules' modes, and keeps them the same on all ranks."""

    def __init__(self, model: nn.Module, parameters: dict[str, nn.Parameter], world: World) -> None:
        self._model = model
        self._world = world
        self._owners: dict[str, dict[str, Any]] = {"requires_grad": parameters, "training": dict(model.named_modules())}
        self._changes: Flags = {flag: {} for flag in self._owners}
        self._parameters = list(parameters.values())
        self._agreed = {flag: self._read(flag) for flag in self._owners}

    def _read(self, flag: str) -> list[bool]:
        return [getattr(owner, flag) for owner in self._owners[flag].values()]

    def is_unsettled(self) -> bool:
        """Whether a requires_grad has changed on this rank. This is cheap enough for every step."""
        return [parameter.requires_grad for parameter in self._parameters] != self._agreed["requires_grad"]

    def settle(self, keep_saved: bool = False) -> Flags | None:
        """Make every rank's changes on all ranks, and return them if there are any. This is a collective.

        With `keep_saved`, what has been changed earlier in the run stays as it was saved.
        """
        if keep_saved:
            self._apply(self._changes)
        mine = {flag: self._differences(flag) for flag in self._owners}
        if self._world.all_agree(not any(mine.values())):
            return None
        parts = self._world.all_gather_object(mine)
        merged = {flag: {name: value for part in parts for name, value in part[flag].items()} for flag in mine}
        self.load_state_dict(merged)
        self._refuse_unsaved([name for name, trained in merged["requires_grad"].items() if trained])
        if not any(self._agreed["requires_grad"]):
            raise UserError("every parameter has been frozen, so none is left to train. To end a run, request_stop().")
        return merged

    def _differences(self, flag: str) -> dict[str, bool]:
        if (now := self._read(flag)) == self._agreed[flag]:
            return {}
        return {
            name: new for name, new, old in zip(self._owners[flag], now, self._agreed[flag], strict=True) if new != old
        }

    def _apply(self, flags: Flags) -> None:
        for flag, owners in self._owners.items():
            for name in flags[flag].keys() & owners.keys():
                setattr(owners[name], flag, flags[flag][name])

    def _refuse_unsaved(self, thawed: list[str]) -> None:
        saved = {id(value) for value in self._model.state_dict(keep_vars=True).values()}
        left_out = {parameter for parameter in self._model.parameters() if id(parameter) not in saved}
        if lost := [name for name in thawed if self._owners["requires_grad"][name] in left_out]:
            raise UserError(
                f"{some(lost, 3)} was thawed, but the model's state dict leaves it out, as it does the base of "
                "adapters. What it learned would be lost: leave it frozen, or train without model.lora_rank."
            )

    def refuse_new_parameters(self) -> None:
        known = set(self._parameters)
        if new := [name for name, p in self._model.named_parameters() if p.requires_grad and p not in known]:
            raise UserError(
                f"the model got the new parameter {some(new, 3)} after the run began, and no optimizer trains it. "
                "Make it in the model's constructor. A hook may freeze it until it is needed."
            )

    def changed(self) -> set[nn.Parameter]:
        return {p for name, p in self._owners["requires_grad"].items() if name in self._changes["requires_grad"]}

    def optimized(self) -> dict[str, nn.Parameter]:
        """Return the optimizer's parameters. As in a plain loop, one that is frozen for a while keeps its momentum."""
        named = self._owners["requires_grad"]
        changed = self._changes["requires_grad"]
        return {name: parameter for name, parameter in named.items() if parameter.requires_grad or name in changed}

    def state_dict(self) -> Flags | None:
        return {flag: dict(values) for flag, values in self._changes.items()} if any(self._changes.values()) else None

    def load_state_dict(self, saved: Flags) -> None:
        self._apply(saved)
        for flag in self._owners:
            self._changes[flag].update(saved[flag])
            self._agreed[flag] = self._read(flag)
