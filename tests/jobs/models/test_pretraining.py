"""A model from a config alone, and a tokenizer from another place than the model."""

import json
import shutil
from pathlib import Path

import architectures
import chat_models
import pytest
import torch
import transformers
from harness import checkpoint, summary
from inprocess import here

from trainer.errors import UserError

JOB = ("experiment=causal_lm", "data.train=t.jsonl", "data.val=t.jsonl", "data.input=q", "data.target=a")
JOB += ("train.precision=fp32", "optimizer.lr=0.01", "train.batch_size=4")
CONFIG = {"model_type": "llama", "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
CONFIG |= {"num_hidden_layers": 1, "max_position_embeddings": 32, "eos_token_id": 7}


@pytest.mark.parametrize("name", ["tiny.json", "base"])
@pytest.mark.parametrize("tokenizer", ["own", "bare.json"])
def test_a_run_from_nothing_holds_its_tokenizer_and_exports_it(name, tokenizer):
    chat_models.saved()  # its tokenizer, its template and its size must leave no trace
    architectures.write_pairs()
    own = architectures.tokenizer("bytes")
    own.save_pretrained("own")
    own.backend_tokenizer.save("bare.json")
    Path("tiny.json").write_text(json.dumps(CONFIG))
    Path("notes.txt").write_text("private")
    more = ("model.pretrained=false",) if name == "base" else ()
    here(*JOB, f"model.name={name}", f"model.tokenizer={tokenizer}", *more, "train.max_steps=1", "run.dir=a")
    for used in ("own", "base"):
        shutil.rmtree(used)
    for used in ("bare.json", "tiny.json"):
        Path(used).unlink()
    here("run.dir=a", "train.max_steps=null")
    here("run.dir=a", "command=export", "output=out", "weights=last")
    model = transformers.AutoModelForCausalLM.from_pretrained("out")
    exported = transformers.AutoTokenizer.from_pretrained("out")
    assert exported.get_vocab() == own.get_vocab() and model.config.vocab_size == len(own)
    assert model.config.eos_token_id == model.generation_config.eos_token_id == own.eos_token_id
    assert exported.chat_template is None and not Path("out/notes.txt").exists()
    assert architectures.whole_text_loss(model, exported).item() == pytest.approx(summary("a")["val"]["loss"], rel=1e-5)


def test_published_weights_take_a_tokenizer_that_adds_to_theirs_and_no_other():
    model, own = architectures.saved()
    architectures.write_pairs()
    own.add_tokens(["quince"])
    own.save_pretrained("longer")
    here(*JOB, "model.name=base", "model.tokenizer=longer", "optimizer.lr=1e-12", "run.dir=a")
    rows = checkpoint("a")["model"]["model.embed_tokens.weight"]
    assert len(rows) == len(own) and torch.allclose(rows[:-1], model.get_input_embeddings().weight)
    architectures.tokenizer("bytes").save_pretrained("other")
    with pytest.raises(UserError, match="would read nonsense"):
        here(*JOB, "model.name=base", "model.tokenizer=other", "run.dir=b")
    with pytest.raises(UserError, match="Name a tokenizer too"):
        here(*JOB, "model.name=base/config.json", "run.dir=b")


@pytest.mark.parametrize(
    ("slip", "words"), [({"num_layers": 1}, "num_layers .* num_hidden_layers"), ({"num_key_value_heads": 3}, "divide")]
)
def test_a_slip_in_the_config_is_refused(slip, words):
    architectures.write_pairs()
    architectures.tokenizer("bytes").save_pretrained("own")
    Path("tiny.json").write_text(json.dumps(CONFIG | {"rope_theta": 1e5, "torch_dtype": "float32"} | slip))
    with pytest.raises(UserError, match=words):
        here(*JOB, "model.name=tiny.json", "model.tokenizer=own")
