"""Scores a run's validation and test sets, and notices when the validation data has changed."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

from trainer.checkpoint.progress import Scores
from trainer.checkpoint.state import TrainState
from trainer.engine.data_parts import names_of
from trainer.engine.evaluator import Evaluator
from trainer.loader.base import Loader


@dataclass
class Validation:
    evaluator: Evaluator
    loaders: dict[str, Loader]
    state: TrainState
    _fingerprint: int = 0  # of the sets that were scored last

    def score(self, kind: str, give_up: Callable[[], bool]) -> Scores | None:
        """Score the weights and the EMA's on each set of `val` or `test`. Return None if a stop came first."""
        evaluator, state, scores = self.evaluator, self.state, {}
        if not (names := names_of(kind, self.loaders)):
            return {}
        evaluator.world.heartbeat.enter("evaluation")
        state.synchronize()
        for ema in (None, state.ema) if state.ema else (None,):
            self._fingerprint = 0
            with ema.applied() if ema else nullcontext():
                for name in names:
                    if not (metrics := evaluator.score(self.loaders[name], give_up=give_up)):
                        return None
                    scores[name.replace(kind, f"{kind}_averaged", 1) if ema else name] = metrics
                    self._fingerprint += evaluator.fingerprint
        return scores

    def notice_other_data(self, is_first: bool) -> None:
        progress, evaluator, names = self.state.progress, self.evaluator, names_of("val", self.loaders)
        size, known = progress.val_batch_size, progress.val_fingerprint
        is_in_doubt = size and size != evaluator.batch_size and known != self._fingerprint
        if is_in_doubt and known == sum(evaluator.fingerprint_at(self.loaders[name], size or 0) for name in names):
            progress.val_fingerprint = self._fingerprint
        progress.notice_other_data(self._fingerprint, first_of_job=is_first)
        progress.val_batch_size = evaluator.batch_size
