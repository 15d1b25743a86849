"""Work that one process does for all: downloads and caches."""

import hashlib
import http.client
import logging
import os
import socket
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

from trainer.errors import UserError
from trainer.protocols import report_progress
from trainer.storage.files import open_large, replacing

log = logging.getLogger(__name__)

_SILENCE_SECONDS = 20


def cache_folder(named: str | None) -> Path:
    return Path(named or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ddp-trainer")).expanduser()


@contextmanager
def cached_version(folder: Path, name: str, version: bytes) -> Iterator[Path]:
    """Yields the file of this version, for one process at a time to make it if it is not there.

    Nodes that share the folder may have different copies of the data, so each removes only its own older versions.
    """
    stem = f"{name}-{hashlib.sha256(version).hexdigest()[:16]}"
    host = hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]

    def find() -> Path | None:
        return next(folder.glob(f"{stem}-*.bin"), None)

    with nullcontext() if find() else exclusively(folder / stem):
        if (found := find()) is None:
            for stale in (
                folder / f"{name}.bin",
                *folder.glob(f"{name}-*-{host}.bin"),
                *folder.glob(f".{name}-*-{host}.bin.*"),
            ):
                stale.unlink(missing_ok=True)
        yield found or folder / f"{stem}-{host}.bin"


@contextmanager
def exclusively(path: Path) -> Iterator[None]:
    """One process at a time may make `path`. The others find it there when their turn comes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        yield


def download(url: str, path: Path, md5: str) -> None:
    try:
        with exclusively(path):
            if not path.exists():
                log.info("downloading %s", url, extra={"this_rank_only": True})
                with replacing(path, durable=True) as aside:
                    if _fetch(url, aside) != md5:
                        raise UserError(
                            f"the download of {url} has the wrong checksum. Try again, or set data.url to a mirror."
                        )
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UserError(
            f"{path.name} is not in data.root={path.parent}, and cannot be downloaded from {url} "
            f"({getattr(error, 'reason', error)}). Put the data there, or set data.root to where it is."
        ) from None


def _fetch(url: str, path: Path) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    with urllib.request.urlopen(url, timeout=_SILENCE_SECONDS) as response, open_large(path) as file:
        size = int(response.headers.get("Content-Length", 0)) or None
        with tqdm(total=size, unit="B", unit_scale=True, disable=None, leave=False) as bar:
            while block := response.read1(1 << 16):
                file.write(block)
                digest.update(block)
                bar.update(len(block))
                report_progress()
    return digest.hexdigest()
