"""Agreement through torchrun's store, before there is a process group or a CUDA context."""

import itertools
import json
import os
import secrets
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from trainer.launcher import Launch
from trainer.watch.client import Watch

# The watchdog ends a stuck job, with a diagnosis. torch's own timeouts would only fire before it.
NO_TIMEOUT = timedelta(days=20)


class Rendezvous:
    """Lets the ranks meet and take decisions together, through the launcher's key-value store."""

    def __init__(self, launch: Launch, watch: Watch) -> None:
        self.launch = launch
        self._heartbeat = watch.heartbeat
        self._rounds = itertools.count()
        if not launch.distributed:
            return
        with self._heartbeat.flag("waiting"):
            root, _, _ = next(dist.rendezvous("env://", timeout=NO_TIMEOUT))
            self._root = root
            self.forget_timeouts()
            welcome = self._welcome(root, watch.hub_address()) if launch.rank == 0 else self._knock(root)
            watch.join_hub(welcome["hub"])
            self.prefix = f"trainer/{welcome['attempt']}"
            self.store = dist.PrefixStore(self.prefix, root)
            self.store.add("arrived", 1)
        watch.configure(met=True)

    def forget_timeouts(self) -> None:
        """Delete the key that a failed group leaves, which would make NCCL abort the next. NCCL ignores our prefix."""
        self._root.delete_key("exception_dump")

    def _welcome(self, root: dist.Store, hub: dict[str, Any]) -> dict[str, Any]:
        """Give every rank a key prefix that no earlier attempt has used.

        The store outlives restarts with all its keys, and the restart count neither grows when nodes come
        and go nor is the same on all of them. A ticket is new by construction, and so is its answer.
        """
        welcome = {"attempt": secrets.token_hex(8), "hub": hub}
        answered = 0
        while root.add(f"trainer/{welcome['attempt']}/arrived", 0) < self.launch.world_size - 1:
            issued = root.add("trainer/tickets", 0)
            for ticket in range(answered + 1, issued + 1):
                root.set(f"trainer/welcome/{ticket}", json.dumps(welcome))
            answered = issued
            time.sleep(0.01)
        return welcome

    def _knock(self, root: dist.Store) -> dict[str, Any]:
        return _await(root, f"trainer/welcome/{root.add('trainer/tickets', 1)}")

    def decide(self, mine: Any, judge: Callable[[list[Any]], Any] = list) -> Any:
        """Collect a JSON value from each rank, call `judge` on the list on rank 0, and return its result on all."""
        if not self.launch.distributed:
            return judge([mine])
        key = f"round-{next(self._rounds)}"
        self.store.set(f"{key}/{self.launch.rank}", json.dumps(mine))
        if self.launch.rank == 0:
            with self._heartbeat.flag("waiting"):
                values = [_await(self.store, f"{key}/{rank}") for rank in range(self.launch.world_size)]
            self.store.set(key, json.dumps(judge(values)))
        with self._heartbeat.flag("waiting"):
            return _await(self.store, key)


def connect_to_store(prefix: str) -> dist.Store:
    """Open a new connection for a child process, which must not share its parent's socket."""
    root = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=NO_TIMEOUT)
    return dist.PrefixStore(prefix, root)


def _await(store: dist.Store, key: str) -> Any:
    # Polling, since a blocking get would not let Python handle Ctrl-C.
    pause = 0.001
    while not store.check([key]):
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    return json.loads(store.get(key))
