"""Hugging Face models, against plain loops and against transformers' own loaders. No test here has a network."""

import json
import math
import shutil
import socket
import sys
from pathlib import Path

import generated
import hub_models
import pytest
import torch
from harness import TESTS, assert_same_state, assert_same_weights, checkpoint, on_cpu_and_gpu, run, summary, torchrun
from hub_models import read_csv, rows, write_csv
from inprocess import here
from torch.nn import functional

import trainer
from trainer.errors import UserError

FP32 = "train.precision=fp32"
CLASSIFIER = ("experiment=text_classifier", "model.name=bert", "data.input=text", "data.target=label", FP32)
LANGUAGE = ("experiment=causal_lm", "model.name=gpt", FP32)
ONE_PLAIN_STEP = (
    *("optimizer=sgd", "optimizer.lr=0.1", "optimizer.momentum=0", "optimizer.weight_decay=0", "schedule=constant"),
    *("train.clip_norm=null", "train.epochs=1", "data.val_fraction=0"),
)


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    def refuse(host, *_, **__):
        pytest.fail(f"it looked up {host}")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)


@pytest.fixture
def transformers():
    import transformers

    return transformers


def results(path="evaluation.json"):
    return json.loads(Path(path).read_text())["val"]


def assert_one_step_of(model, loss, folder):
    loss.backward()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(
            checkpoint(folder)["model"][name], parameter - 0.1 * parameter.grad, atol=2e-6, rtol=0
        )


def test_from_a_csv_to_a_folder_that_a_pipeline_opens_without_the_base_or_this_package():
    hub_models.bert(), write_csv("train.csv", rows(150))
    new = [(text, "-5", "=1+1") for text, _ in rows(20, seed=1)]
    write_csv("new.csv", [*new[:3], ("", "7", "x"), *new[3:]], header=("Text", "id", "class"), delimiter=";")
    here(*CLASSIFIER, "data.train=train.csv", "optimizer.lr=0.02", "train.epochs=8", "run.dir=a")
    assert summary("a")["val"]["count"] == 30 and summary("a")["val"]["accuracy"] > 0.9
    assert checkpoint("a")["format"] == 1
    shutil.rmtree("bert"), Path("train.csv").unlink(), Path("a").rename("moved")
    here("run.dir=moved", "command=predict", "input=new.csv", "output=labelled.csv")
    here("run.dir=moved", "command=export", "output=out/")
    labelled = read_csv("labelled.csv")
    assert labelled.pop(3)["error"] == "row 4: its text is empty"
    assert [(row["Text"], row["id"], row["input_class"]) for row in labelled] == [(t, "-5", "'=1+1") for t, *_ in new]
    script = (
        "import json, sys; sys.modules['trainer'] = None; from transformers import pipeline;"
        "print(json.dumps(pipeline('text-classification', 'out', device='cpu')(sys.argv[1:])))"
    )
    output = run([sys.executable, "-c", script, *(text for text, *_ in new)], env={"HF_HUB_OFFLINE": 1}).ok().output
    theirs = json.loads(output.splitlines()[-1])
    assert [row["class"] for row in labelled] == [found["label"] for found in theirs]
    assert {row["class"] for row in labelled} == set(hub_models.TOPICS)
    assert [float(row["probability"]) for row in labelled] == pytest.approx(
        [found["score"] for found in theirs], abs=1e-4
    )
    here("run.dir=moved", "command=export", "output=out")
    Path("out/notes.txt").touch()
    assert len({path.stat().st_mode for path in Path("out").iterdir()}) == 1
    with pytest.raises(UserError, match=r"holds other files \(notes\.txt\)"):
        here("run.dir=moved", "command=export", "output=out/")


@on_cpu_and_gpu
def test_grouped_by_length_on_three_ranks_the_update_is_that_of_one_padded_batch(transformers):
    names = ["NA", "1.0", "007"]
    hub_models.bert(labels=names)
    pairs = [(text, other, label) for (text, label), (other, _) in zip(rows(29), rows(29, seed=1), strict=True)]
    write_csv("t.csv", pairs, header=("text", "other", "label"))
    job = (*CLASSIFIER, *ONE_PLAIN_STEP, "data.train=t.csv", "data.input=[text,other]")
    torchrun(3, *job, "run.dir=three").ok()
    here(*job, "train.micro_batch_size=7", "model.gradient_checkpointing=true", "run.dir=one")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("bert")
    for parameter in model.classifier.parameters():  # the run has its classes in sorted order
        parameter.data = parameter.data.flip(0)
    first, second, labels = map(list, zip(*pairs, strict=True))
    batch = hub_models.tokenizer()(first, second, padding=True, return_tensors="pt")
    assert_one_step_of(
        model, model(**batch, labels=torch.tensor([sorted(names).index(n) for n in labels])).loss, "three"
    )
    assert_same_weights("one", "three", 2e-6)


def test_a_published_head_is_scored_on_its_own_labels_and_a_missing_one_is_refused(transformers):
    hub_models.bert(labels=["NA", "other", "1.0", "007"]), write_csv("v.csv", [(t, n.lower()) for t, n in rows(40)])
    here(*CLASSIFIER, "command=evaluate", "data.val=v.csv")
    found = transformers.pipeline("text-classification", "bert", device="cpu", top_k=None)(
        [text for text, _ in rows(40)]
    )
    chances = [
        {one["label"]: one["score"] for one in row}[label] for row, (_, label) in zip(found, rows(40), strict=True)
    ]
    assert results()["loss"] == pytest.approx(-sum(map(math.log, chances)) / 40, rel=1e-5)
    hub_models.bert("bare")
    with pytest.raises(UserError, match="no trained head"):
        here(*CLASSIFIER, "model.name=bare", "command=evaluate", "data.val=v.csv")


@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_other_targets_are_predicted_as_a_pipeline_does(task, transformers):
    cells = {"multilabel": {"NA": "x;y", "007": "y", "1.0": "z"}, "regression": {"NA": -1, "007": 7, "1.0": 1}}[task]
    hub_models.bert(), write_csv("t.csv", [(text, cells[label]) for text, label in rows(40)])
    here(*CLASSIFIER, f"task={task}", "data.train=t.csv", "data.max_length=6", "optimizer.lr=0.02", "run.dir=a")
    here("run.dir=a", "command=export", "output=out/")
    ours = trainer.predict("a", "t.csv", overrides=["devices=cpu"])
    classify = transformers.pipeline("text-classification", "out", device="cpu", top_k=None, truncation=True)
    for row, found in zip(ours, classify([row["text"] for row in ours]), strict=True):
        for one in found:
            assert row.get("value", row.get(f"probability_{one['label']}")) == pytest.approx(one["score"], abs=1e-4)
        assert task == "regression" or row["labels"] == sorted(one["label"] for one in found if one["score"] >= 0.5)


def test_a_table_of_images_and_the_models_own_processor(transformers, capsys):
    hub_models.vit()
    photos = sorted(generated.photos("photos", [("all", 8)]).rglob("*.jpg"))
    write_csv("t.csv", [(path.relative_to("photos"), path.parent.name) for path in photos] + [("gone.jpg", "red")])
    job = ("data.train=t.csv", "data.root=photos", "data.workers=0", "optimizer.lr=0.01", "train.epochs=15")
    here(*CLASSIFIER, "model.name=vit", *job, "run.dir=a")
    here("run.dir=a", "command=export", "output=out/")
    assert "gone.jpg" in capsys.readouterr().err
    *ours, gone = trainer.predict("a", "t.csv", overrides=["devices=cpu"])
    theirs = transformers.pipeline("image-classification", "out", device="cpu")(list(map(str, photos)))
    assert "No such file" in gone["error"] and [row["class"] for row in ours] == [path.parent.name for path in photos]
    assert [row["probability"] for row in ours] == pytest.approx([found[0]["score"] for found in theirs], abs=2e-3)
    here("run.dir=a", "command=export", "output=out/", "data.resize=32")
    *ours, _ = trainer.predict("a", "t.csv", overrides=["devices=cpu", "data.resize=32"])
    theirs = transformers.pipeline("image-classification", "out", device="cpu")(list(map(str, photos)))
    assert [row["probability"] for row in ours] == pytest.approx([found[0]["score"] for found in theirs], abs=2e-3)


def plain_loss(model, tokens, window):
    pieces = [torch.tensor(tokens[start : start + window]) for start in range(0, len(tokens) - 1, window - 1)]
    losses = [
        functional.cross_entropy(model(piece[None]).logits[0, :-1], piece[1:], reduction="sum") for piece in pieces
    ]
    return float(sum(losses).detach()) / (len(tokens) - 1)


def test_perplexity_is_a_plain_loops_for_a_text_and_for_packed_rows(transformers):
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(hub_models.gpt()), hub_models.tokenizer(False)
    Path("text").mkdir()
    Path("text/valid.txt").write_text(text := "\n".join(text for text, _ in rows(31)), encoding="utf-8")
    tokens = tokenizer(text)["input_ids"]
    here(*LANGUAGE, "command=evaluate", "data.root=text")
    assert results()["count"] == len(tokens) - 1
    assert results()["perplexity"] == pytest.approx(math.exp(plain_loss(model, tokens, 24)), rel=1e-5)
    here(
        *LANGUAGE,
        "command=evaluate",
        f"data.val={write_csv('v.csv', rows(31))}",
        "data.input=text",
        "data.max_length=9",
        "data.join_rows=true",
    )
    tokens = [token for text, _ in rows(31) for token in [*tokenizer(text)["input_ids"], 3]]
    assert (results()["count"], results()["loss"]) == (
        len(tokens) - 1,
        pytest.approx(plain_loss(model, tokens, 9), rel=1e-5),
    )


@on_cpu_and_gpu
def test_the_loss_is_on_the_completions_and_divided_by_all_ranks_tokens(transformers):
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(hub_models.gpt()), hub_models.tokenizer(False)
    pairs = [(" ".join(text.split()[:3]), other) for (text, _), (other, _) in zip(rows(13), rows(13, 1), strict=True)]
    write_csv("t.csv", [(f"{prompt} ", answer) for prompt, answer in pairs], header=("prompt", "answer"))
    torchrun(
        2, *LANGUAGE, *ONE_PLAIN_STEP, "data.train=t.csv", "data.input=prompt", "data.target=answer", "run.dir=a"
    ).ok()
    losses = []
    for prompt, answer in pairs:
        tokens = torch.tensor([*tokenizer(f"{prompt} {answer}")["input_ids"], 3])
        losses.append(functional.cross_entropy(model(tokens[None]).logits[0, 2:-1], tokens[3:], reduction="none"))
    assert_one_step_of(model, torch.cat(losses).mean(), "a")


def test_adapters_resume_exactly_refuse_another_base_and_go_out_alone_or_merged(transformers):
    import peft

    hub_models.gpt(dropout=0.1), hub_models.gpt("other", seed=1)
    Path("t.txt").write_text("the cat is very red , a dog is blue\n" * 60)
    job = (
        *LANGUAGE,
        "data.train=t.txt",
        "model.lora_rank=2",
        "optimizer.lr=0.03",
        "train.epochs=6",
        "train.batch_size=8",
    )
    job += ("train.ema_decay=0.5", "model.gradient_checkpointing=true")
    here(*job, "run.dir=unbroken")
    here(*job, "train.max_steps=3", "run.dir=a")
    early = summary("a")["val"]["perplexity"]
    with pytest.raises(UserError, match=r"adapters for the base .*gpt, and .*other has other weights"):
        here("run.dir=a", "model.name=other")
    shutil.move("gpt", "moved")
    here("run.dir=a", "train.max_steps=null", "model.name=moved")
    assert_same_state("unbroken", "a")
    assert summary("a")["val"]["perplexity"] < 0.7 * early
    saved = checkpoint("a")
    assert saved["format"] == 2 and all("lora_" in name for name in [*saved["model"], *saved["averaged"]])
    with pytest.raises(UserError, match=r"model\.lora_rank is not set"):
        here("run.dir=a", "command=evaluate", "model.lora_rank=null")
    here("run.dir=a", "command=export", "output=merged/")
    here("run.dir=a", "command=export", "output=alone/", "export.adapters=alone")
    here(
        "run.dir=a", "command=predict", "input=the cat", "predict.temperature=0", "predict.tokens=6", "output=said.txt"
    )
    assert not Path("alone/model.safetensors").exists() and not Path("merged/adapter_config.json").exists()
    tokenizer = transformers.AutoTokenizer.from_pretrained("alone")
    for model in (
        transformers.AutoModelForCausalLM.from_pretrained("merged"),
        peft.AutoPeftModelForCausalLM.from_pretrained("alone"),
    ):
        tokens = model.generate(
            input_ids=torch.tensor([tokenizer("the cat")["input_ids"]]), max_new_tokens=6, do_sample=False
        )
        assert tokenizer.decode(tokens[0]) + "\n" == Path("said.txt").read_text()
    Path("t.txt").write_text("a dog is blue , the cat is very red\n" * 60)
    with pytest.raises(UserError, match="may have been trained on"):
        here("run.dir=a", "command=evaluate")


def test_adapters_on_a_base_in_bfloat16_learn_as_on_the_exact_one():
    hub_models.bert(labels=sorted(hub_models.TOPICS)), write_csv("t.csv", rows(60))
    job = (*CLASSIFIER, "data.train=t.csv", "model.lora_rank=4", "optimizer.lr=0.003", "train.batch_size=8")
    here(*job, "run.dir=exact")
    here(*job, "model.dtype=bfloat16", "run.dir=a")
    here("run.dir=a", "command=export", "output=out/")
    assert summary("a")["val"]["loss"] == pytest.approx(summary("exact")["val"]["loss"], rel=0.03)
    assert {value.dtype for value in checkpoint("a")["model"].values()} == {torch.float32}


def test_adapters_train_a_head_of_several_layers_on_texts_that_fill_every_position():
    hub_models.roberta(), write_csv("t.csv", rows(30))
    here(
        *CLASSIFIER,
        "model.name=roberta",
        "data.train=t.csv",
        "model.lora_rank=2",
        "model.lora_modules=all-linear",
        "run.dir=a",
    )
    biases = [value for name, value in checkpoint("a")["model"].items() if "classifier" in name and "bias" in name]
    assert len(biases) == 2 and all(bias.any() for bias in biases)
    here("run.dir=a", "command=export", "output=out/")
    with pytest.raises(UserError, match=r"trained with model\.lora_alpha=4"):
        here("run.dir=a", "command=evaluate", "model.lora_alpha=100")


def test_a_stored_format_2_run_opens_and_continues(transformers):
    shutil.copytree(TESTS / "stored/format-2", ".", dirs_exist_ok=True)
    stored = summary("run")["val"]
    here("run.dir=run", "command=evaluate", "weights=last")
    assert results("run/evaluation.json") == pytest.approx(stored, rel=1e-5)
    here("run.dir=run", "train.max_steps=null")
    torch.testing.assert_close(checkpoint("run")["model"], torch.load("finished.pt"), rtol=0, atol=1e-5)
    here("run.dir=run", "command=export", "output=alone/", "export.adapters=alone")
    import peft

    labels = json.loads(Path("alone/ddp_trainer.json").read_text())["classes"]
    theirs = peft.AutoPeftModelForSequenceClassification.from_pretrained("alone", id2label=dict(enumerate(labels)))
    batch = hub_models.tokenizer()("the cat is", return_tensors="pt")
    torch.testing.assert_close(theirs.eval()(**batch).logits, trainer.load_model("run")(**batch).logits)


def test_a_models_own_code_runs_only_when_a_key_allows_it(monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(Path("modules").absolute()))
    monkeypatch.syspath_prepend("modules")
    folder, _ = hub_models.bert(), write_csv("t.csv", rows(20))
    (folder / "mine.py").write_text(
        "import pathlib\nimport transformers\npathlib.Path('ran').touch()\n"
        "class Config(transformers.BertConfig):\n    model_type = 'mine'\n"
        "class Model(transformers.BertForSequenceClassification):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "mine.Config", "AutoModelForSequenceClassification": "mine.Model"}
    config = {**json.loads((folder / "config.json").read_text()), "model_type": "mine", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=r"model\.trust_remote_code=true"):
        here(*CLASSIFIER, "data.train=t.csv", "run.dir=a")
    assert not Path("ran").exists()
    here(*CLASSIFIER, "data.train=t.csv", "model.trust_remote_code=true", "run.dir=a")
    shutil.rmtree(folder)
    here(*CLASSIFIER, "data.train=t.csv", "model.trust_remote_code=true", "run.dir=a", "train.epochs=4")
    here("run.dir=a", "command=export", "output=out/")
    assert Path("ran").exists() and Path("out/mine.py").exists()


def test_a_users_own_tokens_are_padded():
    hub_models.bert()
    here(
        *("model=transformers", "model.name=bert", "+model.num_classes=3", "data=custom", "optimizer=adamw"),
        *("data.train._target_=streams.tokenized", "data.val._target_=streams.tokenized", "optimizer.lr=0.02"),
        *("train.steps_per_epoch=10", "train.epochs=3", "train.batch_size=16", "run.dir=a"),
    )
    assert summary("a")["val"]["count"] == 53 and summary("a")["val"]["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["model.name=."], "no config.json"),
        (["model.name=mute"], "tokenizer"),
        (["data.max_length=41"], "more than the model's 40 tokens"),
        (["task=causal_lm", "data.target=null"], "cannot continue text"),
        (["data.root=."], "cannot classify images"),
        (["+model.config.hiden_size=3"], "Did you mean hidden_size"),
        (["model.lora_rank=2", "model.lora_modules=[query,valeu]"], "no layer valeu .* Did you mean value"),
    ],
)
def test_mistakes(overrides, cause):
    write_csv("t.csv", rows(20))
    shutil.copytree(hub_models.bert(), "mute", ignore=shutil.ignore_patterns("token*"))
    with pytest.raises(UserError, match=cause):
        here(*CLASSIFIER, "data.train=t.csv", *overrides)
