"""Downloads, and the lock under which one process makes a file for all."""

import hashlib
import http.client
import logging
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

from trainer.errors import UserError
from trainer.protocols import report_progress
from trainer.storage.files import open_large, replacing

log = logging.getLogger(__name__)

_SILENCE_SECONDS = 20


@contextmanager
def exclusively(path: Path) -> Iterator[None]:
    """Let one process at a time make `path`. The others wait, and then find it there."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(lock := path.with_name(f".{path.name}.lock")):
        yield
        with suppress(OSError):  # whoever comes now finds `path`, and needs no lock
            lock.unlink()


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
