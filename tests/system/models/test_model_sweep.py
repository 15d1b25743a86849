"""Tiny random models of many architectures, from their first step to their own library."""

import architectures
import lifecycle
import pytest
import torch
import transformers
from architectures import LANGUAGE_MODELS, whole_text_loss
from inprocess import here

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {**SIZES, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 64, "initializer_range": 0.3}
ENCODER = {**SIZES, "max_position_embeddings": 64, "initializer_range": 0.3}
T5 = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
_EACH_SIDE = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
BART = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in _EACH_SIDE.items()}
BART |= {"d_model": 16, "max_position_embeddings": 64, "init_std": 0.3, "decoder_start_token_id": 2}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
LORA = ("model.lora_rank=2",)

# By model type: its kind, its config, and further keys of the job.
OTHERS = {
    "mamba": ("language", {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4, "initializer_range": 0.3}, LORA),
    "olmo2": ("language", TEXT, LORA),
    "cohere": ("language", TEXT, LORA),
    "bloom": ("language", {"hidden_size": 16, "n_layer": 1, "n_head": 2}, (*LORA, "model.quantize=nf4")),
    "falcon": ("language", SIZES, ()),
    "gpt_oss": ("language", {**TEXT, "num_local_experts": 2, "num_experts_per_tok": 1}, ()),
    "t5": ("translator", T5, LORA),
    "mt5": ("translator", T5, ()),
    "bart": ("translator", BART, ("task.beams=2",)),
    "pegasus": ("translator", BART, ()),
    "marian": ("translator", BART, ()),
    "bert": ("classifier", ENCODER, ()),
    "roberta": ("classifier", ENCODER, LORA),
    "distilbert": ("classifier", {"dim": 16, "hidden_dim": 32, "n_layers": 1, "n_heads": 2}, LORA),
    "deberta-v2": ("classifier", {**ENCODER, "pooler_hidden_size": 16}, ()),
    "albert": ("classifier", {**ENCODER, "embedding_size": 8}, ()),
    "electra": ("tagger", {**ENCODER, "embedding_size": 8}, ()),
    "modernbert": ("tagger", {**ENCODER, "cls_token_id": 1, "sep_token_id": 2}, LORA),
    "mpnet": ("embedder", ENCODER, ()),
    "xlm-roberta": ("embedder", ENCODER, LORA),
    "umt5": ("embedder", T5, ()),
    "vit": ("images", {**SIZES, "image_size": 32, "patch_size": 16}, LORA),
    "convnext": ("images", {**STAGES, "num_stages": 2}, ()),
    "resnet": ("images", {**STAGES, "embedding_size": 8}, ("data.size=40",)),
}
KINDS = {
    "language": ("AutoModelForCausalLM", lifecycle.language_model),
    "translator": ("AutoModelForSeq2SeqLM", lifecycle.translator),
    "classifier": ("AutoModel", lifecycle.text_classifier),
    "tagger": ("AutoModel", lifecycle.tagger),
    "embedder": ("AutoModel", lifecycle.embedder),
    "images": ("AutoModel", lambda: lifecycle.image_classifier("transformers")),
}


@pytest.mark.parametrize("model_type", LANGUAGE_MODELS)
def test_a_language_model_ends_with_the_weights_of_two_plain_steps(model_type):
    model, tokenizer = architectures.saved(model_type)
    plain = ("optimizer=sgd", "optimizer.lr=0.1", "optimizer.momentum=0", "train.clip_norm=null", "train.batch_size=4")
    lifecycle.go_through(here, lifecycle.language_model(), "model.name=base", *plain)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        whole_text_loss(model, tokenizer, lifecycle.ROWS).backward()
        optimizer.step()
    exported = transformers.AutoModelForCausalLM.from_pretrained("out")
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=0, atol=2e-5)


@pytest.mark.parametrize("model_type", OTHERS)
def test_a_model_of_transformers(model_type):
    kind, settings, words = OTHERS[model_type]
    if kind == "images":
        maker = transformers.ViTImageProcessor if model_type == "vit" else transformers.ConvNextImageProcessor
        processor = maker(size={"height": 32, "width": 32} if model_type == "vit" else {"shortest_edge": 32})
    else:
        habits = "sentencepiece" if kind == "language" else "sentencepiece with an end"
        names = ["input_ids", "attention_mask"]
        processor = architectures.tokenizer(habits, pad_token="<unk>", model_input_names=names)
        settings = {"vocab_size": len(processor), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, **settings}
    auto, make_kind = KINDS[kind]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    getattr(transformers, auto).from_config(config).save_pretrained("base")
    processor.save_pretrained("base")
    lifecycle.go_through(here, make_kind(), "model.name=base", "optimizer.lr=0.003", *words)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_a_model_of_timm(name):
    lifecycle.go_through(here, lifecycle.image_classifier("timm"), f"model.name={name}", "optimizer.lr=0.003")
