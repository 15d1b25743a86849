"""Gives a mirror to one job at a time. A bucket has no locks, so the holder rewrites a small file every few seconds."""

import json
import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from trainer.errors import UserError
from trainer.storage.remote import Remote

NAME = "mirror.json"
BEAT_SECONDS = 8
_SILENT_SECONDS = 25  # a holder that has not written for so long is gone
_LONG_AGO_SECONDS = 300  # no two clocks differ by so much
_SETTLING_SECONDS = 0.3


class Lease:
    """The file says which run the mirror holds, up to which step, and which job writes to it."""

    def __init__(self, remote: Remote, url: str) -> None:
        self._remote = remote
        self._url = url
        self._lock = threading.Lock()
        self.job = secrets.token_hex(8)
        self.facts: dict[str, Any] = {}  # as this job has written them; empty while it does not hold the lease

    def read(self) -> dict[str, Any]:
        content = self._remote.read(NAME)
        try:
            return dict(json.loads(content or "{}"))
        except (ValueError, TypeError):
            raise UserError(f"{self._url}/{NAME} is not the file of a mirror. Name an empty place.") from None

    def wait_until_free(self, found: dict[str, Any], tick: Any) -> dict[str, Any]:
        """Refuse a mirror whose holder is alive. Return the file's latest content."""
        holder = found.get("holder")
        if not holder:
            return found
        if holder["machine"] == _machine():
            if _is_alive(holder):
                raise self._in_use(holder)
            return found
        deadline = time.monotonic() + (_SILENT_SECONDS if time.time() - found["time"] < _LONG_AGO_SECONDS else 0)
        while time.monotonic() < deadline:
            time.sleep(1)
            tick()
            now = self.read()
            if not now.get("holder"):
                return now
            if now != found:
                raise self._in_use(now["holder"])
        return found

    def take(self, run: str, step: int) -> None:
        process = psutil.Process()
        holder = {"host": socket.gethostname(), "machine": _machine(), "pid": process.pid}
        holder["started"] = process.create_time()
        facts = {"run": run, "step": step, "job": self.job, "holder": holder}
        self._write(facts)
        time.sleep(_SETTLING_SECONDS)  # of two jobs that write at once, the later one wins
        self.facts = facts
        self.confirm()

    def confirm(self) -> None:
        """Raise UserError if another job has taken the mirror, as it may while this one is cut off."""
        found = self.read()
        if found and found.get("job") != self.job:
            self.facts = {}
            raise self._in_use(found.get("holder") or {})

    def renew(self, **changes: Any) -> None:
        with self._lock:
            if self.facts:
                self.confirm()
                self._write(self.facts | changes)
                self.facts |= changes

    def release(self) -> None:
        self.renew(holder=None)
        self.facts = {}

    def _write(self, facts: dict[str, Any]) -> None:
        self._remote.write(NAME, json.dumps({**facts, "time": time.time()}, indent=2).encode())

    def _in_use(self, holder: dict[str, Any]) -> UserError:
        place = f" (on {holder['host']})" if holder else ""
        return UserError(f"run.mirror={self._url} is in use by another job{place}. Stop it, or name another mirror.")


def _machine() -> str:
    """Return a name for the machine and container within which a process's number means that process."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    return f"{socket.gethostname()} {psutil.boot_time()}"


def _is_alive(holder: dict[str, Any]) -> bool:
    with suppress(psutil.Error):
        process = psutil.Process(holder["pid"])
        return abs(process.create_time() - holder["started"]) < 2 and process.status() != psutil.STATUS_ZOMBIE
    return False
