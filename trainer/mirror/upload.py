"""Brings a mirror up to the run's folder. Wherever that is cut off, the mirror holds a run that can continue."""

import os
import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from trainer.mirror.contents import CONFIG, LAST, SUMMARY, is_checkpoint, read_index, side_files
from trainer.mirror.lease import Lease
from trainer.storage.files import PARTIAL
from trainer.storage.remote import Remote
from trainer.storage.run_folder import RunFolder

_UPLOADS_AT_ONCE = 4

Stamps = dict[str, list[int]]  # a file's size and time, by its name within the run's folder


def stamp_of(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns]


class _Snapshot(ExitStack):
    """A run's files, held open. Training may meanwhile replace or delete them, and they stay readable."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self._folder = folder
        self.files: dict[str, BinaryIO] = {}
        self.stamps: Stamps = {}

    def hold(self, name: str) -> str:
        self.files[name] = self.enter_context(open(self._folder.path / name, "rb"))  # noqa: SIM115
        self.stamps[name] = stamp_of(os.fstat(self.files[name].fileno()))
        return name

    def hold_present(self, names: list[str]) -> list[str]:
        held = []
        for name in names:
            with suppress(FileNotFoundError):
                held.append(self.hold(name))
        return held

    def path_of(self, name: str) -> str:
        self.files[name].seek(0)
        return f"/dev/fd/{self.files[name].fileno()}"


class Uploader:
    """Sends what has changed since the last round. `sent` has what the mirror is known to hold."""

    def __init__(self, folder: RunFolder, remote: Remote, lease: Lease, sent: Stamps) -> None:
        self._folder = folder
        self._remote = remote
        self._lease = lease
        self.sent = sent
        self._is_tidy = False
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):  # each rank has a shard
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    def send(self) -> None:
        """Each file follows those that it speaks of: an index its shards, and the summary all others."""
        with _Snapshot(self._folder) as snapshot:
            # They are taken in the opposite order, so that what is spoken of is at least as new as what speaks of it.
            summary = snapshot.hold_present([SUMMARY])
            last = snapshot.hold_present([LAST])
            bests = snapshot.hold_present([name for name in self._checkpoints() if name != LAST])
            indexes = {name: read_index(snapshot.files[name]) for name in (*bests, *last)}
            shards = [snapshot.hold(name) for name in self._shards_in({index.shards for index in indexes.values()})]
            others = snapshot.hold_present(list(side_files(self._folder)))
            for names in (others, [snapshot.hold(CONFIG)], shards, bests, last):
                self._send_changed(snapshot, names)
            if last and indexes[LAST].step != self._lease.facts["step"]:
                self._lease.renew(step=indexes[LAST].step)
            self._send_changed(snapshot, summary)
            self._remove_all_but(snapshot.stamps)

    def _checkpoints(self) -> list[str]:
        names = (f"checkpoints/{name}" for name in os.listdir(self._folder.checkpoints))
        return list(filter(is_checkpoint, names))

    def _shards_in(self, folders: set[str | None]) -> list[str]:
        names = []
        for folder in filter(None, folders):
            files = os.listdir(self._folder.checkpoints / folder)
            names += [f"checkpoints/{folder}/{name}" for name in files if not name.endswith(PARTIAL)]
        return names

    def _send_changed(self, snapshot: _Snapshot, names: list[str]) -> None:
        changed = [name for name in names if self.sent.get(name) != snapshot.stamps[name]]
        if not changed:
            return
        if any(name.startswith("checkpoints/") or name == CONFIG for name in changed):
            self._lease.confirm()
            self._is_tidy = False
        with ThreadPoolExecutor(_UPLOADS_AT_ONCE) as pool:
            list(pool.map(lambda name: self._send_file(snapshot, name), changed))

    def _send_file(self, snapshot: _Snapshot, name: str) -> None:
        stamp = snapshot.stamps[name]
        self.sent.pop(name, None)  # an upload that reports an error may still have arrived
        twins = [other for other, known in dict(self.sent).items() if known == stamp and is_checkpoint(other)]
        if is_checkpoint(name) and twins and self._remote.files.async_impl:  # last.pt often is best.pt
            self._remote.files.cp_file(self._remote.path(twins[0]), self._remote.path(name))
        else:
            self._remote.upload(snapshot.path_of(name), name)
        self.sent[name] = stamp

    def _remove_all_but(self, kept: Stamps) -> None:
        """Remove the shards that no index names any more, and the verdict of an earlier job."""
        if self._is_tidy:
            return
        for name in self._remote.listing().keys() - kept.keys():
            if name.startswith("checkpoints/shards-") or name == self._folder.failure.name or name.endswith(PARTIAL):
                with suppress(FileNotFoundError):
                    self._remote.files.rm_file(self._remote.path(name))
                self.sent.pop(name, None)
        self._is_tidy = True


def stamps_in(folder: RunFolder, names: list[str]) -> Stamps:
    return {name: stamp_of(Path(folder.path, name).stat()) for name in names}
