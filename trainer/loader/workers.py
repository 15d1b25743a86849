"""One set of loader workers for all of a job's splits, forked once."""

import gc
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader, Dataset

from trainer import compat
from trainer.config.schema import LoaderConfig
from trainer.device.cuda import map_tensors, pinnable
from trainer.errors import UserError
from trainer.loader.base import Loaded, load
from trainer.loader.sampler import MicroBatch
from trainer.loader.split import EpochTeller, OpenSplit, unchanged
from trainer.parallel.world import World
from trainer.threads import none_at_work

Request = tuple[int, MicroBatch]  # the split's number, and what to load of it
_NOTICEABLE_MB = 100


def start_workers(loader: DataLoader) -> Iterator[Any]:
    with none_at_work():
        # A worker's garbage collector would copy every page, and would abort when it frees the rank's CUDA tensors.
        gc.freeze()
        return iter(loader)


def end_workers(loader: DataLoader) -> None:
    """End the workers. They ignore SIGTERM, so one that is stuck in a sample is killed."""
    compat.kill_workers(loader)
    gc.unfreeze()  # or this job's model would outlast it


class _BatchReader(Dataset):
    def __init__(self, splits: list[OpenSplit], for_pinning: bool) -> None:
        self._splits = splits
        self._for_pinning = for_pinning
        self._epochs = EpochTeller()
        self._batches = 0
        self._own_mb: list[int] = []

    def __getitem__(self, request: Request) -> Loaded | UserError:
        number, micro_batch = request
        try:
            loaded = load(self._splits[number], micro_batch, self._epochs)
            batch = map_tensors(pinnable, loaded.batch) if self._for_pinning else loaded.batch
            return loaded._replace(batch=batch, worker_growth_mb=self._growth_mb())
        except UserError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback

    def _growth_mb(self) -> int:
        """Return how much the worker's memory has grown. That takes milliseconds, so check at batch 8, 16, 32..."""
        self._batches += 1
        if self._batches >= 8 and self._batches.bit_count() == 1:
            with suppress(psutil.Error):
                self._own_mb.append(psutil.Process().memory_full_info().uss >> 20)
                recent = self._own_mb[-3:]
                steady = len(recent) == 3 and all(later > earlier + 4 for earlier, later in itertools.pairwise(recent))
                if steady and recent[-1] - self._own_mb[0] > _NOTICEABLE_MB:
                    return recent[-1] - self._own_mb[0]
        return 0


class Workers:
    """A rank's loader processes. They serve one pass at a time, and beginning a new pass abandons the last."""

    def __init__(self, count: int, config: LoaderConfig, world: World, setup: Callable[[int], None] | None) -> None:
        self._count = count
        self._config = config
        self._world = world
        self._setup = setup
        self._splits: list[OpenSplit] = []
        self._requests: Iterator[Request] = iter(())
        self._loader: DataLoader | None = None

    def __iter__(self) -> Iterator[Request]:
        """The DataLoader takes this object as its sampler, whose content is set anew for each pass."""
        return self._requests

    def add(self, split: OpenSplit) -> int:
        self.close()  # running workers would not know the new split
        self._splits.append(split)
        return len(self._splits) - 1

    def read(self, number: int, micro_batches: Iterable[MicroBatch]) -> Iterator[Loaded]:
        self._requests = ((number, micro_batch) for micro_batch in micro_batches)
        items = self._start() if self._loader is None else self._loader
        for item in items:
            if isinstance(item, UserError):
                raise item
            yield item

    def _start(self) -> Iterator[Loaded | UserError]:
        heartbeat = self._world.heartbeat
        warnings.filterwarnings("ignore", "This DataLoader will create")
        self._loader = DataLoader(
            _BatchReader(self._splits, self._world.on_gpu),
            batch_size=None,
            sampler=self,
            collate_fn=unchanged,
            num_workers=self._count,
            worker_init_fn=self._setup,
            multiprocessing_context=self._config.start_method,
            prefetch_factor=self._config.prefetch,
            persistent_workers=True,
            pin_memory=self._world.on_gpu,
            generator=torch.Generator(),  # or starting a pass would draw from the global one
        )
        with heartbeat.flag("patient"):  # a checkpoint may be on its way to the disk
            items = start_workers(self._loader)
        heartbeat.signal.workers = self._count
        # Fresh interpreters must import torch.
        with heartbeat.flag("patient") if self._config.start_method != "fork" else nullcontext():
            first = list(itertools.islice(items, 1))
        return itertools.chain(first, items)

    def close(self) -> None:
        if self._loader is not None:
            end_workers(self._loader)
            self._loader = None
            self._world.heartbeat.signal.workers = 0
