"""Reads an iterable dataset on one rank, pass after pass, and saves and restores its position."""

import copy
import hashlib
import itertools
import logging
import pickle
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from trainer import compat
from trainer.config.schema import LoaderConfig
from trainer.errors import UserError
from trainer.loader.overlap import Sketch
from trainer.loader.seeds import HostGenerators, derive, seed_host
from trainer.loader.split import unchanged
from trainer.loader.workers import end_workers, start_workers
from trainer.protocols import report_progress
from trainer.storage.torch_files import refuse_unloadable

log = logging.getLogger(__name__)

LOOK = 16  # how many samples identify a position in a stream, and how many a worker sends at once


def digest(sample: Any) -> int:
    """Hash a sample's values. A pickle of the whole sample would also depend on which of its parts are shared."""
    content = hashlib.blake2b(digest_size=7)
    for leaf in compat.tree_leaves(dict(sample) if hasattr(sample, "keys") else sample):
        if isinstance(leaf, Tensor):
            leaf = leaf.detach().cpu().to_dense().reshape(-1).contiguous().view(torch.uint8).numpy()
        plain = hasattr(leaf, "tobytes") and getattr(leaf, "dtype", None) != np.dtype(object)
        content.update(leaf.tobytes() if plain else pickle.dumps(leaf))
    return int.from_bytes(content.digest(), "little")


def _own_copy(sample: Any) -> Any:
    """Copy a sample, since a stream may reuse its buffer, and pickling a row of a tensor takes all its rows."""
    return compat.tree_map_only(np.ndarray, np.ndarray.copy, compat.tree_map_only(Tensor, Tensor.clone, sample))


@dataclass
class _InChunks(IterableDataset):
    """The stream as a worker reads it. It yields the worker's number with several samples at a time."""

    dataset: Any
    seed: int

    def __iter__(self) -> Iterator[tuple[int, bytes]]:
        seed_host(self.seed)
        worker = get_worker_info()
        samples = map(_own_copy, self.dataset)
        assert worker
        object.__setattr__(worker, "dataset", self.dataset)
        while chunk := list(itertools.islice(samples, LOOK)):
            yield worker.id, pickle.dumps(chunk)  # as tensors, each would hold a file descriptor


class StreamReader:
    """One rank's place in a stream, from which it can look ahead.

    The stream draws from generators of its own, seeded alike on all ranks, so that they shuffle alike.
    """

    def __init__(
        self, dataset: Any, seed: int, workers: int, config: LoaderConfig, setup: Callable[[int], None] | None
    ) -> None:
        self.dataset = dataset
        self.workers = workers
        self._seed = seed
        self._config = config
        self._setup = setup
        self._loader: DataLoader | None = None
        self.has_state = not workers and hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        self.is_sketching = True
        self.begin(0)

    def begin(self, number: int, state: Any = None) -> None:
        """Begin pass `number`, from its start or from a state that the dataset has saved."""
        self.close()
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(number)
        if state is not None:
            self.dataset.load_state_dict(copy.deepcopy(state))
        self.number = number
        self.position = 0
        self._generators = HostGenerators.seeded(derive(self._seed, "stream", number))
        self._start = self._own_state() if state is None else state
        self._ahead: deque[Any] = deque()
        self._samples: Iterator[Any] | None = None
        self._anchor: dict[str, Any] | None = None  # the dataset's latest usable state, and where it was taken
        self._is_dry = False  # the pass has no samples beyond `_ahead`
        self.first_of_workers: dict[int, int] = {}
        self.sketches: defaultdict[int, Sketch] = defaultdict(Sketch)  # of this pass, by worker

    def rewind(self) -> None:
        self.begin(self.number, self._start)

    def close(self) -> None:
        if self._loader is not None:
            end_workers(self._loader)
        self._loader = self._samples = None

    def _open(self) -> Iterator[Any]:
        if not self.workers:
            yield from (self._noted(0, _own_copy(sample)) for sample in self.dataset)
            return
        warnings.filterwarnings("ignore", "This DataLoader will create")
        self._loader = DataLoader(
            _InChunks(self.dataset, derive(self._seed, "stream", self.number)),
            batch_size=None,
            collate_fn=unchanged,
            num_workers=self.workers,
            worker_init_fn=self._setup,
            multiprocessing_context=self._config.start_method,
            prefetch_factor=4 * self._config.prefetch,
            persistent_workers=True,
        )
        for worker, content in start_workers(self._loader):
            chunk = pickle.loads(content)
            if worker not in self.first_of_workers:
                self.first_of_workers[worker] = digest(list(map(digest, chunk)))
            yield from (self._noted(worker, sample) for sample in chunk)

    def _noted(self, worker: int, sample: Any) -> Any:
        if self.is_sketching:
            self.sketches[worker].add(digest(sample))
        return sample

    def look(self, count: int = LOOK) -> list[Any]:
        """Return the next samples without consuming them."""
        if len(self._ahead) < count and not self._is_dry:
            with self._generators.applied():
                self._samples = self._samples or self._open()
                for sample in itertools.islice(self._samples, count - len(self._ahead)):
                    self._ahead.append(sample)
                    report_progress()
            self._is_dry = len(self._ahead) < count
        return list(itertools.islice(self._ahead, count))

    def take(self, count: int) -> list[Any]:
        taken = [self._ahead.popleft() for _ in self.look(count)]
        self.position += len(taken)
        return taken

    def _own_state(self) -> Any:
        """Return the dataset's state, or None if it has none, or has ever had one that a checkpoint cannot hold."""
        if not self.has_state:
            return None
        state = self.dataset.state_dict()
        try:
            refuse_unloadable({"its state_dict": state}, "the stream")
        except UserError as error:
            log.warning("%s Until you do, the stream resumes by reading forward.", error)
            self.has_state = False
            return None
        return copy.deepcopy(state)

    def state_dict(self) -> dict[str, Any]:
        # The dataset's own state is of use only while nothing has been read ahead.
        if self.position and not self._ahead and not self._is_dry and (state := self._own_state()) is not None:
            self._anchor = {"state": state, "position": self.position, "generators": self._generators.as_plain_values()}
        place = {"pass": self.number, "position": self.position, "start": self._start, "anchor": self._anchor}
        return {**place, "next": list(map(digest, self.look()))}

    def load_state_dict(self, saved: dict[str, Any]) -> bool:
        """Go to the saved position. Return False if the stream repeats its order, and yet has other samples there.

        The next samples show whether the dataset's state left out a shuffle buffer.
        """
        if (anchor := saved["anchor"]) and self.has_state:
            self.begin(saved["pass"], anchor["state"])
            self._start = saved["start"]
            self._anchor = anchor
            self.position = anchor["position"]
            self._generators = HostGenerators.of(anchor["generators"])
            if self._reaches(saved):
                return True
            log.info("the stream's own state_dict would lose samples, so it is read forward from the start of its pass")
        if saved["pass"] or anchor:
            self.begin(saved["pass"], saved["start"] if self.has_state else None)
        if self._reaches(saved):
            return True
        if not self._config.inexact_resume:
            if self._first_samples(saved) == self._first_samples(saved):
                return False
            self._reaches(saved)
        log.warning(
            "the stream does not come in the order that it had, so the rest of this pass will repeat some samples "
            "and miss others. Seed its shuffling, and count epochs in set_epoch.",
            extra={"this_rank_only": True},
        )
        return True

    def _first_samples(self, saved: dict[str, Any]) -> list[int]:
        self.begin(saved["pass"], saved["start"] if self.has_state else None)
        return list(map(digest, self.look()))

    def _reaches(self, saved: dict[str, Any]) -> bool:
        """Read forward to the saved position, and say whether the samples there are the saved ones."""
        while self.position < saved["position"] and self.take(min(saved["position"] - self.position, 64)):
            pass
        return self.position == saved["position"] and list(map(digest, self.look())) == saved["next"]
