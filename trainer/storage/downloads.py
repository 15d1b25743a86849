"""Downloads, and the lock under which one process makes a file for all."""

import base64
import hashlib
import http.client
import logging
import re
import urllib.parse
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
    lock = path.with_name(f".{path.name}.lock")
    with FileLock(lock):
        yield
        with suppress(OSError):  # whoever comes now finds `path`, and needs no lock
            lock.unlink()


def _request(url: str) -> urllib.request.Request:
    """Move a user and a password from the URL into a header, where no message shows them and no redirect gets them."""
    parts = urllib.parse.urlsplit(url)
    credentials, _, host = parts.netloc.rpartition("@")
    request = urllib.request.Request(parts._replace(netloc=host).geturl())
    if credentials:
        encoded = base64.b64encode(urllib.parse.unquote_to_bytes(credentials)).decode()
        request.add_unredirected_header("Authorization", f"Basic {encoded}")
    return request


def download(url: str, path: Path, md5: str) -> None:
    shown = re.sub(r"(?<=//).*@|\?.*", "", url)
    try:
        with exclusively(path):
            if not path.exists():
                log.info("downloading %s", shown, extra={"this_rank_only": True})
                with replacing(path, durable=True) as aside:
                    if _fetch(url, aside) != md5:
                        raise UserError(
                            f"the download of {shown} has the wrong checksum. Try again, or set data.url to a mirror."
                        )
    except (ValueError, http.client.InvalidURL):  # their texts quote the URL
        raise UserError(f"cannot download {shown}. Check data.url, and percent-encode a password in it.") from None
    except (OSError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise UserError(
            f"{path.name} is not in data.root={path.parent}, and cannot be downloaded from {shown} "
            f"({getattr(reason, 'strerror', None) or reason}). Put the data there, or set data.root to where it is."
        ) from None


def _fetch(url: str, path: Path) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    with urllib.request.urlopen(_request(url), timeout=_SILENCE_SECONDS) as response, open_large(path) as file:
        size = int(response.headers.get("Content-Length", 0)) or None
        with tqdm(total=size, unit="B", unit_scale=True, disable=None, leave=False) as bar:
            while block := response.read1(1 << 16):
                file.write(block)
                digest.update(block)
                bar.update(len(block))
                report_progress()
    return digest.hexdigest()
