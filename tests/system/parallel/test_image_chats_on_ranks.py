"""Ranks with images beside ranks with none. test_image_chats.py compares one rank with plain passes."""

import json
from pathlib import Path

import chat_models
import one_step
import vision_models as seeing
from harness import checkpoint, in_turn, metrics, summary
from inprocess import here

STEP = ("experiment=sft", *one_step.ONE_STEP, "train.micro_batch_size=1", "model.train_vision=true")
PREDICT = ("command=predict", "input=t.jsonl", "predict.tokens=3", "train.eval_batch_size=1")


def test_three_ranks_give_one_ranks_step_and_answers_whole_and_sharded():
    chat_models.write("t.jsonl", seeing.chats(7))
    starts, jobs = {}, []
    for kind in seeing.KINDS:
        starts[kind] = one_step.weights_of(seeing.saved(kind, kind)[0])
        here(*STEP, f"model.name={kind}", f"run.dir={kind}-one")
        here(*PREDICT, f"run.dir={kind}-one", f"output={kind}-one.jsonl")
        for strategy in ("ddp", "fsdp"):
            jobs.append([*STEP, f"model.name={kind}", f"distributed.strategy={strategy}", f"run.dir={kind}-{strategy}"])
        jobs.append([*PREDICT, f"run.dir={kind}-one", "distributed.strategy=fsdp", f"output={kind}-three.jsonl"])
    in_turn(3, *jobs).ok()
    for kind, start in starts.items():
        for strategy in ("ddp", "fsdp"):
            run = f"{kind}-{strategy}"
            assert summary(run)["strategy"] == strategy
            assert abs(metrics(run)[0]["train/loss"] - metrics(f"{kind}-one")[0]["train/loss"]) < 1e-5
            one_step.assert_same_gradient(checkpoint(run)["model"], checkpoint(f"{kind}-one")["model"], start)
        one, three = (Path(f"{kind}-{ranks}.jsonl").read_text().splitlines() for ranks in ("one", "three"))
        assert one == three and all("output" in json.loads(line) for line in one)
