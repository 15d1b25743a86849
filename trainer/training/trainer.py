"""The Trainer: it sets a run up, and then takes its steps.

Every branch of the loop depends only on values that all ranks share. A rank that went its own way would leave the
others waiting in a collective.
"""

import itertools
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Literal

from trainer.assembly.frozen import FrozenGuard
from trainer.checkpoint.saver import Saver
from trainer.checkpoint.weights import Weights, read_on_all_ranks
from trainer.config.job import Job
from trainer.errors import Diverged, RewardFailed
from trainer.loader.base import Loaded, Loader
from trainer.loader.sampler import BatchSampler
from trainer.report.recorder import Recorder
from trainer.report.trackers import Trackers
from trainer.runtime.session import Session
from trainer.runtime.stop_request import StopRequest
from trainer.state.progress import Progress
from trainer.step.memory_guard import PassTooLarge
from trainer.step.observer import StepObserver
from trainer.step.rollouts import RolloutAbandoned
from trainer.step.types import PendingStep, Step, StepResult
from trainer.storage.run_folder import RunFolder
from trainer.training import run_start
from trainer.training.banner import introduce, summarize
from trainer.training.faults import StepFaults
from trainer.training.hooks import Moment
from trainer.training.metrics_logger import MetricsLogger
from trainer.training.mirroring import Mirroring
from trainer.training.resume import Resumption
from trainer.training.setup import assemble, build_state, build_validator, plan_batches, preview_of, step_builder

log = logging.getLogger(__name__)


Status = Literal["finished", "interrupted", "failed"]


def train(job: Job, session: Session, fetch_base: Callable[[Job], None] | None = None) -> Status:
    """Start a run, or continue the one that run.dir holds. Return its status.

    Rank 0 calls `fetch_base` once the folder is locked.
    """
    assert job.folder
    with Mirroring(job, session) as mirroring:
        with run_start.claiming(job, job.folder, session):
            mirroring.claim()
            if fetch_base:
                session.world.on_first(partial(fetch_base, job))
            trainer = set_up(job, job.folder, session)
        return trainer.run(job.folder, mirroring)


def set_up(job: Job, folder: RunFolder, session: Session, observer: StepObserver | None = None) -> "Trainer":
    """The checkpoint is let go on return. Its file would otherwise stay mapped, and keep its room on the disk."""
    world = session.world
    pickles = job.given.pickles() if world.rank == 0 else {}
    resumed = read_on_all_ranks(partial(run_start.read_resume_point, folder), world, folder)
    trainer = Trainer(job, session, resumed, observer)
    if trainer.progress.step >= trainer.plan.last_step and not trainer.parts.scores_are_stale:
        # The run is over, so what it has stored of the caller's objects stays as it is.
        pickles = {name: content for name, content in pickles.items() if not (folder.path / name).exists()}
    checkpoint_file = resumed.files[0] if resumed else None
    begin = partial(run_start.begin, job, trainer.config, trainer.state, checkpoint=checkpoint_file, files=pickles)
    trainer.progress.load_state_dict(world.on_first(begin))
    return trainer


class Trainer:
    """One rank's part of a training run. The constructor builds all that the run needs, and `run` trains.

    Building changes nothing in the run's folder, so a job that is refused leaves no trace.
    """

    saver: Saver  # only `run` has one, as the doctor builds a Trainer that has no folder

    def __init__(
        self, job: Job, session: Session, resumed: Weights | None = None, observer: StepObserver | None = None
    ) -> None:
        self.job = job
        self.session = session
        self.world = session.world
        self.recorder = Recorder()

        resumption = Resumption.review(job, session, resumed)  # refuses a job that may not continue this run
        self.parts = assemble(job, session, resumption)  # the data, the model and the task, on the device
        self.plan = plan_batches(self.parts, job, session, resumption)  # the samples of each step and pass
        self.config = self.plan.config  # the job's, with each `auto` settled
        self.builder = step_builder(
            self.parts, self.plan, self.recorder, self.world, gives_up=self._gives_up_rollout, observer=observer
        )
        session.cleanup.callback(self.builder.close)
        self.state, self.hooks = build_state(self.builder, self.parts, job, resumption, self.recorder)
        self.frozen_guard = FrozenGuard(self.parts.task.frozen, self.world)
        self.step: Step = self.builder.step(self.state)
        self.validator = build_validator(self.parts, self.state, job, self.config)
        self.preview = None if resumption.step else preview_of(self.parts, self.config)
        self.logger = MetricsLogger(job, self.parts, self.state, self.recorder, self.plan.last_step)
        self.faults = StepFaults(job, self.state, self.plan, self.loaders["train"])
        self.state.load_state_dict(resumption.checkpoint)

        self._pending: deque[PendingStep] = deque()  # launched steps whose results have not been read
        self._wants_stop: Callable[[], bool] = lambda: False
        self._is_step_new = True  # `self.step` has not been called since it was built
        self._has_stepped = False
        self._has_validated = False
        self._is_stopping = False
        self._is_save_wanted = False
        self._is_ended_by_hook = False
        self._has_announced_trained = False

    @property
    def progress(self) -> Progress:
        return self.state.progress

    @property
    def sampler(self) -> BatchSampler:
        return self.builder.inputs.sampler

    @property
    def loaders(self) -> dict[str, Loader]:
        return self.parts.loaders

    def run(self, folder: RunFolder, mirroring: Mirroring) -> Status:
        """Train to the end or to an agreed stop, with the run's logs open."""
        config = self.config
        world = self.world
        introduce(self.job, self.state, self.sampler, self.parts.precision, self.plan.last_step)
        if self.plan.limits.tokens:
            log.info("%s", self.plan.limits.describe())
        started = time.monotonic()
        self.logger.open(folder, self.hooks.metrics)
        if self.preview:
            self.recorder.text(1, "train/inputs", self.preview)
        self.saver = Saver(self.state, folder, config.checkpoint, self.logger.flush)
        trackers = Trackers(config.log.to if world.rank == 0 else [], folder, self.job.tree)
        # After a GPU fault the job runs slowly, to find the line at fault, but only until that step has passed.
        restart_after = self.session.restart_after.get(str(folder.path), math.inf)
        status: Status = "failed"
        with self._listening() as request:
            self._wants_stop = lambda: (
                request() or mirroring.is_lost() or restart_after < self.progress.step < self.plan.last_step
            )
            mirroring.follow()
            try:
                with self._saving_if_a_reward_fails():
                    status = self._loop(folder)
            except Exception:
                log.info("failed in step %d", self.progress.step + 1, exc_info=True, extra={"file_only": True})
                raise
            finally:
                self.saver.writer.abandon()
                self.logger.close(status, time.monotonic() - started, self.step.graphed.summary())
                trackers.finish(world.heartbeat.tick)
                if status == "failed":
                    mirroring.salvage()
            mirroring.finish()
        if status == "interrupted" and self.progress.step > restart_after and world.all_agree(not request()):
            self.session.wants_restart = True
            log.info("step %d has passed this time, so the job restarts without CUDA_LAUNCH_BLOCKING", restart_after)
        self.session.is_unfinished |= status == "interrupted"
        if world.rank == 0:
            summarize(folder, config, ended_early=status == "finished" and self.progress.step < self.plan.last_step)
        return status

    def rehearse(self, last_step: int) -> Iterator[StepResult]:
        """Take the steps up to this one as `run` would, but with no log, no validation and no checkpoint."""
        self._start_hooks()
        batches = self._batches()
        while self.progress.step < last_step:
            try:
                with self.world.slow_start():
                    pending = self.step(self.progress.step, batches)
                    result = pending.result()
            except PassTooLarge as error:
                self._shrink_passes(error)
                batches = self._batches()
                continue
            self.progress.step += 1
            self.hooks.metrics["train/lr"] = pending.lr
            if not result.skipped:
                self.hooks.metrics["train/loss"] = result.loss_sum / result.weight
            yield result
            self._after_step()
            self._follow_freezing()
            if self._is_at_boundary() and self.progress.step < last_step:
                batches = self._batches()

    def cut_by(self, sampler: BatchSampler) -> None:
        """From now on, take each step in the micro-batches of this sampler. All ranks must call it."""
        self.builder.use_sampler(sampler)
        self._rebuild_step()

    @contextmanager
    def _listening(self) -> Iterator[StopRequest]:
        session = self.session
        with StopRequest(self.config.train.max_minutes, self.world.heartbeat, session.embedded_since) as request:
            try:
                yield request
            finally:
                session.stop_signal = request.signal_number

    @contextmanager
    def _saving_if_a_reward_fails(self) -> Iterator[None]:
        try:
            yield
        except RewardFailed:
            # A stream has already given the step's prompts, so a checkpoint would skip them.
            is_between_steps = self.state.stream is None or self._is_at_boundary()
            if self._has_stepped and is_between_steps and self.saver.saved_step != self.progress.step:
                self._read_results()
                self.saver.save()
            self.saver.wait()
            self.world.heartbeat.enter("reward")  # for the verdict
            raise

    def _loop(self, folder: RunFolder) -> Status:
        self._catch_up(folder)
        batches = self._batches()
        while not self._is_stopping and not self._is_done():
            started = time.perf_counter()
            samples = self.sampler.span(self.progress.step)[1]
            try:
                self._advance(batches)
            except PassTooLarge as error:
                self._shrink_passes(error)
                batches = self._batches()
                continue
            except RolloutAbandoned:
                self._stop_between_steps()
                continue
            is_save_due = self._is_save_wanted or self.saver.is_due(self.progress.step)
            pauses = self._is_stopping or is_save_due or self._is_at_boundary()
            if pauses:
                self._read_results()
            self.logger.count_step(samples, time.perf_counter() - started)
            if pauses:
                self._validate_and_save()
                if self._is_at_boundary():
                    batches = self._batches()
        self.saver.wait()
        if self._is_done() and self.progress.scored_step == self.progress.step and self._score_test(folder):
            return "finished"
        return "interrupted"

    def _gives_up_rollout(self) -> bool:
        """A stream has already given the step's prompts, so a checkpoint would skip them."""
        return self._has_stepped and self.state.stream is None and self._wants_stop()

    def _stop_between_steps(self) -> None:
        self._is_stopping = True
        self._read_results()
        if self.saver.saved_step != self.progress.step:
            self._validate_and_save()

    def _catch_up(self, folder: RunFolder) -> None:
        """Do what comes before this job's first step, and what the last job was stopped before doing."""
        progress = self.progress
        is_rescored = self.parts.scores_are_stale and bool(progress.scores)
        if is_rescored:
            self.validator.score_best_again(folder)
        self._start_hooks()
        if is_rescored and progress.scored_step == progress.step:
            self._validate(is_first=True, counts=False)
            self.saver.save()
        if self._is_at_boundary() and progress.scored_step < progress.step:  # it was stopped while scoring
            self._validate_and_save()

    def _start_hooks(self) -> None:
        self._call_hooks("on_start")
        if self.parts.thawing.thaw(self.progress.step, self.sampler.steps_per_epoch, self.state.freezing.changed()):
            self._follow_freezing()

    def _batches(self) -> Iterator[Loaded]:
        """Read this rank's training batches, but only up to the next validation, which needs the same workers."""
        first = self.progress.step
        periods = filter(None, (self.sampler.steps_per_epoch, self.config.train.validate_every_steps))
        boundaries = [first + period - first % period for period in periods]
        steps = range(first, min(self.plan.last_step, *boundaries))
        dealt = (self.sampler.micro_batches(step, self.world.rank, self.world.size) for step in steps)
        return self.loaders["train"].read(itertools.chain.from_iterable(dealt))

    def _advance(self, batches: Iterator[Loaded]) -> None:
        """Take one step, and let the hooks act on it."""
        is_new = self._is_step_new
        if is_new:
            self._take_checked_step(batches)
        else:
            self._take_step(batches)
        self._after_step()
        if is_new:
            self.frozen_guard.refuse_changes()

    def _after_step(self) -> None:
        if self.parts.thawing.thaw(self.progress.step, self.sampler.steps_per_epoch):
            self._follow_freezing()
        self._call_hooks("after_step")

    def _take_step(self, batches: Iterator[Loaded]) -> None:
        # A request to stop or to save travels with the gradients, so all ranks learn of it after the same step.
        # A hook's wish to stop, or a parameter that a task has unfrozen, is settled in the pause for that save.
        wants_save = self.saver.is_overdue() or self.hooks.wants_stop or self.state.freezing.is_unsettled()
        self._pending.append(self.step(self.progress.step, batches, self._wants_stop(), wants_save))
        self.progress.step += 1
        # On a GPU the newest results are left for later, so that the host can launch the next step meanwhile.
        self._read_results(leave=self.world.steps_ahead)

    def _take_checked_step(self, batches: Iterator[Loaded]) -> None:
        """A step's first call may compile for minutes, and is where a fault in the set-up shows."""
        with self.world.slow_start():
            self._take_step(batches)
            self._read_results()
            self.state.strategy.check_replicas(self.state.trained)
        self._is_step_new = False
        if not self._has_stepped:
            self._has_stepped = True
            self.state.freezing.refuse_new_parameters()
            self.saver.prepare()

    def _read_results(self, leave: int = 0) -> None:
        """Wait for all launched steps but the newest `leave`, and act on their results."""
        while len(self._pending) > leave:
            pending = self._pending.popleft()
            self.world.heartbeat.enter("reduce")
            result = pending.result()
            self._is_stopping |= result.stop
            self._is_save_wanted |= result.save
            try:
                self.faults.count(pending.number, result)
            except Diverged:
                self.saver.wait()  # the checkpoint that is being written may be the last good one
                raise
            self.logger.record_step(pending, result, self.sampler.span(pending.number - 1)[1])

    def _is_done(self) -> bool:
        patience = self.config.train.patience
        is_out_of_patience = bool(patience and self.progress.stale_epochs >= patience)
        return self.progress.step >= self.plan.last_step or self._is_ended_by_hook or is_out_of_patience

    def _is_at_boundary(self) -> bool:
        """Whether a validation is due."""
        ends_epoch = self.progress.step % self.sampler.steps_per_epoch == 0
        return ends_epoch or self._counts_for_patience() or self._is_done()

    def _counts_for_patience(self) -> bool:
        period = self.config.train.validate_every_steps or self.sampler.steps_per_epoch
        return self.progress.step % period == 0

    def _validate_and_save(self) -> None:
        self._is_save_wanted = False
        self._is_ended_by_hook = self.hooks.agree_to_stop()
        self._follow_freezing()
        is_saved = False
        if self._is_at_boundary() and not self._is_stopping:
            is_first = not self._has_validated
            self._has_validated = True
            # A bug in evaluation shows the first time, and must not cost the training before it.
            is_saved = is_first and len(self.loaders) > 1
            if is_saved:
                self.saver.save()
            self._validate(is_first, self._counts_for_patience())
        self.saver.save(same_weights=is_saved and not self.hooks.act_at("after_validation"))
        self.state.freezing.refuse_new_parameters()
        self.frozen_guard.refuse_changes()

    def _validate(self, is_first: bool, counts: bool) -> None:
        """With `counts`, the score also counts for train.patience and for a schedule that waits for plateaus."""
        progress = self.progress
        scores = self.validator.score_val(self._wants_stop)
        if scores is None:
            self._is_stopping = True
            return
        progress.scores = scores
        progress.scored_step = progress.step
        if scores:
            self.validator.notice_other_data(is_first)
            value = progress.judge(self.config, counts)
            if self.state.scheduler and counts:
                self.state.scheduler.judge(value, str(progress.monitored).startswith("lowest"))
        self.logger.record_validation(self.validator.evaluator.sample_text())
        self._call_hooks("after_validation")
        self._is_ended_by_hook = self.hooks.agree_to_stop()
        self.step.graphed.review()

    def _score_test(self, folder: RunFolder) -> bool:
        """Return False if a stop came first."""
        scores = self.validator.score_test(folder, self._wants_stop)
        self.logger.record_scores(scores or {})
        return scores is not None

    def _call_hooks(self, moment: Moment) -> None:
        if not self.hooks.act_at(moment):
            return
        self.hooks.call(moment)
        if moment == "on_start":  # in a continued run, it must not undo what a later step has done
            self.state.attributes.restore()
        self._follow_freezing(keep_saved=moment == "on_start")

    def _follow_freezing(self, keep_saved: bool = False) -> None:
        """Bring the step in line with what users' code has frozen or unfrozen on any rank."""
        changes = self.state.freezing.settle(keep_saved)
        if changes and changes["requires_grad"]:
            self._read_results()
            self._rebuild_step()
            size = sum(parameter.numel() for parameter in self.parts.trained().values())
            message = f"from step {self.progress.step + 1} on, {size:,} parameters are trained"
            log.info(message, extra={"file_only": self._has_announced_trained})  # a hook may do this in every step
            self._has_announced_trained = True
        elif changes:
            self.step.graphed.review()

    def _shrink_passes(self, error: PassTooLarge) -> None:
        """Go on in smaller passes after one has run out of memory. The step has changed no weight."""
        self._read_results()
        limits = self.plan.limits
        limits.shrink(error.tokens)
        self.cut_by(limits.sampler(self.loaders["train"].split, self.config))
        self.world.release_memory()
        self.logger.record_settled()
        text = "%s. Nothing is lost: step %d is taken again, and from now on %s"
        log.warning(text, error.message, self.progress.step + 1, limits.describe())

    def _rebuild_step(self) -> None:
        self.step = self.builder.rebuild(self.state, self.step)
        self._is_step_new = True
