"""A safe place for a command's output."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer.config.job import Job
from trainer.config.schema import SPLITS
from trainer.errors import UserError, some, suggest
from trainer.storage.files import read_json, replacing


def check_output(job: Job, default_name: str | None, extensions: tuple[str, ...]) -> Path:
    """Refuse an output that cannot be written or would overwrite an input or a log. Call this before long work."""
    config = job.config
    folder = job.folder
    if not config.output and not default_name:
        raise UserError(f"command={config.command} needs output=FILE, ending in {', '.join(extensions)}.")
    base = folder.path if folder and job.saved else Path.cwd()
    path = Path(os.path.abspath(os.path.expanduser(config.output))) if config.output else base / str(default_name)
    if path.suffix.lower() not in extensions:
        raise UserError(f"output={path} has no known extension. {suggest(path.suffix, extensions)}")
    precious = [
        config.weights,
        config.input,
        *(value for value in map(config.data.get, SPLITS) if isinstance(value, str)),
        *((folder.summary, folder.metrics, folder.failure) if folder else ()),
    ]
    if any(other and os.path.realpath(other) == os.path.realpath(path) for other in precious):
        raise UserError(f"output={path} would overwrite an input or the run's record. Name another file.")
    with writing(path):
        if path.is_dir():
            raise UserError(f"output={path} is a folder. Name a file.")
        tempfile.TemporaryFile(dir=next(parent for parent in path.parents if parent.exists())).close()
    return path


def optional_output(job: Job, extensions: tuple[str, ...]) -> Path | None:
    return check_output(job, None, extensions) if job.config.output else None


def write_output(path: Path | None, text: str) -> None:
    if path:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as aside:
                aside.write_text(text, encoding="utf-8")


def check_output_folder(job: Job, mark: str) -> Path:
    """Check a folder that will be replaced. It must be new, empty, or hold only the export that `mark` lists."""
    if not job.config.output:
        raise UserError("command=export needs output=FOLDER/.")
    path = Path(os.path.realpath(os.path.expanduser(job.config.output)))
    if path == Path(os.path.realpath(str(job.config.model.get("name")))):
        raise UserError(f"output={path} is model.name, which the run began from. Name another folder.")
    with writing(path):
        ours = {mark, *read_json(path / mark).get("files", ())}
        if others := sorted(set(os.listdir(path) if path.exists() else ()) - ours):
            raise UserError(f"output={path} holds other files ({some(others, 3)}). Name a new or empty folder.")
        tempfile.TemporaryFile(dir=next(parent for parent in path.parents if parent.exists())).close()
    return path


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write output={path}: {error.strerror}. Name a place that you can write to.") from None
