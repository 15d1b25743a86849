"""MNIST's and CIFAR's files, downloads, and every shipped recipe."""

import gzip
import hashlib
import http.server
import pickle
import socket
import threading
import time
from pathlib import Path

import generated
import numpy as np
import pytest
import torch
import torchvision
from harness import ROOT, checkpoint, real_data, solo, summary, torchrun

from trainer.data.cifar10 import Cifar10
from trainer.data.mnist import Mnist, MnistSample
from trainer.errors import UserError
from trainer.loader.base import load
from trainer.loader.sampler import MicroBatch
from trainer.loader.split import OpenSplit

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def read_all(source, split):
    opened = source.open(split, source.describe({}))
    return opened.finish_on_device(load(OpenSplit.of(opened), MicroBatch(0, 0, np.arange(len(opened)), 1)).batch)


def test_idx_files_in_any_layout_read_as_torchvision_reads_them():
    generated.mnist("plain/MNIST/raw", zipped=False)
    steps = torchvision.transforms
    reference = torchvision.datasets.MNIST(
        "plain", transform=steps.Compose([steps.ToTensor(), steps.Normalize(0.1307, 0.3081)])
    )
    for root in ("plain", generated.mnist("zipped")):
        images, labels = read_all(Mnist(root, ""), "train")
        torch.testing.assert_close(images, torch.stack([image for image, _ in reference]))
        assert labels.tolist() == reference.targets.tolist()


def test_the_test_images_choose_nothing():
    def images(source, split):
        opened = source.open(split, source.describe({}))
        return opened and {opened[index][0].numpy().tobytes() for index in range(len(opened))}

    digits, photos = generated.mnist("digits"), generated.cifar("cifar")
    for source, size in ((MnistSample(), 7000), (Mnist(digits, "", 0.1), 61), (Cifar10(photos, "", True, 0.1), 24)):
        splits = [images(source, split) for split in ("train", "val", "test")]
        assert all(splits) and sum(map(len, splits)) == len(set.union(*splits)) == size
    source = Mnist(digits, "", 0.1, validate_on_test=True)
    assert (len(images(source, "train")), len(images(source, "val")), images(source, "test")) == (40, 21, None)


def test_the_sample_is_real_mnist():
    whole, sample = Mnist(real_data("mnist"), ""), MnistSample()
    for part, each in (("train", 500), ("t10k", 100)):
        (images, labels), (all_images, all_labels) = sample._read(part), whole._read(part)
        assert all(np.array_equal(images[labels == d], all_images[all_labels == d][:each]) for d in range(10))
    (images, labels), (all_images, all_labels) = sample._read("val"), whole._read("train")
    assert all(np.array_equal(images[labels == d], all_images[all_labels == d][500:600]) for d in range(10))


@pytest.mark.parametrize(
    ("name", "damage", "word"),
    [
        (IMAGES, lambda content: content[:-5], "only"),
        (IMAGES, lambda content: gzip.compress(content)[:-200], "cut short"),
        (IMAGES, lambda content: content + b"x", "more"),
        (IMAGES, lambda content: content[:4] + b"\x7f\xff\xff\xff" + content[8:], "limit"),
        (IMAGES, lambda content: b"<html>Not found</html>", "not an IDX"),
        (IMAGES, lambda content: b"", "not an IDX"),
        (LABELS, lambda content: generated.idx_bytes(np.zeros(39)), "39 labels"),
        (LABELS, lambda content: content[:-1] + b"\x2a", "label 42"),
    ],
)
def test_a_cut_or_lying_idx_file_is_named(name, damage, word):
    path = generated.mnist("digits", zipped=False) / name
    path.write_bytes(damage(path.read_bytes()))
    solo("experiment=mnist", "data.root=digits").refused(name, word)


def test_a_missing_file_with_no_network():
    (generated.mnist("digits") / f"{LABELS}.gz").unlink()
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        url = f"data.url=http://127.0.0.1:{unanswered.getsockname()[1]}"
        solo("experiment=mnist", "data.root=digits", url).refused(LABELS, "data.root", "cannot be downloaded")


@pytest.fixture
def mirror():
    folder, requests = generated.mnist("mirror").absolute(), []

    class Slow(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            content = (folder / self.path[1:]).read_bytes()
            self.send_response(200)
            self.end_headers()
            for start in range(0, len(content), 2000):
                self.wfile.write(content[start : start + 2000])
                time.sleep(0.15)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Slow) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"data.url=http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


def test_a_slow_download_happens_once_and_raises_no_alarm(mirror):
    url, requests = mirror
    sums = {path.stem: hashlib.md5(path.read_bytes()).hexdigest() for path in Path("mirror").iterdir()}
    Path("mirrored.py").write_text(f"from trainer.data.mnist import Mnist\nclass Digits(Mnist): checksums = {sums}")
    result = torchrun(
        2, "experiment=mnist", "data._target_=mirrored.Digits", url, "watch.warn_after=2", "run.dir=a"
    ).ok()
    assert len(requests) == 4 and summary("a")["test"]["count"] == 21 and "no progress" not in result.output


def test_a_download_with_the_wrong_checksum_is_not_kept(mirror):
    solo("experiment=mnist", mirror[0]).refused("checksum")
    assert not list(Path("data/mnist").glob("*.gz"))


def test_cifar_from_the_archive_or_the_folder_and_its_augmentation():
    root = generated.cifar("cifar")
    raw = pickle.loads((root / "unpacked/cifar-10-batches-py/test_batch").read_bytes())["data"].reshape(4, 3, 32, 32)
    for source in (Cifar10(root, ""), Cifar10(root / "unpacked", "")):
        images, labels = read_all(source, "test")
        torch.testing.assert_close(images[:, 1], (torch.tensor(raw[:, 1]) / 255 - 0.4822) / 0.2435)
        assert labels.tolist() == [0, 3, 6, 9]
    plain, moved = (read_all(Cifar10(root, "", augment), "train")[0] for augment in (False, True))
    for original, changed in zip(plain, moved, strict=True):
        windows = [
            view[:, y : y + 24, x : x + 24] for view in (original, original.flip(2)) for y in range(9) for x in range(9)
        ]
        assert any(torch.equal(window, changed[:, 4:28, 4:28]) for window in windows)
    assert not torch.equal(plain, moved)


def test_a_cifar_batch_cannot_run_code():
    batch = generated.cifar("cifar") / "unpacked/cifar-10-batches-py/test_batch"
    batch.write_bytes(b"cos\nmkdir\n(Vran\ntR.")
    with pytest.raises(UserError, match="test_batch"):
        read_all(Cifar10("cifar/unpacked", ""), "test")
    assert not Path("ran").exists()


@pytest.mark.parametrize("recipe", sorted(path.stem for path in ROOT.glob("configs/experiment/*.yaml")))
def test_every_recipe_takes_real_steps(recipe):
    solo(*generated.recipe(recipe), "train.max_steps=2", "checkpoint.every_steps=1", "run.dir=a").ok()
    first, second = checkpoint("a", "step-1.pt")["model"], checkpoint("a", "step-2.pt")["model"]
    assert summary("a")["skipped_steps"] == 0 and summary("a")["val"]["count"] > 0
    last = [name for name in first if "pooler" not in name][-1]  # embeddings do not use BERT's pooler
    assert not torch.equal(first[last], second[last])


def test_fashion_mnist_has_its_own_classes():
    solo(
        "data=fashion_mnist",
        f"data.root={generated.mnist('clothes/FashionMNIST/raw').parents[1]}",
        "train.epochs=1",
        "run.dir=a",
    ).ok()
    assert checkpoint("a")["info"]["classes"] == torchvision.datasets.FashionMNIST.classes
