"""Start a run, or continue the one that run.dir holds."""

import dataclasses
import logging
import shlex
import time
from pathlib import Path
from typing import Any

from torch import nn
from tqdm import tqdm

from trainer.api.preparing import Training, prepare
from trainer.api.session import Session
from trainer.config import flatten
from trainer.engine.journal import Journal
from trainer.engine.loop import Loop
from trainer.engine.saving import Saver
from trainer.engine.stopping import StopRequest
from trainer.errors import UserError
from trainer.feed.plan import ceil_div
from trainer.job import Job
from trainer.report.console import format_metrics
from trainer.report.profiling import StepProfiler
from trainer.report.recorder import Recorder, RunDescription
from trainer.storage.checkpoints import newest_checkpoint, settle_on
from trainer.storage.files import read_json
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
    world.beacon.enter("start-up", 0)
    session.watch.configure(**dataclasses.asdict(job.config.watch), run_dir=str(folder.path), owns_run=False)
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
    session.cleanup.close()
    return status


def _open_run(job: Job, session: Session, folder: RunFolder) -> Training:
    """Nothing in the folder changes until the config, the data and the checkpoint have been found to fit."""
    found = session.world.on_first(lambda: newest_checkpoint(folder))
    prepared = prepare(job, session, found[1] if found else None)
    session.world.on_first(lambda: _begin(job, folder, found))
    return prepared


def _begin(job: Job, folder: RunFolder, found: tuple[Path, dict[str, Any]] | None) -> None:
    try:
        folder.begin(job.config_text)
        if found:
            settle_on(folder, *found)
    except OSError as error:
        raise UserError(
            f"cannot write to run.dir={folder.path}: {error.strerror}. Free space, or name another."
        ) from None


def _run_loop(job: Job, session: Session, folder: RunFolder, training: Training) -> str:
    config, world, state, plan, progress = (
        job.config,
        session.world,
        training.state,
        training.plan,
        training.state.progress,
    )
    last_step = plan.steps_per_epoch * config.train.epochs
    last_step = min(last_step, config.train.max_steps or last_step)
    _introduce(training, world.size, folder, last_step)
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
            plan.steps_per_epoch,
            "test" in training.feeds,
        )
        standing = {"step": progress.step, "epoch": progress.step // plan.steps_per_epoch, **progress.scores}
        recorder.open(folder, description, status="running", world_size=world.size, **standing)
    profiler = StepProfiler(config.log.profile_steps, folder.path / "profile" / f"rank-{world.rank}.json")
    journal = Journal(state, recorder, profiler, config.log, last_step, world)
    saver = Saver(state, folder, config.checkpoint, world, recorder.flush)
    training.device_half.observe_batch = recorder.inputs
    status = "failed"
    with StopRequest(config.train.max_minutes, world.beacon) as wants_stop:
        try:
            status = Loop(
                state,
                plan,
                training.feeds,
                training.step,
                training.evaluator,
                saver,
                journal,
                wants_stop,
                config,
                world,
            ).run()
        except Exception:
            log.info("failed in step %d", progress.step + 1, exc_info=True, extra={"file_only": True})
            raise
        finally:
            saver.writer.join()
            journal.close(status=status, seconds=time.monotonic() - started, graph=training.graphed.summary())
            recorder.close()
            session.stop_signal = wants_stop.signal_number
    if world.rank == 0:
        _summarize(folder, ended_early=status == "finished" and progress.step < last_step)
    return status


def _introduce(training: Training, ranks: int, folder: RunFolder, last_step: int) -> None:
    state, plan, precision = training.state, training.plan, training.evaluator.precision
    step = state.progress.step
    slots = ceil_div(plan.batch_size, plan.slot_size)
    parameters = sum(parameter.numel() for parameter in state.model.parameters())
    log.info("run folder: %s", folder.path)
    log.info(
        f"{parameters:,} parameters, {plan.size:,} training samples, {plan.steps_per_epoch:,} steps an epoch; "
        f"batch {plan.batch_size} in {slots} micro-batch{'es' * (slots > 1)}, {precision}"
    )
    if slots < ranks:
        log.warning(
            "only %d of %d ranks get samples. Raise train.batch_size or lower train.micro_batch_size.",
            slots,
            ranks,
        )
    smallest = min(len(slot.samples) for slot in plan.slots(plan.steps_per_epoch - 1))
    if smallest == 1 and any(type(module) is nn.BatchNorm1d for module in state.model.modules()):
        log.warning(
            "each epoch ends in a micro-batch of one sample, which BatchNorm1d refuses. Set train.drop_last=true."
        )
    if step >= last_step:
        log.info("the run has taken its %d steps; raise train.epochs or train.max_steps to extend it", step)
    elif step:
        log.info("continuing from step %d", step)


def _summarize(folder: RunFolder, ended_early: bool) -> None:
    summary = read_json(folder.summary)
    if not summary:
        return
    speed, best = summary["samples_per_second"], summary.get("best", {})
    lines = [
        f"{summary['status']} at step {summary['step']} after {tqdm.format_interval(summary.get('seconds', 0))}"
        + (f", {speed:,.0f} samples/s" if speed else "")
        + (", stopped early by train.patience" if ended_early else "")
    ]
    splits = ("val", "val_averaged", "test", "test_averaged")
    lines += [f"  {name}: {format_metrics(summary[name])}" for name in splits if summary.get(name)]
    if best.get("value") is not None:
        lines.append(f"  best.pt: step {best['step']}, with the {best['of']}, {best['value']:.5g}")
    if summary.get("skipped_steps"):
        lines.append(f"  skipped steps: {summary['skipped_steps']}")
    if summary["status"] == "interrupted":
        lines.append(f"  to continue: {shlex.quote(f'run.dir={folder.path}')}")
    lines.append(f"  tensorboard --logdir {shlex.quote(str(folder.tensorboard))}")
    log.info("%s", "\n".join(lines))
