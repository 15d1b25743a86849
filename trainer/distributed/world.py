"""The job's ranks, and the few collectives that the trainer needs beside DDP's."""

import functools
import resource
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trainer.distributed import cuda
from trainer.distributed.meeting import NO_TIMEOUT, Meeting
from trainer.errors import JobError, UserError
from trainer.watch.beacon import Beacon

T = TypeVar("T")


def start_group(device: torch.device, store: dist.Store, rank: int, size: int) -> None:
    on_gpu = device.type == "cuda"
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        rank=rank,
        world_size=size,
        timeout=NO_TIMEOUT,
        device_id=device if on_gpu else None,
    )


class World:
    """One process until `join` is called. Each collective tells the beacon that this rank is only waiting."""

    def __init__(self, device: torch.device, beacon: Beacon) -> None:
        self.device, self.beacon = device, beacon
        self.on_gpu = device.type == "cuda"
        self.rank, self.size = 0, 1
        self.gradient_group: Any = None
        self._host_group: Any = None

    def join(self, meeting: Meeting) -> None:
        if self.on_gpu:
            cuda.bind(self.device)
        if not meeting.launch.distributed:
            return
        self.rank, self.size = meeting.launch.rank, meeting.launch.world_size
        with self.beacon.flag("waiting"):
            start_group(self.device, dist.PrefixStore("group", meeting.store), self.rank, self.size)
            self._host_group = dist.new_group(backend="gloo", timeout=NO_TIMEOUT)
        # Gloo aborts when a user's stray collective meets one of ours, so ours keep to a group of their own.
        # Two NCCL communicators in use at once can deadlock, so on GPUs the default group serves.
        self.gradient_group = dist.group.WORLD if self.on_gpu else self._host_group
        groups: list[Any] = [dist.group.WORLD, self._host_group]
        self.beacon.count_collectives = lambda: sum(g._get_sequence_number_for_group() for g in groups)

    def leave(self) -> None:
        """Only after success: with a rank missing, this would hang."""
        if self._host_group is not None:
            self.beacon.count_collectives = int
            with self.beacon.flag("waiting"):
                dist.barrier(self._host_group)
                dist.destroy_process_group()
            self._host_group = self.gradient_group = None

    def gather(self, mine: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [mine]
        values: list[Any] = [None] * self.size
        with self.beacon.flag("waiting"):
            dist.all_gather_object(values, mine, self._host_group)
        return values

    def collect(self, mine: T) -> list[T]:
        """Every rank's value on rank 0, and an empty list on the others."""
        if self.size == 1:
            return [mine]
        values: Any = [None] * self.size if self.rank == 0 else None
        with self.beacon.flag("waiting"):
            dist.gather_object(mine, values, 0, self._host_group)
        return values or []

    def on_first(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0. All ranks get its result, or the error that explains why there is none."""
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [work()]
            except (UserError, JobError) as error:
                outcome = [error]
        if self.size > 1:
            with self.beacon.flag("waiting"):
                dist.broadcast_object_list(outcome, 0, self._host_group)
        if isinstance(outcome[0], UserError | JobError):
            raise outcome[0]
        return outcome[0]

    def add_up(self, tensor: torch.Tensor) -> None:
        if self.size > 1:
            with self.beacon.flag("waiting"):
                dist.all_reduce(tensor, group=self.gradient_group if tensor.is_cuda else self._host_group)

    @torch.no_grad()
    def copy_from_first(self, tensors: Iterable[torch.Tensor]) -> None:
        tensors = list(tensors) if self.size > 1 else []
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            alike = [tensor for tensor in tensors if tensor.dtype == dtype]
            flat = torch.cat([tensor.reshape(-1) for tensor in alike])
            with self.beacon.flag("waiting"):
                dist.broadcast(flat.view(torch.uint8), 0, self.gradient_group)
            for tensor, part in zip(alike, flat.split([tensor.numel() for tensor in alike]), strict=True):
                tensor.copy_(part.view(tensor.shape))

    @functools.cached_property
    def upload(self) -> Callable[[Any], Any]:
        """Moves a batch to this rank's device."""
        return cuda.Uploader(self.device) if self.on_gpu else lambda batch: batch

    def download(self, tensor: torch.Tensor) -> "torch.Tensor | cuda.Download":
        """Starts a copy to the host, which `tolist` finishes."""
        return cuda.Download(tensor) if self.on_gpu else tensor

    def peak_memory_bytes(self) -> int:
        if self.on_gpu:
            return cuda.peak_memory_bytes(self.device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1024 if sys.platform == "linux" else 1)

    def flight_record(self) -> bytes:
        """The pickle of recent collectives that torch's `torchfrtrace` reads."""
        name = "_dump_nccl_trace" if self.on_gpu else "_dump_fr_trace"
        return getattr(torch._C._distributed_c10d, name, bytes)()
