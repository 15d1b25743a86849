"""A short, value-checked trial of the links between ranks, before the job trusts them.

Broken GPU peer-to-peer hangs on some machines and corrupts on others. NCCL reads its environment once, so
each trial runs in a child process: a fresh one for a GPU, and a fork, which starts faster, for a CPU.
"""

import faulthandler
import json
import logging
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from trainer.config.schema import DistributedConfig
from trainer.errors import JobError, first_line
from trainer.launcher import Launch
from trainer.parallel.rendezvous import Rendezvous, connect_to_store
from trainer.parallel.world import START_SECONDS, start_group
from trainer.watch import stacks
from trainer.watch.client import die_with_parent
from trainer.watch.heartbeat import Heartbeat
from trainer.watch.verdict import spans

log = logging.getLogger(__name__)

# Variables that each take one transport away, in the order in which they are added.
FALLBACKS = {"cuda": ("NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"), "cpu": ()}
_SIZES = (8, 1 << 20)  # NCCL moves small and large messages by different protocols
_PASSED = "passed"
_WAITED = "waited in a collective until the time was up"
_STARTED = "started\n"
_NO_START = "could not start its GPU"


def verify_links(
    rendezvous: Rendezvous, device: torch.device, config: DistributedConfig, heartbeat: Heartbeat
) -> list[str]:
    """Probe the links. Return the NCCL variables that had to be set, which stay set in this process."""
    if rendezvous.launch.world_size == 1 or not config.probe_timeout:
        return []
    offered = FALLBACKS[device.type] if config.probe_fallback else ()
    users = rendezvous.decide([name for name in offered if name in os.environ])
    fallbacks = [name for name in offered if not any(name in names for names in users)]
    first_failure = None
    for count in range(len(fallbacks) + 1):
        disabled = dict.fromkeys(fallbacks[:count], "1")
        mine = _trial(rendezvous, device, disabled, config.probe_timeout, heartbeat)
        failure = rendezvous.decide(mine, _judge)
        rendezvous.forget_timeouts()
        if failure and _NO_START in failure["message"]:  # no other transport would help
            advice = "Run nvidia-smi on that machine, and command=doctor; NCCL_DEBUG=INFO shows how far NCCL comes."
            raise JobError("gpu_start", failure["message"], advice, failure["rank"])
        if failure is None:
            os.environ.update(disabled)
            if first_failure:
                log.warning(
                    "THE LINKS BETWEEN THE GPUS ARE FAULTY: %s. Going on with %s, which passed the probe and "
                    "is slower. The usual cause is the IOMMU or PCIe ACS; command=doctor shows more.",
                    first_failure["message"],
                    " ".join(f"{name}=1" for name in disabled),
                )
            return list(disabled)
        first_failure = first_failure or failure
    assert first_failure
    tried = f" It also failed with {' and '.join(fallbacks)}." if fallbacks else ""
    advice = f"Check the IOMMU and PCIe ACS, the size of /dev/shm, and NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME.{tried}"
    raise JobError("link", f"the link probe failed: {first_failure['message']}", advice, first_failure["rank"])


def _judge(results: list[str]) -> dict[str, Any] | None:
    if all(result == _PASSED for result in results):
        return None
    # Wrong values and hangs outside a collective are causes; errors and waiting may be their effects.
    for marks in ((_NO_START,), ("got wrong", "hung", "crashed"), ("raised",), (_WAITED,)):
        if ranks := [rank for rank, result in enumerate(results) if result.startswith(marks)]:
            break
    alone = len(ranks) == 1
    message = f"rank{'' if alone else 's'} {spans(ranks)} {results[ranks[0]]}"
    return {"message": message, "rank": ranks[0] if alone else None}


def _trial(
    rendezvous: Rendezvous, device: torch.device, disabled: dict[str, str], seconds: float, heartbeat: Heartbeat
) -> str:
    (reader, writer) = os.pipe()
    name = f"probe-{len(disabled)}"
    with tempfile.TemporaryFile("w+") as stack:
        task = [str(device), f"{rendezvous.prefix}/{name}", disabled, writer, stack.fileno()]
        # Many a harmless call, such as is_available, leaves forks unable to use CUDA, and that cannot be detected.
        if device.type == "cuda":
            command = [sys.executable, "-m", __name__, json.dumps(task)]
            # It starts in a folder where no user's file can shadow a package, and leaves Ctrl-C to this process.
            folders = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
            fresh = subprocess.Popen(
                command,
                pass_fds=[writer, stack.fileno()],
                cwd=Path(__file__).parents[2],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, folders))},
                start_new_session=True,
            )
            child = fresh.pid
        elif (child := os.fork()) == 0:
            _be_the_child(*task)
        os.close(writer)
        try:
            # CUDA and NCCL may take minutes to start, and that says nothing about the links.
            result = _await_result(reader, max(seconds, START_SECONDS), heartbeat)
            if result == "":  # the other ranks' children must not wait for it
                rendezvous.store.set(f"{name}/unfit", "")
            elif result and result.startswith(_STARTED):
                result = result.removeprefix(_STARTED) or _await_result(reader, seconds, heartbeat)
            if result is None:
                os.kill(child, signal.SIGUSR2)
                select.select([], [], [], 0.3)
                stack.seek(0)
                frames = stacks.from_dump(stack.read())
                ours = not frames or "/torch/" in frames[0].file or frames[0].file == __file__
                result = _WAITED if ours else f"hung at {frames[0].place}"
            rendezvous.decide(None)
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            os.close(reader)
    return result or "crashed"


def _be_the_child(*task: Any) -> NoReturn:
    device, prefix, disabled, writer, stack = task
    try:
        die_with_parent()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        faulthandler.enable(stack)
        faulthandler.register(signal.SIGUSR2, stack)
        os.environ.update(disabled)
        result = _exercise(torch.device(device), prefix, lambda: os.write(writer, _STARTED.encode()))
        os.write(writer, result.encode()[:1900])
        signal.pause()  # leaving now would break the link for peers that are not done
    finally:
        os._exit(0)


def _await_result(reader: int, seconds: float, heartbeat: Heartbeat) -> str | None:
    for _ in range(max(1, round(seconds * 5))):
        heartbeat.tick()  # the probe has a deadline of its own
        if select.select([reader], [], [], 0.2)[0]:
            return os.read(reader, 2000).decode(errors="replace")
    return None


def _exercise(device: torch.device, prefix: str, on_started: Callable[[], object]) -> str:
    launch = Launch.from_environment()
    rank = launch.rank
    size = launch.world_size
    wrong = []
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    store = connect_to_store(prefix)
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        torch.ones(1, device=device).sum().item()
    except Exception as error:
        store.set("unfit", "")
        return f"{_NO_START}: {first_line(error)}"
    store.add("ready", 1)
    while store.add("ready", 0) < size:
        if store.check(["unfit"]):
            return _WAITED
        time.sleep(0.01)
    try:
        start_group(device, store, rank, size)
        on_started()
        for length in _SIZES:
            # Small whole numbers add up exactly, and differ by place and by rank.
            pattern = (torch.arange(length, device=device) % 251).float()
            summed = pattern + rank % 7
            copied = pattern + rank % 7 + 1
            dist.all_reduce(summed)
            dist.broadcast(copied, 0)
            if not torch.equal(summed, pattern * size + sum(other % 7 for other in range(size))):
                wrong.append(f"an all-reduce of {length} numbers")
            if not torch.equal(copied, pattern + 1):
                wrong.append(f"a broadcast of {length} numbers")
    except Exception as error:
        return f"raised {first_line(error)}"
    return f"got wrong values from {wrong[0]}" if wrong else _PASSED


if __name__ == "__main__":
    _be_the_child(*json.loads(sys.argv[1]))
