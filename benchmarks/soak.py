"""SIGKILLs a run again and again, and checks that it still ends with the unbroken run's bytes.

python benchmarks/soak.py [KILLS] [overrides]

Each kill hits torchrun or one rank. Every other one waits for a checkpoint that is half written. With
distributed.strategy=fsdp, one kill is also followed by a flipped byte in a shard.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from common import torchrun, train

from trainer.compat import tree_map_only
from trainer.storage.torch_files import read_torch_file


def wait_for(condition, job, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        if job.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"the job ended or stalled before it was killed (status {job.poll()})")
        time.sleep(0.001)


def kill_once(folder, overrides, during_save):
    """Whether a half-written checkpoint was left."""
    before = set(folder.glob("checkpoints/step-*"))
    command = torchrun(2, "-m", "trainer", f"run.dir={folder}", *overrides)
    job = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        wait_for(lambda: set(folder.glob("checkpoints/step-*")) - before, job)
        agent = psutil.Process(job.pid)
        family, ranks = agent.children(recursive=True), agent.children()
        first = next(rank for rank in ranks if rank.environ()["RANK"] == "0")
        writer = random.choice(ranks) if any(folder.glob("checkpoints/shards-*")) else first
        time.sleep(random.uniform(0, 0.4))
        if during_save:
            wait_for(lambda: is_torn(folder), job)
        (writer if during_save else random.choice([agent, *ranks])).kill()
        job.wait(60)
    finally:
        job.kill()
    for process in psutil.wait_procs(family, timeout=1)[1]:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                process.wait(5)
    return is_torn(folder)


def is_torn(folder):
    with suppress(OSError):  # pruning removes folders
        return any(folder.glob("checkpoints/.step-*.partial")) or any(folder.glob("checkpoints/*/.*.partial"))
    return False


def flip_a_byte(folder):
    if shards := torch.load(folder / "checkpoints/last.pt", weights_only=True).get("shards"):
        path = folder / "checkpoints" / shards["folder"] / "rank-1.pt"
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)


def main(kills, more):
    random.seed(0)
    overrides = ("train.ema_decay=0.99", "checkpoint.every_steps=5", f"train.epochs={kills + 5}", *more)
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, broken = Path(scratch, "unbroken"), Path(scratch, "broken")
        torn = sum(kill_once(broken, overrides, during_save=number % 2) for number in range(kills))
        flip_a_byte(broken)
        ends = []
        for folder in (unbroken, broken):
            train(2, folder, *overrides)
            saved = tree_map_only(torch.Tensor, torch.clone, read_torch_file(folder / "checkpoints/last.pt"))
            rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
            curve = [(row["step"], row["train/loss"], row.get("val/loss", 0)) for row in rows]
            ends.append([saved["model"], saved["averaged"], saved["optimizer"], curve])
        torch.testing.assert_close(*ends, rtol=0, atol=0)
        print(f"checkpoints found damaged: {len(list(broken.glob('checkpoints/*.damaged')))}")
        print(
            f"{kills} kills, {torn} of them during a save: weights, optimizer state and curves equal the unbroken run's"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 50, sys.argv[2:])
