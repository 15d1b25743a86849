"""A run that is opened again, or that a next stage starts from, is the model that was trained."""

import json
from pathlib import Path
from unittest import mock

import chat_models
import hub_models
import plain_language
import planted
import pytest
import torch
import transformers
from harness import CUSTOM, contents, in_turn, summary
from inprocess import here

import trainer
from trainer.deferred import fingerprint
from trainer.errors import UserError
from trainer.given import _pickled


def test_a_head_that_only_the_weights_show_to_be_its_own_stays_so():
    """As in Flan-T5, whose config says that it is tied."""
    hub_models.encoder_decoder()
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("base")
    model.lm_head.weight = torch.nn.Parameter(torch.randn(model.lm_head.weight.shape) / 4)
    model.save_pretrained("base")
    chat_models.write("t.jsonl", plain_language.text_pairs(16, 0))
    job = ["experiment=seq2seq", "model.name=base", "data.train=t.jsonl", "data.val=t.jsonl", "data.input=x"]
    job += ["data.target=y", "task.metric=null", "train.batch_size=8", "train.epochs=2", "optimizer.lr=0.01"]
    job += ["predict.tokens=2", "distributed.strategy=fsdp"]
    in_turn(
        2, [*job, "run.dir=a"], [*job, "train.max_steps=1", "run.dir=b"], ["run.dir=b", "train.max_steps=null"]
    ).ok()
    loss = summary("a")["val"]["loss"]
    assert summary("b")["val"]["loss"] == loss
    here("run.dir=a", "command=evaluate", "weights=last", "output=scores.json")
    assert json.loads(Path("scores.json").read_text())["val"]["loss"] == pytest.approx(loss, abs=1e-5)
    here("run.dir=a", "command=export", "weights=last", "output=out/")
    exported, own = transformers.AutoModelForSeq2SeqLM.from_pretrained("out"), trainer.load_model("a", weights="last")
    assert torch.equal(exported.lm_head.weight, own.lm_head.weight)
    assert torch.equal(exported.shared.weight, own.shared.weight) and not torch.equal(
        own.shared.weight, own.lm_head.weight
    )


def test_no_weight_is_drawn_for_a_checkpoint_to_overwrite():
    """For a large model, that would take minutes."""
    chat_models.saved()
    chat_models.write("t.jsonl", chat_models.chats(4))
    job = ["experiment=sft", "model.name=base", "data.train=t.jsonl", "data.val=t.jsonl", "predict.tokens=1"]
    here(*job, "train.epochs=1", "run.dir=a")

    def draws(*words):
        drawn = []

        def normal_(tensor, *arguments, draw=torch.Tensor.normal_, **options):
            drawn.append(not tensor.is_meta)
            return draw(tensor, *arguments, **options)

        with mock.patch.object(torch.Tensor, "normal_", normal_):
            here(*words)
        return any(drawn)

    assert draws(*job, "train.epochs=1", "model.pretrained=false", "run.dir=b")
    assert not draws("run.dir=a", "command=export", "output=out/")


def test_a_model_of_ones_own_is_not_given_one_of_two_weights_that_it_ties():
    from small_fits import fit

    layers = [torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 2)]
    torch.save(torch.nn.Sequential(*layers).state_dict(), "untied.pt")
    layers[1].weight = layers[0].weight
    with pytest.raises(UserError, match=r"ties 1\.weight to another weight"):
        fit(torch.nn.Sequential(*layers), "weights=untied.pt")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_each_stage_on_a_base_in_four_bits_begins_where_the_last_one_ended(precision):
    chat_models.saved(hidden_size=64, intermediate_size=128, head_dim=32, initializer_range=0.1)
    chat_models.write("t.jsonl", chat_models.chats(16))
    job = ["experiment=sft", "data.train=t.jsonl", "data.val=t.jsonl", "model.lora_rank=8", "model.quantize=nf4"]
    job += ["train.batch_size=4", "predict.tokens=1", f"train.precision={precision}"]
    still, learning = ["optimizer.lr=1e-12", "train.max_steps=1"], ["optimizer.lr=3e-4", "train.epochs=2"]
    for base, rate, run in (("base", still, "0"), ("base", learning, "1"), ("1", learning, "2"), ("2", still, "3")):
        here(*job, f"model.name=./{base}", *rate, f"run.dir=./{run}")
    untrained, first, second, third = (summary(run)["val"]["loss"] for run in "0123")
    assert untrained > first + 0.02 and first > second + 0.02
    assert third == pytest.approx(second, abs=1e-5 if precision == "fp32" else 2e-3)
    here("run.dir=./3", "command=export", "output=out/")
    here(
        "experiment=sft",
        "command=evaluate",
        "model.name=out",
        "data.val=t.jsonl",
        "train.precision=fp32",
        "output=s.json",
    )
    assert json.loads(Path("s.json").read_text())["val"]["loss"] == pytest.approx(
        second, abs=1e-4 if precision == "fp32" else 5e-3
    )


def points_behind(token, mirrors):
    assert token == "Bearer made-up-5f1c9e" and mirrors == [{"url": "made-up-5f1c9e@store/0"}]
    return planted.Points()


def test_a_value_from_the_environment_reaches_its_target_and_no_file(monkeypatch):
    monkeypatch.setenv("TOKEN", "made-up-5f1c9e")
    data = ["data.train._target_=test_reopening.points_behind", "+data.train.token='Bearer ${oc.env:TOKEN}'"]
    data += ["+data.train.mirrors=[{url:'${oc.env:TOKEN}@store/${seed}'}]"]
    here(*CUSTOM, *data, "train.max_steps=2", "run.dir=a")
    here("run.dir=a", "train.max_steps=4")
    assert summary("a")["step"] == 4 and not [path for path, held in contents("a").items() if b"5f1c9e" in held]
    monkeypatch.delenv("TOKEN")
    assert trainer.load_model("a")  # this needs no data
    with pytest.raises(UserError, match=r"data\.train\.token.*TOKEN.*Set that variable"):
        here("run.dir=a", "train.max_steps=6")


def test_new_tokens_and_a_next_stage_in_bfloat16_train_sharded_as_in_one_process():
    chat_models.saved(own=chat_models.tokenizer(None, ()))
    chat_models.write("t.jsonl", chat_models.chats(4))
    job = ["experiment=sft", "data.train=t.jsonl", "data.val=t.jsonl", "model.lora_rank=2", "train.epochs=1"]
    job += ["train.precision=fp32", "schedule=constant", "optimizer.lr=0.01", "predict.tokens=1"]
    stages = {"first": ["model.name=base"], "second": ["model.name=first", "model.dtype=bfloat16", "optimizer.lr=0"]}
    for name, words in stages.items():
        here(*job, *words, f"run.dir={name}")
    sharded = [[*job, *words, "distributed.strategy=fsdp", f"run.dir={name}-2"] for name, words in stages.items()]
    in_turn(2, *sharded).ok()
    assert summary("first-2")["val"]["loss"] == pytest.approx(summary("first")["val"]["loss"], abs=1e-4)
    assert summary("second-2")["val"]["loss"] == pytest.approx(summary("second")["val"]["loss"], abs=1e-2)


def test_a_model_whose_state_dict_leaves_out_its_base_opens_with_that_base():
    from inprocess import unwatched
    from small_fits import fit

    hub_models.bert()
    hub_models.write_csv("t.csv", hub_models.rows(12))
    job = ["experiment=text_classifier", "model.name=bert", "data.train=t.csv", "data.input=text", "data.target=label"]
    here(*job, "model.lora_rank=2", "train.epochs=1", "run.dir=adapters")
    rows = [{"input_ids": torch.tensor([2, 4 + number, 3]), "labels": number % 3} for number in range(12)]
    model = trainer.load_model("adapters").train()
    fit(model, train=rows[:8], val=rows[8:])
    torch.testing.assert_close(dict(trainer.load_model("a", "last").named_parameters()), dict(model.named_parameters()))

    # Earlier releases stored such a model without any of its weights.
    Path("a/model.pickle").write_bytes(_pickled(model, set(map(id, model.parameters()))))
    with pytest.raises(UserError, match=r"frozen weights.*Pass it again"):
        trainer.load_model("a")
    with unwatched():
        assert trainer.evaluate("a", rows[8:], weights="last", model=model)["val"] == summary("a")["val"]


def test_adapters_whose_record_counted_the_published_head_as_their_base_still_open():
    """Records of format 2 had no `tokens` at first."""
    hub_models.bert(labels=sorted(hub_models.TOPICS))
    hub_models.write_csv("t.csv", hub_models.rows(16))
    job = ["experiment=text_classifier", "model.name=bert", "data.train=t.csv", "data.val=t.csv", "data.input=text"]
    here(*job, "data.target=label", "model.lora_rank=2", "train.precision=fp32", "train.epochs=1", "run.dir=a")
    expected = trainer.load_model("a", weights="last").state_dict()
    saved = torch.load("a/checkpoints/last.pt")
    published = transformers.AutoModelForSequenceClassification.from_pretrained("bert")
    with_head = fingerprint(published.parameters())
    assert with_head != saved["base"]["fingerprint"]
    saved["base"].pop("tokens")
    saved["base"]["fingerprint"] = with_head
    torch.save(saved, "earlier.pt")
    torch.testing.assert_close(trainer.load_model("a", weights="earlier.pt").state_dict(), expected, rtol=0, atol=0)
