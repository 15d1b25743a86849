"""What the benchmarks share: starting jobs, and reporting repeated measurements."""

import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent


def torchrun(ranks, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return [*launcher, f"--nproc_per_node={ranks}", *map(str, arguments)]


def trl_settings(precision):
    """What makes a trainer of TRL run on the same devices and in the same precision as ours, and quietly."""
    import torch

    return {
        "bf16": precision == "bf16",
        "model_init_kwargs": {"dtype": "float32"},
        "use_cpu": not torch.cuda.is_available(),
        "ddp_backend": "nccl" if torch.cuda.is_available() else "gloo",
        "ddp_find_unused_parameters": False,
        "report_to": [],
        "disable_tqdm": True,
    }


def run(command, **options):
    """The seconds that it took."""
    started = time.time()
    env = {**os.environ, "LAUNCHED_AT": str(started)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=3600, **options)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return time.time() - started


class Clock:
    """A hook of ours, and the Hugging Face Trainer's callback. It writes the speed that `measure` reads."""

    def __init__(self, batch, untimed_steps):
        self.batch, self.untimed_steps, self.times = batch, untimed_steps, []

    def after_step(self, run=None):
        self.times.append(time.perf_counter())
        if os.environ["RANK"] == "0" and len(timed := self.times[self.untimed_steps - 1 :]) > 1:
            Path("speed.json").write_text(json.dumps(self.batch * (len(timed) - 1) / (timed[-1] - timed[0])))


def measure(command, watch_memory):
    """Samples a second, or the most MB that the job's processes held at once, shared pages counted once.

    Looking at a process's memory slows it, so one run gives only one of the two.
    """
    paths = os.pathsep.join([str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH", "")])
    with tempfile.TemporaryDirectory() as scratch, open(Path(scratch, "log"), "w") as log:
        job = subprocess.Popen(command, cwd=scratch, env={**os.environ, "PYTHONPATH": paths}, stdout=log, stderr=log)
        peak = 0
        while watch_memory and job.poll() is None:
            with suppress(psutil.Error):
                family = psutil.Process(job.pid).children(recursive=True)
                peak = max(peak, sum(process.memory_full_info().pss for process in family))
            time.sleep(0.1)
        if job.wait():
            sys.exit(Path(log.name).read_text())
        return peak / 2**20 if watch_memory else json.loads(Path(scratch, "speed.json").read_text())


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
