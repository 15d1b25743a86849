"""Shards that the webdataset package wrote."""

import gzip
import tarfile
from collections import Counter
from pathlib import Path

import generated
import numpy as np
import pytest
import streams
import torch
import webdataset
from architectures import tokenizer
from harness import assert_same_weights, solo, summary, torchrun
from hypothesis import given
from hypothesis import strategies as st

from trainer.config.schema import LoaderConfig
from trainer.data.image_folder import ImageFolder
from trainer.data.shards import Shards
from trainer.errors import UserError
from trainer.loader.order import InterleavedOrder
from trainer.loader.stream_reader import StreamReader
from trainer.splits.streams import as_stream


def write(samples, per_shard=20):
    with webdataset.ShardWriter("s-%03d.tar", maxcount=per_shard, verbose=0) as shards:
        for number, sample in enumerate(samples):
            shards.write({"__key__": f"é/{number:04}", **sample})


def numbered(count=streams.SIZE):
    write({"npy": streams.INPUTS[n].numpy(), "cls": int(streams.LABELS[n]), "json": {"n": n}} for n in range(count))


def source(**settings):
    return Shards(**{"target_kind": "class", "train": "s-*.tar", **settings})


def test_each_sample_once_across_a_stop_on_two_ranks_and_a_resume_on_three():
    numbered()
    job = (
        *(
            "data=shards",
            "data.train=s-{000..002}.tar",
            "data.val=s-*.tar",
            "data.transform._target_=streams.of_members",
        ),
        *("model=custom", "model._target_=planted.Net", "task=custom", "task._target_=streams.noting_task"),
        *("train.batch_size=6", "train.epochs=2", "data.interleave=2"),
    )
    torchrun(2, *job, "train.max_steps=4", "run.dir=a").ok()
    torchrun(3, "run.dir=a", "train.max_steps=null").ok()
    order, everything = streams.seen("seen-train"), list(range(streams.SIZE))
    assert sorted(order[:53]) == sorted(order[53:]) == everything and Counter(streams.seen("seen-val")) == Counter(
        everything * 3
    )
    solo(*job, "run.dir=alone").ok()
    assert_same_weights("alone", "a", 1e-6)
    assert summary("a")["val"]["count"] == streams.SIZE


def test_pictures_are_those_of_the_folder_and_a_sample_without_a_label_is_skipped():
    photos = sorted(generated.photos("photos", [("val", 3)]).rglob("*.jpg"))
    samples = [
        {"jpg" if n % 2 else "JPEG": path.read_bytes(), "json": {"colour": path.parent.name}}
        for n, path in enumerate(photos)
    ]
    write([*samples[:4], {"jpg": b"x"}, *samples[4:]], per_shard=4)
    shards, folder = source(train=None, val="s-*.tar", target="json:colour", size=24), ImageFolder("photos", size=24)
    info = shards.describe({})
    assert info == folder.describe({})
    ours, theirs = shards.open("val", info), folder.open("val", info)
    assert shards.records("val").arrays.facts["reasons"] == ["s-001.tar, é/0004: it has no json:colour, only jpg"]
    torch.testing.assert_close([ours[n] for n in range(len(ours))], [theirs[n] for n in range(9)], rtol=0, atol=0)


def test_a_class_number_is_its_outputs_number():
    write({"npy": np.zeros(2), "cls": number} for number in (11, 2, 10))
    split = source().open("train", info := source().describe({}))
    assert len(info.classes) == 12 and [split[index][1] for index in range(3)] == [11, 2, 10]


def test_the_index_is_made_once_and_again_when_a_shard_changes(monkeypatch):
    numbered()
    split = source().open("train", info := source().describe({}))
    assert torch.equal(split[41][0], streams.INPUTS[41]) and split[41][1] == streams.LABELS[41]
    with monkeypatch.context() as patch:
        patch.setattr(Shards, "scan", lambda *_: pytest.fail("scanned again"))
        assert len(source().open("train", info)) == 53
    numbered(45)
    assert len(source().open("train", info)) == 45


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: data[:5000], "cut short"),
        (lambda data: data[: data.index(b"PaxHeader", 9000) // 512 * 512], "cut short"),
        (lambda data: data[:6144] + bytes(1024) + data[7168:], "damaged"),
        (lambda data: b"", "cut short"),
        (gzip.compress, "compressed"),
    ],
)
def test_a_bad_shard_is_named(spoil, cause):
    numbered()
    Path("s-001.tar").write_bytes(spoil(Path("s-001.tar").read_bytes()))
    with pytest.raises(UserError, match=rf"s-001\.tar is .*{cause}"):
        source().describe({})
    with pytest.raises(UserError, match=r"no file matches s-003\.tar"):
        source(train="s-{002..003}.tar").describe({})


@given(st.integers(1, 3000), st.integers(1, 40), st.integers(1, 200), st.integers(0, 5))
def test_every_pass_has_each_sample_once_however_it_is_asked_for(size, width, batch, number):
    order = InterleavedOrder(size, 1, width)
    parts = [order.part(number, start, min(start + batch, size)) for start in range(0, size, batch)]
    assert np.array_equal(np.concatenate(parts), InterleavedOrder(size, 1, width).part(number, 0, size))
    assert sorted(np.concatenate(parts)) == list(range(size))


def test_reads_go_forward_and_batches_are_mixed():
    order = InterleavedOrder(100_000, 0, 32)
    first, second = order.part(0, 0, 100_000), order.part(1, 0, 100_000)
    waits = np.diff(np.argsort(first))  # from each sample's read to that of the next in the file
    assert np.mean((waits > 0) & (waits < 256)) > 0.99
    assert np.median([len(set(batch // 1000)) for batch in first.reshape(-1, 100)]) > 20
    assert np.mean(first == second) < 0.01
    assert InterleavedOrder(1000, 0, 4).part(0, 0, 6).tolist() == [
        526,
        619,
        620,
        495,
        588,
        496,
    ]  # stored runs depend on it


def test_the_samples_are_webdatasets_own_also_after_an_empty_shard():
    for number, keys in enumerate([[], ["a", "__b", "__meta__/c", "d/__e"], ["a", "._f/g"]]):
        with webdataset.TarWriter(f"s-{number}.tar") as shard:
            for key in keys:
                shard.write({"__key__": key, "npy": np.zeros(2), "cls": number})
    theirs = [sample["__key__"] for sample in webdataset.WebDataset("s-{0..2}.tar", shardshuffle=False)]
    ours = (shards := source()).open("train", shards.describe({}))
    assert [ours.sample_name(index).partition(", ")[2] for index in range(len(ours))] == theirs


def test_a_shard_that_ends_in_zeros_is_refused():
    numbered(20)
    with tarfile.open("s-000.tar") as shard:
        cut = shard.getmembers()[9].offset
    content = Path("s-000.tar").read_bytes()
    Path("s-000.tar").write_bytes(content[:cut].ljust(len(content), b"\0"))
    with pytest.raises(UserError, match=r"s-000.tar is cut short.* zeros"):
        source().describe({})


@pytest.mark.parametrize("always_checked", [0, 1 << 20])
def test_a_cache_with_zeroed_bytes_is_written_again_and_leaves_no_lock(always_checked, monkeypatch):
    monkeypatch.setattr("trainer.storage.arrays._ALWAYS_CHECKED_BYTES", always_checked)
    numbered()
    expected = source(cache_dir="cache").records("train").arrays["places"].tolist()
    (cache,) = Path("cache").iterdir()
    with open(cache, "r+b") as file:
        file.write(bytes(512))
    assert source(cache_dir="cache").records("train").arrays["places"].tolist() == expected


def test_webdatasets_own_shuffle_differs_from_pass_to_pass_in_a_worker():
    numbered()
    stream = webdataset.WebDataset("s-{000..002}.tar", shardshuffle=False).compose(webdataset.detshuffle(20))
    reader = StreamReader(as_stream("train", stream, None), 0, 1, LoaderConfig(), None)
    orders = []
    for number in (0, 1, 0):
        reader.begin(number)
        orders.append([sample["__key__"] for sample in reader.take(16)])
    reader.close()
    assert orders[0] == orders[2] != orders[1]


def test_a_next_run_holds_out_no_sample_of_shards_that_were_all_trained_on():
    numbered(40)
    first = source(val_fraction=0)
    first.describe({})
    record = first.remember()
    numbered(53)
    grown = source(val_fraction=0.2)
    grown.recall(record, "start")
    held = grown._holdout.division.val
    assert len(held) and min(held) >= 40


def test_texts_reach_the_model_as_their_tokens():
    texts = ["fig plum", "pear", "lime kiwi date"]
    write({"txt": text, "cls": number % 2} for number, text in enumerate(texts))
    shards = source(val="s-*.tar")
    info = shards.describe({})
    info.tokenizer = tokenizer()
    found = [(list(sample["input_ids"]), sample["labels"]) for sample in shards.open("val", info)]
    assert found == [(info.tokenizer(text)["input_ids"], number % 2) for number, text in enumerate(texts)]
