"""Ranks read checkpoints from the file, or get them a tensor at a time. Nothing large is pickled between them."""

import os
import pickle
import sys
from pathlib import Path

import psutil
import torch
from harness import CUSTOM, assert_same_state, torchrun
from inprocess import command

from trainer.parallel import objects, transfer
from trainer.storage.torch_files import copy_out, read_torch_file

WIDTH = 100_000  # the smallest large tensor then has 400 kB
JOB = (*CUSTOM, f"+model.width={WIDTH}", "optimizer=adamw", "distributed.zero=true", "train.ema_decay=0.9")
JOB += ("train.steps_per_epoch=2", "optimizer.lr=1e-5", "data.val.size=9")


def test_no_tensor_travels_in_an_object_collective_with_or_without_a_shared_file_system():
    torchrun(2, module="test_checkpoint_reading").ok()
    assert_same_state("unbroken", "shared"), assert_same_state("unbroken", "apart")
    assert 0 < max(map(int, Path("pickled").read_text().split())) < WIDTH
    assert set(Path("sent").read_text().split()) == {"apart"}


def test_a_tensor_that_is_copied_out_of_a_checkpoint_takes_no_memory_twice_and_can_be_read_again():
    weights = torch.arange(1 << 24, dtype=torch.float32)
    torch.save({"format": 1, "model": {"weight": weights}}, "a.pt")
    target, process = torch.ones_like(weights), psutil.Process()
    before = process.memory_info().rss
    saved = read_torch_file(Path("a.pt"))["model"]["weight"]
    copy_out(saved, target)
    assert process.memory_info().rss - before < weights.nbytes / 4
    assert torch.equal(target, weights) and torch.equal(saved, weights)
    assert copy_out(target, torch.empty_like(target)).equal(weights) and target.equal(weights)  # no file backs this one


def noting(call, file, note):
    def noted(*arguments, **options):
        with open(file, "a") as notes:
            print(note(*arguments), file=notes)
        return call(*arguments, **options)

    return noted


if __name__ == "__main__":
    from trainer.checkpoint import files

    objects.seal = noting(objects.seal, "pickled", lambda sent, _: len(pickle.dumps(sent)))
    transfer.broadcast = noting(transfer.broadcast, "sent", lambda *_: folder)
    for folder in ("unbroken", "shared", "apart"):
        if folder == "apart" and os.environ["RANK"] == "1":
            files.kept_checkpoints = lambda _: []
        for last in ("null",) if folder == "unbroken" else (1, "null"):
            command([*sys.argv[1:], *JOB, f"train.max_steps={last}", f"run.dir={folder}"])
        command([f"run.dir={folder}", "command=evaluate", "weights=last"])
