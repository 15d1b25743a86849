"""Published models from their first step to their own library, by the real command. This needs the hub."""

import functools
import json
import shutil
from pathlib import Path

import chat_models
import lifecycle
import pytest
import speech_models
import torch
import vision_models
from harness import metrics, solo, summary

PLAIN = (
    "optimizer=sgd",
    "optimizer.momentum=0",
    "optimizer.lr=0.003",
)  # with no state, checkpoints are a third as large
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = {
    "google/flan-t5-small": (lifecycle.translator, ()),
    "distilbert/distilgpt2": (lifecycle.language_model, ("model.lora_rank=4",)),
    "dslim/bert-base-NER": (functools.partial(lifecycle.tagger, ("Anna left Oslo", "Peter saw Paris")), ()),
    "intfloat/e5-small-v2": (lifecycle.embedder, ()),
    "timm/resnet18.a1_in1k": (functools.partial(lifecycle.image_classifier, "timm"), ("model.pretrained=true",)),
}


@pytest.fixture(autouse=True)
def without_leftovers(tmp_path):
    """pytest keeps the folders of its last runs, and these hold gigabytes."""
    yield
    for folder in tmp_path.iterdir():
        shutil.rmtree(folder, ignore_errors=True)


def fetch(name):
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns=["*/*"])
    except Exception as error:
        pytest.skip(f"the hub does not answer: {error}")


def command(*words):
    solo(*words).ok()


@pytest.mark.parametrize("name", MODELS)
def test_a_published_model(name):
    fetch(name)
    make_kind, words = MODELS[name]
    lifecycle.go_through(command, make_kind(), f"model.name={name.removeprefix('timm/')}", *PLAIN, *words)
    with open("out/README.md") as card:
        assert f"base_model: {name}\n" in card.read()
    if "NER" in name:  # the data has three of its nine labels, which it knows already
        assert metrics("a")[0]["train/loss"] < 0.1


@pytest.mark.parametrize("words", [(), ("model.lora_rank=4", "model.quantize=nf4")], ids=["whole", "qlora"])
def test_sft_and_then_dpo(words):
    fetch(CHAT_MODEL)
    sft = lifecycle.chat_model("sft")
    shutil.copyfile("t.jsonl", "chats.jsonl")
    command(
        *sft.words, f"model.name={CHAT_MODEL}", *PLAIN, *words, "train.precision=fp32", "train.epochs=1", "run.dir=sft"
    )
    # At this rate the second stage hardly moves, so its export must be the model that the first one ended with.
    lifecycle.go_through(
        command, lifecycle.chat_model("dpo"), "model.name=sft", *PLAIN, *words, "optimizer.lr=1e-7", run="dpo"
    )
    assert metrics("dpo")[0]["train/loss"] == pytest.approx(0.693147, abs=1e-4)
    assert lifecycle.chat_loss("out", "chats.jsonl") == pytest.approx(summary("sft")["val"]["loss"], rel=1e-3)


def evaluated_loss(name, rows, *words):
    fetch(name)
    chat_models.write("t.jsonl", rows)
    on_rows = (f"model.name={name}", "data.train=t.jsonl", "data.val=t.jsonl", "train.precision=fp32")
    command(*words, *on_rows, "predict.tokens=2", "command=evaluate", "output=scores.json")
    return json.loads(Path("scores.json").read_text())["val"]["loss"]


@torch.no_grad()
def test_smolvlms_loss_is_that_of_a_forward_pass_with_labels_made_by_hand():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    rows = vision_models.chats(2)
    loss = evaluated_loss(name, rows, "experiment=sft", "+model.processor.do_image_splitting=false")
    model, processor = vision_models.opened(name)
    processor.image_processor.do_image_splitting = False
    total, count = vision_models.summed_loss(model, [vision_models.by_hand(processor, row) for row in rows])
    assert loss == pytest.approx(total.item() / count, rel=1e-5)


@torch.no_grad()
def test_whispers_loss_is_that_of_a_forward_pass_with_labels_made_by_hand():
    name = "openai/whisper-tiny"
    rows = speech_models.clips(2)
    loss = evaluated_loss(name, rows, "experiment=speech", "data.source_language=de", "task.beams=1")
    model, processor = speech_models.opened(name)
    assert loss == pytest.approx(model(**speech_models.by_hand(processor, rows)).loss.item(), rel=1e-5)
