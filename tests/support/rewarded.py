"""Prompts, rewards, a sampler with fixed answers, and the other models of the jobs that learn from answers."""

import asyncio
import json
import os
import time
import zlib
from pathlib import Path

import chat_models
import torch

END = 260  # <|im_end|> in chat_models.tokenizer


def prompts(count, seed=0):
    return [{"prompt": chat[:1], "Topic": number % 3} for number, chat in enumerate(chat_models.chats(count, seed))]


def checksum(completion_ids, **_):
    """Almost any two answers get different rewards."""
    return [zlib.crc32(str(tokens).encode()) % 64 / 64 for tokens in completion_ids]


def by_topic(completion_ids, Topic, **_):
    """It has no signal for one topic, and does not apply to the short answers of another."""
    return [
        [1.0, float(len(tokens)), None if len(tokens) < 3 else float(tokens[0] % 5)][topic]
        for tokens, topic in zip(completion_ids, Topic, strict=True)
    ]


def answer_to(prompt, number, most=5):
    """One to `most` tokens. The longest answers are cut off."""
    start = sum(prompt) + 3 * number
    tokens = [70 + (start * (place + 2)) % 180 for place in range(start % (most + 1))]
    return [*tokens, END][:most]


def fixed_answers(model, request):
    asked = request.prompts
    return [
        answer_to(prompt, asked[:place].count(prompt), request.max_new_tokens) for place, prompt in enumerate(asked)
    ]


def talkative(**changes):
    """Write a chat model to `base` that ends an answer at about each fourth token."""
    model, own = chat_models.saved(**changes)
    model.generation_config.eos_token_id = [END, *range(3, 70)]
    model.generation_config.save_pretrained("base")
    return model, own


def write_other(folder, kind="qwen3", auto="AutoModelForCausalLM", own=None, **changes):
    """Write a teacher or a reward model beside `base`, and return it."""
    os.makedirs("aside", exist_ok=True)
    os.chdir("aside")
    try:
        model, _ = chat_models.saved(kind, own, auto=auto, **{"hidden_size": 32, "intermediate_size": 48} | changes)
    finally:
        os.chdir("..")
    os.rename("aside/base", folder)
    return model


def write_reward_model(folder="judge"):
    return write_other(folder, "llama", "AutoModelForSequenceClassification", num_labels=1, pad_token_id=2)


def recorded(completion_ids, prompts, trainer_state, **_):
    """Like `checksum`. Each rank notes the answers that it is given, in the file that the variable ANSWERS names."""
    with open(f"{os.environ.get('ANSWERS', 'answers')}-{os.environ.get('RANK', 0)}.jsonl", "a") as file:
        print(json.dumps([trainer_state.global_step, prompts[0], completion_ids]), file=file)
    return checksum(completion_ids)


def answers_in(name="answers"):
    """The recorded groups, each once and in one order."""
    return sorted({line for path in Path().glob(f"{name}-*.jsonl") for line in path.read_text().splitlines()})


async def hanging(completion_ids, prompts, **_):
    """It blocks for one prompt, or polls for ever, as the file `fault` says."""
    await asyncio.sleep(0)
    while prompts[0][0]["content"].startswith("1 "):
        time.sleep(100 * (Path("fault").read_text() == "blocks"))  # blocking reward
        await asyncio.sleep(0.05)  # polling reward
    return checksum(completion_ids)


def faulty(completion_ids, prompts, trainer_state, **_):
    """It fails as the file `fault` says, in step 3 and for only one prompt."""
    fault = Path("fault").read_text() if Path("fault").exists() and trainer_state.global_step == 2 else None
    if fault and not Path("struck").exists() and os.environ.get("RANK", "1") == "1":
        Path("struck").write_text(json.dumps([time.time(), prompts[0][0]["content"]]))
        if fault == "hang":
            pow(9, 9**9**2)  # hung reward
        if fault == "raise":
            raise KeyError("boxed")  # raising reward
        return {"nan": [torch.nan] * len(prompts), "short": [1.0], "text": ["1"] * len(prompts), "one": 1.0}[fault]
    return checksum(completion_ids)
