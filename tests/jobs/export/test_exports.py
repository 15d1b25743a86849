"""What an exported folder holds, and that its library gives the run's answers from it."""

import json
import re
import shutil
from pathlib import Path
from unittest import mock

import architectures
import chat_models
import hub_models
import pytest
import torch
import transformers
from architectures import whole_text_loss, write_pairs
from harness import contents, summary
from inprocess import here
from lifecycle import COLUMNS, TABLE
from small_fits import fit

import trainer
from trainer.errors import UserError

FAST = ("train.epochs=1", "train.precision=fp32", "schedule=constant", "optimizer.lr=0.01", "predict.tokens=2")
LANGUAGE = ("experiment=causal_lm", "model.name=base", *COLUMNS, "data.workers=0", *FAST)


def export(*words, run="a"):
    here(f"run.dir={run}", "command=export", "output=out/", *words)


def assert_nothing_private():
    assert not [path for path, held in contents("out").items() if str(Path.cwd()).encode() in held]
    assert "plum" not in Path("out/README.md").read_text()


def opened_by_its_card():
    (code,) = re.findall(r"```python\n(.*?)```", Path("out/README.md").read_text(), re.DOTALL)
    names = {}
    # On some CPUs, bitsandbytes would take a kernel that computes in bf16 and refuses layers as small as these.
    with mock.patch("bitsandbytes.nn.modules.has_avx512bf16", lambda: False):
        exec(code.replace("FOLDER", "out"), names)
    return names["model"]


def test_side_files_and_the_licence_outlive_the_base_and_stale_files_do_not():
    architectures.saved(), write_pairs()
    kept = {"LICENSE": "terms", "normalizer.json": "{}", "preprocessor_config.json": "{}"}
    stale = {"pytorch_model.bin": "", "trainer_state.json": "{}", "train.jsonl": "{}", "run.py": ""}
    card = {"README.md": f"---\nlicense: mit\nbase_model: {Path.cwd()}\n---\nplum"}
    for name, text in (kept | stale | card).items():
        Path("base", name).write_text(text)
    here(*LANGUAGE, "run.dir=a")
    shutil.rmtree("base")
    export()
    assert {name: Path("out", name).read_text() for name in kept} == kept
    assert not any(Path("out", name).exists() for name in stale)
    assert "license: mit" in Path("out/README.md").read_text()
    assert_nothing_private()


def test_another_type_is_written_and_its_cost_is_that_of_the_written_weights(capsys):
    _, tokenizer = architectures.saved()
    write_pairs()
    here(*LANGUAGE, "model.lora_rank=2", "run.dir=a")
    export("export.dtype=bfloat16")
    before, after = map(float, re.search(r"loss from (\S+) to (\S+),", capsys.readouterr().out).groups())
    exported = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert exported.dtype == torch.bfloat16 and before != after
    losses = summary("a")["val"]["loss"], whole_text_loss(exported.float(), tokenizer).item()
    assert (before, after) == pytest.approx(losses, abs=2e-5)
    Path("t.jsonl").unlink()
    export("export.dtype=float16", "export.adapters=alone")
    assert "is not measured" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"export\.dtype"):
        export("export.dtype=int8")


@pytest.mark.parametrize("words", [(), ("model.dtype=bfloat16",), ("model.quantize=nf4",)])
def test_the_adapters_of_a_next_stage_hold_the_first_and_name_the_published_base(words):
    chat_models.saved(own=chat_models.tokenizer(None, ()), hidden_size=64, intermediate_size=64)
    chat_models.write("t.jsonl", chat_models.chats(4))
    job = ("experiment=sft", *TABLE, *FAST, *words)
    here(*job, "model.name=base", "model.lora_rank=2", "run.dir=first")
    here(*job, "model.name=first", "model.lora_rank=3", "model.lora_modules=[q_proj]", "run.dir=a")
    export("export.adapters=alone")
    assert_nothing_private()
    assert json.loads(Path("out/adapter_config.json").read_text())["base_model_name_or_path"] == "./base"
    tokens = torch.tensor([[259, 40, 50, 260]])  # the first and the last are new
    opened, ours = opened_by_its_card(), trainer.load_model("a")
    if "model.dtype=bfloat16" in words:  # the same rounded weights, without the rounding of each product
        opened, ours = opened.float(), ours.float()
    torch.testing.assert_close(opened(tokens).logits, ours(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("kind", "words"), [("bert", ()), ("bert", ("model.quantize=nf4",)), ("gpt", ())])
def test_the_card_opens_a_classifiers_adapters_whose_base_has_another_head(kind, words):
    hub_models.bert("base", labels="ab") if kind == "bert" else hub_models.gpt("base")
    hub_models.write_csv("t.csv", hub_models.rows(12))
    data = ("data.train=t.csv", "data.val=t.csv", "data.input=text", "data.target=label", "data.workers=0")
    here("experiment=text_classifier", "model.name=base", "model.lora_rank=2", *data, *FAST, *words, "run.dir=a")
    export("export.adapters=alone")
    assert_nothing_private()
    batch = transformers.AutoTokenizer.from_pretrained("out")(["the cat", "a very red dog"], padding=True)
    inputs = {name: torch.tensor(batch[name]) for name in ("input_ids", "attention_mask")}
    opened, ours = opened_by_its_card(), trainer.load_model("a")
    assert opened.config.id2label == ours.config.id2label and len(ours.config.id2label) == 3
    torch.testing.assert_close(opened(**inputs).logits, ours(**inputs).logits, atol=1e-4, rtol=0)


def test_a_next_stage_finds_its_first_base_after_a_move(monkeypatch):
    Path("project").mkdir()
    with monkeypatch.context() as inside:
        inside.chdir("project")
        architectures.saved(), write_pairs()
        here(*LANGUAGE, "model.lora_rank=2", "run.dir=first")
        here(*LANGUAGE, "model.name=first", "model.lora_rank=2", "run.dir=a")
    shutil.move("project", "moved")
    export("export.adapters=alone", run="moved/a")
    shutil.move("moved/base", "elsewhere")
    for run in ("moved/first", "moved/a"):
        with pytest.raises(UserError, match=r"its new place in model\.name"):
            export("export.adapters=alone", run=run)
    export("export.adapters=alone", "model.name=elsewhere", run="moved/a")
    assert json.loads(Path("out/adapter_config.json").read_text())["base_model_name_or_path"] == "./elsewhere"
    architectures.saved(initializer_range=0.5)
    with pytest.raises(UserError, match="not kept"):
        export("export.adapters=alone", "model.name=base", run="moved/a")


def test_adapters_on_a_run_without_any_are_not_exported_alone():
    architectures.saved(), write_pairs()
    here(*LANGUAGE, "run.dir=first")
    here(*LANGUAGE, "model.name=first", "model.lora_rank=2", "run.dir=a")
    with pytest.raises(UserError, match="no published model"):
        export("export.adapters=alone")


def test_a_turn_that_ends_in_several_tokens_stops_the_export_too():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|done|>\n{% endfor %}"
    chat_models.saved(own=chat_models.tokenizer(template + "{% if add_generation_prompt %}assistant: {% endif %}", ()))
    chat_models.write("t.jsonl", [chat_models.says(word, "ok") for word in "abcd"])
    here("experiment=sft", "model.name=base", *TABLE, *FAST, "train.epochs=50", "run.dir=a")
    export()
    chat = transformers.pipeline("text-generation", "out", device="cpu")
    assert chat(chat_models.says("a"), do_sample=False)[0]["generated_text"][-1]["content"] == "ok"


@pytest.mark.parametrize("harm", ["tokenizer", "weights"])
def test_an_export_that_is_another_model_is_not_kept(harm, monkeypatch):
    architectures.saved(), write_pairs()
    here(*LANGUAGE, "run.dir=a")

    def write_another(source, target, *_):
        if harm == "tokenizer":
            architectures.tokenizer("bytes").save_pretrained(target)
        else:
            shutil.copyfile("base/model.safetensors", target / "model.safetensors")

    monkeypatch.setattr("trainer.export.folder.copy_side_files", write_another)
    with pytest.raises(UserError, match=r"not kept, since its (tokenizer|model\.\S+ has other values)"):
        export()
    assert not Path("out").exists()


@pytest.mark.parametrize("with_adapters", [False, True])
def test_a_transformers_model_given_to_fit(with_adapters):
    import peft

    model = transformers.AutoModelForSequenceClassification.from_pretrained(hub_models.bert(labels="ab").absolute())
    if with_adapters:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="SEQ_CLS"))
    tokens = hub_models.tokenizer()("the cat", return_tensors="pt")["input_ids"]
    fit(model, train=[{"input_ids": tokens[0], "labels": 1}] * 8)
    if with_adapters:
        export("export.adapters=alone")
        assert_nothing_private()
    shutil.rmtree("bert")
    export()
    (found,) = transformers.pipeline("text-classification", "out", device="cpu")("the cat")
    assert found["score"] == pytest.approx(model.eval()(tokens).logits.softmax(1).max().item(), abs=1e-5)
    assert_nothing_private()


def test_a_timm_model_given_to_fit():
    import timm

    model, images = timm.create_model("test_resnet", num_classes=2, drop_rate=0.1), torch.randn(8, 3, 32, 32)
    fit(model, train=[(image, number % 2) for number, image in enumerate(images)])
    export()
    torch.testing.assert_close(timm.create_model("local-dir:out", pretrained=True).eval()(images), model.eval()(images))


def clips():
    return [{"input_features": torch.full((8, 100), float(n)), "labels": torch.tensor([5 + n, 2])} for n in range(2)]


def transcribing(model, batch, state):
    return trainer.protocols.Outcome.of_mean(model(**batch).loss, batch["labels"].numel())


def test_a_speech_model_is_checked_from_a_sound_and_keeps_its_feature_extractor(capsys):
    sizes = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    own = architectures.tokenizer()
    config = transformers.WhisperConfig(
        vocab_size=len(own), d_model=8, num_mel_bins=8, max_source_positions=50, **sizes, **tokens
    )
    transformers.WhisperForConditionalGeneration(config).save_pretrained("base"), own.save_pretrained("base")
    transformers.WhisperFeatureExtractor(8, chunk_length=1).save_pretrained("base")
    job = ("model=transformers", "model.name=base", "model.auto_class=AutoModelForSpeechSeq2Seq", "data=custom")
    job += ("data.train._target_=test_exports.clips", "task=custom", "task._target_=test_exports.transcribing")
    here(*job, "train.epochs=1", "run.dir=a")
    export()
    assert "differs from the model by 0" in capsys.readouterr().out
    assert transformers.AutoFeatureExtractor.from_pretrained("out").chunk_length == 1
