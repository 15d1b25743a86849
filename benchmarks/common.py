"""What the benchmarks share: starting jobs, and reporting repeated measurements."""

import json
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

HERE = Path(__file__).resolve().parent


def torchrun(ranks, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return [*launcher, f"--nproc_per_node={ranks}", *map(str, arguments)]


def run(command, **options):
    """The seconds that it took."""
    started = time.time()
    env = {**os.environ, "LAUNCHED_AT": str(started)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=3600, **options)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return time.time() - started


def train(ranks, folder, *overrides):
    """The run's summary."""
    run(torchrun(ranks, "-m", "trainer", f"run.dir={folder}", *overrides))
    return json.loads(Path(folder, "summary.json").read_text())


def spread(values, digits=0):
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def hardware():
    import torch

    cpu = platform.processor()
    if Path("/proc/cpuinfo").exists() and (
        found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    ):
        cpu = found[1] + ", native bf16" * ("bf16" in Path("/proc/cpuinfo").read_text())
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return f"{cpu}, {os.cpu_count()} cores; GPUs: {', '.join(gpus) or 'none'}; torch {metadata.version('torch')}"


def repeat_photos(source, target, copies):
    """A folder of class folders with each photo linked several times, so that an epoch is long enough to time."""
    for photo in Path(source).resolve().glob("*/*.jpg"):
        Path(target, photo.parent.name).mkdir(parents=True, exist_ok=True)
        for copy in range(copies):
            Path(target, photo.parent.name, f"{copy}-{photo.name}").symlink_to(photo)
