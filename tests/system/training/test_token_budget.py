"""Passes that are cut by tokens, recomputed where they must be, and taken again when memory runs out."""

import itertools
import json
import re
from pathlib import Path

import chat_models
import numpy as np
import pytest
import torch
from cramped import notes, noting
from harness import assert_same_weights, checkpoint, failure, in_turn, on_cpu_and_gpu, on_simulated_gpu, solo, summary
from hypothesis import given
from hypothesis import strategies as st
from inprocess import here

from trainer.errors import UserError
from trainer.loader.sampler import BatchSampler, TokenBudget, batch_size_for

CHATS = ["experiment=sft", "model.name=base", "data.train=chats.jsonl", "data.val=chats.jsonl", "predict.tokens=2"]
EXACT = ["optimizer=sgd", "optimizer.lr=0.05", "train.precision=fp32", "train.batch_size=12"]
JOB = [*CHATS, *EXACT]
PAIRS = ["experiment=dpo", "model.name=base", "data.train=pairs.jsonl", "data.val_fraction=0", *EXACT]
FSDP = "distributed.strategy=fsdp"


@pytest.fixture
def files():
    chat_models.saved(num_hidden_layers=3)
    chat_models.write("chats.jsonl", chat_models.chats(48))
    chat_models.write("pairs.jsonl", chat_models.pairs(48))


def cramped(tokens, place, culprit):
    values = {"_target_": "cramped.Cramped", "tokens": tokens, "place": place, "culprit": culprit}
    return [f"+hooks.cramped.{key}={value}" for key, value in values.items()]


@given(
    st.lists(st.integers(1, 60), min_size=1, max_size=40),
    st.integers(1, 200),
    st.integers(1, 5),
    st.none() | st.integers(1, 9),
    st.booleans(),
)
def test_each_sample_is_in_one_micro_batch_that_keeps_the_limits(lengths, tokens, ranks, most, packs):
    size, lengths = len(lengths), np.array(lengths)
    budget = TokenBudget(tokens, lengths.max(), ranks)
    sampler = BatchSampler(
        size, size, min(most or size, -(-size // ranks)), lengths=lengths, most_samples=most, packs=packs, budget=budget
    )
    dealt = [sampler.micro_batches(0, rank, ranks) for rank in range(ranks)]
    every = sorted(itertools.chain(*dealt), key=lambda each: each.index)
    assert sorted(np.concatenate([each.samples for each in every])) == list(range(size))
    assert [each.start for each in every] == [0, *itertools.accumulate(len(each.samples) for each in every[:-1])]
    assert [len(own) for own in dealt] == [len(sampler.dealt(0, rank, ranks)) for rank in range(ranks)]
    for each in every:
        own = lengths[each.samples]
        assert len(own) == 1 or (own.sum() if packs else len(own) * own.max()) <= tokens
        assert 1 <= len(own) <= (most or size)
    # With so many, even the worst packing fits: no two neighbours could be joined.
    assert not packs or most or len(every) <= 2 * lengths.sum() / tokens + 2 * ranks


def test_the_default_batch_goes_by_the_data_alone_and_is_kept(files, monkeypatch):
    assert list(map(batch_size_for, (10, 15_999, 16_000, 50_000, 10**7))) == [16, 16, 32, 64, 128]
    with monkeypatch.context() as patch:
        patch.setattr("trainer.loader.sampler._LEAST_AUTO_STEPS", 1)
        here(*CHATS, "train.max_steps=1", "run.dir=a")
    here("run.dir=a", "train.max_steps=null")
    assert summary("a")["settled"]["batch_size"] == 32 and (summary("a")["step"], summary("a")["epoch"]) == (2, 1)
    here("run.dir=a", "train.batch_size=32")
    with pytest.raises(UserError, match="batch_size cannot change from 32 to 16"):
        here("run.dir=a", "train.batch_size=16")


@on_cpu_and_gpu
def test_a_budget_changes_no_weight_and_holds_in_evaluation_too(files, device):
    in_turn(2, [*JOB, *noting("whole")], [*JOB, "train.micro_batch_tokens=110", *noting("cut")]).ok()
    assert_same_weights("whole", "cut", 1e-5)
    assert summary("cut")["val"] == pytest.approx(summary("whole")["val"], rel=1e-5)
    assert max(note["tokens"] for note in notes("whole")) > 250
    scored = [note for note in notes("cut") if note["tokens"] > 110]
    assert len(scored) <= 1 and not any(note["training"] for note in scored)  # the three prompts that are answered
    assert not any(note["recomputed"] for note in notes("cut"))


@on_cpu_and_gpu
def test_a_step_that_runs_out_of_memory_on_one_rank_is_taken_again(files, device):
    lora = [*JOB, "model.lora_rank=2"]
    hsdp = ["distributed.strategy=hsdp", "distributed.shard_ranks=2"]
    cases = {
        "ddp_forward": ("sft", [*JOB, "data.workers=1", *cramped(120, "forward", 1)]),
        "ddp_backward": ("sft", [*JOB, *cramped(120, "backward", 0)]),
        "ddp_early_pass": ("sft", [*JOB, "train.micro_batch_size=2", *cramped(30, "backward", 3)]),
        "fsdp_forward": ("sft", [*JOB, FSDP, "train.validate_every_steps=2", *cramped(120, "forward", 2)]),
        "fsdp_backward": ("lora", [*lora, FSDP, *cramped(30, "backward", 1)]),
        "hsdp": ("sft", [*JOB, *hsdp, "train.micro_batch_size=2", *cramped(70, "backward", 1)]),
        "fsdp_with_a_reference": ("dpo", [*PAIRS, FSDP, *cramped(240, "forward", 1)]),
    }
    whole = [[*words, f"run.dir={name}"] for name, words in {"sft": JOB, "lora": lora, "dpo": PAIRS}.items()]
    jobs = [[*words, f"run.dir={name}"] for name, (_, words) in cases.items()]
    output = in_turn(4, *whole, *jobs, seconds=400).ok().output
    for name, (reference, _) in cases.items():
        assert "Nothing is lost: step 3 is taken again" in Path(name, "logs/rank-0.log").read_text(), output
        assert_same_weights(name, reference, 1e-5)
        tokens = [checkpoint(run)["settled"]["micro_batch_tokens"] for run in (name, reference)]
        assert tokens[0] < tokens[1] / 4 and not summary(name)["skipped_steps"], name


@on_simulated_gpu
def test_a_gpu_that_is_taken_in_mid_run_loses_no_step(files):
    squatted = [*JOB, "+hooks.squat._target_=cramped.Squatter", "+hooks.squat.kilobytes=700"]
    jobs = [*JOB, "run.dir=a"], [*squatted, "run.dir=b"], [*squatted, FSDP, "run.dir=c"]
    output = in_turn(2, *jobs, env={"SIMULATED_MEMORY_MB": 64}).ok().output
    assert len(re.findall("ran out of memory on rank 1. Nothing is lost: step 3", output)) >= 2, output
    assert_same_weights("a", "b", 1e-5)
    assert_same_weights("a", "c", 1e-5)


def test_a_job_that_cannot_take_a_step_again_starts_smaller_the_next_time(files):
    stream = ["data.train=null", "+data.train._target_=chat_models.chat_stream", "train.steps_per_epoch=4"]
    job = [*JOB, *stream, "data.max_length=128", "checkpoint.every_steps=1"]
    here(*job, "run.dir=whole")
    assert solo(*job, *cramped(400, "forward", 0), "run.dir=a").code and failure("a")["kind"] == "out_of_memory"
    assert "so the passes are smaller now" in solo("run.dir=a").ok().output
    assert_same_weights("a", "whole", 1e-5)


def test_verify_takes_a_step_again_that_runs_out_of_memory(files):
    here(*JOB, *cramped(120, "forward", 0), "command=verify", "output=verify.json")
    assert json.loads(Path("verify.json").read_text())["ok"]


def test_a_lone_sample_that_cannot_be_made_to_fit_ends_in_the_verdict(files):
    result = solo(*JOB, "train.activation_checkpointing=false", *cramped(10, "forward", 0), "run.dir=a")
    assert result.code and failure("a")["kind"] == "out_of_memory" and "cramped.py" in failure("a")["where"]


@on_simulated_gpu
def test_only_the_passes_that_need_it_are_recomputed_and_what_cannot_fit_is_refused():
    chat_models.saved(num_hidden_layers=8, max_position_embeddings=4096)
    chat_models.write("chats.jsonl", [*chat_models.chats(11), chat_models.says("Long?", "yes " * 750)])
    job = [*JOB, "data.val=null", "data.val_fraction=0", "train.precision=bf16"]
    output = solo(*job, *noting("a"), env={"SIMULATED_MEMORY_MB": 23}).ok().output
    assert "or one sample of up to 3,0" in output and "ran out" not in output
    assert {note["tokens"] > 3000: note["recomputed"] for note in notes("a")} == {True: True, False: False}
    never = solo(*job, "train.activation_checkpointing=false", "run.dir=b", env={"SIMULATED_MEMORY_MB": 10})
    assert never.code == 2 and "It would fit with train.activation_checkpointing=auto" in never.output


def test_a_budget_without_lengths_is_refused_and_values_may_come_from_the_environment(monkeypatch):
    with pytest.raises(UserError, match="no lengths in tokens"):
        here("experiment=linear", "train.micro_batch_tokens=64", "run.dir=a")
    monkeypatch.setenv("BATCH", "50")
    here("experiment=linear", "train.batch_size=${oc.env:BATCH}", "train.max_steps=1", "run.dir=b")
    assert "batch 50 in" in Path("b/logs/rank-0.log").read_text()


def test_the_base_of_adapters_follows_the_precision_and_stays_the_runs(files):
    import transformers

    import trainer

    job = [*CHATS, "model.lora_rank=2", "train.max_steps=1"]
    here(*job, "train.precision=bf16", "run.dir=narrow")
    here(*job, "train.precision=fp32", "run.dir=wide")
    here("run.dir=narrow", "train.precision=fp32", "train.max_steps=2")
    here(*job, "train.precision=bf16", "weights=wide/checkpoints/last.pt", "run.dir=next")
    dtypes = {run: trainer.load_model(run).get_input_embeddings().weight.dtype for run in ("narrow", "wide", "next")}
    assert dtypes == {"narrow": torch.bfloat16, "wide": torch.float32, "next": torch.float32}
    here("run.dir=narrow", "command=export", "output=out/")
    assert transformers.AutoModelForCausalLM.from_pretrained("out").dtype == torch.float32
