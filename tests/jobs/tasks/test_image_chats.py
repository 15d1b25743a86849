"""Chats with images, against plain forward passes over one chat at a time."""

import base64
import json
import shutil
from pathlib import Path

import chat_models
import datasets
import one_step
import pytest
import torch
import vision_models as seeing
from harness import metrics, summary
from inprocess import here

import trainer
from trainer.errors import UserError

SFT = ("experiment=sft", "model.name=base", "data.train=t.jsonl", "train.precision=fp32", "predict.tokens=2")
CPU = ["devices=cpu"]


def plain_step(model, batch):
    loss, count = seeing.summed_loss(model.train(), batch)
    (loss / count).backward()
    steps = {name: 0 if each.grad is None else each.grad for name, each in model.named_parameters()}
    return {name: each.detach() - steps[name] for name, each in model.named_parameters()}, (loss / count).item()


def loss_on(path, *more):
    here(*SFT[:2], *SFT[3:], "command=evaluate", f"data.val={path}", "output=scores.json", *more)
    return json.loads(Path("scores.json").read_text())["val"]["loss"]


@pytest.mark.parametrize("trains_encoder", [False, True])
@pytest.mark.parametrize("kind", seeing.KINDS)
def test_a_step_on_a_mixed_batch_is_a_plain_one(kind, trains_encoder):
    model, processor = seeing.saved(kind)
    rows = seeing.chats(9)
    chat_models.write("t.jsonl", rows)
    start = {name: each.detach().clone() for name, each in model.named_parameters()}
    passes = "train.micro_batch_size=2" if trains_encoder else "train.micro_batch_tokens=null"
    found = one_step.ours("experiment=sft", f"model.train_vision={trains_encoder}", passes)
    batch = [seeing.by_hand(processor, row) for row in rows]
    expected, loss = plain_step(model if trains_encoder else seeing.freeze_encoder(model), batch)
    assert metrics("a")[0]["train/loss"] == pytest.approx(loss, rel=1e-5)
    one_step.assert_same_gradient(found, expected, start)


def test_every_layout_gives_the_same_loss():
    model, processor = seeing.saved("llava")
    paths = [seeing.picture(f"set/photos/{number}.png", number) for number in range(2)]
    parts = [{"type": "image"}, {"type": "image"}, {"type": "text", "text": "which?"}]
    answer = {"role": "assistant", "content": [{"type": "text", "text": "both"}]}
    row = {"messages": [{"role": "user", "content": parts}, answer], "images": paths}
    loss, count = seeing.summed_loss(model, [seeing.by_hand(processor, row)])
    near = ["photos/0.png", "photos/1.png"]
    contents = [Path(path).read_bytes() for path in paths]
    url = f"data:image/png;base64,{base64.b64encode(contents[1]).decode()}"
    own = [{"type": "image", "image": near[0]}, {"type": "image_url", "image_url": {"url": url}}, parts[2]]
    marked = [{"from": "human", "value": "<image>\n<image>\nwhich?"}, {"from": "gpt", "value": "both"}]
    layouts = {
        "parts": {**row, "images": near},
        "own_parts": {"messages": [{"role": "user", "content": own}, answer]},
        "marks": {"conversations": marked, "image": near},
        "marks_and_paths": {"conversations": marked, "image_paths": near},
        "other_name": {"question": "which?", "answer": "both", "image_paths": near},
        "rounds": {"texts": [{"user": "which?", "assistant": "both", "source": "own"}], "images": near},
        "beside": {"messages": [{"role": "user", "content": "which?", "images": near}, answer]},
        "columns": {"Question": "which?", "Answer": "both", "Images": near},
    }
    files = [chat_models.write(f"set/{name}.jsonl", [layout]) for name, layout in layouts.items()]
    Path("set/t.csv").write_text(f'question;answer;images\nwhich?;both;"{near}"\n')
    table = datasets.Dataset.from_list([{**row, "images": [{"bytes": each, "path": None} for each in contents]}])
    table = table.cast_column("images", datasets.List(datasets.Image()))
    table.to_parquet("t.parquet")
    table.save_to_disk("saved")
    for path in (*files, "set/t.csv", "t.parquet", "saved"):
        assert loss_on(path) == pytest.approx((loss / count).item(), rel=1e-5), path
    model.processor = processor
    trainer.fit(model, table, overrides=[SFT[0], *SFT[3:], *CPU, "data.val_fraction=0", "run.dir=a"])
    assert metrics("a")[0]["train/loss"] == pytest.approx((loss / count).item(), rel=1e-5)


def test_an_image_alone_is_a_question_and_a_long_chat_loses_whole_turns(caplog):
    model, processor = seeing.saved("gemma3")
    first, second = (seeing.picture(f"{number}.png", number) for number in range(2))
    chat = [{"role": "user", "content": [{"type": "image"}]}, {"role": "assistant", "content": "a fig"}]
    inputs = seeing.by_hand(processor, {"messages": chat, "images": [first]})
    expected = pytest.approx(model(**inputs).loss.item(), rel=1e-5)
    chat_models.write("t.jsonl", [{"image": first, "caption": "a fig"}])
    assert loss_on("t.jsonl", "data.target=caption") == expected
    chat_models.write("t.jsonl", [{"messages": chat + chat, "images": [first, second]}])
    length = inputs["input_ids"].shape[1]
    assert loss_on("t.jsonl", f"data.max_length={2 * length - 8}") == expected
    with pytest.raises(UserError, match=r"no sample of data\.val fits"):  # without its image's tokens, it would
        loss_on("t.jsonl", f"data.max_length={length - 3}")


def test_a_bad_image_is_named_by_its_row_and_counts_again_when_it_is_mended(capsys):
    seeing.saved()
    rows = seeing.chats(12)
    chat_models.write("t.jsonl", rows)
    shutil.copytree("photos", "whole")
    Path(rows[0]["images"][0]).unlink()
    damaged = Path(rows[4]["images"][0])
    damaged.write_bytes(damaged.read_bytes()[:200])
    with pytest.raises(UserError, match=r"t.jsonl, row 1: .*0-0-0.png is not a file; t.jsonl, row 5: .*truncated"):
        here(*SFT, "data.max_skipped=0", "run.dir=a")
    here(*SFT, "data.val_fraction=0", "run.dir=a")
    assert "skipped 2 of 12 samples" in "".join(capsys.readouterr())
    shutil.copytree("whole", "photos", dirs_exist_ok=True)
    here(*SFT, "data.max_skipped=0", "run.dir=b")
    assert summary("b")["status"] == "finished"


@pytest.mark.parametrize(
    ("change", "more", "words"),
    [
        ({"images": ["0.png", "0.png"]}, (), "1 image place.*, and its columns 2"),
        ({"images": []}, (), "1 image place.*, and its columns 0"),
        ({"images": ["https://example.com/a.png"]}, (), "must be on this machine"),
        ({"messages": chat_models.says("<image>\nwhat?", "a"), "images": None}, (), "column of images is empty"),
        ({"images": None, "image_1": "0.png", "image_2": "0.png"}, (), "both image_1 and image_2"),
        ({"system": "Write <|im_end|>."}, (), "control token"),
        ({}, ("data.train_on=all",), "would score that"),
        ({}, ("task.rewards=[exact_match]",), "Only experiment=sft and dpo"),
        ({}, ("+model.processor.sise=3",), "no sise .* Did you mean size"),
        ({}, ("model.name=text",), "llama model cannot see the images"),
    ],
)
def test_what_cannot_be_honoured_is_refused(change, more, words):
    chat_models.saved()
    Path("base").rename("text")
    seeing.saved()
    seeing.picture("0.png", 0)
    chat_models.write("t.jsonl", [{**seeing.chats(1)[0], **change}])
    with pytest.raises(UserError, match=words):
        here(*SFT, "command=preview", *more)


def test_the_preview_counts_an_images_tokens(capsys):
    seeing.saved("llava")
    chat_models.write("t.jsonl", seeing.chats(2))
    here(*SFT, "command=preview")
    shown = capsys.readouterr().out
    assert "user\n<image>\N{MULTIPLICATION SIGN}16\n0 " in shown and shown.count("<|im_end|>⟧") == 2


def test_the_same_question_about_other_images_can_be_held_out():
    seeing.saved()
    rows = [{"question": "what?", "answer": "fig", "image": seeing.picture(f"{n}.png", n)} for n in range(20)]
    chat_models.write("t.jsonl", rows)
    here(*SFT, "data.val_fraction=0.25", "run.dir=a")
    assert summary("a")["val"]["count"] == 5 * len("fig.")


@pytest.mark.parametrize(
    ("kind", "more"),
    [("qwen2_vl", ("+model.processor.max_pixels=256",)), ("gemma3", ("model.lora_rank=2",)), ("llava", ())],
)
def test_predict_and_the_export_give_the_same_answers(kind, more):
    seeing.saved(kind)
    rows = seeing.chats(6)
    chat_models.write("t.jsonl", rows)
    here(*SFT, *more, "optimizer.lr=0.01", "data.val_fraction=0", "run.dir=a")
    here("run.dir=a", "command=export", "output=out")
    model, processor = seeing.opened("out")
    expected = [seeing.answer(model, processor, seeing.as_parts(row)[:-1], 4) for row in rows]
    Path("asked").mkdir()
    Path("photos").rename("asked/photos")
    chat_models.write("asked/t.jsonl", [*rows, {**rows[0], "images": ["none.png"]}])
    *found, missing = trainer.predict("a", "asked/t.jsonl", overrides=[*CPU, "predict.tokens=4"])
    assert [row["output"] for row in found] == expected and len(set(expected)) > 1
    assert "none.png" in missing["error"]
    if kind == "qwen2_vl":
        assert processor.image_processor.size["longest_edge"] == 256


def test_dpo_goes_on_from_adapters_that_were_exported_alone():
    seeing.saved("llava")
    chat_models.write("t.jsonl", seeing.chats(6))
    here(*SFT, "model.lora_rank=2", "optimizer.lr=0.01", "data.val_fraction=0", "run.dir=a")
    here("run.dir=a", "command=export", "output=merged")
    here("run.dir=a", "command=export", "output=alone", "export.adapters=alone")
    pairs = seeing.pairs(4)
    chat_models.write("t.jsonl", pairs)
    here(*SFT[2:], "experiment=dpo", "task.loss=simpo", "model.name=alone", "data.val_fraction=0", "run.dir=b")
    model, processor = seeing.opened("merged")
    sides = [
        seeing.by_hand(processor, {**pair, "messages": pair["prompt"] + pair[side]}, is_side=True)
        for pair in pairs
        for side in ("chosen", "rejected")
    ]
    means = -torch.stack([model(**inputs).loss for inputs in sides])
    expected = -torch.nn.functional.logsigmoid(2 * (means[::2] - means[1::2]) - 1).mean()
    assert metrics("b")[0]["train/loss"] == pytest.approx(expected.item(), rel=1e-4)
