"""What the NVIDIA driver says of this machine's GPUs, with no CUDA context, and whether this torch can use them."""

import csv
import ctypes
import functools
import os
import re
import subprocess
from contextlib import suppress
from typing import NamedTuple

import torch

from trainer import compat

_INSTALL = "pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/cu126"


class Gpu(NamedTuple):
    """A GPU as the driver lists it."""

    index_in_smi: str
    address: str
    name: str
    driver: str
    capability: str = ""


@functools.cache
def listed_gpus() -> list[Gpu]:
    for last in (",compute_cap", ""):  # old drivers do not know compute_cap
        with suppress(OSError, subprocess.SubprocessError, TypeError):
            command = ["nvidia-smi", f"--query-gpu=index,pci.bus_id,name,driver_version{last}", "--format=csv,noheader"]
            text = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout
            return [Gpu(*row) for row in csv.reader(text.splitlines(), skipinitialspace=True)]
    return []


def newest_cuda_of_driver() -> int | None:
    """Ask the libcuda that torch will load, since a compatibility package may make it newer than the driver."""
    with suppress(OSError, AttributeError):
        version = ctypes.c_int()
        if ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version)) == 0:
            return version.value // 1000
    return None


def unfit_torch() -> str | None:
    """If this torch cannot use any of the machine's GPUs, return the reason and the remedy."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    gpus = listed_gpus()
    if not gpus:
        return None
    built = torch.version.cuda
    offered = newest_cuda_of_driver()
    if built is None:
        return f"this torch was built without CUDA, and cannot use the {gpus[0].name}. Run: {_INSTALL}"
    if offered and offered < int(built.partition(".")[0]):
        remedy = f"Update the driver, or run: {_INSTALL}" if offered >= 12 else "Update the driver."
        return f"this torch needs CUDA {built}, and driver {gpus[0].driver} goes up to CUDA {offered}. {remedy}"
    oldest = min(map(int, re.findall(r"sm_(\d+)", compat.built_architectures())), default=0)
    if all(re.fullmatch(r"\d+\.\d", gpu.capability) and int(gpu.capability.replace(".", "")) < oldest for gpu in gpus):
        return f"this torch, built for CUDA {built}, has no kernels for the {gpus[0].name}. Run: {_INSTALL}"
    return None


def other_numbering(index: int, address: str) -> str | None:
    """Return a warning if the GPU's numbers differ: CUDA puts the fastest first, and nvidia-smi goes by PCI address."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    asked = visible.split(",")[index].strip() if visible else str(index)
    listed = next((gpu.index_in_smi for gpu in listed_gpus() if gpu.address.lower().endswith(address)), asked)
    if asked.isdigit() and listed != asked:
        return f"CUDA's GPU {asked} is GPU {listed} in nvidia-smi; CUDA_DEVICE_ORDER=PCI_BUS_ID makes the two agree"
    return None
