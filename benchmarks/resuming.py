"""Each rank's peak memory while a model of 100M parameters trains with AdamW, and while that run continues.

python benchmarks/resuming.py [--ranks 3]
"""

import argparse
import os
import resource
import tempfile
from pathlib import Path

import torch
from common import HERE, hardware, train


def layers():
    return torch.nn.Sequential(*(torch.nn.Linear(2000, 2000) for _ in range(25)))


class PeakWriter:
    def after_validation(self, run):
        self.after_step(run)

    def after_step(self, run):
        Path(f"peak-{run.rank}").write_text(str(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=3)
    ranks = parser.parse_args().ranks
    print(hardware())
    os.environ["PYTHONPATH"] = os.pathsep.join([str(HERE), os.environ.get("PYTHONPATH", "")])
    job = ["experiment=linear", "data.features=2000", "model=custom", "model._target_=resuming.layers", "devices=cpu"]
    job += ["optimizer=adamw", "optimizer.lr=1e-5", "+hooks.peak._target_=resuming.PeakWriter", "checkpoint.keep=1"]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name, steps in (("training", 4), ("continuing", 8)):
            train(ranks, "run", *job, f"train.max_steps={steps}")
            print(f"{name}: peak MB by rank:", *(Path(f"peak-{rank}").read_text() for rank in range(ranks)))
