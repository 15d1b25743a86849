"""Throughput, peak memory and time to the first step, beside a DDP script, Lightning, Accelerate and a bare loop.

python benchmarks/compare.py DATA [--workloads mnist ptb resnet18] [--against bare ...] [--rounds N] [--ranks N]

DATA holds mnist/, ptb/ and hymenoptera/. Lightning and Accelerate take part if the benchmark extra is installed.

A machine's speed drifts, so all contenders stay alive and take short turns. The others are suspended meanwhile. A ratio
is the median over the rounds of two contenders' speeds in the same round.
"""

import argparse
import gzip
import importlib.util
import json
import math
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
import torch
from common import HERE, hardware, repeat_photos, spread, torchrun
from workloads import WORKLOADS

PEERS = ["ddp", *(name for name in ("lightning", "accelerate") if importlib.util.find_spec(name))]
CONTENDERS = ["bare", *(f"{peer}-{style}" for style in ("tuned", "tutorial") for peer in PEERS)]
if torch.cuda.device_count():
    CONTENDERS += ["ours-eager", "ours-unmarked", "ddp-compiled"]
PATIENCE_SECONDS = 600


class Contender:
    """A running job. Each of its ranks reports after a turn, and then waits for a byte that starts the next."""

    def __init__(self, name, workload, ranks, scratch):
        self.speeds, self._log, self._ranks, self._processes = [], scratch / f"{name}.log", [], []
        with socket.create_server(("127.0.0.1", 0)) as server, open(self._log, "w") as log:
            server.settimeout(PATIENCE_SECONDS)
            env = {**os.environ, "LAUNCHED_AT": str(time.time()), "TURNS_PORT": str(server.getsockname()[1])}
            command = torchrun(ranks, HERE / "contenders.py", workload, name)
            self._job = psutil.Popen(command, env=env, cwd=scratch, stdout=log, stderr=subprocess.STDOUT)
            try:
                self._ranks = [server.accept()[0].makefile("rw") for _ in range(ranks)]
                self._await_reports()  # of the warm-up
            except BaseException:
                self.close()
                raise

    def _await_reports(self):
        lines = [rank.readline() for rank in self._ranks]
        if not all(lines):
            sys.exit(f"a contender failed:\n{self._log.read_text()}")
        self.report = json.loads(lines[0]) | {"speed": min(json.loads(line)["speed"] for line in lines)}
        self._processes = [self._job, *self._job.children(recursive=True)]
        self._signal(psutil.Process.suspend)

    def _signal(self, send):
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                send(process)

    def take_turn(self):
        self._signal(psutil.Process.resume)
        for rank in self._ranks:
            print(file=rank, flush=True)
        self._await_reports()
        self.speeds.append(self.report["speed"])

    def close(self):
        with suppress(psutil.NoSuchProcess):
            self._processes += [self._job, *self._job.children(recursive=True)]
        self._signal(psutil.Process.kill)
        self._job.wait()


def lay_out(data, scratch, workload):
    if workload == "mnist":
        (scratch / "MNIST/raw").mkdir(parents=True)
        for file in (data / "mnist").glob("*.gz"):
            (scratch / "MNIST/raw" / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    elif workload == "ptb":
        (scratch / "ptb.train.txt").symlink_to(data / "ptb/ptb.train.txt")
        (scratch / "ptb.valid.txt").write_text("validation is not timed\n")
    else:
        repeat_photos(data / "hymenoptera/train", scratch / "train", 40)
        (scratch / "val/ants").mkdir(parents=True)
        (scratch / "val/ants/one.jpg").symlink_to(next((scratch / "train/ants").iterdir()))


def paired_ratio(ours, theirs):
    """The median, and the two order statistics that hold it with a confidence of about 95%."""
    ratios = sorted(mine / other for mine, other in zip(ours, theirs, strict=True))
    low = max(math.floor(len(ratios) / 2 - 0.98 * math.sqrt(len(ratios))), 0)
    return f"{statistics.median(ratios):.2f} ({ratios[low]:.2f} to {ratios[-1 - low]:.2f})"


def medians(contender, ours):
    ratios = [mine / other for mine, other in zip(ours.speeds, contender.speeds, strict=True)]
    return {"samples_per_second": statistics.median(contender.speeds), "ours_over_this": statistics.median(ratios)}


def report(workload, contenders):
    print(f"\n{workload}\n\n| contender | samples/s (range) | ours / this (95%) | peak MB | first step, s |")
    print("|---|---|---|---|---|")
    for name, each in contenders.items():
        ratio = paired_ratio(contenders["ours"].speeds, each.speeds)
        cells = [name, spread(each.speeds, 1), ratio, f"{each.report['mb']:,.0f}", f"{each.report['first']:.1f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--against", nargs="+", default=CONTENDERS, choices=[*CONTENDERS, "ours-cached"])
    parser.add_argument("--rounds", type=int, help="by default, each workload has its own number")
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    parser.add_argument("--json", type=Path, help="a file to write the medians to")
    options = parser.parse_args()
    print(hardware())
    results = {}
    for workload in options.workloads:
        with tempfile.TemporaryDirectory() as scratch, ExitStack() as jobs:
            lay_out(options.data, Path(scratch), workload)
            contenders = {
                name: jobs.enter_context(closing(Contender(name, workload, options.ranks, Path(scratch))))
                for name in ["ours", *options.against]
            }
            for number in range(options.rounds or WORKLOADS[workload].rounds):
                for name in list(contenders)[:: -1 if number % 2 else 1]:  # so that a steady drift cancels
                    contenders[name].take_turn()
            report(workload, contenders)
            results[workload] = {name: medians(each, contenders["ours"]) for name, each in contenders.items()}
        if options.json:
            options.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
