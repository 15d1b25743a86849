"""Storage that a URL names, reached through fsspec. A bucket has no rename, link or lock, so only whole files move."""

import posixpath
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer.errors import UserError, headline
from trainer.secrecy import masked
from trainer.storage.files import PARTIAL, open_large, replacing

_BLOCK_BYTES = 16 << 20
_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs", "http": "aiohttp"}
_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs")
_PACKAGES["https"] = _PACKAGES["http"]

Facts = dict[str, Any]  # what fsspec says of a file


class Remote:
    """The place that a URL names. `tick` is called for each block that has been moved."""

    def __init__(self, key: str, url: str, tick: Callable[[], None]) -> None:
        import fsspec

        protocol = url.partition("://")[0]
        # Their errors would quote the password, as part of a bucket's name.
        if protocol in _OBJECT_STORES and re.match(r"\w+://[^/:]*:.*@", url):
            raise UserError(f"{key} has a password in its URL. Give credentials in the store's environment variables.")
        try:
            # An instance or a listing that fsspec has kept would be stale, and does not survive a fork.
            self.files, self.root = fsspec.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False)
        except ImportError as error:
            remedy = f"Install it: pip install {_PACKAGES[protocol]}." if protocol in _PACKAGES else f"{error}."
            raise UserError(f"{key}={masked(url)} needs a package for {protocol}://. {remedy}") from None
        except ValueError as error:
            raise UserError(f"{key}={masked(url)} is not a URL that fsspec knows ({error}).") from None
        self._tick = tick

    def path(self, name: str) -> str:
        return posixpath.join(self.root, name)

    def path_in(self, url: str) -> str:
        """Return the path that another URL of the same store names."""
        import fsspec

        return str(fsspec.core.strip_protocol(url))

    def listing(self) -> dict[str, Facts]:
        """Return the files within the place, by their names from there."""
        prefix = self.root.rstrip("/") + "/"
        found = self.files.find(self.root, detail=True)
        names = {path.removeprefix(prefix): facts for path, facts in found.items() if path.startswith(prefix)}
        return {name: facts for name, facts in names.items() if name and not name.endswith("/")}

    def download(self, path: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        streaming = {"block_size": 0} if path.startswith(("http://", "https://")) else {}  # ranges may not be served
        with (
            replacing(target, durable=True) as aside,
            self.files.open(path, "rb", **streaming) as source,
            open_large(aside) as copy,
        ):
            self._copy(source, copy)

    def upload(self, source: str, name: str) -> None:
        """Readers see the old file or the new one, and never a part."""
        import fsspec

        path = self.path(name)
        if self.files.async_impl:  # an object store shows an object only once it is whole
            progress = fsspec.Callback(hooks={"tick": lambda *_, **__: self._tick()})
            self.files.put_file(source, path, callback=progress)
        else:
            self.files.makedirs(posixpath.dirname(path), exist_ok=True)
            with open(source, "rb") as original, self.files.open(path + PARTIAL, "wb") as copy:
                self._copy(original, copy)
            self.files.mv(path + PARTIAL, path)
        self._tick()

    def write(self, name: str, content: bytes) -> None:
        """Upload a few bytes, as a whole or not at all."""
        path = self.path(name)
        if self.files.async_impl:
            self.files.pipe_file(path, content)
        else:
            self.files.makedirs(posixpath.dirname(path), exist_ok=True)
            self.files.pipe_file(path + PARTIAL, content)
            self.files.mv(path + PARTIAL, path)

    def read(self, name: str) -> bytes | None:
        try:
            return bytes(self.files.cat_file(self.path(name)))
        except FileNotFoundError:
            return None

    def _copy(self, source: Any, target: Any) -> None:
        while block := source.read(_BLOCK_BYTES):
            target.write(block)
            self._tick()
        self._tick()


def place_within(folder: Path, name: str) -> Path:
    """Return where a remote file goes. A bucket allows any name, and none may lead out of the folder."""
    if ".." in name.split("/"):
        raise UserError(f"the remote file {name} has .. in its name. Rename it.")
    return folder / name.lstrip("/")


def reason_of(error: BaseException) -> str:
    return masked(headline(error))[:300]
