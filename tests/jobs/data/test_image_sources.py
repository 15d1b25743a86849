"""Folders, shards and tables of the same photos are the same dataset, with the cache and on the GPU."""

import pickle
import random
from pathlib import Path

import generated
import pytest
import torch
import webdataset
from harness import in_own_process, in_turn, on_simulated_gpu, summary
from hub_models import write_csv
from inprocess import alone
from PIL import Image

from trainer.config.schema import Config
from trainer.data.image_folder import ImageFolder
from trainer.data.shards import Shards
from trainer.data.table import Table
from trainer.device import cuda
from trainer.loader.choice import settle_decoding
from trainer.loader.split import OpenSplit
from trainer.protocols import UnreadableSample

GPU = torch.device("cuda", 1)


def pack():
    """Write a shard and a table of each split of photos/."""
    for split in ("train", "val"):
        paths = sorted(Path("photos", split).rglob("*.jpg"))
        rows = [(path.relative_to("photos"), path.parent.name, f"all;{n % 3}", n / 2) for n, path in enumerate(paths)]
        write_csv(f"{split}.csv", rows, header=("file", "colour", "tags", "weight"))
        with webdataset.TarWriter(f"{split}.tar") as shard:
            for number, path in enumerate(paths):
                shard.write({"__key__": str(number), "jpg": path.read_bytes(), "colour": path.parent.name.encode()})


def opened(kind, split, **settings):
    labelled = {"target_kind": "class", "target": "colour", "size": 24, **settings}
    if kind == "shards":
        source = Shards(train="train.tar", val="val.tar", **labelled)
    elif kind == "table":
        source = Table(train="train.csv", val="val.csv", root="photos", input="file", **labelled)
    else:
        source = ImageFolder("photos", size=24, **settings)
    return source.open(split, source.describe({}))


def samples(split):
    random.seed(0)
    return [split[index] for index in range(len(split))]


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("kind", ["shards", "table"])
def test_the_samples_are_those_of_the_folder(kind, cache):
    generated.photos("photos", [("train", 3), ("val", 2)])
    pack()
    for split in ("train", "val"):
        as_a_spawned_worker_gets_it = pickle.loads(pickle.dumps(opened(kind, split, cache=cache)))
        assert as_a_spawned_worker_gets_it.is_cached == cache
        expected = samples(opened("folder", split, cache=cache))
        torch.testing.assert_close(samples(as_a_spawned_worker_gets_it), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "name"), [("shards", r"val\.tar, 1"), ("table", r"photos/val/blue/1\.jpg")])
def test_the_cache_is_reused_until_a_photo_changes_and_names_a_damaged_one(kind, name, monkeypatch):
    generated.photos("photos", [("train", 1), ("val", 2)])
    pack()
    opened(kind, "val", cache=True)
    with monkeypatch.context() as patch:
        patch.setattr("trainer.images.cache.decode", None)
        assert opened(kind, "val", cache=True)[0][0].max() > 200
    Image.new("RGB", (40, 40)).save("photos/val/blue/0.jpg")
    Path("photos/val/blue/1.jpg").write_bytes(b"not a photo")
    if kind == "shards":
        pack()
    split = opened(kind, "val", cache=True)
    assert split[0][0].max() == 0 and len(list(Path(".cache/ddp-trainer").glob("images-*.bin"))) == 1
    with pytest.raises(UnreadableSample, match=name):
        split[1]


@on_simulated_gpu
@in_own_process
def test_the_gpu_proves_itself_on_every_kind_of_target_and_keeps_the_order():
    """The trial compares the GPU's crops and targets with a worker's, and gives way to the CPU if they differ."""
    generated.photos("photos", [("train", 2), ("val", 1)])
    Image.new("RGB", (40, 40), "red").save("photos/train/red/0.jpg", "PNG")
    pack()
    sources = [
        ("shards", {"interleave": 5}),
        ("table", {"target_kind": "labels", "target": "tags"}),
        ("table", {"target_kind": "number", "target": "weight"}),
    ]

    def settle(kind, **settings):
        return settle_decoding(OpenSplit.of(opened(kind, "train", **settings)), "gpu", Config(), alone(GPU), 1)

    with cuda.bound(GPU), pytest.MonkeyPatch.context() as patch:
        for kind, settings in sources:
            for cache in (False, True):
                split, choice = settle(kind, cache=cache, **settings)
                assert choice == "gpu" and (split.resident if cache else split.decode_on_device)
                assert split.interleave == settings.get("interleave")
        patch.setenv("SIMULATED_FAULT", "decoder")
        assert [settle(kind)[1] for kind in ("shards", "table")] == ["cpu", "cpu"]


@pytest.mark.gpu
def test_runs_decode_on_the_gpu_unless_they_began_without_the_key():
    generated.photos("photos", [("train", 3), ("val", 1)])
    pack()
    common = ("data.target=colour", "data.size=24", "data.workers=0", "train.batch_size=4", "train.max_steps=2")
    sources = {
        "shards": ("data=shards", "data.train=train.tar"),
        "table": ("data=table", "data.train=train.csv", "data.root=photos", "data.input=file"),
    }
    jobs = [
        job
        for kind, source in sources.items()
        for job in (
            [*source, *common, "data.decode=gpu", f"run.dir={kind}"],
            [*source, *common, "~data.decode", "~data.cache", f"run.dir=stored-{kind}"],
            [f"run.dir=stored-{kind}", "train.max_steps=3"],
        )
    ]
    in_turn(1, *jobs).ok()
    for kind in sources:
        assert [summary(run)["settled"]["decode"] for run in (kind, f"stored-{kind}")] == ["gpu", "cpu"]
