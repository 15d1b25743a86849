"""Rank 0's own work per step from 2 to 1,024 ranks, on an index of ImageNet's size.

python benchmarks/scale.py

The real loop runs on torch's fake process group, whose collectives do nothing, with a model of almost no cost.
"""

import functools
import statistics
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from common import hardware, spread
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import TensorDataset

from trainer.config.jobs import local_jobs
from trainer.config.overrides import parse
from trainer.given import Given
from trainer.launcher import Launch
from trainer.parallel import ddp
from trainer.parallel.rendezvous import Rendezvous
from trainer.parallel.world import World
from trainer.report.logs import RankLog
from trainer.runtime.session import Session
from trainer.storage.files import read_json
from trainer.training.trainer import train
from trainer.watch.client import Watch

SAMPLES, SHARE, STEPS = 1_281_167, 32, 1000


class SilentDDP(DistributedDataParallel):
    """The fake group's futures hold nothing, so the buckets are handed straight back."""

    @functools.wraps(DistributedDataParallel.__init__)
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options, init_sync=False)
        self.register_comm_hook(None, noop_hook)


def microseconds_per_step(ranks, scratch):
    dataset = TensorDataset(torch.zeros(SAMPLES, 1), torch.zeros(SAMPLES, 1))
    words = ["task=regression", f"train.batch_size={SHARE * ranks}", f"train.steps_per_epoch={STEPS}", "train.epochs=1"]
    (job,) = local_jobs(parse(words, Given({"model": torch.nn.Linear(1, 1), "data.train": dataset})), str(scratch))
    watch = Watch(Launch(), job.config.watch, None, embedded=True)
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    world = World(torch.device("cpu"), watch.heartbeat)
    world.size, world.gradient_group, world.host_group = ranks, dist.group.WORLD, dist.group.WORLD
    # Objects are exchanged only at the start and around saves, and there is nobody to exchange them with.
    world.gather_object = world.all_gather_object = lambda mine: [mine]
    world.on_first = lambda work: work()
    train(job, Session(Rendezvous(Launch(), watch), watch, RankLog(0), world))
    watch.close()
    dist.destroy_process_group()
    return 1e6 * SHARE * ranks / read_json(job.folder.summary)["samples_per_second"]


if __name__ == "__main__":
    print(hardware())
    torch.set_num_threads(1)
    ddp.DistributedDataParallel = SilentDDP
    times = {ranks: [] for ranks in (2, 32, 1024)}
    for _ in range(5):
        for count, values in times.items():
            with tempfile.TemporaryDirectory() as temporary:
                values.append(microseconds_per_step(count, Path(temporary)))
    for count, values in times.items():
        print(
            f"{count} ranks: {spread(values)} us a step, "
            f"{statistics.median(values) / statistics.median(times[2]):.2f} times 2 ranks"
        )
