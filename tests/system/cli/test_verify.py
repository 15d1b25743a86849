"""command=verify names planted faults. test_promises.py shows that it passes sound jobs."""

import itertools
import json
from pathlib import Path

import chat_models
import pytest
from harness import CUSTOM, contents, in_turn, on_simulated_gpu, solo, torchrun
from inprocess import here
from planted import Net, Points
from small_fits import assert_same, fit
from subtle import centred_loss

VERIFY = ("command=verify", "output=verify.json")
TASK = ("task=custom", "task._target_=subtle.centred_loss")


def findings(file="verify.json", status="fail"):
    """The checks that sum up, and not those of single steps."""
    checks = json.loads(Path(file).read_text())["checks"]
    return [check["detail"] for check in checks if check["status"] == status and ", step" not in check["name"]]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (TASK, "train.micro_batch_size changes the result: the gradient of hidden.weight"),
        (["+hooks.own._target_=subtle.Forgetful"], "a stop changes the result: the gradient of hidden.weight"),
        (["model._target_=subtle.OwnGenerator"], "the same job does not repeat its result"),
        (
            [
                *("model._target_=subtle.recomputed_otherwise", "distributed.blocks=[Alternating]"),
                "train.activation_checkpointing=true",
            ],
            "train.activation_checkpointing changes the result: the gradient of out.weight",
        ),
        (["data.train._target_=subtle.WorkersPoints", "data.workers=1"], "data.workers changes the result"),
        ([*TASK, "+model.dropout=0.3", "+model.norm=true"], "train.micro_batch_size changes the result"),
        ([*TASK, "model._target_=subtle.FunctionalDropout"], "train.micro_batch_size changes the result"),
        ([*TASK, "train.precision=bf16"], "train.micro_batch_size changes the result"),
    ],
    ids=["loss", "state", "generator", "recomputing", "workers", "with-dropout", "with-F.dropout", "in-bf16"],
)
def test_a_planted_fault_is_named(overrides, words):
    here(*CUSTOM, *overrides, *VERIFY)
    assert words in findings()[0]


def test_samples_that_see_each_other_when_packed():
    chat_models.saved()
    chat_models.write("chats.jsonl", chat_models.chats(40))
    job = ("experiment=sft", "model.name=base", "data.train=chats.jsonl", "+hooks.own._target_=subtle.Leak")
    here(*job, *VERIFY, "verify.steps=1")
    (finding,) = findings()
    assert finding.startswith("data.packing changes the result: the gradient of ")
    here(*job, *VERIFY, "verify.steps=1", "data.packing=false")
    assert not findings()


def test_a_loss_that_asks_for_the_rank_fails_the_command_and_the_doctor():
    job = (*CUSTOM, "task=custom", "task._target_=subtle.loss_by_rank")
    result = torchrun(2, *job, *VERIFY)
    assert result.code == 1 and "NOT verified" in result.output
    assert findings()[0].startswith("the number of ranks changes the result")
    in_turn(2, [*job, "command=doctor", "output=doctor.json"]).ok()
    assert findings("doctor.json") == findings()


@on_simulated_gpu
def test_a_graph_that_goes_wrong_after_its_own_check():
    result = solo(*CUSTOM, "train.epochs=9", "train.graph=true", *VERIFY, env={"SIMULATED_FAULT": "late-replay"})
    assert result.code == 1, result.output
    (finding,) = findings()
    assert finding.startswith("train.graph changes the result")


@pytest.mark.gpu
def test_on_a_gpu_the_usual_kernels_and_settings_pass():
    """The harness asks for exact kernels, and a user does not."""
    solo(*CUSTOM, "train.deterministic=false", "train.tf32=true", *VERIFY).ok()
    assert not findings() and findings(status="pass")


@on_simulated_gpu
def test_a_model_that_only_fits_sharded():
    sizes = [6, *[512] * 17, 3]  # 67 MB of state
    layers = ",".join(f"{{_target_:torch.nn.Linear,_args_:[{a},{b}]}}" for a, b in itertools.pairwise(sizes))
    job = [*CUSTOM, "optimizer=adamw", "model._target_=torch.nn.Sequential", f"+model._args_=[{layers}]"]
    job += ["train.batch_size=4", "command=verify", "verify.steps=1"]
    job.remove("optimizer=sgd")
    jobs = [*job, "output=sound.json"], [*job, *TASK, "output=faulty.json"]
    in_turn(2, *jobs, env={"SIMULATED_MEMORY_MB": 70}).ok()
    assert not findings("sound.json") and "only fits sharded" in findings("sound.json", "pass")[0]
    assert findings("faulty.json")[0].startswith("train.micro_batch_size changes the result")


def test_a_model_that_fails_on_one_sample_gets_a_warning():
    here(*CUSTOM, "model._target_=subtle.Squeezing", *VERIFY)
    assert not findings() and "a pass of one sample fails" in findings(status="warn")[0]


def test_no_run_is_made_or_changed():
    here(*CUSTOM, "run.dir=runs/a")
    before = contents(".")
    here("run.dir=runs/a", "command=verify")
    here(*CUSTOM, "run.dir=runs/b", "command=verify")
    here(*CUSTOM, "command=verify")
    assert contents(".") == before and [path.name for path in Path("runs").iterdir()] == ["a"]


def test_fit_returns_the_results_of_its_ranks_and_leaves_the_model_as_it_is():
    model = Net()
    run = fit(model, "command=verify", train=Points(), task=centred_loss, ranks=2)
    assert run.summary["ok"] is False and not Path("a").exists()
    assert_same(model, Net())
