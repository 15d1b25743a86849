"""Text files, streams, and the language models."""

import codecs
import math
import unicodedata
from collections import Counter
from pathlib import Path

import generated
import numpy as np
import pytest
import torch
from harness import checkpoint, real_data, solo, summary
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from trainer.data.text import Streams, Text
from trainer.errors import UserError
from trainer.models.recurrent import RecurrentModel
from trainer.tasks import decoder_loss
from trainer.text import words

CLEAN = "the café is open\nso is the bar\n"


def tokens_of(source, split):
    info = source.describe({})
    streams = source.open(split, info)
    targets = streams[np.arange(len(streams))][1]
    in_order = targets.view(-1, streams.stream_count, targets.shape[1]).transpose(0, 1).flatten()
    return [info.vocabulary[number] for number in in_order.tolist() if number >= 0]


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        ("\n" + CLEAN.replace("\n", " \n\n \t\n")).encode(),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-32"),
        CLEAN.rstrip().encode(),
        unicodedata.normalize("NFD", CLEAN).encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(content):
    for name in ("wiki.train.tokens", "wiki.valid.tokens"):
        Path(name).write_bytes(content)
    assert tokens_of(Text(".", 2), "train") == CLEAN.replace("\n", " <eos> ").split()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"a b\r\n" * 9000 + b"caf\xe9\n", "line 9001.*0xe9"),
        (b"a line\0\n", "line 1.*NUL"),
        (b"\n \n", "no text"),
    ],
    ids=["latin-1", "binary", "blank"],
)
def test_unreadable_text_gets_its_file_and_line(content, words):
    Path("book.txt").write_bytes(content)
    with pytest.raises(UserError, match=f"book.txt.*{words}"):
        Text("book.txt", 2).describe({})


def test_one_file_is_split_in_order_and_unseen_tokens_become_unk():
    Path("book.txt").write_text("abcabcab\n\nabcabcxy\n\n\n")
    source = Text("book.txt", 3, level="char", held_out_fraction=0.1)
    assert tokens_of(source, "train") == [*"abcabcab", "<eos>", "<eos>", *"abcab"]
    assert (tokens_of(source, "val"), tokens_of(source, "test")) == (["c", "<unk>"], ["<unk>", "<eos>"])


def test_tokens_are_mapped_from_a_cache_until_the_file_changes(monkeypatch):
    monkeypatch.setattr(words, "_BLOCK_TOKENS", 7)
    path = generated.text("text") / "train.txt"
    expected = path.read_text().replace("\n", " <eos> ").split()
    assert (
        tokens_of(Text("text", 3), "train") == tokens_of(Text("text", 3, cache_dir="/proc/none"), "train") == expected
    )
    with monkeypatch.context() as patched:
        patched.setattr(words, "read_lines", None)
        assert tokens_of(Text("text", 3), "train") == expected
        by_count = [word for word, _ in Counter(expected).most_common() if word != "<eos>"]
        assert Text("text", 3).describe({}).vocabulary[2:] == by_count
    path.write_text("another text")
    assert tokens_of(Text("text", 3), "train") == ["another", "text", "<eos>"]


@given(st.integers(1, 300), st.integers(1, 40), st.integers(1, 30))
def test_each_token_is_a_target_once_after_the_token_before_it(size, count, steps):
    streams = Streams(np.arange(size, dtype=np.int32), np.arange(1, size + 1), 0, count, steps)
    inputs, targets = streams[np.arange(len(streams))]
    scored = targets >= 0
    assert sorted(targets[scored].tolist()) == list(range(1, size + 1)) and torch.equal(
        inputs[scored] + 1, targets[scored]
    )
    goes_on = scored[count:, 0]
    assert torch.equal(inputs[count:, 0][goes_on], targets[:-count, -1][goes_on])


def test_the_penn_treebank_has_its_published_size():
    source = Text(real_data("ptb"), 20)
    assert [len(tokens_of(source, split)) for split in ("train", "val", "test")] == [929_589, 73_760, 82_430]
    assert len(source.describe({}).vocabulary) == 10_000


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
def test_the_fused_loss_is_cross_entropy(dtype, tolerance, monkeypatch):
    monkeypatch.setattr(decoder_loss, "_BLOCK_ENTRIES", 200)
    torch.manual_seed(0)
    leaves = [(torch.randn(shape) / 2).requires_grad_() for shape in ((23, 8), (30, 8), (30,))]
    targets = torch.randint(30, (23,)).index_fill(0, torch.tensor([0, 11]), -100)
    fused = decoder_loss.DecoderLoss.apply(*leaves, targets, dtype)
    plain = functional.cross_entropy(functional.linear(*leaves), targets, reduction="sum")
    results = [(loss, *torch.autograd.grad(loss * 0.5, leaves)) for loss in (fused, plain)]
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_training_and_perplexity_match_a_plain_loop(cell):
    sizes = {"layers": 2, "embedding_size": 12, "hidden_size": 12, "tied": True}
    settings = (
        "experiment=ptb",
        f"data.root={generated.text('text')}",
        f"model={cell}",
        *(f"model.{k}={v}" for k, v in sizes.items()),
    )
    settings += (
        "train.batch_size=5",
        "data.steps=10",
        "data.eval_streams=1",
        "train.precision=fp32",
        "train.loss_multiplier=10",
    )
    solo(*settings, "optimizer.lr=0", "train.max_steps=1", "run.dir=start").ok()
    solo(*settings, "optimizer.lr=0.1", "train.epochs=1", "train.micro_batch_size=2", "run.dir=a").ok()
    vocabulary = checkpoint("a")["info"]["vocabulary"]

    def read(name):
        words = ["<eos>", *Path("text", name).read_text().replace("\n", " <eos> ").split()]
        return torch.tensor([vocabulary.index(word) for word in words])

    model, state, text = RecurrentModel(len(vocabulary), cell, **sizes), None, read("train.txt")
    model.load_state_dict(checkpoint("start")["model"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for inputs, targets in zip(text[:-1].view(5, -1).split(10, 1), text[1:].view(5, -1).split(10, 1), strict=True):
        logits, state = model(inputs, state and [[part.detach() for part in layer] for layer in state])
        optimizer.zero_grad()
        (functional.cross_entropy(logits.transpose(1, 2), targets, reduction="sum") / 5).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()
    torch.testing.assert_close(checkpoint("a")["model"], dict(model.state_dict()), rtol=0, atol=1e-5)
    text = read("valid.txt")
    loss = functional.cross_entropy(model(text[None, :-1])[0][0], text[1:]).item()
    assert summary("a")["val"] == pytest.approx({"loss": loss, "perplexity": math.exp(loss), "count": 115}, rel=1e-4)
    Path("text/train.txt").write_text(Path("text/train.txt").read_text().replace("dog", "fox"))
    solo("run.dir=a", "train.epochs=2").refused("vocabulary", "fox")
