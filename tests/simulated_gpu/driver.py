"""Devices, their contexts and their generators, below torch's own Python code for them."""

import json
import os
import threading
import types

import torch

from simulated_gpu.patching import around, replace

_Generator, _really_count = torch.Generator, torch._C._cuda_getDeviceCount
_thread = threading.local()
contexts = set()
settings = types.SimpleNamespace(blocks_launches=False)


def has_fault(name):
    """SIMULATED_FAULT lists faults, with commas: "name" for all ranks, or "name:rank" for one."""
    return bool({name, f"{name}:{os.environ.get('RANK', 0)}"} & set(os.environ.get("SIMULATED_FAULT", "").split(",")))


def _visible():
    """The machine's numbers of the GPUs that this process sees."""
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    present = range(int(os.environ["SIMULATED_GPUS"]))
    return list(present) if named is None else [int(n) for n in named.split(",") if n.isdigit() and int(n) in present]


def current():
    return getattr(_thread, "device", 0)


def index_of(device):
    """None for the host."""
    if device is None or isinstance(device, int):
        return device
    device = device if isinstance(device, torch.device) else torch.device(device)
    return None if device.type != "cuda" else current() if device.index is None else device.index


def touch(gpu):
    """Any work on a GPU makes a context there, which on hardware takes half a gigabyte."""
    if gpu not in contexts or torch.cuda._is_in_bad_fork():
        torch.cuda._lazy_init()  # which refuses in a fork
        if gpu >= len(_visible()):
            raise RuntimeError("CUDA error: invalid device ordinal")
        contexts.add(gpu)
        if path := os.environ.get("SIMULATED_LOG"):
            with open(path, "a") as log:
                print(
                    json.dumps({"pid": os.getpid(), "rank": os.environ.get("RANK"), "gpu": _visible()[gpu]}), file=log
                )


def set_device(gpu):
    touch(gpu)
    _thread.device = gpu


def _exchange(gpu, makes_context=True):
    if gpu < 0:
        return -1
    before, _thread.device = current(), gpu
    if makes_context and gpu != before:
        touch(gpu)
    return before


def _count():
    _really_count()  # for torch's own note that forks can no longer use CUDA
    return len(_visible())


def _start():
    if not _count():
        raise RuntimeError("No CUDA GPUs are available")
    settings.blocks_launches = os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"
    torch.cuda.default_generators = tuple(Generator(torch.device("cuda", gpu)) for gpu in range(_count()))


def memory_bytes():
    return int(os.environ.get("SIMULATED_MEMORY_MB", 8192)) << 20


def _properties(gpu):
    number = _visible()[gpu]
    place = {"pci_domain_id": 0, "pci_bus_id": number + 1, "pci_device_id": 0, "uuid": f"simulated-{number}"}
    sizes = {"total_memory": memory_bytes(), "multi_processor_count": 1, "L2_cache_size": 40 << 20, "warp_size": 32}
    rates = {"memory_clock_rate": 1_215_000, "memory_bus_width": 5120, "clock_rate": 1_410_000}
    return types.SimpleNamespace(name="Simulated GPU", major=8, minor=0, **place, **sizes, **rates)


class _AnyGenerator(type(_Generator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, _Generator)


class Generator(_Generator, metaclass=_AnyGenerator):
    """A generator of the CPU that answers with the device that it was made for."""

    def __new__(cls, device="cpu"):
        if index_of(device) is None:
            return _Generator(device)
        generator = super().__new__(cls)
        generator.gpu = index_of(device)
        return generator

    def __init__(self, device="cpu"):
        pass

    @property
    def device(self):
        return torch.device("cuda", self.gpu)


def install():
    replace(
        torch._C,
        _cuda_init=_start,
        _cuda_getDeviceCount=_count,
        _cuda_getDevice=current,
        _cuda_setDevice=set_device,
        _cuda_hasPrimaryContext=contexts.__contains__,
        _accelerator_getDeviceIndex=current,
        _accelerator_setDeviceIndex=set_device,
    )
    replace(
        torch.cuda,
        _device_count_nvml=lambda: len(_visible()),
        _exchange_device=_exchange,
        _maybe_exchange_device=lambda gpu: _exchange(gpu, makes_context=False),
    )
    torch.cuda._get_device_properties = _properties  # torch adds it only when CUDA starts
    replace(torch, Generator=Generator)

    # The kernels are the CPU's, so its autocast serves for both.
    def on_host(kind):
        return "cpu" if kind == "cuda" else kind

    around(torch.autocast, "__init__")(lambda f, self, device_type, *a, **k: f(self, on_host(device_type), *a, **k))
    around(torch, "is_autocast_enabled")(lambda f, device_type="cuda": f(on_host(device_type)))
    around(torch, "get_autocast_dtype")(lambda f, device_type: f(on_host(device_type)))
