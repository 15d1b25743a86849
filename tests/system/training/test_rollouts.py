"""Sampling and rewards on several ranks: the same answers and gradients, across a kill, and with faulty rewards."""

import gc
import json
import os
import re
import runpy
import shlex
import signal
import time
from pathlib import Path

import chat_models
import one_step
import pytest
import rewarded
import torch
from harness import (
    ROOT,
    assert_same_state,
    checkpoint,
    failure,
    in_turn,
    line_of,
    metrics,
    on_cpu_and_gpu,
    on_simulated_gpu,
    summary,
    torchrun,
)
from inprocess import here
from one_step import assert_same_gradient, weights_of

from trainer import compat
from trainer.assembly.parts import Parts

SMALL = ("experiment=grpo", "task.generations=3", "task.max_new_tokens=6")
GRPO = (*SMALL, *one_step.FILES, "train.batch_size=4", "optimizer.lr=0.01")
FSDP = "distributed.strategy=fsdp"


class Gathers:
    """Counts the all-gathers of a job's first step. With no `room`, sampling must gather the blocks for each token."""

    def __init__(self, name, room):
        self.name, self.room = name, room

    def on_start(self, run):
        (parts,) = (each for each in gc.get_objects() if type(each) is Parts and each.model is run.model)
        assert parts.gathers_once
        parts.gathers_once = self.room
        self.before = compat.collectives_so_far(torch.distributed.group.WORLD)

    def after_step(self, run):
        count = compat.collectives_so_far(torch.distributed.group.WORLD) - self.before
        Path(f"{self.name}.gathers").write_text(str(count))


def sharded(name, room):
    return FSDP, f"+hooks.own={{_target_:{__name__}.Gathers,name:{name},room:{room}}}"


@on_cpu_and_gpu
def test_one_step_is_the_same_on_three_ranks_in_small_passes_and_sharded():
    """The third rank has no prompt in the validation, and the ranks' answers end at different times."""
    model, _ = rewarded.talkative(kind="gpt2", n_layer=2)
    start = weights_of(model)
    rewarded.write_reward_model()
    chat_models.write("t.jsonl", rewarded.prompts(7)), chat_models.write("v.jsonl", rewarded.prompts(12, seed=1)[7:])
    job = (*SMALL, "task.rewards=[rewarded.by_topic,judge]", "data.val=v.jsonl", "train.eval_batch_size=3")
    expected = one_step.ours(*job, folder="alone")
    ways = {"ddp": (), "small": ("train.micro_batch_tokens=50",)}
    ways |= {"fsdp": sharded("fsdp", room=True), "lockstep": sharded("lockstep", room=False)}
    jobs = [[*one_step.ONE_STEP, *job, *words, f"run.dir={name}"] for name, words in ways.items()]
    asking = [
        "command=predict",
        "input=v.jsonl",
        "predict.tokens=6",
        "predict.temperature=1",
        "train.eval_batch_size=2",
    ]
    in_turn(3, *jobs, [*asking, "run.dir=alone", FSDP, "output=sharded.jsonl"]).ok()
    for name in ways:
        assert_same_gradient(checkpoint(name)["model"], expected, start)
        assert summary(name)["val"] == pytest.approx(summary("alone")["val"], abs=1e-5)
        assert metrics(name)[0]["train/reward"] == pytest.approx(metrics("alone")[0]["train/reward"], abs=1e-5)
    assert int(Path("fsdp.gathers").read_text()) + 5 <= int(Path("lockstep.gathers").read_text())
    here(*asking, "run.dir=alone", "output=whole.jsonl")
    assert Path("sharded.jsonl").read_text() == Path("whole.jsonl").read_text()


class Killer:
    def after_step(self, run):
        if run.step == 4 and run.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)


def test_an_invariant_run_has_the_same_answers_and_bytes_on_any_ranks_and_across_a_kill():
    rewarded.talkative()
    chat_models.write("t.jsonl", rewarded.prompts(26))
    job = (*GRPO, "task.rewards=[rewarded.recorded]", "train.invariant=true", "data.val_fraction=0.15")
    job += ("checkpoint.every_steps=2", "train.precision=bf16")
    for ranks in (1, 2):
        torchrun(ranks, *job, f"run.dir=on-{ranks}", env={"ANSWERS": f"on{ranks}"}).ok()
    killed = torchrun(3, *job, f"+hooks.kill._target_={__name__}.Killer", "run.dir=a", env={"ANSWERS": "killed"})
    assert killed.code and checkpoint("a")["step"] == 2
    torchrun(3, "run.dir=a", "~hooks.kill", env={"ANSWERS": "killed"}).ok()
    assert len(rewarded.answers_in("on1")) == 26
    assert rewarded.answers_in("on1") == rewarded.answers_in("on2") == rewarded.answers_in("killed")
    assert_same_state("on-1", "on-2"), assert_same_state("on-1", "a")


def with_fault(fault, *more):
    rewarded.talkative()
    chat_models.write("t.jsonl", rewarded.prompts(16))
    Path("fault").write_text(fault)
    result = torchrun(2, *GRPO, "task.rewards=[rewarded.faulty]", *more, "run.dir=a")
    assert result.code and result.output.count("ddp-trainer verdict") == 1, result.output
    return result.output, failure("a")


def test_a_reward_that_hangs_ends_in_a_verdict_with_its_line_and_its_answers():
    output, found = with_fault("hang", "watch.warn_after=0", "watch.timeout=3")
    struck, prompt = json.loads(Path("struck").read_text())
    assert (found["kind"], found["rank"], found["step"], found["phase"]) == ("hang", 1, 3, "reward")
    assert found["where"] == line_of("hung reward", "rewarded") and time.time() - struck < 15
    assert f'prompt: "{prompt}"' in found["given"] and f'prompt: "{prompt}"' in output
    assert "answer 3: " in output and found["waiting"] == [0]


@pytest.mark.parametrize(("fault", "mark"), [("blocks", "blocking reward"), ("polls", "polling reward")])
def test_an_async_reward_that_hangs_is_named_with_its_own_row(fault, mark):
    words = ("task.rewards=[rewarded.hanging]", "train.batch_size=16", "watch.warn_after=0", "watch.timeout=3")
    _, found = with_fault(fault, *words)
    assert found["kind"] == "hang" and found["given"].startswith("hanging, for t.jsonl, row 2\n")
    assert line_of(mark, "rewarded") in f"{found['where']} {found['given']}"


def test_a_reward_that_raises_on_one_rank_has_all_save_the_last_step():
    _, found = with_fault("raise", FSDP)
    assert (found["kind"], found["rank"], found["phase"]) == ("reward", 1, "reward")
    assert line_of("raising reward", "rewarded") in found["message"]
    assert checkpoint("a")["step"] == 2


@on_simulated_gpu
def test_the_tuned_step_takes_shared_prompts_and_a_teacher_whole_and_sharded():
    """Fixed answers keep the rounding of bf16 from changing the batch."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "initializer_range": 0.05}
    model, _ = rewarded.talkative(**sizes)
    start = weights_of(model)
    rewarded.write_other("teacher", "llama", **sizes | {"initializer_range": 0.2})
    chat_models.write("t.jsonl", rewarded.prompts(4))
    fixed = ("task.sampler=rewarded.fixed_answers", "task.max_new_tokens=5")
    jobs = {
        "grpo": (*SMALL, *fixed, "task.rewards=[rewarded.checksum]"),
        "distill": ("experiment=distill", *fixed, "task.teacher=teacher", "task.on_policy=true", FSDP),
    }
    sampled = (*SMALL, "task.rewards=[rewarded.checksum]", FSDP)
    in_bf16 = {**jobs, "sampled": sampled}.items()
    in_turn(2, *([*one_step.ONE_STEP, *job, "train.precision=bf16", f"run.dir={name}"] for name, job in in_bf16)).ok()
    for name, job in jobs.items():
        assert "varlen attention" in summary(name)["tuned_step"]["used"] and not summary(name)["tuned_step"]["gave_way"]
        expected = one_step.ours(*job, folder=f"plain-{name}")
        assert_same_gradient(checkpoint(name)["model"], expected, start, tolerance=0.03)
    assert 0 < metrics("sampled")[0]["train/sampler_gap"] < 0.02


def test_the_tutorial_with_a_tiny_model():
    rewarded.talkative()
    page = (ROOT / "docs/rewards.md").read_text().replace("\\\n", "")
    Path("sums.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    runpy.run_path("sums.py", run_name="__main__")
    scoring, training = re.findall(
        r"^\S.* -m trainer (.*)", page.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "base"), re.M
    )
    here(*shlex.split(scoring))
    here(*shlex.split(training), "train.max_steps=2", "predict.tokens=2")
    assert json.loads(Path("evaluation.json").read_text())["val"]["count"] == summary("runs/sums")["val"]["count"] == 80
