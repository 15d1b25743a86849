"""Data and weights that a URL names. Each node keeps one copy in its cache, and fetches again only what has changed."""

import hashlib
import logging
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

from braceexpand import braceexpand
from filelock import FileLock

from trainer.errors import OutOfReach, UserError
from trainer.protocols import report_progress
from trainer.secrecy import masked
from trainer.storage.arrays import CacheDir, cache_folder
from trainer.storage.files import read_json, write_json
from trainer.storage.remote import Facts, Remote, place_within, reason_of

log = logging.getLogger(__name__)

_DOWNLOADS_AT_ONCE = 8
_VERSION_FACTS = ("size", "ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "Last-Modified")


def fetched(key: str, url: str, cache_dir: CacheDir = None) -> list[Path]:
    """Return the copies of what the URL names: a file, a folder, or the files that a pattern matches."""
    try:
        names = list(braceexpand(url, escape=False))
    except ValueError:
        raise UserError(f"{key}={url} has a brace that is not closed. Write it as {{000..099}}.") from None
    Remote(key, names[0], report_progress)  # refuses a URL that no package reads, before the cache gets a folder
    try:
        copies = _Copies(key, url, cache_dir)
        with FileLock(copies.folder / "lock"):
            return copies.of(names)
    except OSError as error:
        raise UserError(f"cannot keep {key}={url} in the cache: {error.strerror}. Set data.cache_dir.") from None


class _Copies:
    """The files that have come from one bucket or host. They lie as they do there, so a file keeps its neighbours."""

    def __init__(self, key: str, url: str, cache_dir: CacheDir) -> None:
        self._key = key
        self._url = url
        parts = urlsplit(masked(url))
        origin = hashlib.sha256(repr((parts.scheme, parts.netloc, parts.query)).encode()).hexdigest()[:16]
        self.folder = cache_folder(cache_dir) / "fetched" / origin
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # only this user may have the bucket's key
        self._record = self.folder / "record.json"

    def of(self, urls: list[str]) -> list[Path]:
        record = {"versions": {}, "results": {}, **read_json(self._record)}
        asked = masked(self._url)
        earlier = [Path(path) for path in record["results"].get(asked, [])]
        try:
            remote = Remote(self._key, urls[0], report_progress)
            results, files = self._list(remote, urls)
        except UserError:
            raise
        except Exception as error:  # each file system has errors of its own
            if not (earlier and all(path.exists() for path in earlier)):
                raise self._unreachable(error) from None
            log.warning("cannot reach %s (%s), so the copy that was fetched before is used", asked, reason_of(error))
            return earlier
        record["results"].pop(asked, None)  # half of an update is no copy to fall back on
        try:
            self._update(remote, files, record["versions"])
            for folder in filter(Path.is_dir, results):
                _remove_others(folder, set(map(self._place, files)))
            record["results"][asked] = list(map(str, results))
        finally:
            write_json(self._record, record)
        return results

    def _list(self, remote: Remote, urls: list[str]) -> tuple[list[Path], dict[str, Facts]]:
        """Return the places of what the URLs name, and all remote files of those."""
        results: list[Path] = []
        files: dict[str, Facts] = {}
        for url in urls:
            path = remote.path_in(url)
            if re.search(r"[*\[]", urlsplit(url).path):
                matches = remote.files.glob(path, detail=True)
                found = {name: facts for name, facts in sorted(matches.items()) if facts["type"] == "file"}
                results += map(self._place, found)
            else:
                found = _files_at(remote, path)
                results.append(self._place(path))
            if not found:
                raise UserError(f"{self._key}: there is nothing at {url}. Check the URL.")
            files |= found
            report_progress()
        return results, files

    def _place(self, path: str) -> Path:
        return place_within(self.folder / "files", urlsplit(path).path if "://" in path else path)

    def _update(self, remote: Remote, files: dict[str, Facts], versions: dict[str, str]) -> None:
        def download(path: str) -> None:
            remote.download(path, self._place(path))
            versions[masked(path)] = _version(files[path])

        due = [
            path
            for path, facts in files.items()
            if versions.get(masked(path)) != _version(facts) or not self._place(path).exists()
        ]
        if due:
            log.info("fetching %s into %s", self._url, self.folder, extra={"this_rank_only": True})
        pool = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)
        try:
            list(pool.map(download, due))
        except Exception as error:
            raise self._unreachable(error) from None
        finally:
            pool.shutdown(cancel_futures=True)

    def _unreachable(self, error: Exception) -> OutOfReach:
        return OutOfReach(
            f"cannot fetch {self._key}={self._url} ({reason_of(error)}). Check the URL and the credentials."
        )


def _files_at(remote: Remote, path: str) -> dict[str, Facts]:
    try:
        facts = remote.files.info(path)
    except FileNotFoundError as error:
        cause = error.__cause__  # over HTTP, fsspec gives this error for a server that is down, too
        if isinstance(cause, OSError) or getattr(cause, "status", 404) != 404:
            raise cause or error from None
        return {}
    if facts["type"] != "directory":
        return {path: facts}
    return {name: each for name, each in remote.files.find(path, detail=True).items() if not name.endswith("/")}


def _version(facts: Facts) -> str:
    return " ".join(str(facts[name]) for name in _VERSION_FACTS if name in facts)


def _remove_others(folder: Path, kept: set[Path]) -> None:
    """A file that has been deleted there must not be trained on here, nor its folder count as a class."""
    for parent, _, names in os.walk(folder, topdown=False):
        for name in names:
            if Path(parent, name) not in kept:
                Path(parent, name).unlink()
        if not os.listdir(parent):
            os.rmdir(parent)
