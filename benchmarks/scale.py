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

from trainer.checkpoint.saver import Saver
from trainer.config.schema import Config, TrainConfig
from trainer.engine.loop import Loop
from trainer.engine.metrics_logger import MetricsLogger
from trainer.engine.parts import Parts
from trainer.engine.preparing import assemble
from trainer.engine.task import BoundTask
from trainer.loader.indexed import IndexedLoader
from trainer.loader.split import OpenSplit
from trainer.parallel import strategy as gradients
from trainer.parallel.world import World
from trainer.protocols import DataInfo
from trainer.report.profiler import StepProfiler
from trainer.report.recorder import Recorder, RunDescription
from trainer.storage.run_folder import RunFolder
from trainer.tasks.regression import Regression
from trainer.watch.heartbeat import Heartbeat

SAMPLES, SHARE, STEPS = 1_281_167, 32, 1000


class SilentDDP(DistributedDataParallel):
    """The fake group's futures hold nothing, so the buckets are handed straight back."""

    @functools.wraps(DistributedDataParallel.__init__)
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options, init_sync=False)
        self.register_comm_hook(None, noop_hook)


def microseconds_per_step(ranks, scratch):
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    world, folder = World(torch.device("cpu"), Heartbeat(scratch / "beacon")), RunFolder(scratch)
    world.size, world.gradient_group, world._host_group = ranks, dist.group.WORLD, dist.group.WORLD
    # Objects are exchanged only around saves, and there is nobody to exchange them with.
    world.gather_object, world.on_first = lambda mine: [mine], lambda work: work()
    config = Config(train=TrainConfig(batch_size=SHARE * ranks, steps_per_epoch=STEPS, epochs=1))
    split = TensorDataset(torch.zeros(SAMPLES, 1), torch.zeros(SAMPLES, 1))
    loaders = {"train": IndexedLoader(OpenSplit.of(split), world, config.loader)}
    training = assemble(
        Parts(DataInfo(), torch.nn.Linear(1, 1), BoundTask.of(Regression())), loaders, config, "fp32", world
    )
    state, sampler, recorder = training.state, training.sampler, Recorder()
    folder.begin("")
    recorder.open(folder, RunDescription("", {"ranks": ranks}, {}, 0, STEPS, STEPS, False))
    logger = MetricsLogger(state, recorder, StepProfiler([], scratch), config.log, STEPS, world)
    saver = Saver(state, folder, config.checkpoint, world, recorder.flush)
    Loop(
        state, sampler, loaders, training.step, training.evaluator, saver, logger, training.hooks, bool, config, world
    ).run()
    recorder.close()
    dist.destroy_process_group()
    return 1e6 * sampler.batch_size / logger.throughput.steady()


if __name__ == "__main__":
    print(hardware())
    torch.set_num_threads(1)
    gradients.DistributedDataParallel = SilentDDP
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
