"""Loading an iterable dataset. Each sample is read by one rank, which sends it on if it belongs to another."""

import copy
import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import Any

import numpy as np

from trainer.config.schema import Config
from trainer.errors import UserError
from trainer.loader.base import Loaded
from trainer.loader.overlap import overlap
from trainer.loader.sampler import MicroBatch
from trainer.loader.seeds import derive, seed_host
from trainer.loader.split import OpenSplit
from trainer.loader.stream_reader import LOOK, StreamReader, digest
from trainer.parallel.world import World

log = logging.getLogger(__name__)

_REMINDER_SECONDS = 60
_LONG_LOOK = 256
_OR_INEXACT = "or set loader.inexact_resume=true to go on all the same."


class StreamLoader:
    """Deals a stream's samples out to the ranks, and saves and restores its place.

    All ranks must make the same calls, except for `peek` and `read`.
    """

    regular = False

    def __init__(
        self,
        name: str,
        split: OpenSplit,
        config: Config,
        world: World,
        check: Callable[[Any], object] | None = None,
        worker_setup: Callable[[int], None] | None = None,
    ) -> None:
        self.split = split
        self.unreadable: dict[str, None] = {}
        self._key = f"data.{name}"
        self._config = config
        self._world = world
        self._check = check
        self._setup = worker_setup
        workers = config.data.get("workers", 0)
        self._twin = copy.copy(split.dataset)  # copied before any reading changes a counter in it
        self._reader = self._reader_of(split.dataset, 0 if workers == "auto" else workers)
        self._dealt: dict[int, Any] = {}  # this rank's samples of the step, by their places in the global batch
        self._has_been_scored = False
        self._steps = 0
        try:
            self._find_readers()
        except BaseException:
            self.close()
            raise

    def _reader_of(self, dataset: Any, workers: int) -> StreamReader:
        return StreamReader(dataset, self._config.seed, workers, config=self._config.loader, setup=self._setup)

    def close(self) -> None:
        self._reader.close()

    def _find_readers(self) -> None:
        """Choose the readers. Of ranks or workers whose streams begin with the same samples, only one may read."""
        world = self._world
        reader = self._reader
        declared = self._config.loader.stream_split
        mine = _beginning(reader)
        beginnings = world.all_gather_object(mine)
        first_ranks: dict[tuple[int, ...], int] = {}  # for each beginning, the lowest rank that has it
        for rank, (samples, _) in enumerate(beginnings):
            if samples:
                first_ranks.setdefault(samples, rank)
        if not first_ranks:
            raise UserError(f"{self._key} is a stream with no samples. Check its path and arguments.")
        # A rank that has no samples now may be given a shard in a later pass.
        self._readers = [rank for rank, (samples, _) in enumerate(beginnings) if first_ranks.get(samples, rank) == rank]
        by_workers = all(len(set(firsts)) == len(firsts) for _, firsts in beginnings)
        if declared != "auto":
            self._readers = list(range(world.size)) if declared in ("ranks", "both") else [0]
            by_workers = declared in ("workers", "both")
        elif len(self._readers) > 1 or (by_workers and reader.workers > 1):
            with closing(self._reader_of(self._twin, reader.workers)) as again:
                if not world.all_agree(_beginning(again) == mine):
                    raise UserError(
                        f"{self._key} begins differently each time, so there is no telling whether it splits itself. "
                        "Say how it splits itself: loader.stream_split=none, ranks, workers or both."
                    )
        self._examples = world.scatter_object([reader.look()] * world.size, min(first_ranks.values()))
        self._live = list(self._readers)  # those whose pass has not ended
        if not by_workers and reader.workers > 1:
            reader.workers = 1
            reader.begin(0)
        if world.rank not in self._readers:
            reader.close()
        reader.is_sketching = declared == "auto" and (len(self._readers) > 1 or reader.workers > 1)
        if reader.is_sketching and world.rank in self._readers:
            reader.look(_LONG_LOOK)
        self._refuse_repeats()

    def _refuse_repeats(self) -> None:
        """Refuse readers that share samples. A stream that each shuffles differently looks sharded at first."""
        if not self._reader.is_sketching:
            return
        mine = list(self._reader.sketches.values()) if self._world.rank in self._readers else []
        everyones = [sketch for sketches in self._world.gather_object(mine) for sketch in sketches]
        if self._world.on_first(lambda: overlap(everyones)):
            self._reader.is_sketching = False
            raise UserError(
                f"{self._key} gives several ranks or workers the same samples in other orders, so they are repeated. "
                "Set loader.stream_split=none to have one read it, or give its shuffle one seed on all of them."
            )

    def promises(self) -> str:
        """Describe to the user what is guaranteed for a run on this stream."""
        if len(self._readers) == 1:
            dealing = (
                f"Rank {self._readers[0]} reads it and deals it out, so the batches do not depend on the number of "
                "ranks, but reading gets no faster with more"
            )
        else:
            dealing = (
                "It is assumed to split itself by rank (if not, set loader.stream_split=none), so the batches DEPEND "
                "on the number of ranks, and the run must continue on as many"
            )
        if self._reader.workers > 1:
            dealing += ". It splits itself by worker, so the batches DEPEND on data.workers, which must stay as it is"
        way = "by reading forward"
        if self._reader.has_state:
            way = "through its state_dict, or if that loses samples, by reading forward"
        return (
            f"{self._key} is a stream: each sample is used once a pass, and a hang is still diagnosed. {dealing}. "
            f"It resumes {way}; that is exact if its order repeats, which is checked."
        )

    def _fill(self, owners: list[int], places: list[int]) -> list[int]:
        """Send a sample for each place to the rank that owns it. Return the places left empty when the pass ends."""
        world = self._world
        while places and self._live:
            asked = self._places_by_reader(owners, places)
            samples = self._reader.take(len(asked.get(world.rank, ())))
            counts = world.all_gather_object(len(samples))
            for reader, wanted in asked.items():
                parcels: list[dict[int, Any]] = [{} for _ in range(world.size)]
                if reader == world.rank:
                    for place, sample in zip(wanted, samples, strict=False):
                        parcels[owners[place]][place] = sample
                travels = any(owners[place] != reader for place in wanted[: counts[reader]])
                self._dealt.update(world.scatter_object(parcels, reader) if travels else parcels[world.rank])
                if counts[reader] < len(wanted):
                    self._live.remove(reader)
            places = sorted(place for reader, wanted in asked.items() for place in wanted[counts[reader] :])
        return places

    def _places_by_reader(self, owners: list[int], places: list[int]) -> dict[int, list[int]]:
        """A rank reads for its own places if it still can. The other places go to the live readers in turn."""
        asked = defaultdict(list)
        live = set(self._live)
        for place in places:
            reader = owners[place] if owners[place] in live else self._live[place % len(live)]
            asked[reader].append(place)
        return asked

    def deal(self, micro_batches: list[MicroBatch]) -> None:
        """Fill all ranks' micro-batches before a step. A new pass begins when one ends, so every step is full."""
        owners = [micro_batch.index % self._world.size for micro_batch in micro_batches for _ in micro_batch.samples]
        self._dealt = {}
        missing = self._fill(owners, list(range(len(owners))))
        self._steps += 1
        if missing or self._steps.bit_count() == 1:  # at the end of a pass, and in steps 1, 2, 4, 8 and so on
            self._refuse_repeats()
        while missing:
            self._reader.is_sketching = False  # one whole pass is evidence enough
            self._reader.begin(self._reader.number + 1)
            self._live = list(self._readers)
            before = len(missing)
            missing = self._fill(owners, missing)
            if len(missing) == before:
                raise self._read_only_once()

    def _read_only_once(self) -> UserError:
        return UserError(
            f"{self._key} has ended, and gave no sample when it was read again. Let its __iter__ start anew."
        )

    def read(self, micro_batches: Iterable[MicroBatch]) -> Iterator[Loaded]:
        for micro_batch in micro_batches:
            places = range(micro_batch.start, micro_batch.start + len(micro_batch.samples))
            yield self._loaded(micro_batch, [self._dealt.pop(place) for place in places])

    def _loaded(self, micro_batch: MicroBatch, samples: list[Any]) -> Loaded:
        seed_host(derive(micro_batch.step_seed, micro_batch.start, "collate"))
        batch = self.split.collate_samples(samples)
        if self._check:
            self._check(batch)
        return Loaded(micro_batch, batch, {})

    def peek(self, micro_batch: MicroBatch) -> Any:
        samples = itertools.islice(itertools.cycle(self._examples), len(micro_batch.samples))
        return self.split.collate_samples(copy.deepcopy(list(samples)))

    def finish(self, batch: Any) -> Any:
        return self.split.finish(batch)

    def read_through(self, batch_size: int, give_up: Callable[[], bool]) -> Iterator[Loaded]:
        """Yield this rank's batches of one whole pass. If any rank gives up, all end early."""
        world = self._world
        reader = self._reader
        is_again = self._has_been_scored
        if is_again:
            reader.rewind()
        self._has_been_scored = True
        self._live = list(self._readers)
        reminded = time.monotonic()
        owners = np.repeat(range(world.size), batch_size).tolist()
        done = 0
        for turn in itertools.count():
            if not world.all_agree(not give_up()):
                return
            self._dealt = {}
            missing = self._fill(owners, list(range(len(owners))))
            done += len(owners) - len(missing)
            places = sorted(self._dealt)
            seed = derive(self._config.seed, turn * world.size + world.rank, False)
            micro_batch = MicroBatch(0, 0, turn * len(owners) + np.array(places), seed)
            if places:
                yield self._loaded(micro_batch, [self._dealt[place] for place in places])
            elif len(missing) < len(owners):  # all ranks yield equally often, as the caller may call collectives
                yield Loaded(micro_batch, None, {})
            if missing:
                break
            if time.monotonic() - reminded > _REMINDER_SECONDS:
                reminded = time.monotonic()
                log.info(f"{done:,} samples of {self._key} are scored so far. Evaluation needs a stream that ends.")
        if is_again and not done:
            raise self._read_only_once()
        self._refuse_repeats()
        reader.is_sketching = False

    def _layout(self) -> list[int]:
        """Return the numbers of ranks and workers. A saved position is valid only with the same numbers."""
        return [self._world.size if len(self._readers) > 1 else 1, max(self._reader.workers, 1)]

    def state_dict(self) -> dict[str, Any]:
        """Gather all readers' positions on rank 0. All ranks must call it."""
        mine = self._reader.state_dict() if self._world.rank in self._readers else None
        places = [place for place in self._world.gather_object(mine) if place]
        return {"layout": self._layout(), "live": [rank in self._live for rank in self._readers], "readers": places}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        places = saved["readers"]
        rank = self._world.rank
        if saved["layout"] != self._layout() or len(places) != len(self._readers):
            self._begin_next_pass(saved)
            return
        self._live = list(itertools.compress(self._readers, saved["live"]))
        is_other = rank in self._readers and not self._reader.load_state_dict(places[self._readers.index(rank)])
        if not self._world.all_agree(not is_other or self._config.loader.inexact_resume):
            raise UserError(
                f"{self._key} does not give the samples that it gave before, so the run would repeat some and miss "
                f"others. Restore the data and the seed of its shuffle, {_OR_INEXACT}"
            )

    def _begin_next_pass(self, saved: dict[str, Any]) -> None:
        """A place in a stream that splits itself means nothing to other readers, unless the pass was at its end."""
        places = saved["readers"]
        if any(place["next"] for place in places):
            ranks, workers = saved["layout"]
            ranks_now, workers_now = self._layout()
            problem = (
                f"{self._key} was split among {ranks} ranks with {workers} workers each, and its place cannot be "
                f"carried over to {ranks_now} with {workers_now}"
            )
            if not self._config.loader.inexact_resume:
                raise UserError(f"{problem}, so the rest of its pass would be lost. Continue as before, {_OR_INEXACT}")
            log.warning("%s. The rest of that pass is left out, and a new one begins.", problem)
        self._reader.begin(places[0]["pass"] + 1)


def _beginning(reader: StreamReader) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the digests of the reader's first samples, and of each worker's first samples."""
    samples = reader.look(LOOK * max(reader.workers, 1))
    return tuple(map(digest, samples)), tuple(reader.first_of_workers.values())
