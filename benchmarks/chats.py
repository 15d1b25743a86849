"""experiment=sft beside TRL's SFTTrainer, and a real fine-tune, on chats made from BANKING77.

python benchmarks/chats.py DATA speed [--steps 8] [--rounds 3] [--ranks N] [--precision fp32]
python benchmarks/chats.py DATA quality [--steps 150] [--questions 154] [--ranks N]

DATA holds banking77/. Both trainers score the assistant's turns, in batches of 16 chats with AdamW and clipping.
"""

import argparse
import csv
import json
import random
import statistics
import sys
import tempfile
from pathlib import Path

from common import Clock, hardware, measure, run, spread, torchrun, trl_settings

MODEL, BATCH, RATE, UNTIMED_STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 2e-4, 2
SYSTEM = {"role": "system", "content": "Name the topic."}
PLAIN = {"gradient_checkpointing": False}
PEERS = {
    "SFTTrainer's defaults": {},
    "SFTTrainer, no recomputing": PLAIN,
    "SFTTrainer, no recomputing, padding-free": {**PLAIN, "padding_free": True, "max_length": None},
    "SFTTrainer, no recomputing, grouped by length": {**PLAIN, "train_sampling_strategy": "group_by_length"},
}


def questions(options, split):
    with open(options.data / f"banking77/{split}.csv", newline="") as file:
        rows = [(row["text"], row["category"].replace("_", " ").lower()) for row in csv.DictReader(file)]
    return random.Random(0).sample(rows, len(rows))


def chats(options, most_rounds):
    rows, draw, made = iter(questions(options, "train")), random.Random(0), []
    for _ in range(options.steps * BATCH):
        messages = [SYSTEM]
        for text, topic in (next(rows) for _ in range(draw.randint(1, most_rounds))):
            messages += [{"role": "user", "content": text}, {"role": "assistant", "content": topic}]
        made.append({"messages": messages})
    return made


def ours(options, file, *more):
    job = "experiment=sft", f"model.name={MODEL}", f"data.train={file}", "data.val_fraction=0", f"optimizer.lr={RATE}"
    return torchrun(options.ranks, "-m", "trainer", *job, f"train.precision={options.precision}", *more)


def clock():
    return Clock(BATCH, UNTIMED_STEPS)


def their_trainer(options):
    import datasets
    import transformers
    import trl

    timer, callback = clock(), transformers.TrainerCallback()
    callback.on_step_end = lambda *_, **__: timer.after_step()
    arguments = trl.SFTConfig(
        "run",
        per_device_train_batch_size=BATCH // options.ranks,
        learning_rate=RATE,
        num_train_epochs=1,
        assistant_only_loss=True,
        **trl_settings(options.precision),
        **PEERS[options.peer],
    )
    peer = trl.SFTTrainer(MODEL, arguments, train_dataset=datasets.Dataset.from_list(chats(options, options.turns)))
    peer.add_callback(callback)
    peer.train()
    assert peer.args.world_size == options.ranks and peer.state.global_step == options.steps


def speed(options, file):
    commands = {"ours": ours(options, file, "run.dir=run", "+hooks.clock._target_=chats.clock", "predict.tokens=1")}
    for name in [name for number, name in enumerate(PEERS) if number in options.peers]:
        commands[name] = torchrun(options.ranks, Path(__file__).resolve(), options.data, *sys.argv[2:], "--peer", name)
    speeds = {name: [] for name in commands}
    for _ in range(options.rounds):
        for name, command in commands.items():  # interleaved, so that slow spells fall on all alike
            speeds[name].append(measure(command, watch_memory=False))
    best = max(list(commands)[1:], key=lambda name: statistics.median(speeds[name]))
    peaks = {name: measure(commands[name], watch_memory=True) for name in ("ours", best)}
    print("| contender | chats/s | peak MB |\n|---|---|---|")
    for name in commands:
        print(f"| {name} | {spread(speeds[name], 2)} | {f'{peaks[name]:,.0f}' if name in peaks else ''} |")
    ratio = statistics.median(speeds["ours"]) / statistics.median(speeds[best])
    print(f"\nours / the fastest: {ratio:.2f} of the speed, {peaks['ours'] / peaks[best]:.2f} of the memory")


def quality(options, file):
    import transformers

    run(ours(options, file, f"run.dir={file.parent}/run"))
    run([sys.executable, "-m", "trainer", f"run.dir={file.parent}/run", "command=export", f"output={file.parent}/out/"])
    asked = questions(options, "test")[: options.questions]
    for name, folder in (("the base", MODEL), ("the export", file.parent / "out")):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
        right = stopped = 0
        for start in range(0, len(asked), 32):
            prompts = [[SYSTEM, {"role": "user", "content": text}] for text, _ in asked[start : start + 32]]
            batch = tokenizer.apply_chat_template(
                prompts, add_generation_prompt=True, padding=True, return_tensors="pt"
            )
            new = model.generate(**batch, max_new_tokens=24, do_sample=False)[:, batch["input_ids"].shape[1] :]
            for text, (_, topic) in zip(tokenizer.batch_decode(new), asked[start:], strict=False):
                # The base gets credit for naming the topic anywhere, and the export only for the exact answer.
                right += topic in text.lower() if name == "the base" else text.startswith(f"{topic}<|im_end|>")
                stopped += "<|im_end|>" in text
        print(f"{name} names the topic of {right} of {len(asked)} questions, and stops within 24 tokens for {stopped}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("what", choices=["speed", "quality"])
    parser.add_argument("--steps", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--turns", type=int, default=4, help="a timed chat has from one to so many questions")
    parser.add_argument("--questions", type=int, default=154)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument(
        "--peers", type=int, nargs="+", default=range(len(PEERS)), help="which of TRL's settings to time"
    )
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.steps = options.steps or (8 if options.what == "speed" else 150)
    if options.peer:
        return their_trainer(options)
    print(hardware(), "\n", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "chats.jsonl")
        rows = chats(options, options.turns if options.what == "speed" else 1)
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        (speed if options.what == "speed" else quality)(options, file)


if __name__ == "__main__":
    main()
