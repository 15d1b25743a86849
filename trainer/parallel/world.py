"""The job's ranks, and the few collectives that the trainer needs beside DDP's."""

import functools
import itertools
import resource
import socket
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trainer import compat
from trainer.device import cuda, host
from trainer.device.marks import Marks
from trainer.errors import JobError, UserError
from trainer.parallel.objects import ObjectGroup
from trainer.parallel.rendezvous import NO_TIMEOUT, Rendezvous
from trainer.parallel.sealing import job_key
from trainer.watch.heartbeat import Heartbeat

T = TypeVar("T")

START_SECONDS = 180
_BROADCAST_BYTES = 32 << 20  # per broadcast, since a copy of a whole large model would not fit beside it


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
    """A world has one rank until `join` is called. Each collective tells the heartbeat that this rank is waiting."""

    def __init__(self, device: torch.device, heartbeat: Heartbeat) -> None:
        self.device = device
        self.heartbeat = heartbeat
        self.on_gpu = device.type == "cuda"
        # On a GPU a step's result is read one step late, so that there always is a step in the queue.
        self.steps_ahead = int(self.on_gpu)
        self.marks = Marks(heartbeat)
        self._binding = ExitStack()
        self._downloads: deque[tuple[int, Any]] = deque(maxlen=3)
        self.rank = 0
        self.size = 1
        self.local_size = 1
        self.gradient_group: Any = None
        self.host_group: Any = None
        self.key = b""  # signs the objects that the ranks exchange

    def join(self, rendezvous: Rendezvous) -> None:
        with self.slow_start(), ExitStack() as undo:
            if self.on_gpu:
                undo.enter_context(cuda.bound(self.device))
            if rendezvous.launch.distributed:
                self._start_groups(rendezvous)
            self._binding = undo.pop_all()

    def begin_job(self, with_marks: bool) -> None:
        """Reset the marks and free memory, so that an earlier job in this process does not affect this one."""
        self.marks.close()
        self.marks = Marks(self.heartbeat)
        self.heartbeat.signal.fast_paths_in_use = 0
        self.release_memory()
        if with_marks and self.on_gpu:
            with self.slow_start():
                self.marks.start(self.device)

    def slow_start(self) -> AbstractContextManager[None]:
        """Allow extra time for a GPU's one-off work: starting CUDA and NCCL, and loading and tuning kernels."""
        return self.heartbeat.grace(START_SECONDS * self.on_gpu)

    def enter(self, phase: str, replayed: bool = False) -> None:
        """Enter a phase on the host, and mark it in the queue of the GPU, which gets there later."""
        self.heartbeat.enter(phase)
        self.marks.record(phase, replayed)

    @contextmanager
    def exchanging(self) -> Iterator[None]:
        """Book this part of a sharded pass as waiting. A GPU that stands here is held up by another, or by a link."""
        phase = self.heartbeat.phase
        enter = self.enter if phase in ("forward", "backward") else self.marks.record
        enter("reduce")
        yield
        enter(phase)

    def _start_groups(self, rendezvous: Rendezvous) -> None:
        self.rank = rendezvous.launch.rank
        self.size = rendezvous.launch.world_size
        self.local_size = rendezvous.launch.local_size
        self.key = job_key(rendezvous.launch, rendezvous.prefix)
        with self.heartbeat.flag("waiting"):
            start_group(self.device, dist.PrefixStore("group", rendezvous.store), self.rank, self.size)
            self.host_group = dist.new_group(backend="gloo", timeout=NO_TIMEOUT)
        # Gloo aborts when a user's stray collective meets one of ours, so ours keep to a group of their own.
        # Two NCCL communicators in use at once can deadlock, so on GPUs the default group serves.
        self.gradient_group = dist.group.WORLD if self.on_gpu else self.host_group
        self.count_collectives_from_here()

    def count_collectives_from_here(self) -> None:
        groups: list[Any] = [dist.group.WORLD, self.host_group] if self.host_group else []
        before = sum(map(compat.collectives_so_far, groups))
        self.heartbeat.count_collectives = lambda: sum(map(compat.collectives_so_far, groups)) - before

    def leave(self) -> None:
        """Close the process groups. Call this only after success, since it hangs if a rank is missing."""
        self.marks.close()
        if self.host_group is not None:
            self.heartbeat.count_collectives = int
            with self.heartbeat.flag("waiting"):
                dist.barrier(self.host_group)
                dist.destroy_process_group()
            self.host_group = self.gradient_group = None
        self._binding.close()

    def abandon(self) -> None:
        with self._binding:
            if self.host_group is not None:
                self.heartbeat.count_collectives = int
                self.host_group = None
                self.gradient_group = None
                if self.on_gpu:
                    compat.abort_groups()
                else:
                    dist.destroy_process_group()

    def all_gather_object(self, mine: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [mine]
        with self.heartbeat.flag("waiting"):
            return self._objects.all_gather(mine)

    def gather_object(self, mine: T) -> list[T]:
        """Every rank's value on rank 0, and an empty list on the others."""
        if self.size == 1:
            return [mine]
        with self.heartbeat.flag("waiting"):
            return self._objects.gather_on_first(mine)

    def scatter_object(self, parcels: list[T], source: int) -> T:
        """Send `parcels[i]` from rank `source` to rank i, and return this rank's parcel."""
        if self.size == 1:
            return parcels[0]
        with self.heartbeat.flag("waiting"):
            return self._objects.scatter(parcels, source)

    @property
    def _objects(self) -> ObjectGroup:
        return ObjectGroup(self.host_group, self.key)

    def on_first(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0. All ranks get its result, or the error that explains why there is none."""
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [work()]
            except (UserError, JobError) as error:
                outcome = [error]
        if self.size > 1:
            with self.heartbeat.flag("waiting"):
                outcome = self._objects.broadcast_from_first(outcome)
        if isinstance(outcome[0], UserError | JobError):
            raise outcome[0]
        return outcome[0]

    def all_reduce(self, tensor: torch.Tensor) -> None:
        if self.size > 1:
            with self.heartbeat.flag("waiting"):
                dist.all_reduce(tensor, group=self.gradient_group if tensor.is_cuda else self.host_group)

    def all_agree(self, mine: bool) -> bool:
        """Whether `mine` is true on all ranks. Only the hosts communicate, so the GPUs keep running."""
        if self.size == 1:
            return mine
        objections = torch.tensor(int(not mine))
        self.all_reduce(objections)
        return not objections

    def first_problem(self, mine: str | None) -> str | None:
        """Return the problem of the first rank that has one. The text names that rank, unless all have one."""
        problems = self.all_gather_object(mine)
        named = (text if all(problems) else f"on rank {rank} {text}" for rank, text in enumerate(problems) if text)
        return next(named, None)

    @torch.no_grad()
    def broadcast(self, tensors: Iterable[torch.Tensor], source: int = 0) -> None:
        """Overwrite the tensors on all ranks with those of rank `source`."""
        tensors = list(tensors) if self.size > 1 else []
        pieces: defaultdict[Any, list[torch.Tensor]] = defaultdict(list)
        for tensor, end in zip(tensors, itertools.accumulate(tensor.nbytes for tensor in tensors), strict=True):
            pieces[tensor.dtype, end // _BROADCAST_BYTES].append(tensor)
        for alike in pieces.values():
            flat = torch.cat([tensor.reshape(-1) for tensor in alike])
            with self.heartbeat.flag("waiting"):
                dist.broadcast(flat.view(torch.uint8), source, self.gradient_group)
            for tensor, part in zip(alike, flat.split([tensor.numel() for tensor in alike]), strict=True):
                tensor.copy_(part.view(tensor.shape))

    @functools.cached_property
    def upload(self) -> Callable[[Any], Any]:
        """Moves a batch to this rank's device."""
        return cuda.Uploader(self.device) if self.on_gpu else lambda batch: batch

    def on_side_stream(self, work: Callable[[], T]) -> T:
        """Run `work` beside the step that is queued. Its tensors are ready for the next step."""
        return self.upload.aside(work) if isinstance(self.upload, cuda.Uploader) else work()

    def download(self, tensor: torch.Tensor) -> Callable[[], list[float]]:
        """Starts a copy to the host, and returns the function that waits for it."""
        if not self.on_gpu:
            return tensor.clone().tolist
        self._downloads.append((self.heartbeat.signal.step, cuda.Download(tensor)))
        return self._downloads[-1][1].tolist

    def first_unfinished_step(self) -> int:
        """Find the first step whose result has not arrived, without calling the GPU, which fails after a fault."""
        return next(
            (step for step, download in self._downloads if not download.has_arrived()), self.heartbeat.signal.step
        )

    def release_memory(self) -> None:
        if self.on_gpu:
            cuda.release_memory()

    def forget_peak_memory(self) -> None:
        if self.on_gpu:
            cuda.forget_peak_memory(self.device)

    def free_memory_bytes(self) -> int:
        return cuda.free_memory_bytes(self.device) if self.on_gpu else host.free_memory_bytes()

    def memory_bytes(self) -> float:
        """Return what each rank may fill: its share of what other programs leave of its device. A collective."""
        own = cuda.available_memory_bytes(self.device) if self.on_gpu else host.free_memory_bytes()
        place = socket.gethostname(), cuda.identity(self.device)[1] if self.on_gpu else "cpu"
        found = self.all_gather_object((place, own))
        sharers = Counter(place for place, _ in found)
        return min(size / sharers[place] for place, size in found)

    def peak_memory_bytes(self) -> int:
        if self.on_gpu:
            return cuda.peak_memory_bytes(self.device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1024 if sys.platform == "linux" else 1)

    def flight_record(self) -> bytes:
        """The pickle of recent collectives that torch's `torchfrtrace` reads."""
        return compat.flight_record(self.on_gpu, self.size)
