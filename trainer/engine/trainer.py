"""Start a run, or continue the one that run.dir holds."""

import dataclasses
import logging
import math
import time
from pathlib import Path

from trainer import given
from trainer.checkpoint.files import newest_checkpoint, settle_on
from trainer.checkpoint.resume import review_monitor, review_restart
from trainer.checkpoint.saver import Saver
from trainer.config.job import Job
from trainer.config.schema import flatten, is_hub_model
from trainer.engine.announcements import introduce, summarize
from trainer.engine.loop import Loop
from trainer.engine.metrics_logger import MetricsLogger
from trainer.engine.preparing import Training, prepare
from trainer.errors import UserError
from trainer.report.profiler import StepProfiler
from trainer.report.recorder import Recorder, RunDescription
from trainer.report.trackers import Trackers, require_trackers
from trainer.runtime.fault_replay import replay_command
from trainer.runtime.session import Session
from trainer.runtime.stop_request import StopRequest
from trainer.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

_ALWAYS_COMPARED = (
    "seed",
    "optimizer.name",
    "optimizer.lr",
    "schedule.name",
    "train.batch_size",
    "train.epochs",
)


def train(job: Job, session: Session) -> str:
    """Returns the run's status."""
    world, folder = session.world, job.folder
    assert folder
    world.heartbeat.enter("start-up", 0)
    session.watch.configure(
        **dataclasses.asdict(job.config.watch),
        run_dir=str(folder.path),
        owns_run=False,
        replay=replay_command(session.rendezvous.launch, folder),
    )
    world.on_first(lambda: require_trackers(job.config.log.to))
    world.on_first(folder.lock)
    session.watch.configure(locked=True)
    try:
        training = _open_run(job, session, folder)
    except BaseException:
        folder.unlock()
        session.watch.configure(locked=False)
        raise
    session.watch.configure(owns_run=True)
    session.logs.write_to(folder.logs)
    status = _run_loop(job, session, folder, training)
    return status


def _open_run(job: Job, session: Session, folder: RunFolder) -> Training:
    """Nothing in the folder changes until the config, the data and the checkpoint have been found to fit."""
    found = session.world.on_first(lambda: newest_checkpoint(folder))
    if not found:
        session.world.on_first(lambda: review_restart(folder))
    training = prepare(job, session, found[1] if found else None)
    progress = training.state.progress
    progress.load_state_dict(session.world.on_first(lambda: review_monitor(job.config, folder, progress).state_dict()))
    session.world.on_first(lambda: _begin(job, folder, found[0] if found else None, training))
    return training


def _begin(job: Job, folder: RunFolder, checkpoint: Path | None, training: Training) -> None:
    try:
        folder.begin(job.config_text)
        given.store(folder.path)
        if is_hub_model(job.config.model):
            training.state.model.hub.keep(folder.path)  # type: ignore[union-attr,operator]
        if checkpoint:
            settle_on(folder, checkpoint, training.state.progress.state_dict())
        elif folder.metrics.exists() and folder.metrics.stat().st_size:
            folder.metrics.rename(folder.logs / f"metrics-{len(list(folder.logs.glob('metrics-*'))) + 1}.jsonl")
    except OSError as error:
        raise UserError(
            f"cannot write to run.dir={folder.path}: {error.strerror}. Free space, or name another."
        ) from None


def _run_loop(job: Job, session: Session, folder: RunFolder, training: Training) -> str:
    config, world, state, sampler, progress = (
        job.config,
        session.world,
        training.state,
        training.sampler,
        training.state.progress,
    )
    last_step = config.train.total_steps(sampler.steps_per_epoch)
    last_step = min(last_step, config.train.max_steps or last_step)
    introduce(job, training, world.size, folder, last_step)
    recorder, started = Recorder(), time.monotonic()
    if world.rank == 0:
        flat = flatten(job.tree)
        # In a sweep only what varies, or the metrics' columns would be pushed off the screen.
        named = job.swept or [*_ALWAYS_COMPARED, *job.overrides]
        keys = [key if key in flat else f"choices.{key}" for key in named]
        compared = {key.removeprefix("choices."): flat[key] for key in keys if key in flat and key != "run.dir"}
        description = RunDescription(
            job.config_text,
            compared,
            state.facts["info"]["preprocessing"],
            progress.step,
            last_step,
            sampler.steps_per_epoch,
            "test" in training.loaders,
        )
        standing = {"step": progress.step, "epoch": progress.step // sampler.steps_per_epoch, **progress.scores}
        recorder.open(
            folder, description, status="running", world_size=world.size, settled=state.facts["settled"], **standing
        )
    profiler = StepProfiler(config.log.profile_steps, folder.path / "profile" / f"rank-{world.rank}.json")
    logger = MetricsLogger(state, recorder, profiler, config.log, last_step, world)
    saver = Saver(state, folder, config.checkpoint, world, logger.flush)
    training.device_half.observe_batch = recorder.inputs
    training.hooks.recorder, training.hooks.metrics = recorder, logger.latest
    trackers = Trackers(config.log.to if world.rank == 0 else [], folder, job.tree)
    status = "failed"
    with StopRequest(config.train.max_minutes, world.heartbeat, session.embedded_since) as request:
        restart_after = session.restart_after.get(str(folder.path), math.inf)

        def wants_stop() -> bool:
            return request() or restart_after < progress.step < last_step

        try:
            status = Loop(
                state,
                sampler,
                training.loaders,
                training.step,
                training.evaluator,
                saver,
                logger,
                training.hooks,
                wants_stop,
                config,
                world,
            ).run()
        except Exception:
            log.info("failed in step %d", progress.step + 1, exc_info=True, extra={"file_only": True})
            raise
        finally:
            saver.writer.join()
            logger.close(status=status, seconds=time.monotonic() - started, graph=training.graphed.summary())
            recorder.close()
            trackers.finish(world.heartbeat.tick)
            session.stop_signal = request.signal_number
    if status == "interrupted" and progress.step > restart_after and world.all_agree(not request()):
        session.wants_restart = True
        log.info("step %d has passed this time, so the job restarts without CUDA_LAUNCH_BLOCKING", restart_after)
    if world.rank == 0:
        summarize(folder, ended_early=status == "finished" and progress.step < last_step)
    return status
