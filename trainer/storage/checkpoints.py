"""Checkpoints: written aside in the background, synced and renamed; verified before they are trusted."""

import logging
import os
import pickle
import shutil
import threading
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.errors import Diverged, UserError, first_line, some
from trainer.storage.files import open_large, replacing
from trainer.storage.host_copy import HostCopy
from trainer.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

FORMAT = 1


class DamagedFile(UserError):
    pass


def read_torch_file(path: Path) -> Any:
    """Tensors and plain values only: nothing in the file is run."""
    try:
        # torch.save stores a CRC-32 with every record, which torch.load never checks.
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if record := archive.testzip():
                    raise ValueError(f"the checksum of {record} is wrong")
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (PermissionError, FileNotFoundError, IsADirectoryError) as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    except MemoryError:
        raise
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise UserError(
                f"{path} holds Python objects, and loading those could run code. Save model.state_dict() instead."
            ) from None
        reason = "torch cannot parse it" if isinstance(error, pickle.UnpicklingError) else first_line(error)
        raise DamagedFile(f"{path} is damaged or not a weights file ({reason.split('. ')[0]}).") from None
    if is_checkpoint(content) and content["format"] > FORMAT:
        raise UserError(
            f"{path} has checkpoint format {content['format']}, and this ddp-trainer reads up to format {FORMAT}. "
            "Upgrade ddp-trainer."
        )
    return content


def is_checkpoint(content: Any) -> bool:
    return isinstance(content, dict) and isinstance(content.get("format"), int) and "model" in content


def newest_checkpoint(folder: RunFolder) -> tuple[Path, dict[str, Any]] | None:
    """The newest that is whole. Changes nothing on disk."""
    named = [folder.checkpoints / name for name in ("last.pt", "best.pt")]
    candidates = [*folder.step_files(), *filter(Path.exists, named)]
    for path in candidates:
        try:
            content = read_torch_file(path)
            if not is_checkpoint(content) or "progress" not in content:
                raise DamagedFile(f"{path} is not a training checkpoint.")
            return path, content
        except DamagedFile as error:
            log.warning("%s Trying the checkpoint before it.", error)
    if candidates:
        raise UserError(
            f"every checkpoint in {folder.checkpoints} is damaged. Restore one from a backup, "
            "or remove that folder to start the run over."
        )
    return None


def settle_on(folder: RunFolder, path: Path, content: dict[str, Any]) -> None:
    """Make the folder agree with the checkpoint that the run goes on from, whenever the last job died."""
    for newer in folder.step_files():
        if newer == path:
            break
        newer.replace(newer.with_suffix(".damaged"))
    best_step = content["progress"]["best_step"]
    best = path if best_step in (None, content["step"]) else folder.checkpoints / f"step-{best_step}.pt"
    for source, name in ((path, "last.pt"), (best, "best.pt")):
        if source.exists() and source.name != name:
            _alias(source, folder.checkpoints / name)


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
    if isinstance(tree, Tensor) and tree.is_floating_point() and tree.numel():
        return [] if all(extreme.isfinite() for extreme in tree.aminmax()) else [prefix[:-1]]
    return []


class CheckpointWriter:
    def __init__(
        self,
        folder: RunFolder,
        keep: int,
        model_state: dict[str, Any],
        flag: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        self._folder, self._keep, self._flag = folder, keep, flag
        # An attention mask holds infinity by design.
        self._exempt = {f"{part}/{name}" for name in _non_finite(model_state) for part in ("model", "averaged")}
        self._copy = HostCopy()
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def prepare(self, content: dict[str, Any]) -> None:
        """Ready the copy's memory in the background, so that the first save is as short as any other."""
        self.wait()
        self._copy.allocate(content)
        self._thread = threading.Thread(target=self._copy.touch)
        self._thread.start()

    def start(self, content: dict[str, Any], is_best: bool) -> None:
        self.wait()
        self._thread = threading.Thread(target=self._write, args=(self._copy.take(content), is_best))
        self._thread.start()

    def has_failed(self) -> bool:
        return self._error is not None

    def join(self) -> None:
        if self._thread:
            self._thread.join()

    def wait(self) -> None:
        self.join()
        if self._error:
            raise self._error

    def _write(self, content: dict[str, Any], is_best: bool) -> None:
        path = self._folder.checkpoints / f"step-{content['step']}.pt"
        with self._flag("saving"):
            try:
                trained = {part: content[part] for part in ("model", "averaged", "optimizer")}
                if faulty := [name for name in _non_finite(trained) if name not in self._exempt]:
                    raise Diverged(f"step {content['step']} was not saved, as it has NaN or infinity in {some(faulty)}")
                self._store(content, path, is_best)
            except (OSError, RuntimeError) as error:
                cause = error if isinstance(error, OSError) else error.__context__
                reason = cause.strerror if isinstance(cause, OSError) else first_line(error)
                self._error = UserError(
                    f"cannot write {path}: {reason}. The earlier checkpoints are whole. Free some space or lower "
                    f"checkpoint.keep, then continue with run.dir={self._folder.path}."
                )
            except Exception as error:
                self._error = error

    def _store(self, content: dict[str, Any], path: Path, is_best: bool) -> None:
        # Through a Python file, a full disk raises an OSError that says so.
        with replacing(path, durable=True) as aside, open_large(aside) as file:
            torch.save(content, file)
        for name in ("last.pt", "best.pt") if is_best else ("last.pt",):
            _alias(path, path.with_name(name))
        for old in self._folder.step_files()[self._keep :]:
            old.unlink(missing_ok=True)
