"""What a model keeps of its base, what it is told by the job, and what is refused before it trains."""

import json
from pathlib import Path

import architectures
import chat_models
import hub_models
import lifecycle
import pytest
import torch
import transformers
import yaml
from architectures import whole_text_loss, write_pairs
from harness import checkpoint, summary
from inprocess import here
from lifecycle import COLUMNS, TABLE
from small_fits import fit, net
from torch import nn

import trainer
from trainer.errors import UserError
from trainer.models.hub.vocabulary import fit_tokenizer
from trainer.tasks.language.generation import Generation

STILL = ("optimizer.lr=0", "train.epochs=1", "train.precision=fp32", "data.workers=0", "predict.tokens=2")
LANGUAGE = ("experiment=causal_lm", "model.name=base", *COLUMNS, *STILL)


@pytest.fixture(autouse=True)
def pairs():
    write_pairs()


@pytest.mark.parametrize("labels", ["ca", "cax", "dcba"])
def test_a_published_head_keeps_the_row_of_each_label_that_the_data_has(labels):
    head = transformers.AutoModelForSequenceClassification.from_pretrained(hub_models.bert(labels="ABCD")).classifier
    write_pairs([(f"the {'cat ' * number}", label) for number, label in enumerate(labels)])
    here("experiment=text_classifier", "model.name=bert", *COLUMNS, *STILL, "run.dir=a")
    for label, row in zip(sorted(labels), checkpoint("a")["model"]["classifier.weight"], strict=True):
        assert label == "x" or torch.equal(row, head.weight["abcd".index(label)])


def test_a_body_that_the_base_lacks_is_refused_unless_it_is_named():
    architectures.saved("qwen3")
    with pytest.raises(UserError, match=r"no weights that fit model\.layers\.1.*train\.fresh"):
        here(*LANGUAGE, "+model.config.num_hidden_layers=2")
    here(*LANGUAGE, "+model.config.num_hidden_layers=2", "train.fresh=[model.layers.1.*]", "run.dir=a")
    assert trainer.load_model("a").config.layer_types == ["full_attention"] * 2


def test_starting_weights_may_differ_in_the_head_alone():
    torch.save(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 5)).state_dict(), "head.pt")
    fit(model := net(), "weights=head.pt", "optimizer.lr=0")
    assert torch.equal(model[0].weight, torch.load("head.pt")["0.weight"])
    torch.save(nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)).state_dict(), "narrow.pt")
    torch.save(net(nn.Tanh(), nn.Linear(8, 8), nn.Tanh()).state_dict(), "short.pt")
    deeper = nn.Sequential(*net(nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh()))
    for other, file in ((net(), "narrow.pt"), (deeper, "short.pt")):
        with pytest.raises(UserError, match="only its head may differ"):
            fit(other, f"weights={file}", run="b")
    fit(deeper, "weights=short.pt", "train.fresh=['4.*']", run="b")


def test_more_positions_keep_the_published_ones_and_reach_the_tokenizer():
    own = architectures.tokenizer("bytes", model_max_length=32)
    model, tokenizer = architectures.saved("gpt2", own, n_positions=32)
    here(*LANGUAGE, "+model.config.n_positions=64", "data.max_length=64", "run.dir=a")
    assert summary("a")["val"]["loss"] == pytest.approx(whole_text_loss(model, tokenizer).item(), abs=1e-5)
    assert trainer.load_model("a").tokenizer.model_max_length == 64


def test_another_depth_continues_the_pattern_of_the_layers():
    architectures.saved("gemma2", num_hidden_layers=4)
    here(*LANGUAGE, "model.pretrained=false", "+model.config.num_hidden_layers=5", "run.dir=a")
    assert trainer.load_model("a").config.layer_types == transformers.Gemma2Config(num_hidden_layers=5).layer_types


def test_adapters_learn_the_tokens_whose_rows_are_untrained_whatever_becomes_of_the_bases_template():
    model, own = chat_models.saved()
    chat_models.write("t.jsonl", chat_models.chats(2))
    job = ("experiment=sft", "model.name=base", *TABLE, *STILL, "model.lora_rank=2")
    here(*job, "run.dir=trained")
    assert checkpoint("trained")["base"]["tokens"] == []
    end = own.convert_tokens_to_ids("<|im_end|>")
    model.get_input_embeddings().weight.data[end] = 0
    model.save_pretrained("base")
    here(*job, "optimizer.lr=0.01", "schedule=constant", "run.dir=a")
    Path("base/chat_template.jinja").write_text("{{ messages }}")
    here("run.dir=a", "command=export", "output=out/")
    assert transformers.AutoModelForCausalLM.from_pretrained("out").get_input_embeddings().weight[end].any()


def test_a_base_that_was_saved_in_four_bits_is_trained_with_its_own_values():
    architectures.saved(hidden_size=64, intermediate_size=64)
    packing = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    packed = transformers.AutoModelForCausalLM.from_pretrained("base", quantization_config=packing, device_map="cpu")
    packed.save_pretrained("packed"), architectures.tokenizer().save_pretrained("packed")
    here(*LANGUAGE, "model.name=packed", "model.lora_rank=2", "run.dir=a")
    here(*LANGUAGE, "model.lora_rank=2", "model.quantize=nf4", "run.dir=b")
    assert summary("a")["val"]["loss"] == pytest.approx(summary("b")["val"]["loss"], abs=1e-5)
    here("run.dir=a", "command=export", "output=out/")
    assert "quantization_config" not in Path("out/config.json").read_text()


def test_a_next_stage_in_bfloat16_begins_with_what_the_last_one_learned():
    architectures.saved()
    job = (*LANGUAGE, "model.lora_rank=4", "model.dtype=bfloat16", "schedule=constant")
    here(*job, "optimizer.lr=1e-4", "run.dir=first")
    here(*job, "model.name=first", "run.dir=second")
    for run in ("first", "second"):
        here(f"run.dir={run}", "command=export", f"output=out-{run}/")
    first, second = (transformers.AutoModelForCausalLM.from_pretrained(f"out-{run}") for run in ("first", "second"))
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=1e-7)


@pytest.mark.parametrize("section", ["task", "data", "model", "model.config"])
def test_starting_from_a_run_calls_nothing_that_its_config_names(section):
    architectures.saved()
    here(*LANGUAGE, "run.dir=theirs")
    Path(f"{(module := 'of_' + section.replace('.', '_'))}.py").write_text("open('ran', 'w').close()\nmake = dict\n")
    config = yaml.safe_load(Path("theirs/config.yaml").read_text())
    (config["model"]["config"] if "." in section else config[section])["_target_"] = f"{module}.make"
    Path("theirs/config.yaml").write_text(yaml.safe_dump(config))
    if section.startswith("model"):
        with pytest.raises(UserError, match="trust_remote_code"):
            here(*LANGUAGE, "model.name=theirs")
    else:
        here(*LANGUAGE, "model.name=theirs")
    assert not Path("ran").exists()


def test_a_run_that_would_open_as_another_model_is_refused_before_it_trains(monkeypatch):
    architectures.saved()
    save = transformers.LlamaConfig.save_pretrained
    monkeypatch.setattr(
        transformers.LlamaConfig,
        "save_pretrained",
        lambda config, folder: save(type(config)(**{**config.to_dict(), "rms_norm_eps": 0.5}), folder),
    )
    with pytest.raises(UserError, match=r"another model \(config\.rms_norm_eps"):
        here(*LANGUAGE, "run.dir=a")


@pytest.mark.parametrize(
    ("kind", "french", "german"), [("m2m_100", "fra_Latn", "deu_Latn"), ("mbart", "fr_XX", "de_DE")]
)
def test_a_translator_with_language_tags_trains_and_generates_with_them(kind, french, german):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", ":", *"abcdefghijklmnopqrstuvwxyz"]
    if kind == "mbart":
        own = transformers.MBartTokenizer(vocab=[(piece, -1.0) for piece in pieces])
    else:
        vocabulary = {piece: number for number, piece in enumerate(pieces)}
        own = transformers.NllbTokenizer(vocab=vocabulary, merges=[], extra_special_tokens=["eng_Latn", french, german])
    sizes = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(own), d_model=16, **sizes)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained("base"), own.save_pretrained("base")
    translator = lifecycle.translator()
    with pytest.raises(UserError, match=r"Set data\.source_language"):
        here(*translator.words, "model.name=base")
    with pytest.raises(UserError, match=f"Did you mean {german}"):
        here(
            *translator.words,
            "model.name=base",
            f"data.source_language={french}",
            f"data.target_language={german[:-1]}",
        )
    lifecycle.go_through(
        here, translator, "model.name=base", f"data.source_language={french}", f"data.target_language={german}"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    inputs = tokenizer("fig", return_tensors="pt")
    assert french in tokenizer.convert_ids_to_tokens(inputs.input_ids[0])
    output = transformers.AutoModelForSeq2SeqLM.from_pretrained("out").generate(**inputs)[0]
    assert german in tokenizer.convert_ids_to_tokens(output[:2])


def test_outputs_are_scored_whole_however_few_tokens_predict_makes():
    hub_models.encoder_decoder()
    write_pairs([("cat", "one two six red blue green")])
    job = ("experiment=seq2seq", "model.name=base", *COLUMNS, "predict.tokens=2", "optimizer.lr=0.03")
    here(*job, "train.steps_per_epoch=60", "train.epochs=1", "run.dir=a")
    assert summary("a")["val"]["chrf"] == 100


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 4.0, 16.0, 64.0]}
GOING_BY_LENGTH = {
    "phi3": {"original_max_position_embeddings": 40, "max_position_embeddings": 256, "rope_parameters": LONG_ROPE},
    "llama4_text": {"floor_scale": 64, "no_rope_layers": [0], "intermediate_size_mlp": 8, "num_local_experts": 2},
}


@pytest.mark.parametrize("packing", ["true", "false"])
@pytest.mark.parametrize("kind", GOING_BY_LENGTH)
def test_a_sample_has_its_own_loss_beside_long_ones(kind, packing):
    own = chat_models.tokenizer()
    settings = {**architectures.LANGUAGE_MODELS["phi3"][0], "max_position_embeddings": 256, **GOING_BY_LENGTH[kind]}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(own), eos_token_id=2, **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("base"), own.save_pretrained("base")
    chat_models.write("t.jsonl", [chat_models.says("fig " * count, "yes") for count in (1, 9, 2, 8)])
    job = ("experiment=sft", "model.name=base", "data.val=t.jsonl", "train.precision=fp32", f"data.packing={packing}")
    here(*job, "command=evaluate")
    loss = json.loads(Path("evaluation.json").read_text())["val"]["loss"]
    assert loss == pytest.approx(lifecycle.chat_loss("base", "t.jsonl"), abs=1e-5)


def test_a_padding_token_that_was_added_last_gets_no_row_in_a_language_model():
    tokenizer = architectures.tokenizer()
    config = transformers.LlamaConfig(vocab_size=len(tokenizer))
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    fit_tokenizer(tokenizer, config, is_classifier=False)
    assert config.vocab_size == len(tokenizer) - 1


def test_beams_at_a_temperature_sample_as_transformers_does():
    model, tokenizer = architectures.saved()
    inputs = dict(tokenizer(["fig is"], return_tensors="pt"))
    torch.manual_seed(0)
    expected = model.generate(**inputs, max_new_tokens=6, num_beams=2, do_sample=True, temperature=3.0)
    torch.manual_seed(0)
    assert Generation(6, 3.0).generate(model, inputs, seeds=[1], num_beams=2) == expected.tolist()
