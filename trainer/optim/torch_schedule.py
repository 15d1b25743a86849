"""Runs a torch scheduler on a stand-in optimizer with plain numbers, since the real rates may be on the device."""

import functools
import inspect
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainer.errors import UserError, first_line, headline
from trainer.optim.optimizer import Group

_LENGTHS = ("total_steps", "T_max")
_TRIED_TURNS = 10_000


class _StandIn(torch.optim.Optimizer):
    def __init__(self, groups: list[Group]) -> None:
        # Schedulers cycle a momentum only if all groups have one.
        shared = {key: value for key, value in groups[0].items() if all(key in group for group in groups)}
        super().__init__([{**group, "params": [torch.zeros(())]} for group in groups], shared)

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        pass


class TorchSchedule:
    """Runs the torch scheduler that schedule._target_ names."""

    def __init__(self, make: Callable[..., Any], groups: list[Group], steps_per_turn: int, total_steps: int) -> None:
        self._stand_in = _StandIn(groups)
        self._steps_per_turn = steps_per_turn
        self._turns = 0
        self._first_lr = groups[0]["lr"] or 1.0
        given = getattr(make, "keywords", {})
        parameters = inspect.signature(make).parameters
        spanned = [name for name in _LENGTHS if name in parameters and not {name, "epochs"} & given.keys()]
        self._spanned = dict.fromkeys(spanned, -(-total_steps // steps_per_turn))
        try:
            # SequentialLR and ChainedScheduler are given their parts with _partial_.
            parts = (
                {"schedulers": [part(self._stand_in) for part in given["schedulers"]]} if "schedulers" in given else {}
            )
            self._scheduler = functools.partial(make, **self._spanned, **parts)(optimizer=self._stand_in)
        except (TypeError, ValueError) as error:
            raise UserError(f"cannot build the scheduler: {first_line(error)}. Check the schedule.* keys.") from None
        self._stand_in.step()
        self.needs_scores = isinstance(self._scheduler, ReduceLROnPlateau)

    def at(self, step: int) -> list[Group]:
        """Each group's values after `step` steps."""
        while self._turns < step // self._steps_per_turn and not self.needs_scores:
            self._turns += 1
            self._scheduler.step()
        return self._stand_in.param_groups

    def try_out(self, steps: int) -> None:
        """Refuse a scheduler that would fail in the course of the run. It is of no further use afterwards."""
        last_turn = (steps - 1) // self._steps_per_turn
        length = getattr(self._scheduler, "total_steps", math.inf)
        if last_turn > length:
            raise UserError(
                f"the scheduler ends after {length} of the run's {last_turn + 1} steps. Leave its length out."
            )
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.at(min(last_turn, _TRIED_TURNS) * self._steps_per_turn)
        except Exception as error:
            raise UserError(
                f"the scheduler fails in its step {self._turns} ({headline(error)}). Check the schedule.* keys."
            ) from None

    def take_over(self, old: "TorchSchedule") -> None:
        """Go on from a schedule with other groups. All but a plateau's get there by repeating their steps."""
        if self.needs_scores:
            mine = self._scheduler
            theirs = old._scheduler
            vars(mine).update(
                {key: vars(theirs)[key] for key in ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")}
            )
            factor = old._stand_in.param_groups[0]["lr"] / old._first_lr
            for group, least in zip(self._stand_in.param_groups, mine.min_lrs, strict=True):
                group["lr"] = max(group["lr"] * factor, least)
        self.at(old._turns * self._steps_per_turn)

    def judge(self, value: float, lower_is_better: bool) -> None:
        if self.needs_scores:
            if (self._scheduler.mode == "min") != lower_is_better:
                mode = "min" if lower_is_better else "max"
                raise UserError(f"the scheduler's mode contradicts train.monitor. Set ++schedule.mode={mode}.")
            self._scheduler.step(value)

    def state_dict(self) -> dict[str, Any]:
        kept = ("lr", "momentum", "betas")
        groups = [{key: group[key] for key in kept if key in group} for group in self._stand_in.param_groups]
        own = {"groups": groups, "turns": self._turns, "spanned": self._spanned}
        return {"scheduler": self._scheduler.state_dict(), **own}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved["spanned"] != self._spanned or len(saved["groups"]) != len(self._stand_in.param_groups):
            raise UserError(
                "the scheduler's state is for the run's old length and groups. Keep them, or choose another schedule."
            )
        self._scheduler.load_state_dict(saved["scheduler"])
        self._turns = saved["turns"]
        for group, values in zip(self._stand_in.param_groups, saved["groups"], strict=True):
            group.update(values)
