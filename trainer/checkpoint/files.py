"""Checkpoint files. A thread writes each under a temporary name, syncs and renames it. Reading verifies it."""

import logging
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.checkpoint.staging_buffer import StagingBuffer
from trainer.errors import Diverged, UserError, first_line, some
from trainer.storage.files import open_large, replacing
from trainer.storage.run_folder import RunFolder
from trainer.storage.torch_files import DamagedFile, is_checkpoint, load_safely, read_torch_file
from trainer.threads import start_work

log = logging.getLogger(__name__)


def peek(path: Path) -> dict[str, Any]:
    """Read a checkpoint's progress without reading tensors or verifying. Return an empty dict if that fails."""
    try:
        return dict(load_safely(path, mmap=True)["progress"])
    except Exception:
        return {}


def kept_checkpoints(folder: RunFolder) -> list[Path]:
    """List the run's checkpoints, the highest step first."""
    steps = {path: int(path.stem[5:]) for path in folder.step_files()}
    named = [folder.checkpoints / name for name in ("last.pt", "best.pt")]
    steps.update({path: peek(path).get("step", -1) for path in named if path.exists()})
    return sorted(steps, key=lambda path: -steps[path])


def newest_checkpoint(folder: RunFolder, verify: bool = True) -> tuple[Path, dict[str, Any]] | None:
    """Return the newest undamaged checkpoint and its content. This changes nothing on disk."""
    candidates = kept_checkpoints(folder)
    for path in (path for path in candidates if path not in folder.damaged):
        try:
            content = read_torch_file(path, verify=verify)
            if not is_checkpoint(content) or "progress" not in content:
                raise DamagedFile(f"{path} is not a training checkpoint.")
            return path, content
        except DamagedFile as error:
            folder.damaged.add(path)
            log.warning("%s Trying the checkpoint before it.", error)
    if candidates:
        raise UserError(
            f"every checkpoint in {folder.checkpoints} is damaged. Restore one from a backup, or start a new run.dir."
        )
    return None


def settle_on(folder: RunFolder, path: Path, progress: dict[str, Any]) -> None:
    """Make the step files, last.pt and best.pt agree with the checkpoint to resume from, wherever the last job died."""
    step = progress["step"]
    best_step = progress["best_step"]
    for other in folder.step_files():
        if int(other.stem[5:]) >= step and other != path:
            other.replace(other.with_suffix(".damaged"))
    _keep_former_best(folder, progress.get("former_best_step"))
    best = path if best_step in (None, step) else folder.checkpoints / f"step-{best_step}.pt"
    for source, name in ((path, f"step-{step}.pt"), (path, "last.pt"), (best, "best.pt")):
        if source.exists() and source.name != name:
            _alias(source, folder.checkpoints / name)
    folder.damaged.clear()
    _remove_unused_shards(folder)


def _remove_unused_shards(folder: RunFolder) -> None:
    """Remove the shards that no index names: those of pruned checkpoints, and of saves that were never finished."""
    if not (unused := set(folder.checkpoints.glob("shards-*"))):
        return
    for path in (*folder.checkpoints.glob("*.pt"), *folder.checkpoints.glob("*.damaged")):
        try:
            unused.discard(path.with_name(load_safely(path, mmap=True)["shards"]["folder"]))
        except OSError:
            return  # it may be whole, and only unreadable for now
        except Exception:
            continue  # it has no shards, or is too damaged to name them
    for shards in unused:
        shutil.rmtree(shards, ignore_errors=True)


def _keep_former_best(folder: RunFolder, step: int | None) -> None:
    best = folder.checkpoints / "best.pt"
    kept = folder.checkpoints / f"best-step-{step}.pt"
    if step is not None and not kept.exists() and peek(best).get("step") == step:
        _alias(best, kept)


def _alias(source: Path, target: Path) -> None:
    with replacing(target, durable=True) as aside:
        try:
            os.link(source, aside)
        except OSError:
            with open(source, "rb") as original, open_large(aside) as copy:
                shutil.copyfileobj(original, copy)


def _non_finite(tree: Any, prefix: str = "") -> list[str]:
    if isinstance(tree, dict):
        return [name for key, value in tree.items() for name in _non_finite(value, f"{prefix}{key}/")]
    if isinstance(tree, Tensor) and tree.is_complex():
        return _non_finite(torch.view_as_real(tree), prefix)
    if isinstance(tree, Tensor) and tree.is_floating_point() and tree.numel():
        return [] if all(extreme.isfinite() for extreme in tree.aminmax()) else [prefix[:-1]]
    return []


class CheckpointWriter:
    """Writes a run's checkpoints in the background, and deletes those that are too old."""

    def __init__(
        self,
        folder: RunFolder,
        keep: int,
        model_state: dict[str, Any],
        flag: Callable[[str], AbstractContextManager[None]],
        task_state: dict[str, Any] | None = None,
    ) -> None:
        self._folder = folder
        self._keep = keep
        self._flag = flag
        # An attention mask holds infinity by design.
        self._exempt = {f"{part}/{name}" for name in _non_finite(model_state) for part in ("model", "averaged")}
        self._exempt |= set(_non_finite({"task": task_state}))
        self._copy = StagingBuffer()
        self._thread: threading.Thread | None = None
        self.error: BaseException | None = None

    def prepare(self, content: dict[str, Any]) -> None:
        """Prepare the staging buffer in the background, so that the first save is as short as any other."""
        self.wait()
        self._copy.allocate(content)
        self._thread = start_work(self._copy.touch)

    def start(self, content: dict[str, Any], is_best: bool, former_best_step: int | None = None) -> None:
        self.wait()
        copy = self._copy.take(content)
        self._thread = start_work(lambda: self._write(copy, is_best, former_best_step))

    def join(self) -> None:
        if self._thread:
            self._thread.join()

    def wait(self) -> None:
        self.join()
        if self.error:
            raise self.error

    def abandon(self) -> None:
        """End the writing when the job ends, whether or not it has failed."""
        self.join()

    def _write(self, content: dict[str, Any], is_best: bool, former_best_step: int | None) -> None:
        path = self._folder.checkpoints / f"step-{content['step']}.pt"
        with self._noting_errors(path):
            trained = {part: content.get(part) for part in ("model", "averaged", "optimizer", "task")}
            self._refuse_non_finite(trained, content["step"])
            if is_best:
                _keep_former_best(self._folder, former_best_step)
            self._store(content, path, is_best)

    def _refuse_non_finite(self, tensors: dict[str, Any], step: int) -> None:
        if faulty := [name for name in _non_finite(tensors) if name not in self._exempt]:
            raise Diverged(f"step {step} was not saved, as it has NaN or infinity in {some(faulty)}")

    @contextmanager
    def _noting_errors(self, path: Path) -> Iterator[None]:
        with self._flag("saving"):
            try:
                yield
            except (OSError, RuntimeError) as error:
                cause = error if isinstance(error, OSError) else error.__context__
                reason = cause.strerror if isinstance(cause, OSError) else first_line(error)
                self.error = UserError(
                    f"cannot write {path}: {reason}. The earlier checkpoints are intact. Free some space or lower "
                    f"checkpoint.keep, then continue with run.dir={self._folder.path}."
                )
            except Exception as error:
                self.error = error

    def _store(self, content: dict[str, Any], path: Path, is_best: bool) -> None:
        # Through a Python file, a full disk raises an OSError that says so.
        with replacing(path, durable=True) as aside, open_large(aside) as file:
            torch.save(content, file)
        _alias(path, path.with_name("last.pt"))
        if is_best:
            _alias(path, path.with_name("best.pt"))
        for old in self._folder.step_files()[self._keep :]:
            old.unlink(missing_ok=True)
        _remove_unused_shards(self._folder)
