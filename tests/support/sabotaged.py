"""`python -m sabotaged` is the trainer on a machine with the fault that SABOTAGE names, as "fault:rank"."""

import contextlib
import os
import sys
import time

import planted
import torch.distributed as dist

from trainer.__main__ import main
from trainer.optim.optimizer import Optimizer
from trainer.parallel import probe
from trainer.step.cuda_graph.capture_check import CaptureCheck
from trainer.step.cuda_graph.replay_check import ReplayCheck

fault, culprit = os.environ["SABOTAGE"].split(":")
all_reduce, fsync = dist.all_reduce, os.fsync
synced_bytes = {}


def faulty_all_reduce(tensor, *args, **kwargs):
    healed = os.environ.get("NCCL_P2P_DISABLE") == "1" and os.environ.get("NCCL_SHM_DISABLE") == "1"
    if fault == "link-hangs" and not healed:
        time.sleep(1000)
    all_reduce(tensor, *args, **kwargs)
    if fault == "link-corrupts" and not healed and tensor.numel() > 1000:
        tensor[-1] = 0


def slow_fsync(descriptor):
    """Writes only reach the page cache; the wait for a disk of 32 MB/s comes here."""
    file = os.fstat(descriptor)
    time.sleep(max(file.st_size - synced_bytes.get(file.st_ino, 0), 0) / 32e6)
    synced_bytes[file.st_ino] = file.st_size
    fsync(descriptor)


def set_python_lr(optimizer, *arguments, set_lr=Optimizer.set_lr):
    lr = set_lr(optimizer, *arguments)
    for group in optimizer.groups:
        group["lr"] = lr
    return lr


if os.environ.get("UNGUARDED"):  # shows what the capture check and the replay check protect from
    CaptureCheck.watching, ReplayCheck.disagreement = lambda _: contextlib.nullcontext(), lambda *_: None
if os.environ.get("TRY_NCCL_FALLBACKS"):
    probe.FALLBACKS["cpu"] = probe.FALLBACKS["cuda"]
if os.environ.get("RANK", "0") == culprit:
    dist.all_reduce = faulty_all_reduce
    if fault == "absent":
        planted.strike("sleep")
    if fault == "slow-disk":
        os.fsync = slow_fsync
    if fault == "frozen-lr":
        Optimizer.set_lr = set_python_lr
    if fault == "other-config":
        sys.argv.append("optimizer.lr=0.5")
sys.exit(main())
