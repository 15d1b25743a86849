"""Sharded models against the same jobs under DDP, which test_promises.py holds to a plain loop."""

import itertools
import json
import shutil
from pathlib import Path

import harness
import pytest
import torch
from architectures import saved, whole_text_loss, write_pairs
from harness import (
    assert_same_weights,
    checkpoint,
    failure,
    in_turn,
    line_of,
    metrics,
    on_cpu_and_gpu,
    on_simulated_gpu,
    solo,
    summary,
    torchrun,
)
from inprocess import here
from sharded_jobs import CASES, MISUSES, REFUSED
from torch.distributed.fsdp import FSDPModule

import trainer
from trainer.errors import UserError

DEEP = (*harness.CUSTOM, "model._target_=sharded_jobs.Deep", "optimizer=adamw", "optimizer.lr=0.02")
DEEP = (*(word for word in DEEP if word != "optimizer=sgd"), "train.ema_decay=0.5")
ON_GPUS_TOO = ("skipped steps", "hooks", "parameters that only some use", "another optimizer", "bf16", "fp16")
FSDP = "distributed.strategy=fsdp"
LM = (
    "experiment=causal_lm",
    "model.name=base",
    "data.train=t.jsonl",
    "data.val=t.jsonl",
    "data.input=q",
    "data.target=a",
)
LM += ("data.workers=0", "optimizer=sgd", "optimizer.lr=0.1", "train.precision=fp32", "train.epochs=2")


@on_cpu_and_gpu
def test_every_feature_gives_ddps_weights_and_logs_across_a_stop(device):
    names = [name for name in CASES if device == "cpu" or name in ON_GPUS_TOO]
    if not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):  # the trainer then refuses it, as on torch 2.11
        names.remove("parameters that only some use")
    command = harness.torchrun_command(
        3, json.dumps([*names, *["refusals"] * (device == "cpu")]), module="sharded_jobs"
    )
    with harness.ForkedJob(command) as job:
        job.finish(400).ok()
    for name in names:
        number, tolerance = list(CASES).index(name), CASES[name][-1]
        ddp, fsdp = (checkpoint(f"{number}/{strategy}") for strategy in ("ddp", "fsdp"))
        assert (ddp["format"], fsdp["format"], summary(f"{number}/fsdp")["strategy"]) == (1, 3, "fsdp")
        for part in ("model", "averaged"):
            torch.testing.assert_close(fsdp[part], ddp[part], rtol=0, atol=tolerance, msg=lambda m: f"{name}: {m}")  # noqa: B023
        torch.testing.assert_close(torch.load(f"{number}/returned.pt"), fsdp["model"], rtol=0, atol=0)
        last = [metrics(f"{number}/{strategy}")[-1] for strategy in ("ddp", "fsdp")]
        for tag in last[0]:
            if tag.startswith(("val", "size", "answer", "train/loss", "train/grad_norm", "train/skipped")):
                assert last[1][tag] == pytest.approx(last[0][tag], rel=1e-4, abs=1e-5), (name, tag)
    refusals = json.loads(Path("outcomes.json").read_text()).get("refusals")
    assert device == "gpu" or all(cause in refusals[words] for words, cause in REFUSED.items())
    assert device == "gpu" or all(cause in refusals[cause] for cause in MISUSES)


@on_cpu_and_gpu
def test_a_run_moves_from_ddp_over_three_and_two_ranks_back_to_one():
    solo(*DEEP, "run.dir=unbroken").ok()
    solo(*DEEP, "train.max_steps=2", "run.dir=a").ok()
    for ranks, steps in ((3, 4), (2, 7)):
        torchrun(ranks, "run.dir=a", FSDP, f"train.max_steps={steps}").ok()
        assert checkpoint("a")["format"] == 3
    solo("run.dir=a", "distributed.strategy=ddp", "train.max_steps=null", "checkpoint.keep=1").ok()
    for part in ("model", "averaged", "optimizer"):
        assert_same_weights("a", "unbroken", 1e-5, part)
    best = torch.load("a/checkpoints/best.pt").get("shards")
    assert [path.name for path in Path("a/checkpoints").glob("shards-*")] == ([best["folder"]] if best else [])


def test_a_damaged_missing_or_swapped_shard_falls_back_to_the_checkpoint_before(caplog):
    def shards(run):
        return Path(run, "checkpoints", torch.load(f"{run}/checkpoints/last.pt")["shards"]["folder"])

    job = [*DEEP, FSDP, "checkpoint.every_steps=1"]
    in_turn(2, [*job, "run.dir=unbroken"], [*job, "train.max_steps=4", "run.dir=a"]).ok()
    for run in ("missing", "swapped"):
        shutil.copytree("a", run)
    content = bytearray((shards("a") / "rank-1.pt").read_bytes())
    row = torch.load(shards("a") / "rank-1.pt")["tensors"]["model/first.weight"].numpy().tobytes()
    content[content.index(row)] ^= 1
    (shards("a") / "rank-1.pt").write_bytes(content)
    (shards("missing") / "rank-0.pt").unlink()
    shutil.copy(shards("swapped") / "rank-0.pt", shards("swapped") / "rank-1.pt")
    for run, cause in (("missing", "rank-0.pt is missing"), ("swapped", "belongs to another rank")):
        torch.testing.assert_close(trainer.load_model(run, "last").state_dict(), checkpoint("a", "step-3.pt")["model"])
        assert cause in caplog.text
    Path("a/checkpoints/shards-9-unfinished").mkdir()
    output = torchrun(2, "run.dir=a", "train.max_steps=null").ok().output
    assert "a checksum in shards-4" in output and "continuing from step 3" in output
    for part in ("model", "averaged", "optimizer"):
        assert_same_weights("a", "unbroken", 0, part)
    assert not Path("a/checkpoints/shards-9-unfinished").exists()


@on_cpu_and_gpu
def test_a_language_model_is_trained_scored_prompted_and_exported_as_under_ddp():
    import transformers

    model, tokenizer = saved("llama")
    model.bfloat16().save_pretrained("base")
    write_pairs()
    Path("labels.jsonl").write_text(Path("t.jsonl").read_text())
    classifier = [*LM, "task=classification", "optimizer.lr=0.01"]
    prompt = ["command=predict", "input=fig is", "predict.temperature=0.7", "predict.tokens=6"]
    jobs = []
    for strategy in ("ddp", "fsdp"):
        run, chosen = f"run.dir={strategy}", f"distributed.strategy={strategy}"
        jobs += [[*LM, chosen, run, "train.max_steps=1"], [run, "train.max_steps=null"]]
        jobs += [[run, "command=evaluate", "weights=last"], [run, *prompt, f"output={strategy}.txt"]]
        jobs += [[*classifier, chosen, f"{run}-classifier", "train.activation_checkpointing=true"]]
        jobs += [[f"{run}-classifier", "command=predict", "input=labels.jsonl", f"output={strategy}.jsonl"]]
    in_turn(3, *jobs).ok()
    assert_same_weights("fsdp", "ddp", 1e-5)
    assert_same_weights("fsdp-classifier", "ddp-classifier", 1e-5)
    assert json.loads(Path("fsdp/evaluation.json").read_text())["val"] == summary("fsdp")["val"]
    assert Path("fsdp.txt").read_text() == Path("ddp.txt").read_text()
    classes = [[json.loads(line)["class"] for line in open(f"{name}.jsonl")] for name in ("ddp", "fsdp")]  # noqa: SIM115
    assert classes[0] == classes[1]
    here("run.dir=fsdp", "command=export", "weights=last", "output=out/")
    exported = transformers.AutoModelForCausalLM.from_pretrained("out")
    torch.testing.assert_close(exported.state_dict(), checkpoint("fsdp")["model"], rtol=0, atol=0)
    assert whole_text_loss(exported, tokenizer).item() == pytest.approx(summary("fsdp")["val"]["loss"], abs=1e-5)


def test_a_stored_format_3_run_opens_and_continues():
    shutil.copytree(harness.TESTS / "stored/format-3", ".", dirs_exist_ok=True)
    scores = trainer.evaluate("run", weights="last")["val"]
    assert checkpoint("run", "step-5.pt")["format"] == 3 and scores == pytest.approx(summary("run")["val"], rel=1e-5)
    here("run.dir=run", "train.max_steps=null")
    torch.testing.assert_close(checkpoint("run")["model"], torch.load("finished.pt"), rtol=0, atol=1e-5)


def test_many_architectures_take_ddps_step():
    write_pairs()
    kinds, jobs = ["gpt2", "qwen3", "qwen3_moe", "gemma3", "opt"], []
    for kind in kinds:
        saved(kind)[0].bfloat16().save_pretrained("base")
        Path("base").rename(kind)
        more = {"qwen3": ["model.pretrained=false"], "opt": ["model.lora_rank=2", "model.dtype=bfloat16"]}.get(kind, [])
        for strategy in ("ddp", "fsdp"):
            words = [f"model.name={kind}", f"distributed.strategy={strategy}", f"run.dir={kind}-{strategy}"]
            jobs.append([*LM, *words, *more, "train.epochs=1"])
    in_turn(2, *jobs).ok()
    for kind in kinds:
        assert_same_weights(f"{kind}-fsdp", f"{kind}-ddp", 1e-5)
    here("run.dir=opt-fsdp", "command=export", "output=out/")


@pytest.mark.parametrize(
    ("fault", "place", "kind", "phase"),
    [
        ("sleep", "forward", "hang", "forward"),
        ("sleep", "backward", "hang", "backward"),
        ("sleep", "save", "hang", "checkpoint"),
        ("segfault", "backward", "crash", "backward"),
        ("memory", "forward", "out_of_memory", "forward"),
        ("segfault", "save", "crash", None),
    ],
)
def test_a_rank_that_fails_while_the_others_exchange_shards_is_named(fault, place, kind, phase):
    model = "model._target_=sharded_jobs.Struck", f"+model.fault={fault}", f"+model.place={place}"
    limits = "watch.timeout=3", "watch.warn_after=0", "checkpoint.every_steps=1"
    result = torchrun(2, *DEEP, *model, FSDP, *limits, "run.dir=a")
    verdict = failure("a")
    assert result.code and (verdict["kind"], verdict["rank"]) == (kind, 1), result.output
    assert phase in (None, verdict["phase"]) and verdict["where"].startswith(line_of(fault)), result.output
    assert checkpoint("a")["step"] == 2


def test_ranks_that_take_different_branches_are_named():
    result = torchrun(3, *DEEP, "model._target_=sharded_jobs.Branching", FSDP, "run.dir=a")
    verdict = failure("a")
    assert (verdict["kind"], verdict["rank"]) == ("different_branches", 1), result.output
    assert "rank 1 reached blocks.2 when rank 0, 2 reached blocks.0" in verdict["message"]


@on_simulated_gpu
def test_auto_shards_only_what_does_not_fit_and_refuses_what_cannot():
    job = [word for word in DEEP if word != "train.ema_decay=0.5"]
    job += [
        "model._target_=torch.nn.Sequential",
        "train.max_steps=1",
        "+data.val.size=4",
        "train.micro_batch_size=auto",
    ]
    sizes = [6, *[512] * 17, 3]  # 17 MB of weights, and 67 MB of state
    layers = ",".join(f"{{_target_:torch.nn.Linear,_args_:[{a},{b}]}}" for a, b in itertools.pairwise(sizes))
    job += [f"+model._args_=[{layers}]"]
    output = torchrun(2, *job, "run.dir=a", env={"SIMULATED_MEMORY_MB": 70}).ok().output
    assert summary("a")["strategy"] == "fsdp" and "since DDP would take 0.068" in output
    assert summary("a")["settled"] == {"micro_batch_size": 8}
    output = torchrun(2, *job, "run.dir=b", env={"SIMULATED_MEMORY_MB": 25}).output
    assert "It would fit on 8 ranks" in output and "GB a rank" in output and not Path("b/checkpoints").exists()
    output = torchrun(2, *job, "distributed.strategy=ddp", "run.dir=c", env={"SIMULATED_MEMORY_MB": 60}).output
    assert "It would fit without distributed.strategy=ddp" in output, output


def test_the_estimate_needs_only_a_config_and_matches_the_state(capsys):
    import transformers

    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    transformers.LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8).save_pretrained("8b")
    job = "experiment=causal_lm", "model.name=8b"
    here(*job, "command=estimate", "estimate.ranks=16", "estimate.gpu_gb=80")
    output = capsys.readouterr().out
    rows = {line.split()[0]: line.split()[1:] for line in output.splitlines() if line.strip()}
    assert "8,030,261,248 parameters" in output and "would choose hsdp" in output
    assert [rows[name][:3] for name in ("ddp", "fsdp")] == [["32.1", "32.1", "64.2"], ["2.01", "2.01", "4.02"]]
    here(*job, "command=estimate", "estimate.ranks=1", "estimate.gpu_gb=16")
    assert "with model.lora_rank=16 model.quantize=nf4" in capsys.readouterr().out
    here(*job, "command=estimate", "estimate.ranks=1", "estimate.gpu_gb=16", "model.dtype=float32")
    assert "with model.lora_rank=16 model.dtype=bfloat16 model.quantize=nf4" in capsys.readouterr().out
    transformers.LlamaConfig(**sizes | {"intermediate_size": 10**7}).save_pretrained("8b")
    write_pairs()
    with pytest.raises(UserError, match="GB a rank under ddp"):
        here(*LM, "model.name=8b", "run.dir=a")


@on_cpu_and_gpu
def test_four_bits_train_as_bitsandbytes_own_layers_do_and_export_what_they_computed():
    import bitsandbytes
    import peft
    import transformers

    model, tokenizer = saved("llama", hidden_size=64, head_dim=32, intermediate_size=64, initializer_range=0.1)
    write_pairs()
    job = [*LM, "model.lora_rank=2", "model.quantize=nf4", "train.clip_norm=null", "schedule=constant"]
    start = "+hooks.start._target_=plain_pytorch.StartSaver"
    jobs = [*job, start, "run.dir=a"], [*job, "train.max_steps=1", "run.dir=b"], ["run.dir=b", "train.max_steps=null"]
    in_turn(2, *jobs).ok()
    assert_same_weights("a", "b")
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            packed = bitsandbytes.functional.quantize_4bit(layer.weight.data, blocksize=64, quant_type="nf4")
            layer.weight.data = bitsandbytes.functional.dequantize_4bit(*packed)
    plain = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear"))
    plain.load_state_dict(torch.load("start.pt"), strict=False)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        whole_text_loss(plain, tokenizer).backward()
        optimizer.step()
    trained = {name: value.detach() for name, value in plain.named_parameters() if value.requires_grad}
    torch.testing.assert_close(checkpoint("a")["model"], trained, rtol=0, atol=1e-5)
    here("run.dir=a", "command=export", "weights=last", "output=out/")
    exported = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert whole_text_loss(exported, tokenizer).item() == pytest.approx(summary("a")["val"]["loss"], abs=1e-4)
