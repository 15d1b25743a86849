"""Tuning of the rank's own process: its cores, its threads and its allocator."""

import ctypes
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from trainer.device import cuda
from trainer.launcher import Launch

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def core_share(allowed: set[int], local_rank: int, local_size: int) -> set[int]:
    """This rank's part of the allowed cores; all of them if there are too few to go round."""
    if local_size > len(allowed):
        return allowed
    cores = sorted(allowed, key=_physical_core)
    return set(cores[len(cores) * local_rank // local_size : len(cores) * (local_rank + 1) // local_size])


def _physical_core(core: int) -> tuple[int, int]:
    """Sorts the hardware threads of one core together, so that two ranks do not share it."""
    try:
        siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list").read_text()
    except OSError:
        return core, core
    return min(parse_cores(siblings), default=core), core


def parse_cores(text: str) -> set[int]:
    spans = [[int(end) for end in span.split("-")] for span in text.strip().split(",") if span]
    return {core for span in spans for core in range(span[0], span[-1] + 1)}


def pin_cores(device: torch.device, launch: Launch, allowed: set[int]) -> None:
    """CPU ranks split the cores. A GPU rank takes those of its GPU's NUMA node."""
    if device.type == "cuda":
        cores = (allowed & parse_cores(cuda.nearby_cores(device))) or allowed
    else:
        cores = core_share(allowed, launch.local_rank, launch.local_size)
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            os.sched_setaffinity(int(thread.name), cores)
            # Woken by each packet, gloo's socket thread would preempt the thread that holds its lock, and spin.
            if device.type == "cpu" and (thread / "comm").read_text().startswith("gloo_tcp_loop"):
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))


def allowed_cores() -> set[int]:
    """Return the cores that this process may use, or an empty set on a system without affinity."""
    return os.sched_getaffinity(0) if sys.platform == "linux" else set()


def _control_groups(controller: str, cgroups: Path, own: Path) -> set[Path]:
    """The folders of this process's groups and of all groups above them, in cgroup v2 and v1."""
    folders = [cgroups, cgroups / controller]
    with suppress(OSError):
        groups = [Path(line.rpartition(":")[2].lstrip("/")) for line in own.read_text().splitlines()]
        folders += [root / part for root in folders for group in groups for part in (group, *group.parents)]
    return set(folders)


def usable_cores(allowed: set[int], cgroups: Path = _CGROUPS, own: Path = _OWN_CGROUPS) -> float:
    """Count the cores within the cgroup's quota. A container may see every core, and be allowed far fewer."""
    limits = [float(len(allowed) or os.cpu_count() or 1)]
    for folder in _control_groups("cpu", cgroups, own):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup v2, and v1
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    limits.append(quota / period)
    return min(limits)


def free_memory_bytes(cgroups: Path = _CGROUPS, own: Path = _OWN_CGROUPS) -> int:
    """Return the free memory within the cgroup's limit, at which SLURM and containers kill a job."""
    room = [psutil.virtual_memory().available]
    for folder in _control_groups("memory", cgroups, own):
        for limit, usage, prefix in (("max", "current", ""), ("limit_in_bytes", "usage_in_bytes", "total_")):
            with suppress(OSError, ValueError, KeyError):
                most, used = (int((folder / f"memory.{name}").read_text()) for name in (limit, usage))
                counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                # The kernel drops cached files before it kills.
                room.append(most - used + sum(int(counts[prefix + kind]) for kind in ("active_file", "inactive_file")))
    return min(room)


def free_shared_memory() -> int:
    return shutil.disk_usage("/dev/shm" if Path("/dev/shm").is_dir() else tempfile.gettempdir()).free


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the kernel, or each step would page-fault its activations in anew."""
    with suppress(OSError, AttributeError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 30)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
