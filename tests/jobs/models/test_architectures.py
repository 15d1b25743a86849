"""Tokens, losses, adapters and exports of many architectures, against transformers and peft themselves."""

import json
from pathlib import Path

import architectures
import numpy as np
import pytest
import torch
from architectures import LANGUAGE_MODELS, PAIRS, saved, whole_text_loss, write_pairs
from harness import metrics, summary
from inprocess import here

import trainer
from trainer.data.table import open_table
from trainer.errors import UserError
from trainer.protocols import DataInfo
from trainer.storage.model_files import has_weights
from trainer.tasks.causal_lm import CausalLM
from trainer.text.collation import PadCollator

DATA = "model.name=base", "data.train=t.jsonl", "data.val=t.jsonl", "data.input=q", "data.target=a", "data.workers=0"
STEP = "optimizer=sgd", "optimizer.lr=0.1", "schedule=constant", "train.clip_norm=null", "train.precision=fp32"
LM, CLASSIFIER = (("train.epochs=1", f"experiment={name}", *DATA, *STEP) for name in ("causal_lm", "text_classifier"))


@pytest.fixture(autouse=True)
def pairs():
    write_pairs()


def exported(*words, auto="AutoModelForCausalLM"):
    import transformers

    here("run.dir=a", "command=export", "output=out/", *words)
    return getattr(transformers, auto).from_pretrained("out"), transformers.AutoTokenizer.from_pretrained("out")


@pytest.mark.parametrize("kind", ["qwen3", "mixtral", "qwen3_moe", "gemma3"])
def test_adapters_are_pefts_and_a_bf16_export_keeps_what_they_learned(kind):
    import peft

    model, tokenizer = saved(kind)
    here(*LM, "model.lora_rank=2", "model.dtype=bfloat16", "optimizer.lr=0.01", "run.dir=a")
    theirs = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
    names = {name for name, value in theirs.named_parameters() if value.requires_grad and "vision" not in name}
    trained = trainer.load_model("a").float()
    assert set(trained.state_dict()) == names
    with trained.disable_adapter():
        before = whole_text_loss(trained, tokenizer)
    after = whole_text_loss(trained, tokenizer)
    assert abs(whole_text_loss(exported()[0], tokenizer) - after) < 0.01 * abs(before - after)


def test_adapters_by_name_reach_experts_and_leave_a_tied_embedding_alone():
    model, _ = saved("qwen3_moe", tie_word_embeddings=True)
    here(*LM, "model.lora_rank=2", "model.lora_modules=[gate_proj,up_proj,lm_head]", "run.dir=a")
    merged = exported()[0]
    assert torch.equal(merged.get_input_embeddings().weight, model.get_input_embeddings().weight)
    assert not torch.equal(merged.lm_head.weight, model.lm_head.weight)
    assert not torch.equal(*(each.model.layers[0].mlp.experts.gate_up_proj for each in (merged, model)))
    with pytest.raises(UserError, match="no layer w2"):
        here(*LM, "model.lora_rank=2", "model.lora_modules=[q_proj,w2]", "run.dir=b")


def test_the_routers_loss_is_trained_on():
    model, tokenizer = saved("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    write_pairs(PAIRS[:1])
    here(*LM, "run.dir=a")
    assert metrics("a")[0]["train/loss"] == pytest.approx(whole_text_loss(model, tokenizer, PAIRS[:1]).item())


def tokens_of(tokenizer, **settings):
    return open_table("text", **settings).open("train", DataInfo(tokenizer=tokenizer))


def test_special_tokens_in_the_cells_are_not_doubled():
    tokenizer = architectures.tokenizer()
    write_pairs([("<s>fig then:", " nut</s>")])
    sample = tokens_of(tokenizer, train="t.jsonl", input="q", target="a")[0]
    assert sample["input_ids"].tolist() == tokenizer("<s>fig then: nut</s>", add_special_tokens=False)["input_ids"]
    assert tokens_of(tokenizer, train="t.jsonl", input="q")[0]["input_ids"].tolist().count(1) == 1


@pytest.mark.parametrize("habits", ["sentencepiece", "bytes", "bytes that begin with the end"])
@pytest.mark.parametrize("glue", [["\n", "\n\n", " ", "\n "], [" "]])
def test_a_long_text_has_the_tokens_that_it_has_in_one_piece(habits, glue, monkeypatch):
    monkeypatch.setattr("trainer.text.tokenizer._CHARACTERS_AT_ONCE", 500)
    tokenizer, random = architectures.tokenizer(habits), np.random.RandomState(0)
    text = "".join(random.choice(architectures.WORDS) + random.choice(glue) for _ in range(3000)) + "fig\n"
    Path("t.txt").write_text(text)
    write_pairs([(text, "")])
    whole = tokenizer(text)["input_ids"]
    assert tokens_of(tokenizer, train="t.txt", max_length=10**5)[0]["input_ids"].tolist() == whole
    assert tokens_of(tokenizer, train="t.jsonl", input="q", max_length=10**5)[0]["input_ids"].tolist() == [*whole, 2]


def test_a_turn_that_ends_in_a_line_break_gets_no_second_end():
    write_pairs([("fig then:", " nut</s>\n")])
    sample = tokens_of(architectures.tokenizer("bytes"), train="t.jsonl", input="q", target="a")[0]
    assert sample["input_ids"].tolist().count(2) == 1


def test_prompt_tuning_has_pefts_loss():
    import peft

    model = peft.get_peft_model(saved()[0], peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    batch = {"input_ids": (tokens := torch.tensor([[1, 7, 8, 9]])), "labels": tokens}
    outcome = CausalLM(DataInfo())(model, batch, None)
    torch.testing.assert_close(outcome.loss / outcome.count, model(**batch).loss)


def test_masks_and_positions_of_samples_count():
    model, tokenizer = saved()
    texts = [[1, 7, 8, 9], [1, 10, 11], [1, 12, 13, 14, 15]]
    packed = [
        {"input_ids": texts[0] + texts[1], "position_ids": [0, 1, 2, 3, 0, 1, 2], "completion_mask": [0, 0, *[1] * 5]},
        {"input_ids": texts[2], "position_ids": [0, 1, 2, 3, 4], "completion_mask": [1] * 5},
    ]
    outcome = CausalLM(DataInfo())(model, PadCollator(tokenizer)(packed), None)
    labels = [[-100, -100, 8, 9], *texts[1:]]
    means = [model(torch.tensor([x]), labels=torch.tensor([y])).loss for x, y in zip(texts, labels, strict=True)]
    assert outcome.count == 8
    torch.testing.assert_close(outcome.loss, 2 * means[0] + 2 * means[1] + 4 * means[2])


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
@pytest.mark.parametrize("words", [(), ("model.lora_rank=2",)])
def test_new_tokens_get_rows_that_learn_and_the_export_generates_as_the_run_did(kind, words):
    own = architectures.tokenizer(LANGUAGE_MODELS[kind][1], padding_side="left")
    own.add_special_tokens({"eos_token": "<end>"})
    base, _ = saved(kind, own)
    here(*LM, *words, "train.epochs=2", "train.max_steps=1", "optimizer.lr=1e-3", "run.dir=a")
    here("run.dir=a", "train.max_steps=null")
    model, tokenizer = exported()
    old, rows = base.lm_head.weight, model.lm_head.weight
    torch.testing.assert_close(rows[:-1], old, rtol=0, atol=0 if words else 0.01)
    assert 0 < (rows[-1] - old.mean(0)).abs().max() < 0.01
    assert whole_text_loss(model, tokenizer).item() == pytest.approx(summary("a")["val"]["loss"], abs=1e-4)
    assert tokenizer.padding_side == "left" and tokenizer.eos_token_id in model.generation_config.eos_token_id
    if words:
        here("run.dir=a", "command=export", "export.adapters=alone", "output=alone/")


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2", "gemma3"])
def test_a_published_classifier_scores_in_batches_as_it_does_one_text_at_a_time(kind):
    model, tokenizer = saved(kind, auto="AutoModelForSequenceClassification", id2label=dict(enumerate("abc")))
    write_pairs(rows := [(prompt, "abc"[number % 3]) for number, (prompt, _) in enumerate(PAIRS)])
    here(*CLASSIFIER, "optimizer.lr=0", "run.dir=a")
    losses = [
        model(torch.tensor([tokenizer(text)["input_ids"]]), labels=torch.tensor(["abc".index(label)])).loss.item()
        for text, label in rows
    ]
    assert summary("a")["val"]["loss"] == pytest.approx(np.mean(losses), abs=1e-5)


def test_one_key_of_a_nested_config_leaves_the_others():
    saved("gemma3")
    here(*LM, "+model.config.text_config.rope_parameters.full_attention.rope_theta=50.0", "run.dir=a")
    before, after = (json.loads(Path(f, "config.json").read_text())["text_config"] for f in ("base", "a/transformers"))
    before["rope_parameters"]["full_attention"]["rope_theta"] = 50.0
    assert {**after, "dtype": None} == {**before, "dtype": None}


def own_loss(model, batch, state):
    return trainer.protocols.Outcome.of_mean(model(**batch).loss, (batch["labels"][:, 1:] != -100).sum())


def test_a_task_of_ones_own_keeps_the_language_model():
    model, tokenizer = saved()
    here(*LM, "task=custom", "task._target_=test_architectures.own_loss", "run.dir=a")
    assert metrics("a")[0]["train/loss"] == pytest.approx(whole_text_loss(model, tokenizer).item(), abs=1e-5)


def test_the_head_of_a_named_class_follows_its_labels_and_is_trained_beside_adapters():
    auto = "AutoModelForSequenceClassification"
    model, _ = saved(auto=auto, id2label=dict(enumerate("cab")))
    write_pairs([(prompt, "abc"[number % 3]) for number, (prompt, _) in enumerate(PAIRS)])
    here(*CLASSIFIER, f"model.auto_class={auto}", "model.lora_rank=2", "optimizer.lr=1e-3", "run.dir=a")
    assert 0 < (exported(auto=auto)[0].score.weight - model.score.weight[[1, 2, 0]]).abs().max() < 0.01


def test_a_cached_model_that_lacks_a_shard_is_fetched_again():
    saved()[0].save_pretrained("cached", max_shard_size="8KB")
    assert has_weights(Path("cached"))
    max(Path("cached").glob("*.safetensors")).unlink()
    assert not has_weights(Path("cached"))
