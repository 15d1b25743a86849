"""Image folders as people really have them, their cache and their augmentation."""

import os
import random
import shutil
import struct
import time
import unicodedata
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import generated
import numpy as np
import pytest
import torch
import torchvision
from harness import assert_same_weights, solo, summary, torchrun
from PIL import Image

from trainer.data.image_folder import ImageFolder
from trainer.errors import UserError
from trainer.images import index as image_index
from trainer.images.decoder import decode
from trainer.protocols import DataInfo, UnreadableSample
from trainer.splits.selection import match_labels
from trainer.storage.arrays import cached_arrays
from trainer.tasks.classification import Classification

SMALL = ("data=image_folder", "data.root=photos", "data.size=24", "data.workers=0", "train.batch_size=8")


def opened(split, root="photos", **options):
    source = ImageFolder(str(Path(root).absolute()), **{"size": 24, **options})
    return source.open(split, source.describe({}))


def names(split):
    return [split.sample_name(index) for index in range(len(split))]


def age(root):
    for folder in (Path(root), *Path(root).rglob("*")):
        os.utime(folder, (1e9, 1e9))


@pytest.mark.parametrize(
    ("name", "make", "expected"),
    [
        ("cmyk.jpg", lambda: Image.new("CMYK", (9, 9), (0, 255, 255, 0)), (255, 0, 0)),
        ("grey.JPEG", lambda: Image.new("L", (9, 9), 90), (90, 90, 90)),
        ("palette.gif", lambda: Image.new("RGB", (9, 9), (0, 0, 255)).quantize(), (0, 0, 255)),
        ("clear.png", lambda: Image.new("RGBA", (9, 9), (0, 0, 0, 0)), (255, 255, 255)),
        ("deep.png", lambda: Image.fromarray(np.full((9, 9), 128 * 257, np.uint16)), (128, 128, 128)),
        ("float.tiff", lambda: Image.fromarray(np.full((9, 9), 0.2, np.float32)), (51, 51, 51)),
        ("bits.bmp", lambda: Image.new("1", (9, 9), 1), (255, 255, 255)),
    ],
)
def test_every_mode_gives_its_colour(name, make, expected):
    make().save(name)
    assert decode(name).getpixel((4, 4)) == pytest.approx(expected, abs=2)


@pytest.mark.parametrize(("name", "top", "dtype"), [("a.png", 1023, np.uint16), ("a.tif", 1.01, np.float32)])
def test_deep_images_share_one_range(name, top, dtype):
    for folder, share in (("bright", 1), ("dim", 0.5)):
        for split in ("train", "val"):
            Path("photos", split, folder).mkdir(parents=True)
            Image.fromarray(np.full((30, 30), top * share, dtype)).save(f"photos/{split}/{folder}/{name}")
    for options in ({}, {"cache": True}):
        assert [int(image.max()) for image, _ in opened("val", **options)] == pytest.approx([255, 127.5], abs=0.6)
    assert [int(image.max()) for image, _ in opened("val", range=[0, top * 2])] == pytest.approx(
        [127.5, 63.75], abs=0.6
    )


def test_exif_rotation_and_the_pixel_limit():
    image, exif = Image.new("RGB", (40, 20), "blue"), Image.Exif()
    image.paste("red", (0, 0, 20, 20))
    exif[0x0112] = 6  # to be turned clockwise, so the left half comes on top
    image.save("turned.jpg", exif=exif)
    assert decode("turned.jpg").size == (20, 40) and decode("turned.jpg").getpixel((10, 5))[0] > 240
    image.save("huge.png")
    content = bytearray(Path("huge.png").read_bytes())
    content[16:24] = struct.pack(">II", 12_000, 9_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    Path("huge.png").write_bytes(content)
    with pytest.raises(UnreadableSample, match=r"huge.png.*100,000,000 pixels"):
        decode("huge.png")


def test_a_messy_folder_gives_every_image_and_lists_the_rest():
    red = generated.photos("photos", [("train", 1)]) / "train/red"
    (red / "day 1").mkdir()
    for name in ("UPPER.JPG", "no extension", "day 1/crème.jpeg", "._0.jpg", "0.jpg~", "mislabelled.png"):
        shutil.copy(red / "0.jpg", red / name)
    for name in ("Thumbs.db", "notes.txt", ".DS_Store"):
        (red / name).write_text("not a picture")
    (red / "link.jpg").symlink_to("0.jpg")
    (red / "loop").symlink_to("..")
    os.mkfifo(red / "pipe.jpg")
    (red.parent / ".ipynb_checkpoints").mkdir()
    index = image_index.open_index(red.parent, Path("cache"))
    assert index.classes == ["blue", "green", "red"] and index.labels.tolist() == [0, 1] + [2] * 6
    assert all(decode(index.path(number)) for number in range(len(index)))
    rest = {"._0.jpg", "0.jpg~", "Thumbs.db", "notes.txt", ".DS_Store", "loop", "pipe.jpg"}
    assert set(index.skipped) == {".ipynb_checkpoints", *(f"red/{name}" for name in rest)}


def test_classes_are_matched_by_name_in_any_unicode_form():
    root = generated.photos("photos")
    shutil.rmtree(root / "val/green")
    (root / "train/red").rename(root / "train" / unicodedata.normalize("NFC", "rosé"))
    (root / "val/red").rename(root / "val" / unicodedata.normalize("NFD", "rosé"))
    assert [label for _, label in opened("val")] == [0] * 5 + [2] * 5
    shutil.copytree(root / "val/blue", root / "val/teal")
    with pytest.raises(UserError, match="teal"):
        opened("val")


def test_folders_are_matched_as_a_tables_labels_are():
    def labels(root, classes):
        source = ImageFolder(root, size=24)
        info = DataInfo(classes=classes, preprocessing=source.describe({}).preprocessing)
        return [label for _, label in source.open("val", info)]

    generated.photos("named", [("val", 1)])
    generated.photos("numbered", [("val", 1)], {"10": (0, 0, 0), "2": (9, 9, 9)})
    assert labels("named", ["RED", "Green", "blue"]) == [2, 1, 0] and labels("numbered", [*"abcdefghijk"]) == [10, 2]
    with pytest.raises(UserError, match="not trained on: red"):
        labels("named", ["RED", "Red", "green", "blue"])
    synsets = [f"n{number:08}" for number in range(1000)]
    imagenet = DataInfo(classes=[f"class {number}" for number in range(1000)])
    assert match_labels(synsets[::-1], imagenet, "t.csv").tolist() == list(range(1000))[::-1]


def test_class_folders_alone_get_a_seeded_stratified_split():
    root = generated.photos("photos", [("all", 10)], {**generated.COLOURS, "test": (9, 9, 9)}) / "all"
    train, val = opened("train", root), opened("val", root)
    assert [label for _, label in val] == [0, 0, 1, 1, 2, 2, 3, 3]
    assert len({*names(train), *names(val)}) == len(train) + len(val) == 40
    assert names(opened("val", root)) == names(val) != names(opened("val", root, split_seed=1))


def test_evaluation_pixels_are_torchvisions_with_and_without_the_cache():
    generated.photos("photos")
    steps = torchvision.transforms
    reference = steps.Compose(
        [
            steps.Resize(27),
            steps.CenterCrop(24),
            steps.ToTensor(),
            steps.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    expected = torch.stack([image for image, _ in torchvision.datasets.ImageFolder("photos/val", reference)])
    for cache in (False, True):
        split = opened("val", cache=cache)
        torch.testing.assert_close(
            split.finish_on_device([torch.stack([image for image, _ in split]), None])[0], expected
        )


@pytest.mark.parametrize("cache", [False, True])
def test_training_crops_and_mirrors(cache):
    Path("photos/train/a").mkdir(parents=True)
    ramp = np.broadcast_to(np.linspace(0, 255, 60)[None, :, None], (60, 60, 3)).astype(np.uint8)
    Image.fromarray(ramp).save("photos/train/a/0.png")
    split = opened("train", cache=cache)
    random.seed(0)
    rises = [int(image[5, -1, 0]) - int(image[5, 0, 0]) for image in (split[0][0] for _ in range(200))]
    assert 75 < sum(rise > 0 for rise in rises) < 125 and 40 < min(map(abs, rises)) < 100 and max(map(abs, rises)) > 220


def test_the_index_and_the_cache_are_reused_until_the_files_change(monkeypatch):
    root = generated.photos("photos")
    age(root)
    opened("val", cache=True)
    with monkeypatch.context() as patched:
        patched.setattr(image_index, "_scan", None)
        patched.setattr("trainer.images.cache.decode", None)
        assert opened("val", cache=True)[0][0][..., 2].float().mean() > 200
    Image.new("RGB", (40, 40)).save(root / "val/blue/0.jpg")
    assert opened("val", cache=True)[0][0].max() == 0
    (root / "val/red/0.jpg").unlink()
    assert len(opened("val", cache=True)) == 14
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9, 9, 100))
    with pytest.raises(UserError, match="GB free"):
        opened("train", cache=True)


@pytest.mark.parametrize(
    ("damaged", "damage"),
    [("*.bin", lambda content: content[:-9]), ("[ik][ne]*.bin", lambda content: bytes(64) + content[64:])],
    ids=["all are cut short", "the index and the keys are overwritten"],
)
def test_damaged_caches_are_rebuilt(damaged, damage):
    age(root := generated.photos("photos", [("all", 5)]) / "all")
    before = opened("val", root, cache=True)
    expected = names(before), list(before)
    paths = list(Path(".cache/ddp-trainer").glob(damaged))
    contents = [path.read_bytes() for path in paths]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(damage(content))
    after = opened("val", root, cache=True)
    assert len(paths) >= 2 and [path.read_bytes() for path in paths] == contents and names(after) == expected[0]
    torch.testing.assert_close(list(after), expected[1], rtol=0, atol=0)


def test_only_the_image_cache_needs_a_folder_that_can_be_written():
    root = generated.photos("photos", [("all", 5)]) / "all"
    assert names(opened("val", root, cache_dir="/proc/none")) == names(opened("val", root))
    with pytest.raises(UserError, match="cannot write the image cache"):
        opened("val", root, cache_dir="/proc/none", cache=True)


def test_one_of_several_ranks_writes_a_cache():
    writers = []

    def write(writer):
        writers.append(writer)
        time.sleep(0.1)
        writer.add("numbers", [1, 2], np.int64)

    with ThreadPoolExecutor(3) as ranks:
        found = list(ranks.map(lambda _: cached_arrays("cache", "name", 1, write)["numbers"].tolist(), range(3)))
    assert len(writers) == 1 and found == [[1, 2]] * 3


def test_nodes_with_their_own_copies_of_the_data_keep_their_own_caches(monkeypatch):
    root = generated.photos("photos")
    for host, moment, files in (("a", 1, 1), ("b", 2, 2), ("a", 3, 2), ("c", 3, 2)):
        monkeypatch.setattr("socket.gethostname", lambda host=host: host)
        os.utime(root / "val/red/0.jpg", (moment, moment))
        opened("val", cache=True)
        assert len(list(Path(".cache/ddp-trainer").glob("images-*.bin"))) == files


def test_mean_and_deviation_are_estimated():
    generated.photos("photos", colours={"dark": (51, 51, 102), "light": (153, 51, 102)})
    steps = ImageFolder("photos", size=24, mean="estimate").describe({}).preprocessing
    assert steps["mean"] == pytest.approx([0.4, 0.2, 0.4], abs=0.02) and steps["std"][0] == pytest.approx(0.2, abs=0.02)


def test_damaged_files_are_named_and_skipped_in_step_up_to_a_cap():
    root = generated.photos("photos")
    for path in (root / "train/red/1.jpg", root / "train/blue/2.jpg", root / "val/green/0.jpg"):
        path.write_bytes(path.read_bytes()[:700])
    one_a_rank = (*SMALL, "train.batch_size=2", "train.eval_batch_size=1", "train.epochs=2")
    output = torchrun(2, "--multirun", *one_a_rank, "data.workers=1", "data.cache=false,true", "run.dir=s").ok().output
    for folder in ("s/data.cache=False", "s/data.cache=True"):
        assert (summary(folder)["val"]["count"], summary(folder)["val"]["unreadable"]) == (14, 1)
    assert all(name in output for name in ("train/red/1.jpg", "train/blue/2.jpg", "val/green/0.jpg"))
    solo(*one_a_rank, "loader.max_unreadable=1").refused("loader.max_unreadable=1", "red/1.jpg")


def test_all_randomness_follows_the_sample_or_the_micro_batch():
    generated.photos("photos")
    augmented = (
        *SMALL,
        "data.trivial_augment=true",
        "data.erase=0.5",
        "data.balanced=true",
        "task.mixup=0.2",
        "task.cutmix=1",
    )
    settings = (
        *augmented,
        "task.label_smoothing=0.1",
        "train.steps_per_epoch=4",
        "train.epochs=2",
        "train.invariant=true",
    )
    solo(*settings, "run.dir=one").ok()
    torchrun(2, *settings, "data.workers=1", "loader.start_method=spawn", "run.dir=two").ok()
    assert_same_weights("one", "two")
    shutil.move("photos/train/red", "photos/train/pink")
    shutil.move("photos/val/red", "photos/val/pink")
    solo("run.dir=one", "train.epochs=3").refused("classes", "gone: red", "new: pink")


@pytest.mark.parametrize("option", ["mixup", "cutmix"])
def test_mixed_labels_have_the_share_that_the_pixels_have(option):
    seen, logits, labels = [], torch.tensor([[1.0, -1.0], [0.5, 2.0]]), torch.tensor([0, 1])

    class Spy(torch.nn.Module):
        def forward(self, images):
            seen.append(images.mean((1, 2, 3)))
            return logits

    random.seed(3)
    images = labels.float().view(2, 1, 1, 1).expand(2, 3, 16, 16)
    loss = Classification(DataInfo(), label_smoothing=0.1, **{option: 1.0})(Spy(), (images, labels), None).loss
    soft = torch.stack([1 - seen[0], seen[0]], dim=1)
    assert 0 < soft[0, 0] < 1
    torch.testing.assert_close(
        loss, torch.nn.functional.cross_entropy(logits, soft, reduction="sum", label_smoothing=0.1)
    )
