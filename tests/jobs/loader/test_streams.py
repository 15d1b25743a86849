"""Iterable datasets: each sample once a pass, on any number of ranks and across stops."""

import os
import random
import signal
from collections import Counter
from pathlib import Path

import pytest
import streams
import torch
from harness import ForkedJob, assert_same_state, assert_same_weights, step_reached, summary, torchrun, torchrun_command
from planted import Net
from streams import SIZE, fit, seen

from trainer.errors import UserError
from trainer.loader.overlap import Sketch, overlap
from trainer.loader.stream_reader import digest

JOB = (
    *("model=custom", "model._target_=planted.Net", "task=custom", "task._target_=streams.noting_task", "data=custom"),
    *("train.batch_size=6", "train.steps_per_epoch=53", "train.epochs=1"),
)


def both(target, **arguments):
    words = [
        f"data.SPLIT._target_=streams.{target}",
        *(f"+data.SPLIT.{key}={value}" for key, value in arguments.items()),
    ]
    return [word.replace("SPLIT", split) for word in words for split in ("train", "val")]


def each(times):
    return Counter(dict.fromkeys(range(SIZE), times))


@pytest.mark.parametrize("kind", ["generator", "hugging_face"])
def test_a_stream_trains_resumes_and_is_scored_exactly_once_on_three_ranks(kind):
    data = both(kind, shuffled=True) + ["data.collate._target_=streams.collate_numbers"] * (kind != "generator")
    output = torchrun(3, *JOB, *data, "train.max_steps=13", "run.dir=a").ok().output
    assert "data.train is a stream" in output and "do not depend on the number of ranks" in output
    output = torchrun(3, "run.dir=a", "train.max_steps=null").ok().output
    assert ("would lose samples" in output) == (kind == "hugging_face") and "warning: the stream" not in output
    assert Counter(seen("seen-train")) == each(6) and Counter(seen("seen-val")) == each(2)
    stream = streams.hugging_face(shuffled=True) if kind != "generator" else streams.generator
    alone = fit("alone", stream, collate=streams.collate_numbers if kind != "generator" else None)
    assert_same_weights("alone", "a", 1e-5)
    assert summary("a")["val"] == pytest.approx(alone.summary["val"], rel=1e-5) and summary("a")["val"]["count"] == SIZE
    order = seen("alone-train")
    assert order[:SIZE] != order[SIZE : 2 * SIZE]


def test_ranks_that_run_dry_at_different_times_neither_hang_nor_skew():
    assert "DEPEND on the number of ranks" in torchrun(3, module="streams").ok().output
    for name, passes in (("by-ranks", 6), ("unseeded", 6), ("idle-rank", 2)):
        assert Counter(seen(f"{name}-train")) == each(passes) and Counter(seen(f"{name}-val")) == each(1)
    assert_same_state("by-ranks", "by-ranks-stopped")
    model = Net()
    model.load_state_dict(torch.load("by-ranks/checkpoints/last.pt")["model"])
    expected = torch.nn.functional.cross_entropy(model(streams.INPUTS), streams.LABELS).item()
    assert summary("by-ranks")["val"] == {"loss": pytest.approx(expected, rel=1e-5), "count": SIZE}


def test_a_place_that_cannot_be_carried_over_is_refused_or_said(capsys):
    fit("a", streams.Split("workers"), "data.workers=2", "train.max_steps=3")
    with pytest.raises(UserError, match="the rest of its pass would be lost"):
        fit("a", streams.Split("workers"), "data.workers=3", "train.max_steps=4")
    fit("a", streams.Split("workers"), "data.workers=3", "train.max_steps=4", "loader.inexact_resume=true")
    assert "The rest of that pass is left out" in capsys.readouterr().err
    fit("b", streams.Shuffled(None), "train.max_steps=3")
    fit("b", streams.Shuffled(None), "train.max_steps=4")
    assert "does not come in the order that it had" in capsys.readouterr().err
    fit("c", streams.Shuffled(1), "train.max_steps=3")
    with pytest.raises(UserError, match="does not give the samples that it gave before"):
        fit("c", streams.Shuffled(2), "train.max_steps=4")


@pytest.mark.parametrize(
    ("seed", "cause"), [("null", "no telling whether it splits"), ("rank", "so they are repeated")]
)
def test_a_stream_that_would_be_repeated_is_refused(seed, cause):
    result = torchrun(2, *JOB, *both("Shuffled", seed=seed), "train.max_steps=1")
    assert result.code and result.output.count(cause) == 1 and "loader.stream_split=none" in result.output


def test_readers_that_share_samples_are_told_from_data_that_has_equal_ones():
    def overlaps(*readers):
        sketches = [Sketch() for _ in readers]
        for sketch, samples in zip(sketches, readers, strict=True):
            for value in samples:
                sketch.add(digest(value))
        return overlap(sketches)

    draws = random.Random(0)
    assert overlaps(*(draws.sample(range(9000), 5000) for _ in range(2)))
    assert not overlaps(range(0, 9000, 2), range(1, 9000, 2), ())
    for kinds in (10, 300, 3000):
        assert not overlaps(*(draws.choices(range(kinds), k=300) for _ in range(3)))
    with pytest.raises(UserError, match="so they are repeated"):
        fit("a", streams.Shuffled("worker"), "data.workers=2")


@pytest.mark.parametrize("stream", [streams.generator, streams.Split("workers")], ids=["whole", "split"])
def test_workers_repeat_nothing_and_resume(stream):
    fit("unbroken", stream, "data.workers=2")
    fit("a", stream, "data.workers=2", "train.max_steps=13")
    fit("a", stream, "data.workers=2", "train.max_steps=null")
    assert Counter(seen("a-train")) == each(6) and Counter(seen("a-val")) == each(2)
    assert_same_state("unbroken", "a")


@pytest.mark.parametrize("stop", [1, 8, 13])
def test_a_stream_with_a_state_resumes_through_it(stop):
    def train(name, *overrides):
        stream = streams.Counting()
        words = [f"run.dir={name}", "train.batch_size=6", "train.steps_per_epoch=20", "train.epochs=1", "devices=cpu"]
        streams.trainer.fit(Net(), stream, task=streams.noting_task, overrides=[*words, *overrides])
        return stream.made

    train("unbroken")
    train("a", f"train.max_steps={stop}")
    made = train("a", "train.max_steps=null")
    assert_same_state("unbroken", "a")
    assert stop == 1 or made[16] == stop * 6 % SIZE  # after the first 16, which show whether it splits itself


def test_a_stream_of_hugging_face_with_no_buffer_resumes_through_its_state(capsys):
    for steps in (13, 22, "null"):
        fit("a", streams.hugging_face(), f"train.max_steps={steps}", collate=streams.collate_numbers)
    stream, expected = streams.hugging_face(), []
    for number in range(6):
        stream.set_epoch(number)
        expected += [row["number"] for row in stream]
    assert seen("a-train") == expected and seen("a-val") == list(range(SIZE)) * 3
    assert "would lose" not in capsys.readouterr().out


def test_a_stop_while_an_endless_stream_is_scored_ends_all_ranks():
    data = ("data.train._target_=streams.generator", "data.val._target_=streams.endless")
    with ForkedJob(torchrun_command(2, *JOB, *data, "train.steps_per_epoch=2", "run.dir=a")) as job:
        job.wait_for(Path("seen-val").exists)
        os.kill(job.process.pid, signal.SIGTERM)
        assert "verdict" not in job.finish(30).output
    assert (summary("a")["status"], step_reached("a")) == ("interrupted", 2)


def test_what_can_be_read_only_once_is_refused():
    class Once(torch.utils.data.IterableDataset):
        samples = streams.generator()

        def __iter__(self):
            return self.samples

    with pytest.raises(UserError, match="Give the generator function"):
        fit("a", streams.generator())
    with pytest.raises(UserError, match="gave no sample when it was read again"):
        streams.trainer.fit(
            Net(), Once(), task=streams.noting_task, overrides=["train.steps_per_epoch=9", "devices=cpu"]
        )
    with pytest.raises(UserError, match=r"Set train\.steps_per_epoch"):
        fit("c", streams.generator, "train.steps_per_epoch=null")
