"""Throughput, peak memory and time to the first step, beside a DDP script, Lightning, Accelerate and a bare loop.

python benchmarks/compare.py DATA [--workloads mnist ptb resnet18] [--rounds 3] [--ranks N]

DATA holds mnist/, ptb/ and hymenoptera/. Lightning and Accelerate take part if the benchmark extra is installed.
"""

import argparse
import gzip
import importlib.util
import json
import statistics
import tempfile
from pathlib import Path

import torch
from common import HERE, hardware, repeat_photos, run, spread, torchrun, train

COLUMNS = (("speed", 1), ("mb", 0), ("first", 1))
PEERS = ["ddp", *(name for name in ("lightning", "accelerate") if importlib.util.find_spec(name))]
CONTENDERS = ["ours", "bare", *(f"{peer}-{style}" for style in ("tutorial", "tuned") for peer in PEERS)]
if torch.cuda.device_count():
    CONTENDERS += ["ours-eager", "ours-unmarked", "ddp-compiled"]


def lay_out(data, scratch, workload):
    if workload == "mnist":
        (scratch / "MNIST/raw").mkdir(parents=True)
        for file in (data / "mnist").glob("*.gz"):
            (scratch / "MNIST/raw" / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    elif workload == "ptb":
        (scratch / "ptb.train.txt").symlink_to(data / "ptb/ptb.train.txt")
        (scratch / "ptb.valid.txt").write_text("validation is not timed\n")
    else:
        repeat_photos(data / "hymenoptera/train", scratch / "train", 40 if torch.cuda.device_count() else 2)
        (scratch / "val/ants").mkdir(parents=True)
        (scratch / "val/ants/one.jpg").symlink_to(next((scratch / "train/ants").iterdir()))


def report(workload, results):
    print(f"\n{workload}: median (range)\n\n| contender | samples/s | peak MB | first step, s |\n|---|---|---|---|")
    for name, runs in results.items():
        cells = [spread([run[key] for run in runs], digits) for key, digits in COLUMNS]
        print(f"| {name} | {' | '.join(cells)} |")
    speed = {name: statistics.median(run["speed"] for run in runs) for name, runs in results.items()}
    if "ours-unmarked" in speed:
        print(f"the marks cost {speed['ours-unmarked'] / speed['ours'] - 1:.1%} of a step")
    labels = {
        "tutorial": "best peer as its tutorial writes it",
        "tuned": "best peer with our precision and data in memory",
    }
    for kind, label in {**labels, "bare": "bare loop", "compiled": "DDP script with reduce-overhead"}.items():
        if others := [value for name, value in speed.items() if name.endswith(kind)]:
            print(f"ours / {label}: {speed['ours'] / max(others):.2f}", flush=True)
            if "ours-eager" in speed:
                print(f"  with train.graph=false: {speed['ours-eager'] / max(others):.2f}")


def whole_recipe(data, ranks):
    with tempfile.TemporaryDirectory() as scratch:
        summary = train(ranks, scratch, "experiment=mnist", f"data.root={data}/mnist")
    print(f"\nexperiment=mnist, evaluation included: {summary['seconds']:.1f} s, {summary['test']}, {summary['graph']}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("--workloads", nargs="+", default=["mnist", "ptb", "resnet18"])
    parser.add_argument("--against", nargs="+", default=CONTENDERS[1:], choices=CONTENDERS[1:])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ranks", type=int, default=torch.cuda.device_count() or 2)
    options = parser.parse_args()
    print(hardware())
    for workload in options.workloads:
        results = {name: [] for name in ["ours", *options.against]}
        with tempfile.TemporaryDirectory() as scratch:
            lay_out(options.data, Path(scratch), workload)
            for _ in range(options.rounds):
                for name in results:  # interleaved, so that a machine's slow spells fall on all alike
                    run(torchrun(options.ranks, HERE / "contenders.py", workload, name), cwd=scratch)
                    results[name].append(json.loads(Path(scratch, "result.json").read_text()))
                    Path(scratch, "result.json").unlink()
        report(workload, results)
    if "mnist" in options.workloads:
        whole_recipe(options.data, options.ranks)


if __name__ == "__main__":
    main()
