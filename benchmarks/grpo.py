"""experiment=grpo beside TRL's GRPOTrainer, which samples with `generate`.

python benchmarks/grpo.py [--steps 4] [--rounds 3] [--ranks N] [--prompts 4] [--tokens 64] [--precision fp32]

Each step has 8 answers to each prompt. The reward differs between almost any two answers, so that every answer
takes its training pass in both trainers.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import zlib
from pathlib import Path

from common import Clock, hardware, measure, spread, torchrun, trl_settings

MODEL, ANSWERS, UNTIMED_STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 1
PEERS = {"GRPOTrainer's defaults": {}, "GRPOTrainer, no recomputing": {"gradient_checkpointing": False}}
QUESTIONS = (
    "What is {} + {}?",
    "Tom has {} apples and buys {} more. How many apples does he have now?",
    "A train travels {} km in the morning and {} km in the afternoon. How far does it travel in all?",
    "Which is larger, {} or {}?",
)


def prompts(options):
    draw = random.Random(0)
    texts = (draw.choice(QUESTIONS).format(*draw.sample(range(100), 2)) for _ in range(options.steps * options.prompts))
    return [{"prompt": [{"role": "user", "content": text}]} for text in texts]


def checksum(completions, **_):
    return [zlib.crc32(completion[0]["content"].encode()) / 2**32 for completion in completions]


def clock():
    return Clock(1, UNTIMED_STEPS)


def their_trainer(options):
    import datasets
    import transformers
    import trl

    timer, callback = clock(), transformers.TrainerCallback()
    callback.on_step_end = lambda *_, **__: timer.after_step()
    arguments = trl.GRPOConfig(
        "run",
        gradient_accumulation_steps=options.prompts // options.ranks,  # its passes have 8 answers by default
        num_generations=ANSWERS,
        max_completion_length=options.tokens,
        num_train_epochs=1,
        **trl_settings(options.precision),
        **PEERS[options.peer],
    )
    peer = trl.GRPOTrainer(MODEL, checksum, arguments, train_dataset=datasets.Dataset.from_list(prompts(options)))
    peer.add_callback(callback)
    peer.train()
    assert peer.args.world_size == options.ranks and peer.state.global_step == options.steps


def compare(options, file):
    job = ["experiment=grpo", f"model.name={MODEL}", f"data.train={file}", "task.rewards=[grpo.checksum]"]
    job += [f"train.batch_size={options.prompts}", f"task.max_new_tokens={options.tokens}", "data.val_fraction=0"]
    job += [
        f"train.precision={options.precision}",
        "run.dir=run",
        "+hooks.clock._target_=grpo.clock",
        "predict.tokens=1",
    ]
    commands = {"ours": torchrun(options.ranks, "-m", "trainer", *job)}
    for name in PEERS:
        commands[name] = torchrun(options.ranks, Path(__file__).resolve(), *sys.argv[1:], "--peer", name)
    speeds = {name: [] for name in commands}
    for _ in range(options.rounds):
        for name, command in commands.items():  # interleaved, so that slow spells fall on all alike
            speeds[name].append(60 * measure(command, watch_memory=False))
    peaks = {name: measure(command, watch_memory=True) for name, command in commands.items()}
    print("| contender | steps/min | peak MB | ours / its speed | ours / its memory |\n|---|---|---|---|---|")
    for name in commands:
        speed = statistics.median(speeds["ours"]) / statistics.median(speeds[name])
        memory = peaks["ours"] / peaks[name]
        print(f"| {name} | {spread(speeds[name], 2)} | {peaks[name]:,.0f} | {speed:.2f} | {memory:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompts", type=int, default=4, help="in a step; a multiple of the ranks")
    parser.add_argument("--tokens", type=int, default=64, help="the most of an answer")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if options.peer:
        return their_trainer(options)
    print(hardware(), "\n", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "prompts.jsonl")
        file.write_text("".join(json.dumps(row) + "\n" for row in prompts(options)))
        compare(options, file)


if __name__ == "__main__":
    main()
