"""Scores a run's validation and test sets, and notices when the validation data has changed."""

from collections.abc import Callable
from dataclasses import dataclass

from trainer.assembly.data import names_of
from trainer.inference.evaluator import Evaluator, never
from trainer.loader.base import Loader
from trainer.state.progress import Scores, tags_of
from trainer.state.train_state import TrainState
from trainer.storage.run_folder import RunFolder
from trainer.training.best_weights import best_weights


@dataclass
class Validator:
    """Scores a run in training: its validation sets as it goes, and its test sets at the end."""

    evaluator: Evaluator
    loaders: dict[str, Loader]
    state: TrainState
    _fingerprint: int = 0  # of the sets that were scored last

    def score_val(self, give_up: Callable[[], bool]) -> Scores | None:
        """Score the weights and the EMA's on each validation set. Return None if a stop came first."""
        return self._with_averaged("val", self._score("val", give_up), give_up)

    def score_test(self, folder: RunFolder, give_up: Callable[[], bool]) -> Scores | None:
        """Score what the run hands out: best.pt as `test`, and weights=averaged as `test_averaged`."""
        if not names_of("test", self.loaders):
            return {}
        with best_weights(self.state, folder):
            scores = self._score("test", give_up)
        return self._with_averaged("test", scores, give_up)

    def score_best_again(self, folder: RunFolder) -> None:
        """Put the score that best.pt gets from today's model and task in the place of its record."""
        progress = self.state.progress
        if progress.best_step == progress.step:
            progress.best = progress.best_of_epochs = None
        elif progress.best is not None and progress.monitored:
            with best_weights(self.state, folder):
                tags = tags_of(self._score("val", never) or {})
            tag = progress.monitored.partition(" ")[2].replace("val_averaged", "val")
            progress.best = progress.best_of_epochs = tags.get(tag)

    def _with_averaged(self, kind: str, scores: Scores | None, give_up: Callable[[], bool]) -> Scores | None:
        if not scores or not self.state.ema:
            return scores
        with self.state.ema.applied():
            averaged = self._score(kind, give_up)
        if averaged is None:
            return None
        return scores | {name.replace(kind, f"{kind}_averaged", 1): each for name, each in averaged.items()}

    def _score(self, kind: str, give_up: Callable[[], bool]) -> Scores | None:
        evaluator = self.evaluator
        scores = {}
        if not (names := names_of(kind, self.loaders)):
            return {}
        evaluator.world.heartbeat.enter("evaluation")
        self.state.synchronize()
        evaluator.stand_at(self.state.progress.step, self.state.steps_per_epoch)
        self._fingerprint = 0
        for name in names:
            if not (metrics := evaluator.score(self.loaders[name], give_up=give_up)):
                return None
            scores[name] = metrics
            self._fingerprint += evaluator.fingerprint
        return scores

    def notice_other_data(self, is_first: bool) -> None:
        progress = self.state.progress
        evaluator = self.evaluator
        names = names_of("val", self.loaders)
        size = progress.val_batch_size
        known = progress.val_fingerprint
        is_in_doubt = size and size != evaluator.batch_size and known != self._fingerprint
        if is_in_doubt and known == sum(evaluator.fingerprint_at(self.loaders[name], size or 0) for name in names):
            progress.val_fingerprint = self._fingerprint
        progress.notice_other_data(self._fingerprint, first_of_job=is_first)
        progress.val_batch_size = evaluator.batch_size
