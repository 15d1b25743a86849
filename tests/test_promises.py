"""What the trainer's promises come to for each feature, checked on the CPU and on the GPU.

1. A run gives the weights of a plain PyTorch loop in one process.
2. It gives the same on 1 and on 3 ranks, or on the 4 that hsdp needs.
3. A stop in mid-epoch and a continuation leave the whole checkpoint the same, byte for byte.
4. `evaluate` gives the validation scores that the run logged.
5. `command=verify` finds no fault in it.

Unless its row says otherwise, a job trains `planted.Net` on 70 samples in batches of 16, for 3 epochs of 5 steps, with
SGD at a rate of 0.1 and a momentum of 0.9. Language models get 2 epochs.
`Row` and `Plain` describe a row's fields. `-k NAME` runs just that row.
"""

import json
from dataclasses import replace

import chat_models
import hub_models
import plain_language as language
import plain_pytorch as plain
import pytest
import research
import rewarded
import speech_models
import torch
import vision_models
from comparing import assert_same, differences
from harness import checkpoint, metrics, summary
from plain_pytorch import Plain
from planted import Net, Points
from promise_jobs import (
    BERT,
    CHATS,
    MIRROR,
    SHARDS,
    TEXTS,
    TORCH_SCHEDULE,
    Launches,
    Row,
    write_data_set,
    write_shards,
    write_table,
    writer,
)
from torch.optim import SGD, AdamW, RMSprop
from torch.optim import lr_scheduler as schedulers

# The loss falls, so a run that wants it high is on a plateau at each validation after the first.
PLATEAUS = "train.monitor=val/loss train.monitor_mode=max train.validate_every_steps=3"

KEPT_START = "+hooks.start._target_=plain_pytorch.StartSaver"
LORA = f"model.lora_rank=2 {KEPT_START}"
ADAPTERS = f"{BERT} {LORA}"
SFT, DPO = f"{CHATS} task=causal_lm", f"{CHATS} task=dpo"
SEQ2SEQ, TAGS = f"{TEXTS} data=text_pairs task=seq2seq", f"{TEXTS} data=tagged_words task=token_classification"
chats, pairs = writer(chat_models.saved, chat_models.chats), writer(chat_models.saved, chat_models.pairs)
SPEECH = f"{CHATS} data=speech task=speech data.source_language=de task.beams=2 predict.temperature=0 data.workers=0"
SPEECH = SPEECH.replace(" data=chats", "")
ANSWERS = "task.max_new_tokens=5"
GRPO = f"{CHATS} task=grpo task.generations=3 task.rewards=[rewarded.checksum] {ANSWERS}"
DISTILL = f"{CHATS} task=distill task.teacher=teacher"
prompts = writer(rewarded.talkative, rewarded.prompts)
taught = writer(lambda: (rewarded.talkative(), rewarded.write_other("teacher")), chat_models.chats)
ranked = writer(lambda: rewarded.write_reward_model("base"), chat_models.pairs)
NOT_THE_SAME_ANSWERS = "No plain loop draws the same answers. The tests of the task compare its gradient with TRL's."
text_pairs, tagged = writer(hub_models.encoder_decoder, language.text_pairs), writer(language.tagger, language.tagged)
text_tuples = writer(lambda: hub_models.bert("base"), language.text_pairs)
# There are 82 samples, so an epoch's last batch has two, and leaves a rank idle.
TWENTIES, THREES = "train.batch_size=20 +data.train.size=82", "train.micro_batch_size=3 train.even_shares=false"
TASK, POINTS = "task=custom task._target_=research.", "_target_:planted.Points"
FSDP, HSDP = "distributed.strategy=fsdp", "distributed.strategy=hsdp distributed.shard_ranks=2"

TABLE = {
    "sgd": Row(
        "optimizer.nesterov=true optimizer.weight_decay=0.1 train.clip_norm=0.5",
        Plain(optimizer=lambda net: SGD(plain.decayed(net, 0.1), lr=0.1, momentum=0.9, nesterov=True), clip_norm=0.5),
    ),
    "adamw": Row(
        "optimizer=adamw optimizer.lr=0.02 optimizer.betas=[0.8,0.9] optimizer.weight_decay=0.1",
        Plain(optimizer=lambda net: AdamW(plain.decayed(net, 0.1), lr=0.02, betas=(0.8, 0.9))),
    ),
    "zero": Row(
        "optimizer=adamw optimizer.lr=0.02 distributed.zero=true",
        Plain(optimizer=lambda net: AdamW(plain.decayed(net, 0.01), lr=0.02)),
    ),
    "parameter_groups": Row(
        "optimizer.head_lr=0.03 optimizer.freeze=[hidden.bias] "
        "optimizer.groups=[{match:hidden.weight,lr:0.2,weight_decay:0.1}]",
        Plain(
            optimizer=lambda net: SGD(
                [{"params": net.out.parameters()}, {"params": [net.hidden.weight], "lr": 0.2, "weight_decay": 0.1}],
                lr=0.03,
                momentum=0.9,
            )
        ),
    ),
    "torch_optimizer": Row(
        "optimizer=custom optimizer._target_=torch.optim.RMSprop optimizer.lr=0.01 +optimizer.momentum=0.5",
        Plain(optimizer=lambda net: RMSprop(net.parameters(), lr=0.01, momentum=0.5)),
    ),
    "cosine_schedule": Row(
        "schedule=cosine schedule.final_factor=0.1",
        Plain(scheduler=lambda sgd: schedulers.CosineAnnealingLR(sgd, 15, eta_min=0.01)),
    ),
    "plateau_schedule": Row(
        f"schedule=plateau schedule.patience=0 schedule.gamma=0.5 {PLATEAUS}",
        Plain(scheduler=lambda sgd: schedulers.ReduceLROnPlateau(sgd, "max", 0.5, patience=0), validate_every=3),
    ),
    "ReduceLROnPlateau": Row(
        f"{TORCH_SCHEDULE}ReduceLROnPlateau +schedule.mode=max +schedule.factor=0.5 +schedule.patience=1 {PLATEAUS}",
        Plain(scheduler=lambda sgd: schedulers.ReduceLROnPlateau(sgd, "max", 0.5, patience=1), validate_every=3),
    ),
    "ema": Row("train.ema_decay=0.5", Plain(ema_decay=0.5)),
    "hook_with_state": Row("+hooks.own._target_=plain_pytorch.WeightSum", Plain(hook=plain.WeightSum)),
    "hook_that_unfreezes": Row(
        "model._target_=plain_pytorch.half_frozen_net +hooks.own._target_=plain_pytorch.Unfreezer",
        Plain(model=plain.half_frozen_net, hook=plain.Unfreezer),
    ),
    "hook_that_unfreezes_under_zero_and_a_scheduler": Row(
        "model._target_=plain_pytorch.half_frozen_net +hooks.own._target_=plain_pytorch.Alternator optimizer=adamw "
        f"optimizer.lr=0.02 optimizer.head_lr=0.01 distributed.zero=true {TORCH_SCHEDULE}StepLR +schedule.step_size=2",
        Plain(
            model=plain.half_frozen_net,
            hook=plain.Alternator,
            optimizer=lambda net: AdamW(
                [*plain.decayed(net.hidden, 0.01), *({**group, "lr": 0.01} for group in plain.decayed(net.out, 0.01))],
                lr=0.02,
            ),
            scheduler=lambda adamw: schedulers.StepLR(adamw, 2),
        ),
    ),
    "dataset_with_set_epoch": Row(
        "data.train._target_=plain_pytorch.GrowingPoints data.workers=1", Plain(batches=plain.growing_batches)
    ),
    "accumulation": Row("train.micro_batch_size=3", Plain()),
    "task_with_parameters_and_buffers": Row(
        "task=custom task._target_=plain_pytorch.TemperedTask", Plain(task=plain.TemperedTask)
    ),
    "task_that_changes_a_buffer": Row(
        "task=custom task._target_=plain_pytorch.AnnealedTask",
        Plain(task=plain.AnnealedTask),
    ),
    "invariant": Row(
        "train.invariant=true +model.dropout=0.3 +model.norm=true",
        no_plain_loop="No plain loop draws the same dropout masks, so the ranks' bytes are compared instead.",
        same_bytes_on_any_ranks=True,
    ),
    "dropout": Row(
        "+model.dropout=0.3",
        no_plain_loop="No plain loop draws the same dropout masks.",
        depends_on_ranks="Masks are drawn for each micro-batch, and the ranks decide how a batch is cut.",
    ),
    # The last batch has 6 samples, which leave two of the three ranks with padding.
    "sync_batchnorm": Row("+model.norm=true", Plain(model=lambda: Net(norm=True))),
    "equal_passes": Row("task=custom task._target_=promise_jobs.CollectiveTask", Plain()),
    "recurrent_state": Row(
        "model._target_=plain_pytorch.Recurrent task=custom task._target_=plain_pytorch.recurrent_task "
        "data.train._target_=plain_pytorch.Windows data.val._target_=plain_pytorch.Windows",
        Plain(model=plain.Recurrent, task=lambda: plain.recurrent_task, batches=plain.window_batches),
    ),
    "stream": Row(
        "data.train._target_=plain_pytorch.PointStream train.steps_per_epoch=5", Plain(batches=plain.stream_batches)
    ),
    "tar_shards": Row(SHARDS, Plain(batches=plain.noted_batches), files=write_shards),
    "table": Row(BERT, plain.bert_loop(plain.bert), files=write_table),
    "adapters": Row(ADAPTERS, plain.bert_loop(plain.bert_with_adapters), files=write_table),
    "four_bit_base": Row(f"{ADAPTERS} model.quantize=nf4", plain.bert_loop(plain.bert_in_four_bits), files=write_table),
    "activation_checkpointing": Row("train.activation_checkpointing=true distributed.blocks=[Linear]", Plain()),
    "fsdp": Row(f"{FSDP} distributed.blocks=[Linear] train.ema_decay=0.5", Plain(ema_decay=0.5)),
    "fsdp_with_adapters": Row(f"{FSDP} {ADAPTERS}", plain.bert_loop(plain.bert_with_adapters), files=write_table),
    "hsdp": Row(f"{HSDP} {BERT} train.micro_batch_size=3", plain.bert_loop(plain.bert), files=write_table, ranks=4),
    "hsdp_with_adapters": Row(
        f"{HSDP} {ADAPTERS}", plain.bert_loop(plain.bert_with_adapters), files=write_table, ranks=4
    ),
    "sft": Row(f"{SFT} train.micro_batch_size=3", language.sft(), files=chats),
    "sft_under_fsdp_with_adapters": Row(f"{SFT} {FSDP} {LORA}", language.sft("CAUSAL_LM"), files=chats),
    "sft_cut_by_tokens_and_recomputed": Row(
        f"{SFT} {FSDP} train.micro_batch_tokens=100 train.activation_checkpointing=true", language.sft(), files=chats
    ),
    "pretraining_on_a_data_set": Row(
        f"{SFT} {KEPT_START} model.name=base/config.json model.tokenizer=base data.train=chats data.val=null",
        language.pretraining(),
        files=write_data_set,
    ),
    "tuned_step_in_bf16": Row(
        f"{SFT} {LORA} train.precision=bf16 train.invariant=true",
        no_plain_loop="bf16 rounds far more than the tolerance. test_tuned_step.py compares its gradient.",
        files=chats,
        needs_gpu=True,
        same_bytes_on_any_ranks=True,
    ),
    "dpo_under_fsdp": Row(f"{DPO} {FSDP}", language.dpo(), files=pairs),
    "dpo_with_adapters": Row(f"{DPO} {LORA}", language.dpo("CAUSAL_LM"), files=pairs),
    "ipo": Row(f"{DPO} task.loss=ipo train.clip_norm=1", replace(language.dpo(name="ipo"), clip_norm=1), files=pairs),
    "simpo_with_rewards": Row(
        f"{DPO} task.loss=simpo task.rewards=[rewarded.checksum]", language.dpo(name="simpo"), files=pairs
    ),
    "orpo": Row(f"{DPO} task.loss=orpo", language.dpo(name="orpo"), files=pairs),
    "reward_model": Row(
        f"{CHATS} task=reward train.clip_norm=1", replace(language.reward_model(), clip_norm=1), files=ranked
    ),
    "grpo_with_a_reference_and_a_sampler": Row(
        f"{GRPO} task.beta=0.5 task.sampler=rewarded.fixed_answers", language.grpo(3, 5, 0.5), files=prompts
    ),
    "grpo_invariant_with_adapters": Row(
        f"{GRPO} {LORA} train.invariant=true",
        no_plain_loop=NOT_THE_SAME_ANSWERS,
        files=prompts,
        same_bytes_on_any_ranks=True,
    ),
    "distill": Row(DISTILL, language.distill(), files=taught),
    "distill_on_policy_under_fsdp": Row(
        f"{DISTILL} task.on_policy=true {ANSWERS} {FSDP}", no_plain_loop=NOT_THE_SAME_ANSWERS, files=taught
    ),
    "image_chats_under_fsdp": Row(
        f"{SFT} {FSDP} data.workers=0", language.image_chats(), files=writer(vision_models.saved, vision_models.chats)
    ),
    "image_pairs": Row(
        f"{DPO} data.workers=0",
        language.image_pairs(),
        files=writer(lambda: vision_models.saved("gemma3"), vision_models.pairs),
    ),
    "speech_under_fsdp": Row(
        f"{SPEECH} {FSDP}", language.speech(), files=writer(speech_models.saved, speech_models.clips)
    ),
    "seq2seq_under_fsdp": Row(f"{SEQ2SEQ} {FSDP}", language.seq2seq(), files=text_pairs),
    "token_classifier_with_adapters": Row(f"{TAGS} {LORA}", language.token_classifier("TOKEN_CLS"), files=tagged),
    "whole_batch": Row(f"{TWENTIES} {THREES} {TASK}whole_batch", research.CONTRAST),
    "whole_batch_in_one_pass_under_fsdp": Row(
        f"{TWENTIES} {TASK}whole_batch {FSDP} distributed.blocks=[Linear]", research.CONTRAST
    ),
    "phases": Row(f"{TWENTIES} {THREES} {TASK}phases", research.PlainPhases()),
    "frozen_teacher_under_fsdp_and_unfreezing": Row(
        f"{TWENTIES} {THREES} {TASK}Distillation {FSDP} distributed.blocks=[Linear] "
        "optimizer.unfreeze=[{match:hidden.*,after_steps:3}]",
        Plain(plain.half_frozen_net, research.plain_distillation, research.in_twenties, hook=plain.Unfreezer),
    ),
    "mixture_with_two_validation_sets": Row(
        f"train.batch_size=20 {THREES} data=custom data.mix={{large:3,small:1}} "
        f"data.train={{large:{{{POINTS},size:75}},small:{{{POINTS},size:7,seed:2}}}} "
        f"data.val={{first:{{{POINTS},size:9,seed:1}},second:{{{POINTS},size:5,seed:3}}}}",
        Plain(batches=research.mixed_batches),
    ),
    "epoch_order_and_momentum_teacher": Row(
        "data.train._target_=research.Curriculum model._target_=research.MomentumTeacher "
        "+hooks.own._target_=research.Momentum",
        Plain(research.MomentumTeacher, batches=research.curriculum_batches, hook=research.Momentum),
    ),
    "embeddings_with_adapters": Row(
        f"{TEXTS} data=text_tuples task=embeddings {LORA} {THREES}", language.embeddings(), files=text_tuples
    ),
    "fit": Row("", Plain(), fit={}),
    "fit_with_a_mirror": Row(MIRROR, Plain(), fit={}),
    "fit_with_collate": Row(
        "",
        Plain(batches=lambda: plain.shuffled_batches(Points(), plain.halving_collate)),
        fit={"collate": plain.halving_collate},
    ),
}

# This allows for rounding, as sums are taken in another order. The weights were seen to differ by up to 5e-7.
TOLERANCE = 1e-5
# These parts of a checkpoint name folders, and each launch has its own. Only several ranks write the sharded format.
OF_THE_LAUNCH = ("config", "base", "format")


def marks_of(device):
    """One worker takes all cases. Another would only wait for the launches that they share."""
    yield pytest.mark.xdist_group("promises")
    if device == "gpu":
        yield pytest.mark.gpu


def cases(where=lambda job: True, on_gpu=TABLE):
    """Parametrize a test by device and row."""
    found = [
        pytest.param(device, name, marks=[*marks_of(device)], id=f"{device}-{name}")
        for device in ("cpu", "gpu")
        for name, job in TABLE.items()
        if where(job) and (name in on_gpu if device == "gpu" else not job.needs_gpu)
    ]
    return pytest.mark.parametrize(("device", "row"), found, indirect=["device"])


@pytest.fixture
def launches(request, tmp_path_factory, device):
    """The runs of all the selected rows on this device. The workers of pytest-xdist share them."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if hasattr(request.config, "workerinput") else base
    items = [item for item in request.session.items if item.path == request.path]
    selected = [
        (item.function, item.callspec.params.get("row")) for item in items if item.callspec.params["device"] == device
    ]
    rows = {row for _, row in selected}
    verified = {row for test, row in selected if test is test_verify_finds_no_fault}
    jobs = {name: job for name, job in TABLE.items() if name in rows} or {"sgd": TABLE["sgd"]}
    return Launches(base / f"promises-{device}", jobs, verified)


@cases(lambda job: not job.no_plain_loop)
def test_a_run_gives_the_weights_of_a_plain_loop(launches, row, monkeypatch):
    run = launches.folder(row, 1, "unbroken")
    monkeypatch.chdir(run.parent)
    expected, runs = TABLE[row].plain.train(), [run]
    if "distributed.strategy" in TABLE[row].settings:  # One rank has nothing to shard.
        runs.append(launches.folder(row, TABLE[row].ranks, "unbroken"))
        assert f"strategy={summary(runs[1])['strategy']}" in TABLE[row].settings
    for saved in map(checkpoint, runs):
        assert_same({part: saved[part] for part in expected}, expected, TOLERANCE)


@cases()
def test_evaluate_gives_the_logged_scores(launches, row):
    run = launches.folder(row, 1, "unbroken")
    logged = {tag: value for tag, value in metrics(run)[-1].items() if tag.startswith("val")}
    assert {"val/loss", "val/second/loss", "val/reward"} & logged.keys()
    assert_same(torch.load(launches.folder(row, 1, "evaluated") / "scores.pt"), logged)


@cases(lambda job: not job.depends_on_ranks)
def test_one_rank_and_three_give_the_same(launches, row):
    one, three = (state_after(launches, row, ranks) for ranks in (1, TABLE[row].ranks))
    assert_same(three, one, None if TABLE[row].same_bytes_on_any_ranks else TOLERANCE)


@cases(where=lambda job: job.depends_on_ranks)
def test_a_run_that_depends_on_the_ranks_says_so_at_its_start(launches, row):
    one, three = (state_after(launches, row, ranks)["model"] for ranks in (1, 3))
    assert differences(three, one, TOLERANCE), "this row keeps the promise, so the table should not excuse it"
    start, first_step, _ = launches.printed(row, 3, "unbroken").partition("step 1/")
    assert first_step, "the run did not print its first step"
    assert "depend on the number of ranks" in start


@cases()
def test_a_stop_in_mid_epoch_changes_no_byte(launches, row):
    unbroken, continued = (launches.folder(row, TABLE[row].ranks, stage) for stage in ("unbroken", "continued"))
    assert_same(checkpoint(continued), checkpoint(unbroken))


# The simulated GPU is slow, so it verifies only one row for each fast path.
@cases(on_gpu=TABLE if torch.cuda.device_count() else ("dropout", "fsdp", "tuned_step_in_bf16"))
def test_verify_finds_no_fault(launches, row):
    results = json.loads((launches.folder(row, TABLE[row].ranks, "verified") / "verify.json").read_text())
    assert [check for check in results["checks"] if check["status"] != "pass"] == []
    assert {"plain", "stop"} <= {check["name"].partition(",")[0] for check in results["checks"]}


@pytest.mark.parametrize("ranks", [1, 3, 4])
@pytest.mark.parametrize(
    "device", [pytest.param(name, marks=[*marks_of(name)]) for name in ("cpu", "gpu")], indirect=True
)
def test_the_launch_leaves_no_process_and_touches_no_other_gpu(launches, ranks):
    assert not launches.trouble(ranks)


def state_after(launches, row, ranks):
    run = launches.folder(row, ranks, "unbroken")
    assert summary(run)["world_size"] == ranks
    return {part: value for part, value in checkpoint(run).items() if part not in OF_THE_LAUNCH}
