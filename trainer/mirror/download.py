"""Fills a run's folder from its mirror."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from trainer.mirror.contents import CONFIG, LAST, SUMMARY, is_checkpoint, is_side_file, read_index
from trainer.storage.files import PARTIAL, replacing
from trainer.storage.remote import Remote, place_within
from trainer.storage.run_folder import RunFolder

_DOWNLOADS_AT_ONCE = 8
_TRIES = 3


def download_run(remote: Remote, folder: RunFolder) -> list[str]:
    """Return the names of the files. A job that trains elsewhere may delete shards meanwhile, so this tries again."""
    for _ in range(_TRIES - 1):
        try:
            return _download(remote, folder)
        except OSError:
            continue
    return _download(remote, folder)


def _download(remote: Remote, folder: RunFolder) -> list[str]:
    present = remote.listing()
    names = [name for name in present if is_side_file(name) or name == SUMMARY]
    folder.checkpoints.mkdir(exist_ok=True)
    for some in ([CONFIG], names):
        _download_all(remote, folder, some)
    for name in sorted(filter(is_checkpoint, present)):  # last.pt comes last
        names += _download_checkpoint(remote, folder, name, names)
    # A run's state is told by its step files, and a mirror has only the named ones.
    for name in (LAST, "checkpoints/best.pt"):
        if name in names:
            path = folder.path / name
            _link(path, path.with_name(f"step-{read_index(path).step}.pt"))
    return [CONFIG, *names]


def _download_checkpoint(remote: Remote, folder: RunFolder, name: str, done: list[str]) -> list[str]:
    """The index takes its name once its shards are there."""
    path = folder.path / name
    waiting = path.with_name(f".{path.name}{PARTIAL}")
    remote.download(remote.path(name), waiting)
    shards = []
    if shard_folder := read_index(waiting).shards:
        shards = [other for other in remote.listing() if other.startswith(f"checkpoints/{shard_folder}/")]
        if not shards:
            raise FileNotFoundError(f"{shard_folder} is missing")
        _download_all(remote, folder, [shard for shard in shards if shard not in done])
    os.replace(waiting, path)
    return [*shards, name]


def _download_all(remote: Remote, folder: RunFolder, names: list[str]) -> None:
    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        list(pool.map(lambda name: remote.download(remote.path(name), place_within(folder.path, name)), names))


def _link(source: Path, target: Path) -> None:
    with replacing(target) as aside:
        try:
            os.link(source, aside)
        except OSError:
            shutil.copyfile(source, aside)
