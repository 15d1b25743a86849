"""The image loader beside torchvision's, an ImageNet-sized index, and long texts.

python benchmarks/loading.py DATA      (DATA holds hymenoptera/ and ptb/)
"""

import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from common import hardware, run, seconds, spread
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from trainer.data.image_folder import ImageFolder
from trainer.data.text import Text
from trainer.device.host import keep_freed_memory
from trainer.images.index import open_index
from trainer.loader.base import load
from trainer.loader.sampler import BatchSampler
from trainer.loader.split import OpenSplit


def images(photos, scratch):
    """What one loader worker does, on one core: batches of 32 augmented images."""
    normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor(), normalize]
    theirs = DataLoader(datasets.ImageFolder(photos / "train", transforms.Compose(steps)), 32, shuffle=True)
    epochs = {"torchvision": lambda: sum(len(labels) for _, labels in theirs)}
    for name, cache in (("uncached", False), ("cached", True)):
        source = ImageFolder(photos, cache=cache, cache_dir=scratch)
        split = OpenSplit.of(source.open("train", source.describe({})))
        sampler = BatchSampler(len(split), 32, 32, shuffle=True)
        epochs[name] = lambda split=split, sampler=sampler: sum(
            len(load(split, sampler.micro_batches(step)[0]).batch[1]) for step in range(sampler.steps_per_epoch)
        )
    speeds = {name: [] for name in epochs}
    for _ in range(9):
        for name, epoch in epochs.items():
            started = time.perf_counter()
            speeds[name].append(epoch() / (time.perf_counter() - started))
    for name, values in speeds.items():
        ratio = statistics.median(values) / statistics.median(speeds["torchvision"])
        print(f"{name}: {spread(values)} images/s, {ratio:.2f} times torchvision")


def worker_growth(index, answer):
    before = psutil.Process().memory_full_info().uss
    for number in range(len(index)):
        index.path(number), index.labels[number]
    answer.put(psutil.Process().memory_full_info().uss - before)


def large_index(scratch):
    root = scratch / "imagenet"
    for label in range(1000):
        (folder := root / f"n{label:08}").mkdir(parents=True)
        (folder / "0.JPEG").touch()
        for number in range(1, 1281):
            os.link(folder / "0.JPEG", f"{folder}/n{label:08}_{number:05}.JPEG")
    time.sleep(2.5)  # an index of folders that have only just changed is not cached
    print(f"index of 1,281,000 files: first scan {seconds(lambda: open_index(root, scratch)):.1f} s")
    started, index = time.perf_counter(), open_index(root, scratch)
    elapsed, size = time.perf_counter() - started, index.names.nbytes + index.ends.nbytes + index.labels.nbytes
    forks = multiprocessing.get_context("fork")
    answer = forks.Queue()
    forks.Process(target=worker_growth, args=(index, answer)).start()
    print(f"from its cache {elapsed:.2f} s, {size / 2**20:.0f} MB; a worker grows by {answer.get() / 2**20:.1f} MB")


def long_text(corpus, scratch):
    """From launch to the end of a run of one step, and the rank's peak memory."""
    for copies in (1, 100):
        (folder := scratch / f"text-{copies}").mkdir()
        with open(folder / "train.txt", "w") as file:
            file.writelines([corpus.read_text()] * copies)
        (folder / "valid.txt").write_text("validation is not timed\n")
        job = (
            "-m",
            "trainer",
            "experiment=ptb",
            f"data.root={folder}",
            f"data.cache_dir={scratch}",
            "train.max_steps=1",
        )
        first, *cached = (run([sys.executable, *job, f"run.dir={folder}/{number}"]) for number in range(4))
        peak = json.loads((folder / "3/metrics.jsonl").read_text())["train/peak_memory_mb"]
        source, started = Text(folder, 64, cache_dir=scratch), time.perf_counter()
        source.open("train", source.describe({}))
        print(
            f"{copies} times PTB: one step from launch to exit takes {first:.1f} s at first and {spread(cached, 1)} s "
            f"from the cache, which opens in {time.perf_counter() - started:.2f} s; {peak:.0f} MB"
        )


if __name__ == "__main__":
    print(hardware())
    data = Path(sys.argv[1]).resolve()
    torch.set_num_threads(1)
    keep_freed_memory()  # for torchvision's loader too
    with tempfile.TemporaryDirectory() as folder:
        images(data / "hymenoptera", Path(folder))
        long_text(data / "ptb/ptb.train.txt", Path(folder))
        large_index(Path(folder))
