"""Each private call into torch still does what we count on."""

import ast
import pickle

import psutil
import pytest
import torch
import torch.distributed as dist
from harness import ROOT
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from trainer import compat


def test_no_other_module_reaches_into_torch():
    for path in set(ROOT.glob("trainer/**/*.py")) - {ROOT / "trainer/compat.py"}:
        for node in ast.walk(ast.parse(path.read_text())):
            name = ast.unparse(node) if isinstance(node, ast.Attribute) else getattr(node, "module", None) or ""
            assert not (name.startswith("torch.") and "._" in name.replace(".__", "")), (path, name)


def test_lists_of_tensors():
    tensors = [torch.arange(6.0).view(2, 3).T, torch.tensor(2.0)]
    copies = [torch.zeros_like(tensor) for tensor in tensors]
    compat.copy_all(copies, compat.unflatten(compat.flatten(tensors), tensors))
    torch.testing.assert_close(copies, tensors)
    assert compat.total_norm(tensors) == nn.utils.get_total_norm(tensors)


@pytest.mark.parametrize(("skip", "expected"), [(0.0, 0.75), (1.0, 1.0)])
def test_a_fused_optimizer_divides_and_skips(skip, expected):
    weight = nn.Parameter(torch.ones(1))
    weight.grad, optimizer = torch.ones(1), torch.optim.SGD([weight], lr=1.0, fused=True)
    compat.set_divisor_and_skip(optimizer, torch.tensor(4.0), torch.tensor(skip))
    optimizer.step()
    assert weight.item() == expected


def test_modules():
    layer = nn.Linear(2, 2)
    assert compat.own_parameter(layer, "weight") is layer.weight and compat.uncompiled(torch.compile(layer)) is layer
    assert compat.own_parameter(nn.utils.parametrizations.weight_norm(layer), "weight") is None
    assert hasattr(torch.cpu, "_is_avx512_bf16_supported") and isinstance(compat.cpu_has_bf16(), bool)


def test_compilation_is_announced():
    calls = []
    compat.on_compilation(lambda: calls.append("start"), lambda: calls.append("end"))
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert calls == ["start", "end"]


def test_ddp_and_its_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        ddp = DistributedDataParallel(nn.BatchNorm1d(2), **compat.without_buffer_sync())
        compat.stop_timing_iterations(ddp)
        before = compat.collectives_so_far(dist.group.WORLD)
        ddp(torch.rand(2, 2)).sum().backward()
        assert compat.collectives_so_far(dist.group.WORLD) == before + 1
        compat.unhook(ddp)
        with ddp.no_sync():
            ddp(torch.rand(2, 2))
        before = compat.collectives_so_far(dist.group.WORLD)
        ddp(torch.rand(2, 2)).sum().backward()
        assert compat.collectives_so_far(dist.group.WORLD) == before
        assert "version" in pickle.loads(compat.flight_record(False, 1))
    finally:
        dist.destroy_process_group()


def test_workers_are_killed():
    loader, before = DataLoader(range(4), num_workers=1, persistent_workers=True), set(psutil.Process().children())
    next(iter(loader))
    workers = set(psutil.Process().children()) - before
    compat.kill_workers(loader)
    assert workers and not psutil.wait_procs(workers, timeout=5)[1]
