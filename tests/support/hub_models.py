"""Tiny Hugging Face models and tables for them, made on the spot."""

import csv
from pathlib import Path

import numpy as np

TOPICS = {"NA": ["cat", "dog", "café"], "007": ["red", "blue", "green"], "1.0": ["one", "two", "six"]}
FILLERS = ["the", "a", "is", "very", ","]
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def rows(count, seed=0):
    """Texts of uneven length, each unlike the others, whose label follows from one word."""
    random, made = np.random.RandomState(seed), {}
    while len(made) < count:
        label = list(TOPICS)[len(made) % 3]
        made[" ".join([random.choice(TOPICS[label]), *random.choice(FILLERS, random.randint(2, 14))])] = label
    return list(made.items())


def write_csv(path, content, header=("text", "label"), **options):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, **options).writerows([header, *content])
    return path


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def tokenizer(template=True):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *FILLERS, *(word for some in TOPICS.values() for word in some)]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if not template:
        return PreTrainedTokenizerFast(tokenizer_object=core, unk_token="[UNK]", eos_token="[SEP]")
    core.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B:1 [SEP]:1", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=core, unk_token="[UNK]", pad_token="[PAD]", model_input_names=names)


def _saved(folder, make, processor, seed):
    import torch

    torch.manual_seed(seed)
    make().save_pretrained(folder)
    processor.save_pretrained(folder)
    return Path(folder)


def bert(folder="bert", labels=None, seed=0, vocab_size=18):
    """With `labels` it has a head."""
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    named = {"id2label": dict(enumerate(labels))} if labels else {}
    config = transformers.BertConfig(
        vocab_size=vocab_size, max_position_embeddings=40, initializer_range=0.3, **sizes, **NO_DROPOUT, **named
    )
    kind = transformers.BertForSequenceClassification if labels else transformers.BertModel
    return _saved(folder, lambda: kind(config), tokenizer(), seed)


def roberta(folder="roberta"):
    """Its head has layers within it, and its positions begin at 1."""
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.RobertaConfig(vocab_size=18, max_position_embeddings=10, pad_token_id=0, **sizes)
    return _saved(folder, lambda: transformers.RobertaModel(config), tokenizer(), 0)


def gpt(folder="gpt", seed=0, dropout=0.0):
    import transformers

    sizes = {"vocab_size": 18, "n_positions": 24, "n_embd": 16, "n_layer": 1, "n_head": 2}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    config = transformers.GPT2Config(**sizes, **dropouts, bos_token_id=3, eos_token_id=3, initializer_range=0.3)
    return _saved(folder, lambda: transformers.GPT2LMHeadModel(config), tokenizer(template=False), seed)


def llama(folder="llama"):
    """transformers has kernels on the hub for its layers."""
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=18, max_position_embeddings=24, bos_token_id=3, eos_token_id=3, **sizes
    )
    return _saved(folder, lambda: transformers.LlamaForCausalLM(config), tokenizer(template=False), 0)


def encoder_decoder(kind="t5", folder="base"):
    import transformers

    ids = {"vocab_size": 18, "pad_token_id": 0, "eos_token_id": 3, "decoder_start_token_id": 0, "d_model": 16}
    sizes = {"d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    if kind == "bart":
        each = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
        sizes = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in each.items()}
        sizes |= {"dropout": 0.0, "bos_token_id": 2, "forced_eos_token_id": None}
    config, own = transformers.AutoConfig.for_model(kind, **ids, **sizes), tokenizer()
    own.add_special_tokens({"eos_token": "[SEP]", "bos_token": "[CLS]"})
    own.model_input_names = ["input_ids", "attention_mask"]
    return _saved(folder, lambda: transformers.AutoModelForSeq2SeqLM.from_config(config), own, 0)


def text_pairs(count, seed=0):
    return [(text, " ".join(TOPICS[label][: 1 + len(text) % 3])) for text, label in rows(count, seed)]


def vit(folder="vit"):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=16, patch_size=8, **sizes)
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16}, image_mean=[0.4, 0.5, 0.6])
    return _saved(folder, lambda: transformers.ViTModel(config), processor, 0)
