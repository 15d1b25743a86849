"""Each feature on GPUs other than the first. Every job here also shows that no rank touches another's GPU."""

import http.server
import json
import sys
import threading
from collections import Counter
from pathlib import Path

import generated
import hub_models
import pytest
import streams
import torch
from harness import (
    CUSTOM,
    assert_same_state,
    assert_same_weights,
    checkpoint,
    failure,
    in_turn,
    on_simulated_gpu,
    run,
    solo,
    summary,
    torchrun,
    torchrun_command,
)
from hub_models import read_csv
from inprocess import here

import trainer

pytestmark = pytest.mark.gpu
PROBED = "distributed.probe_timeout=60"


@on_simulated_gpu
def test_the_readmes_command_on_two_gpus():
    """In fresh processes and with nothing of the harness's own, as a user starts it."""
    launcher = [Path(sys.executable).with_name("torchrun"), "--standalone", "--local-addr=127.0.0.1"]
    result = run([*launcher, "--nproc_per_node=2", "-m", "trainer", "devices=[2,1]", "run.dir=a"]).ok()
    assert result.contexts == {0: {2}, 1: {1}} and "warning" not in result.output
    assert summary("a")["test"]["accuracy"] > 0.97
    assert summary("a")["graph"] == {"replayed_steps": 12 * 78 - 12}  # each epoch's short last batch runs eagerly


def test_photos_are_decoded_on_the_gpu_and_then_evaluated_predicted_and_exported():
    generated.photos("photos")
    job = ("data=image_folder", "data.root=photos", "data.size=24", "data.crop_scale=[0.5,1]", "train.batch_size=8")
    of_the_run = ("run.dir=a", "weights=last")
    in_turn(
        2,
        [*job, "data.decode=gpu", "data.workers=1", "train.epochs=8", "run.dir=a"],
        [*of_the_run, "command=evaluate"],
        [*of_the_run, "command=predict", "input=photos/val", "output=labels.csv"],
        [*of_the_run, "command=export", "output=model.pt2"],
    ).ok()
    assert summary("a")["settled"] == {"decode": "gpu"} and summary("a")["graph"] == {"replayed_steps": 12}
    scores = summary("a")["val"]
    assert scores["accuracy"] > 0.9 and json.loads(Path("a/evaluation.json").read_text())["val"] == pytest.approx(
        scores
    )
    right = [row["class"] == Path(row["path"]).parent.name for row in read_csv("labels.csv")]
    assert sum(right) / 15 == pytest.approx(scores["accuracy"])
    images = torch.randn(2, 3, 24, 24)
    exported = torch.export.load("model.pt2").module()
    torch.testing.assert_close(exported(images), trainer.load_model("a", "last")(images))


@on_simulated_gpu
def test_a_script_that_has_asked_about_cuda_before_fit():
    command = torchrun_command(2, PROBED, "asks_about_cuda", module="scripted_on_gpu")
    assert run(command).ok().contexts == {0: {2}, 1: {1}}
    solo(*CUSTOM, "devices=cpu", "train.epochs=4", "run.dir=on-cpu").ok()
    assert_same_weights("a", "on-cpu", 1e-5)
    assert summary("a")["graph"]["replayed_steps"] > 0


@on_simulated_gpu
def test_objects_that_lie_on_the_first_gpu_go_to_each_ranks_own():
    assert solo("starts_ranks", module="scripted_on_gpu").ok().contexts == {None: {0}, 0: {2}, 1: {1}}
    assert trainer.load_model("a").gain.is_cpu  # in this process, which may have no GPU


@on_simulated_gpu
def test_a_call_that_fails_returns_although_a_kernel_never_ends():
    torchrun(1, "fails_beside_a_stuck_kernel", module="scripted_on_gpu").ok()


def test_the_options_for_speed_give_about_the_cpus_weights():
    options = {
        "workers": ["train.precision=auto", "data.workers=1", "loader.resident_share=0", "train.ema_decay=0.9"],
        "zero": ["train.precision=fp16", "distributed.zero=true", "distributed.compress=bf16"],
        "profiled": ["log.profile_steps=[2,3]", "log.histograms=true", "distributed.find_unused_parameters=true"],
    }
    job = (*CUSTOM, "data.train._target_=planted.tensors", "optimizer.lr=0.3", "train.epochs=5")
    in_turn(2, *([*job, *words, f"run.dir={name}"] for name, words in options.items())).ok()
    solo(*job, "devices=cpu", "run.dir=on-cpu").ok()
    for name in options:
        assert_same_weights(name, "on-cpu", 0.03)


@pytest.mark.gpu(needs_hardware="it is about cuDNN's and Triton's own kernels")
@pytest.mark.parametrize(
    "options",
    [
        ["train.precision=auto", "data.workers=2", "loader.resident_share=0", "train.ema_decay=0.9"],
        ["train.precision=fp16", "distributed.zero=true", "distributed.compress=bf16"],
        ["train.compile=true", "train.compile_mode=reduce-overhead", "train.micro_batch_size=16"],
        ["model=cifar_resnet", "distributed.sync_batchnorm=true", "train.drop_last=true"],
    ],
)
def test_the_default_recipe_learns(options):
    torchrun(2, "train.deterministic=false", *options, "run.dir=a").ok()
    assert summary("a")["test"]["accuracy"] > 0.95


def test_synchronised_batch_norm_gives_the_weights_of_one_whole_batch():
    job = (*CUSTOM, "+model.norm=true", "train.drop_last=true")
    torchrun(2, *job, "distributed.sync_batchnorm=true", "run.dir=a").ok()
    solo(*job, "devices=cpu", "run.dir=on-cpu").ok()
    assert_same_weights("a", "on-cpu", 1e-5)


def test_batches_of_expanded_tensors_and_of_a_class_of_their_own_reach_the_gpu():
    job = (*CUSTOM, "task=custom", "task._target_=planted_on_gpu.task_of_records")
    job += ("data.collate._target_=planted_on_gpu.collate_records",)
    in_turn(1, *([*job, f"data.workers={count}", f"run.dir={count}"] for count in (0, 1))).ok()
    solo(*CUSTOM, "devices=cpu", "run.dir=on-cpu").ok()
    assert_same_weights("0", "on-cpu", 1e-5), assert_same_weights("1", "on-cpu", 1e-5)


def test_a_stream_is_read_by_workers_that_leave_cuda_alone_and_resumes():
    job = (
        *("model=custom", "model._target_=planted.Net", "task=custom", "task._target_=streams.noting_task"),
        *("data=custom", "data.train._target_=planted_on_gpu.Littering", "data.workers=1"),
        *("train.batch_size=6", "train.steps_per_epoch=53", "train.epochs=1", "run.dir=a"),
    )
    in_turn(2, [*job, "train.max_steps=13"], [*job, "train.max_steps=null"]).ok()
    assert Counter(streams.seen("seen-train")) == Counter(dict.fromkeys(range(streams.SIZE), 6))


def test_a_dataset_that_uses_the_gpu_in_a_worker_gets_the_remedy():
    result = solo(*CUSTOM, "data.train._target_=planted_on_gpu.PointsOnGpu", "data.workers=1", "run.dir=a")
    assert result.code and failure("a")["kind"] == "cuda_in_worker" and "data.workers=0" in failure("a")["advice"]


@pytest.fixture
def hub():
    """Stands where the hub is, and has nothing."""
    requests = []

    class Empty(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Empty) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": Path("hub").absolute()}
        yield {**env, "FRESH_RANKS": 1}, requests  # the hub's client reads its variables when it is imported
        server.shutdown()


def language_job():
    hub_models.llama()
    Path("t.txt").write_text("the cat is very red , a dog is blue\n" * 40)
    job = ("experiment=causal_lm", "model.name=llama", "data.train=t.txt", "train.precision=fp32", "optimizer.lr=0.01")
    return (*job, "train.batch_size=4", "train.epochs=2")


def test_a_local_transformers_model_and_its_adapters_need_no_hub(hub):
    (env, requests), job = hub, language_job()
    adapters = (*job, "model.lora_rank=2", "model.gradient_checkpointing=true")
    prompt = ("run.dir=a", "command=predict", "input=the cat", "predict.temperature=0", "predict.tokens=6")
    in_turn(
        2,
        [*job, "run.dir=whole"],
        [*adapters, "run.dir=unbroken"],
        [*adapters, "train.max_steps=3", "run.dir=a"],
        ["run.dir=a", "train.max_steps=null"],
        [*prompt, "output=on-gpu.txt"],
        ["run.dir=a", "command=export", "output=merged/"],
        env=env,
    ).ok()
    assert requests == [] and checkpoint("a")["format"] == 2 and Path("merged/model.safetensors").exists()
    assert_same_state("unbroken", "a")
    here(*job, "run.dir=on-cpu"), here(*prompt, "output=on-cpu.txt")
    assert summary("whole")["val"] == pytest.approx(summary("on-cpu")["val"], rel=1e-3)
    assert Path("on-gpu.txt").read_text() == Path("on-cpu.txt").read_text()


def test_kernels_from_the_hub_are_asked_for_when_they_are_wanted(hub):
    pytest.importorskip("kernels", reason="this transformers comes without the kernels package")
    env, requests = hub
    output = torchrun(1, *language_job(), "model.use_kernels=true", "train.max_steps=1", env=env).output
    assert any("kernels" in path for path in requests), output


@on_simulated_gpu
def test_the_probe_finds_a_link_that_corrupts_and_goes_on_without_it():
    result = torchrun(2, *CUSTOM, PROBED, "run.dir=a", env={"SIMULATED_FAULT": "peer-to-peer:1"}).ok()
    assert "rank 1 got wrong values" in result.output and "Going on with NCCL_P2P_DISABLE=1," in result.output


@on_simulated_gpu
@pytest.mark.quick
def test_two_ranks_share_one_gpu():
    assert torchrun(2, *CUSTOM, "devices=[3]", "distributed.share_gpus=true").ok().contexts == {0: {3}, 1: {3}}
