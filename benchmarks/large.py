"""A simulation: the shapes of Llama 3 go through sharding and one step, on fake tensors and a fake process group.

python benchmarks/large.py

No number is computed and nothing is sent. It counts the memory of rank 0's live tensors, with one sample of 4,096
tokens, bf16, AdamW and recomputed blocks. An allocator's waste, NCCL's buffers and a GPU's context are not in it.
"""

import weakref
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.testing._internal.distributed.fake_pg import FakeStore

from trainer import compat, deferred
from trainer.config.schema import Config, OptimizerConfig, TrainConfig
from trainer.device.choice import autocast
from trainer.engine.memory import GB, needs
from trainer.engine.optimizer_setup import build_optimizer
from trainer.engine.parts import Parts
from trainer.engine.placement import prepare_blocks
from trainer.engine.task import BoundTask
from trainer.parallel.fsdp import FSDPStrategy
from trainer.parallel.sharding import Sharding
from trainer.parallel.strategy import ModelWithLoss
from trainer.parallel.world import World
from trainer.protocols import DataInfo
from trainer.tasks.causal_lm import CausalLM
from trainer.watch.heartbeat import Heartbeat

SHAPES = {"8B": (8, 4096, 14336, 32, 32), "70B": (64, 8192, 28672, 80, 64)}  # ranks, widths, layers and heads


class LiveMemory(compat.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages, self.peak = weakref.WeakSet(), 0

    def now(self):
        return sum(storage.nbytes() for storage in self.storages)

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if any(hasattr(kind, "to_local") for kind in types):
            return NotImplemented  # a DTensor comes back here with its shard
        result = operation(*arguments, **keywords or {})
        made = [leaf.untyped_storage() for leaf in compat.tree_leaves(result) if torch.is_tensor(leaf)]
        self.storages.update(made)
        if any(storage.nbytes() > 1 << 26 for storage in made):
            self.peak = max(self.peak, self.now())
        return result


def outside_the_simulation(work):
    def call(*arguments):
        with unset_fake_temporarily():
            return work(*arguments)

    return call


def simulate(name, ranks, width, inner, layers, heads):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    world = World(torch.device("cpu"), Heartbeat())
    world.size, world.gradient_group, world.host_group = ranks, dist.group.WORLD, dist.group.WORLD
    config = Config(optimizer=OptimizerConfig("adamw"), train=TrainConfig(activation_checkpointing=True))
    sizes = {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }
    shape = transformers.LlamaConfig(**sizes, num_key_value_heads=8, vocab_size=128_256)
    with ExitStack() as stack:
        # These two read real numbers.
        stack.enter_context(
            mock.patch("trainer.parallel.sharding.Lockstep", **{"return_value.reach.return_value": None})
        )
        stack.enter_context(mock.patch.object(Sharding, "_make_mesh", outside_the_simulation(Sharding._make_mesh)))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        model = transformers.AutoModelForCausalLM.from_config(shape, dtype=torch.float32).train()
        model.hub, count = SimpleNamespace(takes_images=False), sum(each.numel() for each in model.parameters())
        estimate = needs(model, config, ranks, ranks)[-1]
        for parameter in model.parameters():
            if parameter.ndim > 1:
                deferred.defer(parameter, None)
        memory = stack.enter_context(LiveMemory())
        (sharding := Sharding(model, config, "bf16", ranks, world)).apply(restores=False)
        parts = Parts(DataInfo(), model, BoundTask.of(CausalLM(DataInfo())), shard_ranks=ranks, sharding=sharding)
        parts.task.around = sharding.gathered
        prepare_blocks(parts, config, world, stack)
        replica = ModelWithLoss(model, list(parts.trained().values()), parts.task, config, world, is_sharded=True)
        strategy = FSDPStrategy(replica, parts.trained(), parts.modules, sharding, world)
        optimizer = build_optimizer(parts, parts.trained(), config, world, set())
        for _ in range(2):  # the second has the optimizer's state beside it
            strategy.zero_grad()
            with strategy.micro_batch(last=True):
                with autocast("bf16", world.device):
                    anchor, outcome = strategy.module({"input_ids": torch.zeros(1, 4096, dtype=torch.long)}, None)
                (outcome.loss + anchor.sum()).backward()
            strategy.accumulate(0, 1, [], None)
            strategy.reduce(None)
            optimizer.step(strategy.gradient_norm([]), torch.zeros(()))
        print(
            f"{name}: {count:,} parameters on {ranks} ranks. A rank holds {memory.now() / GB:.1f} GB after a step "
            f"(estimate: {estimate.state / GB:.1f}), and {memory.peak / GB:.1f} GB at its peak."
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    for label, values in SHAPES.items():
        simulate(label, *values)
