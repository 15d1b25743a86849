"""Tiny chat models, and conversations for them."""

import json
from pathlib import Path

import architectures
import numpy as np

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where"}},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks it up", "parameters": _PARAMETERS}}]
CALL = {"id": "abc123def", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
CALLING = [
    {"role": "user", "content": "Is it cold?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "weather", "tool_call_id": "abc123def", "content": "minus two"},
    {"role": "assistant", "content": "It is."},
]


def says(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def tokenizer(template=CHATML, tags=("<|im_start|>", "<|im_end|>")):
    """It has a token for each byte. Its end-of-text token is not the one that ends a turn."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    pieces = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    made = PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", bos_token="<s>", eos_token="</s>")
    made.add_tokens(list(dict.fromkeys(tags)), special_tokens=True)
    made.chat_template = template
    return made


def saved(kind="llama", own=None, **changes):
    """Write a chat model to the folder `base`. Return it and its tokenizer."""
    own = own or tokenizer()
    sizes = {"vocab_size": len(own), "max_position_embeddings": 256} if kind != "gemma3" else {}
    return architectures.saved(kind, own, **sizes | changes)


def chats(count, seed=0):
    """Conversations of one or two rounds and of uneven lengths, each unlike the others."""
    random = np.random.RandomState(seed)

    def text(most):
        return " ".join(random.choice(architectures.WORDS, random.randint(1, most)))

    return [says(f"{n} {text(6)}", text(4), *[text(3), text(3)][: n % 3 // 2 * 2]) for n in range(count)]


def chat_stream():
    yield from ({"messages": chat} for chat in chats(48))


def pairs(count, seed=0):
    return [
        {"prompt": chat[:-1], "chosen": chat[-1:], "rejected": [{"role": "assistant", "content": f"no {n % 7 * 'o'}"}]}
        for n, chat in enumerate(chats(count, seed))
    ]


def write(path, rows):
    rows = [{"messages": row} if isinstance(row, list) else row for row in rows]
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def by_hand(own, messages, after_the_end=""):
    """Return ChatML's tokens and labels, made turn by turn with no template."""
    tokens, labels = [], []
    for message in messages:
        is_answer, is_last = message["role"] == "assistant", message is messages[-1]
        parts = [
            f"<|im_start|>{message['role']}\n",
            message["content"] + "<|im_end|>",
            after_the_end if is_last else "\n",
        ]
        for text, is_scored in zip(parts, (False, is_answer, is_last), strict=True):
            ids = own(text, add_special_tokens=False)["input_ids"]
            tokens, labels = tokens + ids, labels + (ids if is_scored else [-100] * len(ids))
    return tokens, labels
