"""Measuring the links between ranks, and reading the machine's settings that are known to break them."""

import itertools
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from trainer.parallel.world import World

_MOST_RANKS_FOR_ALL_PAIRS = 16
_LARGE_NUMBERS = 4 << 20


class Link(NamedTuple):
    """The measured connection between two ranks."""

    ranks: tuple[int, int]
    latency_ms: float
    gigabytes_per_second: float
    intact: bool


def measure_links(world: World) -> list[Link]:
    """Measure each pair of ranks in turn. In a large job, measure only each rank with the next."""
    ranks = range(world.size)
    few = world.size <= _MOST_RANKS_FOR_ALL_PAIRS
    links = []
    for first, second in itertools.combinations(ranks, 2) if few else itertools.pairwise(ranks):
        if world.rank in (first, second):
            with world.heartbeat.flag("waiting"):
                small, small_intact = _bounce(world, first, second, 1, trips=20)
                large, large_intact = _bounce(world, first, second, _LARGE_NUMBERS, trips=3)
            if world.rank == first:
                links.append(
                    Link((first, second), small * 1e3, 4 * _LARGE_NUMBERS / large / 1e9, small_intact and large_intact)
                )
        world.all_gather_object(None)
    return [link for part in world.all_gather_object(links) for link in part]


def _bounce(world: World, first: int, second: int, length: int, trips: int) -> tuple[float, bool]:
    """The best one-way time in seconds, and whether the numbers came back as they were sent."""
    sent = torch.arange(1, length + 1, dtype=torch.float32, device=world.device)
    received = torch.zeros_like(sent)
    best = float("inf")
    for _ in range(trips + 1):
        started = time.perf_counter()
        if world.rank == first:
            dist.send(sent, second, world.gradient_group)
            dist.recv(received, second, world.gradient_group)
        else:
            dist.recv(received, first, world.gradient_group)
            dist.send(received, first, world.gradient_group)
        received[0].item()  # waits for the device
        best = min(best, time.perf_counter() - started)
    return best / 2, torch.equal(sent, received)


def translating_iommu_groups(folder: Path = Path("/sys/kernel/iommu_groups")) -> int | None:
    """How many groups have their transfers translated, which breaks GPU peer-to-peer; None if unreadable."""
    with suppress(OSError):
        return sum((group / "type").read_text().startswith("DMA") for group in folder.iterdir())
    return None


def redirecting_bridges() -> int | None:
    """How many PCIe bridges have ACS on; None if that cannot be read, which takes lspci and root."""
    if not shutil.which("lspci"):
        return None
    with suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.run(["lspci", "-vvv"], capture_output=True, text=True, timeout=10, check=True).stdout
        if listing and "<access denied>" not in listing:
            return sum("ACSCtl:" in line and "SrcValid+" in line for line in listing.splitlines())
    return None
