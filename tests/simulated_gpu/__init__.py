"""CUDA's rules on CPU memory: unchanged code takes its GPU branches, and fails where a GPU would refuse it.

    PYTHONPATH=tests/simulated_gpu/boot SIMULATED_GPUS=4 torchrun --nproc_per_node=2 -m trainer 'devices=[2,1]'

It finds faults in our code, and proves nothing about hardware or speed. CONTRIBUTING.md lists its settings and gaps.
"""

import importlib
import os
import sys
from importlib.machinery import FileFinder, SourceFileLoader
from pathlib import Path

BOOT = Path(__file__).parent / "boot"


class _AsPartOfTorch(SourceFileLoader):
    """A verdict names the innermost line outside torch. This code stands for torch, so its frames must say so."""

    def get_code(self, name):
        shown = Path(sys.modules["torch"].__file__).parent / "simulated_gpu" / Path(self.path).name
        return compile(self.get_source(name), shown, "exec")


sys.path_importer_cache[__path__[0]] = FileFinder(__path__[0], (_AsPartOfTorch, [".py"]))


def install():
    """For the rest of this process's life, and for its forks."""
    import torch  # noqa: F401

    if str(BOOT) not in os.environ["PATH"]:
        os.environ["PATH"] = f"{BOOT}{os.pathsep}{os.environ['PATH']}"
    for part in ("driver", "streams", "memory", "graphs", "kernels", "batch_norm", "flash", "liger", "nccl", "calls"):
        importlib.import_module(f"{__name__}.{part}").install()
