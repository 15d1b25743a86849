"""As much of the GPU path as can be checked with no GPU."""

import collections
import dataclasses
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from harness import CUSTOM, torchrun
from inprocess import alone, trainer_of
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainer.ambient import handling_draws
from trainer.assembly.optimizer import build_optimizer
from trainer.assembly.parts import Parts
from trainer.assembly.task import BoundTask
from trainer.config.schema import Config, OptimizerConfig
from trainer.device import cuda, host
from trainer.device.choice import check_visible_devices, choose_device, fastest_precision
from trainer.doctor import inspection
from trainer.errors import UserError
from trainer.images.pixels import Normalizer
from trainer.launcher import Launch
from trainer.loader.sampler import BatchSampler
from trainer.models import classic, convnet, recurrent, zoo
from trainer.protocols import DataInfo
from trainer.state.recurrent import RecurrentState
from trainer.step.types import Staged
from trainer.tasks.classification import Classification
from trainer.tasks.language_model import LanguageModel
from trainer.tasks.regression import Regression

GPU = torch.device("cuda", 1)


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_local_rank_i_takes_the_ith_device(four_gpus):
    def chosen(devices):
        return [str(choose_device(devices, Launch(rank=rank + 2, local_rank=rank, local_size=2))) for rank in (0, 1)]

    assert (chosen([3, 2]), chosen("auto"), chosen("cpu")) == (
        ["cuda:3", "cuda:2"],
        ["cuda:0", "cuda:1"],
        ["cpu"] * 2,
    )


def test_ranks_may_share_gpus_as_hosts_of_their_own(four_gpus, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    launches, hosts = [Launch(rank, 3, rank, 3) for rank in range(3)], set()
    assert [choose_device([2, 3], launch, share=True).index for launch in launches] == [2, 3, 2]
    for launch in launches:
        cuda.allow_sharing(launch)
        hosts.add(os.environ.pop("NCCL_HOSTID"))
    assert len(hosts) == 3 and os.environ == {"NCCL_IB_DISABLE": "1"}


def test_impossible_device_maps_are_refused(four_gpus, monkeypatch):
    for devices, ranks, words in (
        ("auto", 5, "nproc_per_node=4"),
        ([2, 3], 3, "gives 2"),
        ([2, 4], 1, "GPU 4"),
    ):
        with pytest.raises(UserError, match=words):
            choose_device(devices, Launch(local_size=ranks))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,1")
    with pytest.raises(UserError, match="twice"):
        check_visible_devices()


def test_tensors_are_found_in_any_batch_that_a_collate_function_returns():
    record = dataclasses.make_dataclass("Record", ["tokens"], frozen=True)
    packed = torch.nn.utils.rnn.pack_sequence([torch.zeros(1), torch.zeros(2)], enforce_sorted=False)
    batch = (collections.UserDict(x=torch.zeros(1), name=["a"]), record(torch.zeros(1)), packed)
    mapping, fields, sequence = cuda.map_tensors(lambda tensor: tensor.to("meta"), batch)
    assert mapping["x"].is_meta and fields.tokens.is_meta and sequence.data.is_meta and sequence.sorted_indices.is_meta
    assert mapping["name"] == ["a"] and sequence.batch_sizes.is_cpu and batch[0]["x"].is_cpu


def test_cores_are_shared_out_within_the_allowed_set(monkeypatch):
    monkeypatch.setattr(host, "_physical_core", lambda core: (core % 8, core))  # 8 and up are second threads
    assert [host.core_share({2, 3, 10, 11}, rank, 2) for rank in (0, 1)] == [{2, 10}, {3, 11}]
    assert host.core_share({4, 5}, 2, 3) == {4, 5} and host.parse_cores("0-2,8\n") == {0, 1, 2, 8}


def test_iommu_groups_in_passthrough_are_harmless():
    for number, kind in enumerate(("DMA-FQ", "identity", "DMA")):
        Path(f"groups/{number}").mkdir(parents=True)
        Path(f"groups/{number}/type").write_text(kind)
    assert inspection.translating_iommu_groups(Path("groups")) == 2


def image_case(build, side, **task):
    def batch():
        pixels = torch.zeros(4, side, side, 3, dtype=torch.uint8), torch.zeros(4, dtype=torch.long)
        return Normalizer({"mean": [0.5] * 3, "std": [0.2] * 3})(pixels)

    return lambda: build(5, [3, side, side]), lambda: Classification(DataInfo(), **task), batch


def text_case(cell):
    def batch():
        return [torch.zeros(4, 3, dtype=torch.long)] * 2

    return lambda: recurrent.RecurrentModel(9, cell, 2, 4, 4), lambda: LanguageModel(DataInfo()), batch


CASES = {
    "convnet": image_case(convnet.ConvNet, 28, class_weights=[1, 2, 3, 4, 5], mixup=1.0),
    "cifar_resnet": image_case(lambda *shape: classic.CifarResNet(*shape, 8), 32, cutmix=1.0, label_smoothing=0.1),
    "alexnet": image_case(classic.AlexNet, 64),
    "overfeat": image_case(classic.OverFeat, 72),
    "torchvision": image_case(lambda *shape: zoo.torchvision_model("squeezenet1_1", *shape, False), 64),
    "timm": image_case(lambda *shape: zoo.timm_model("resnet10t", *shape, False), 64),
    "lstm": text_case("lstm"),
    "gru": text_case("gru"),
    "linear": (lambda: torch.nn.Linear(5, 5), Regression, lambda: [torch.zeros(4, 5)] * 2),
}


def built_on(device, case):
    make_model, make_task, make_batch = CASES[case]
    with torch.device(device):
        model, task, batch = make_model(), make_task(), make_batch()
    if isinstance(task, Classification):
        task._classes.append(5)  # as after the first batch, whose labels it reads
    return model, task, batch


@torch.library.impl("aten::_thnn_fused_gru_cell", "Meta")
def gru_cell_shapes(input_gates, hidden_gates, hidden, *biases):
    """torch has no fake version of this GPU kernel."""
    return torch.empty_like(hidden), torch.empty_like(input_gates)


@pytest.mark.parametrize("case", CASES)
def test_everything_lands_on_the_second_gpu(case):
    """A fake tensor refuses any operand that was left on the CPU or on GPU 0."""
    import timm  # noqa: F401  (its import makes real tensors)

    drawn = handling_draws(lambda draw: torch.ones(len(draw()), dtype=torch.float64, device=GPU))
    with FakeTensorMode(), torch.backends.cudnn.flags(enabled=False), drawn:
        model, task, batch = built_on(GPU, case)
        for training in (True, False):
            with torch.no_grad():
                outcome = task(model.train(training), batch, task(model, batch, None).state)
            assert {leaf.device for leaf in tree_leaves(outcome) if isinstance(leaf, torch.Tensor)} == {GPU}


def test_a_loaded_checkpoint_lands_on_the_second_gpu():
    with FakeTensorMode():
        model, task, _ = built_on(GPU, "linear")
        parts = Parts(DataInfo(), model, BoundTask.of(task))
        optimizer = build_optimizer(
            parts, parts.trained(), Config(optimizer=OptimizerConfig("adamw")), alone(GPU), set()
        )
        optimizer.load_state_dict({"weight": {"step": torch.zeros(()), "exp_avg": torch.zeros(5, 5)}})
        recurrent = RecurrentState(2, alone(GPU))
        recurrent.load_state_dict([torch.zeros(2, 3)])
        loaded = [optimizer.state_dict(), recurrent.before(*BatchSampler(8, 2, 2).micro_batches(1))]
        assert {tensor.device for tensor in tree_leaves(loaded)} == {GPU}


class HostReads(TorchDispatchMode):
    """Counts what would make a host wait for its GPU: reading values, and tensors made from host memory."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        self.counts[name] += name in (
            "_local_scalar_dense",
            "nonzero",
            "equal",
            "masked_select",
            "lift_fresh",
        )
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("case", ["convnet", "cifar_resnet", "lstm", "linear"])
@pytest.mark.parametrize("mode", [("train.precision=fp16", "train.clip_norm=1"), ("train.invariant=true",)])
def test_a_step_never_reads_the_device(case, mode, monkeypatch):
    model, task, batch = built_on("cpu", case)
    members = {"fetch_batch": lambda *_: batch, "stream_count": 8, "__len__": lambda _: 80, "__getitem__": None}
    split, reads = type("Split", (), members)(), HostReads()
    data = SimpleNamespace(describe=lambda _: DataInfo(), open=lambda name, _: split if name == "train" else None)
    words = (
        "train.batch_size=8",
        "train.micro_batch_size=4",
        "train.ema_decay=0.9",
        "optimizer=adamw",
        "~data.train",
        *mode,
    )
    with trainer_of({"model": model, "task": task, "data": data}, *words) as trainer, monkeypatch.context() as patch:
        trainer.step(0, trainer.loaders["train"].read(trainer.sampler.micro_batches(0)))
        staged = Staged(batch, trainer.state.recurrent.before(trainer.sampler.micro_batches(1)[0]))
        for name in ("tolist", "numpy", "cpu"):
            patch.setattr(torch.Tensor, name, None)
        with reads, handling_draws(lambda draw: torch.ones(len(draw()), dtype=torch.float64)):
            trainer.step.device_half.run([staged] * 2, 2)
    assert not +reads.counts and "_fused_adamw_" in reads.counts


COUNTING = """
import planted, torch.distributed as dist
class Net(planted.Net):
    def forward(self, inputs):
        if self.training and dist.get_rank() == 0:
            with open("counts", "a") as file:
                print(sum(g._get_sequence_number_for_group() for g in dist.distributed_c10d._world.pg_map), file=file)
        return super().forward(inputs)
"""


def test_a_step_has_one_collective_however_many_micro_batches():
    Path("counting.py").write_text(COUNTING)
    settings = (
        "model._target_=counting.Net",
        "+model.norm=true",
        "train.micro_batch_size=4",
        "train.clip_norm=1",
    )
    torchrun(2, *CUSTOM, *settings, "train.steps_per_epoch=20", "train.epochs=1").ok()
    counts = [int(line) for line in Path("counts").read_text().split()][20:]
    assert [count - counts[0] for count in counts] == [step for step in range(10) for _ in range(2)]


@pytest.mark.parametrize(("capability", "precision"), [((6, 1), "fp32"), ((7, 5), "fp16"), ((8, 0), "bf16")])
def test_the_fastest_precision_is_that_of_the_gpus_tensor_cores(capability, precision, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert fastest_precision(torch.device("cuda", 0)) == precision
