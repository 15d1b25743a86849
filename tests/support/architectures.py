"""Tiny language models of many architectures, and tokenizers with the habits of real ones."""

import json
from pathlib import Path

import torch

WORDS = ["fig", "plum", "pear", "lime", "kiwi", "date", "yam", "nut"]
PAIRS = [(f"{word} {'is ' * (number % 3)}then: ", WORDS[-number]) for number, word in enumerate(WORDS)]
_SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_TEXT = {**_SIZES, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 64, "initializer_range": 0.3}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}

# By model type: its config, and its tokenizer's habits.
LANGUAGE_MODELS = {
    "llama": (_TEXT, "sentencepiece"),
    "mistral": ({**_TEXT, "sliding_window": 4}, "sentencepiece with an end"),
    "qwen3": ({**_TEXT, "tie_word_embeddings": True}, "bytes"),
    "gemma2": ({**_TEXT, "final_logit_softcapping": 2.0}, "sentencepiece"),
    "phi3": ({**_TEXT, "pad_token_id": 0}, "sentencepiece"),
    "granite": ({**_TEXT, "logits_scaling": 4.0}, "bytes"),
    "gpt2": ({"n_embd": 16, "n_layer": 1, "n_head": 2, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}, "bytes"),
    "gpt_neox": (_SIZES, "bytes"),
    "opt": ({**_SIZES, "ffn_dim": 32, "word_embed_proj_dim": 16, "dropout": 0.0}, "bytes that begin with the end"),
    "mixtral": ({**_TEXT, "num_local_experts": 4}, "sentencepiece"),
    "qwen3_moe": ({**_TEXT, **_EXPERTS}, "bytes"),
    "gemma3": (
        {
            "text_config": _TEXT,
            "vision_config": {**_SIZES, "image_size": 16, "patch_size": 8},
            "mm_tokens_per_image": 4,
        },
        "sentencepiece",
    ),
}


def tokenizer(habits="sentencepiece", **options):
    """A BPE whose tokens begin with the blank before a word, as real ones do."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.BPE(unk_token="<unk>"))
    if habits.startswith("sentencepiece"):
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        core.decoder = decoders.Metaspace(prepend_scheme="first")
    else:
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    texts = [prompt + completion for prompt, completion in PAIRS] + ["a\n\nb\n"]
    core.train_from_iterator(texts, trainers.BpeTrainer(special_tokens=["<unk>", "<s>", "</s>"], show_progress=False))
    templates = {"sentencepiece": "<s> $A", "sentencepiece with an end": "<s> $A </s>", "bytes": "$A"}
    single = templates.get(habits, "</s> $A")
    core.post_processor = processors.TemplateProcessing(single=single, special_tokens=[("<s>", 1), ("</s>", 2)])
    specials = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, **specials, **options)


def saved(kind="llama", own=None, auto="AutoModelForCausalLM", **changes):
    """Write a model to the folder `base`. Return it and its tokenizer, as transformers loads them."""
    import transformers

    settings, habits = LANGUAGE_MODELS[kind]
    own = own or tokenizer(habits)
    ids = {"vocab_size": own.vocab_size, "bos_token_id": 1, "eos_token_id": 2}
    settings = {**settings, "text_config": {**settings["text_config"], **ids}} if kind == "gemma3" else settings | ids
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings | changes)
    getattr(transformers, auto).from_config(config).save_pretrained("base")
    own.save_pretrained("base")
    return getattr(transformers, auto).from_pretrained("base"), transformers.AutoTokenizer.from_pretrained("base")


def write_pairs(pairs=PAIRS):
    Path("t.jsonl").write_text("".join(json.dumps({"q": q, "a": a}) + "\n" for q, a in pairs))


def whole_text_loss(model, own, pairs=PAIRS):
    """The model's own loss over the tokens of each whole text that reach into its completion."""
    total = count = 0
    for prompt, completion in pairs:
        encoded = own(prompt + completion, return_offsets_mapping=True)
        tokens, ends = encoded["input_ids"], [end for _, end in encoded["offset_mapping"]]
        first = next(place for place, end in enumerate(ends) if end > len(prompt))
        tokens += [own.eos_token_id] * (tokens[-1] != own.eos_token_id)
        loss = model(torch.tensor([tokens]), labels=torch.tensor([[-100] * first + tokens[first:]])).loss
        total, count = total + loss * (len(tokens) - first), count + len(tokens) - first
    return total / count
