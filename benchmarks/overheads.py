"""What the promises cost: the watchdog, invariance and checkpoints; and whether memory stays flat.

python benchmarks/overheads.py DATA [watch] [invariant] [checkpoint]      (DATA holds mnist/ and hymenoptera/)
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import psutil
import torch
import torchvision
from common import hardware, repeat_photos, seconds, spread, torchrun, train

from trainer.checkpoint.files import CheckpointWriter
from trainer.parallel.replicas import _fingerprint
from trainer.storage.run_folder import RunFolder
from trainer.watch.heartbeat import Heartbeat

PHASE_CHANGES_PER_STEP = 6


def cpu_seconds(pid, thread):
    return int(Path(f"/proc/{pid}/task/{thread}/schedstat").read_text().split()[0]) / 1e9


def watch(data, scratch):
    """A cost of 1% drowns in the noise between two runs, so the watchdog's own CPU time is added up instead."""
    folder = scratch / "mnist"
    command = torchrun(2, "-m", "trainer", "experiment=mnist", f"data.root={data}/mnist", f"run.dir={folder}")
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as job:
        while not (folder / "checkpoints/last.pt").exists() and job.poll() is None:
            time.sleep(0.2)
        family = psutil.Process(job.pid).children(recursive=True)
        (monitor,) = (process for process in family if "trainer.watch.monitor" in process.cmdline())
        before = cpu_seconds(monitor.pid, monitor.pid)
        time.sleep(15)
        share, memory = (cpu_seconds(monitor.pid, monitor.pid) - before) / 15, monitor.memory_info().rss
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    summary, heartbeat = json.loads((folder / "summary.json").read_text()), Heartbeat(scratch / "heartbeat")
    heartbeat_share = timeit.timeit(lambda: heartbeat.enter("data", 1), number=100_000) / 100_000
    heartbeat_share *= PHASE_CHANGES_PER_STEP * summary["samples_per_second"] / 64
    print(f"watch: monitor {share:.2%} of a core, {memory / 2**20:.0f} MB; heartbeat {heartbeat_share:.2%} of a step")
    peak = {row["step"]: row["train/peak_memory_mb"] for row in rows}
    print(f"peak memory after 1 epoch {peak[950]:.0f} MB, after 10 {peak[9380]:.0f} MB; {summary['test']}")


def invariant(data, scratch):
    repeat_photos(data / "hymenoptera/train", scratch / "photos", 3)
    job = ("experiment=finetune", "model.pretrained=false", f"data.root={scratch}/photos", "data.val_fraction=0")
    options = {"default": (), "invariant": ("train.invariant=true",)}
    speeds = {name: [] for name in options}
    for number in range(3):
        for name, overrides in options.items():
            summary = train(2, scratch / f"{name}-{number}", *job, "train.max_steps=12", *overrides)
            speeds[name].append(summary["samples_per_second"])
    cost = statistics.median(speeds["default"]) / statistics.median(speeds["invariant"]) - 1
    print(
        f"ResNet-18: {spread(speeds['default'], 1)} samples/s, "
        f"invariant {spread(speeds['invariant'], 1)}: {cost:.0%} more time"
    )


def checkpoint(_, scratch):
    torch.set_num_threads(1)
    model = torchvision.models.resnet50().to(memory_format=torch.channels_last)
    moments = {name: {"momentum_buffer": torch.randn_like(value)} for name, value in model.named_parameters()}
    content = {"step": 1, "model": model.state_dict(), "averaged": None, "optimizer": moments}
    folder = RunFolder(scratch)
    folder.checkpoints.mkdir()
    writer = CheckpointWriter(folder, 1, content["model"], Heartbeat().flag)

    def plain():
        with open(scratch / "plain.pt", "wb") as file:
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())

    def ours():
        [_fingerprint(parameter) for parameter in model.parameters()]
        writer.start(content, is_best=True)

    before, held_up, plain_times = psutil.Process().memory_info().rss, [], []
    writer.prepare(content)  # as after a run's first step
    writer.wait()
    for _ in range(7):
        held_up.append(1000 * seconds(ours))
        writer.wait()
        plain_times.append(1000 * seconds(plain))
        (scratch / "plain.pt").rename(scratch / f"plain-{len(held_up)}.pt")
    size, grown = (folder.checkpoints / "last.pt").stat().st_size, psutil.Process().memory_info().rss - before
    ratio = statistics.median(held_up) / statistics.median(plain_times)
    print(
        f"checkpoint: training waits {spread(held_up)} ms (first save {held_up[0]:.0f}), "
        f"torch.save {spread(plain_times)} ms: {ratio:.2f}"
    )
    print(f"the state has {size / 2**20:.0f} MB, and memory grew by {grown / 2**20:.0f} MB")


if __name__ == "__main__":
    print(hardware())
    for part in (watch, invariant, checkpoint):
        if part.__name__ in sys.argv[2:] or not sys.argv[2:]:
            with tempfile.TemporaryDirectory(dir=".") as scratch_folder:
                part(Path(sys.argv[1]).resolve(), Path(scratch_folder).resolve())
