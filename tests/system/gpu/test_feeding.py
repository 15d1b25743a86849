"""Images decoded and cropped on the device, workers and micro-batches sized by themselves."""

import shutil
from pathlib import Path

import generated
import numpy as np
import pytest
import torch
from harness import CUSTOM, assert_same_state, assert_same_weights, checkpoint, on_cpu_and_gpu, solo, summary, torchrun
from inprocess import alone
from PIL import Image, ImageFilter

from trainer.config.schema import Config, LoaderConfig
from trainer.data.image_folder import ImageFolder
from trainer.device.host import usable_cores
from trainer.images import device_decoder
from trainer.loader.choice import count_workers, settle_decoding
from trainer.loader.indexed import IndexedLoader
from trainer.loader.resident import ResidentLoader
from trainer.loader.sampler import BatchSampler
from trainer.loader.split import OpenSplit

PHOTOS = ("data=image_folder", "data.root=photos", "data.size=24", "data.erase=0.5", "train.batch_size=8")


def odd_photos(damaged=True):
    folder = generated.photos("photos", (("train", 2), ("val", 2))) / "train/red"
    noise = np.random.RandomState(0).randint(256, size=(12, 17, 3), dtype=np.uint8)
    photo = Image.fromarray(noise).resize((85, 60)).filter(ImageFilter.SMOOTH)
    for orientation in range(1, 9):
        (exif := Image.Exif())[0x0112] = orientation
        photo.save(folder / f"turned-{orientation}.jpg", exif=exif)
    for name, mode in {
        "cmyk.jpg": "CMYK",
        "grey.jpg": "L",
        "clear.png": "RGBA",
        "palette.gif": "P",
        "bits.bmp": "1",
    }.items():
        photo.convert(mode).save(folder / name)
    photo.save(folder / "a png.jpg", "PNG")
    photo.save(folder / "progressive.jpg", progressive=True)
    photo.resize((941, 667)).save(folder / "large.jpg")  # just under the 40 times that a GPU can shrink
    photo.resize((900, 30)).save(folder / "strip.jpg")
    Image.fromarray(np.full((40, 40), 900, np.uint16)).save(folder / "deep.png")
    if damaged:
        content = (folder / "turned-1.jpg").read_bytes()
        (folder / "cut.jpg").write_bytes(content[:900])
        (folder / "empty.jpg").write_bytes(b"")


def training_split(**options):
    source = ImageFolder(str(Path("photos").absolute()), size=24, erase=0.5, **options)
    return OpenSplit.of(source.open("train", source.describe({})))


def epoch_of(loader):
    sampler = BatchSampler(len(loader.split), 7, 7, shuffle=True)
    loaded = list(
        loader.read(
            micro_batch for step in range(3 * sampler.steps_per_epoch) for micro_batch in sampler.micro_batches(step)
        )
    )
    loader.split.finish_on_device = lambda batch: batch
    images, labels = map(torch.cat, zip(*(loader.finish(item.batch) for item in loaded), strict=True))
    return images.float(), labels, [item.unreadable for item in loaded]


def assert_close_crops(first, second, tolerance):
    assert torch.equal(first[1], second[1]) and first[2] == second[2]
    assert (first[0] - second[0]).abs().mean((1, 2, 3)).max() < tolerance  # of 255, for each image


@pytest.mark.parametrize("decoders", [slice(2), slice(1, 2), slice(0)], ids=["both", "torchvision", "none"])
def test_decoding_on_the_device_gives_the_workers_crops(decoders, monkeypatch):
    odd_photos()
    split, choice = settle_decoding(training_split(), "gpu", Config(), alone(), 1)
    decoded = sum(
        split.dataset[index][1].crop is not None
        for index in range(len(split))
        if "cut" not in split.sample_name(index) and "empty" not in split.sample_name(index)
    )
    assert (choice, decoded) == ("gpu", 6 + 8 + 3)
    monkeypatch.setattr(device_decoder, "_decoders", lambda found=device_decoder._decoders: found()[decoders])
    on_device, in_workers = (epoch_of(IndexedLoader(s, alone(), LoaderConfig())) for s in (split, training_split()))
    assert_close_crops(on_device, in_workers, 3)
    assert sum(map(len, on_device[2])) == 3 * 2


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_the_cache_on_the_device_gives_the_workers_crops(interpolation):
    odd_photos(damaged=False)
    plain = training_split(cache=True, interpolation=interpolation)
    split, _ = settle_decoding(plain, "gpu", Config(), alone(), 1)
    assert_close_crops(
        epoch_of(ResidentLoader(split, alone())), epoch_of(IndexedLoader(plain, alone(), LoaderConfig())), 0.5
    )


def test_auto_keeps_to_the_workers_when_there_is_no_gpu():
    odd_photos()
    assert settle_decoding(training_split(), "auto", Config(), alone(), 1)[1] == "cpu"


@on_cpu_and_gpu
def test_the_device_path_gives_the_same_bytes_on_any_ranks_and_across_a_stop():
    odd_photos()
    settings = (*PHOTOS, "train.invariant=true", "train.epochs=3", "data.decode=gpu")
    solo(*settings, "data.workers=0", "run.dir=one").ok()
    torchrun(2, *settings, "train.max_steps=5", "run.dir=a").ok()
    output = torchrun(3, "run.dir=a", "train.max_steps=null", "data.decode=auto").ok().output
    assert summary("a")["settled"] == {"decode": "gpu"} and "cut.jpg" in output
    assert_same_state("one", "a")


@pytest.mark.gpu
def test_cropping_from_the_cache_is_part_of_the_graph():
    odd_photos(damaged=False)
    settings = (*PHOTOS, "data.cache=true", "data.decode=gpu", "train.epochs=6", "train.deterministic=true")
    solo(*settings, "--multirun", "train.graph=false,auto", "run.dir=s").ok()
    assert summary("s/train.graph=auto")["graph"]["replayed_steps"] == 6
    assert_same_state("s/train.graph=False", "s/train.graph=auto")


def test_workers_follow_the_cores_and_the_room_in_shared_memory(caplog):
    files, tensors = OpenSplit.of([0]), OpenSplit.of(torch.utils.data.TensorDataset(torch.ones(1)))

    def count(split=files, cores=12, room=2**40, on_gpu=True):
        return count_workers(Config(data={"workers": "auto"}), split, 10**7, cores, room, on_gpu)

    assert [count(), count(cores=1.5), count(on_gpu=False), count(tensors), count(cores=64)] == [11, 1, 3, 0, 16]
    assert not caplog.text and count(room=64 << 20) == 1 and "--shm-size" in caplog.text
    Path("cgroup/job/step").mkdir(parents=True)
    Path("own").write_text("0::/job/step\n")
    for folder, limit in (("job", "250000 100000"), ("job/step", "max 100000")):
        Path("cgroup", folder, "cpu.max").write_text(limit)
    assert [usable_cores(set(range(cores)), Path("cgroup"), Path("own")) for cores in (64, 2)] == [2.5, 2]


def test_the_largest_micro_batch_is_found_kept_and_leaves_no_trace():
    model = ("model._target_=planted.Cramped", "+model.norm=true", "+model.dropout=0.3", "+model.room=[20,7]")
    settings = (*CUSTOM, *model, "train.batch_size=48", "train.drop_last=true")
    torchrun(2, "--multirun", *settings, "train.micro_batch_size=auto,6", "run.dir=s").ok()
    found = "s/train.micro_batch_size=auto"
    assert checkpoint(found)["settled"] == {"micro_batch_size": 6}
    assert_same_weights(found, "s/train.micro_batch_size=6")
    shutil.move(found, "a")
    assert "in 8 micro-batches" in solo("run.dir=a", "train.epochs=3").ok().output
    solo(*settings, "model.room=[0]", "model.norm=false", "train.micro_batch_size=auto").refused("not even one sample")


def test_a_worker_whose_memory_keeps_growing_is_named():
    output = solo(*CUSTOM, "data.train._target_=planted.Hoarding", "data.workers=1", "train.epochs=1").ok().output
    assert output.count("NumPy arrays") == 1
