"""Each private call into torch still does what we count on, and only compat makes such calls."""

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


def is_private(name):
    is_of_named_tuple = name in ("_replace", "_asdict", "_fields", "_make")
    return name.startswith("_") and not name.startswith("__") and not is_of_named_tuple


def foreign_private_names(source):
    """Return the private names that the source imports, or reads from an object, and does not define itself."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    used = set()
    for node in nodes:
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls", "super()"):
            own.add(node.attr)
        elif isinstance(node, ast.Attribute):
            used.add(node.attr)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            used.update(".".join(paths).split("."))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr", "delattr"):
            used.update(name.value for name in node.args[1:2] if isinstance(name, ast.Constant))
    return set(filter(is_private, used - own))


@pytest.mark.parametrize(
    "source",
    ["model.config._hidden = 1", "getattr(layer, '_hidden', None)", "import a._hidden.b", "from a import _hidden"],
)
def test_a_private_name_is_found_in_each_form(source):
    assert foreign_private_names(source) == {"_hidden"}


def test_only_compat_uses_the_private_names_of_others():
    documented = {"_exit", "_getframe"}  # of os and sys
    found = {
        str(path.relative_to(ROOT)): foreign_private_names(path.read_text()) - documented
        for path in ROOT.glob("trainer/**/*.py")
        if path.parent.name != "compat"
    }
    assert "trainer/api.py" in found
    assert {path: names for path, names in found.items() if names} == {}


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


@pytest.mark.parametrize(
    ("avx512", "amx", "expected"), [(False, False, False), (True, False, True), (False, True, True)]
)
def test_either_set_of_instructions_gives_a_cpu_bf16(monkeypatch, avx512, amx, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: avx512)  # this fails if torch has no such name
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    assert compat.cpu_has_bf16() is expected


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
