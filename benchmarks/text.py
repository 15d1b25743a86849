"""experiment=text_classifier beside the Hugging Face Trainer: samples a second, and peak memory.

python benchmarks/text.py DATA [--steps 80] [--rounds 3] [--ranks N] [--precision fp32]

DATA holds banking77/. Both train on batches of 32 with AdamW, clipping and a linear schedule, and save one checkpoint.
"""

import argparse
import csv
import statistics
import sys
from pathlib import Path

from common import Clock, hardware, measure, spread, torchrun

MODEL, BATCH, RATE, UNTIMED_STEPS = "sentence-transformers/all-MiniLM-L6-v2", 32, 2e-4, 10


def clock():
    return Clock(BATCH, UNTIMED_STEPS)


def their_trainer(options):
    import torch
    import transformers

    with open(options.data / "banking77/train.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    classes, tokenizer = sorted({row["category"] for row in rows}), transformers.AutoTokenizer.from_pretrained(MODEL)
    samples = [{**tokenizer(row["text"], truncation=True), "label": classes.index(row["category"])} for row in rows]
    timer, callback = clock(), transformers.TrainerCallback()
    callback.on_step_end = lambda *_, **__: timer.after_step()
    arguments = transformers.TrainingArguments(
        "run",
        per_device_train_batch_size=BATCH // options.ranks,
        learning_rate=RATE,
        weight_decay=0.01,
        max_steps=options.steps,
        warmup_steps=options.steps // 10,
        bf16=options.precision == "bf16",
        use_cpu=not torch.cuda.is_available(),
        ddp_backend="nccl" if torch.cuda.is_available() else "gloo",
        ddp_find_unused_parameters=False,
        report_to=[],
        disable_tqdm=True,
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(classes))
    peer = transformers.Trainer(
        model, arguments, train_dataset=samples, processing_class=tokenizer, callbacks=[callback]
    )
    assert peer.args.world_size == options.ranks and peer.model_wrapped is model
    peer.train()
    assert options.ranks == 1 or isinstance(peer.model_wrapped, torch.nn.parallel.DistributedDataParallel)


def commands(options):
    ours = (
        *("experiment=text_classifier", f"model.name={MODEL}", f"data.train={options.data}/banking77/train.csv"),
        *("data.input=text", "data.target=category", "data.val_fraction=0", f"optimizer.lr={RATE}", "run.dir=run"),
        *(f"train.steps={options.steps}", f"train.precision={options.precision}", "+hooks.clock._target_=text.clock"),
    )
    return {
        "ours": torchrun(options.ranks, "-m", "trainer", *ours),
        "Hugging Face Trainer": torchrun(
            options.ranks, Path(__file__).resolve(), options.data, *sys.argv[2:], "--peer"
        ),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        return their_trainer(options)
    print(hardware(), "\n\n| contender | samples/s | peak MB |\n|---|---|---|", flush=True)
    speeds = {name: [] for name in commands(options)}
    for _ in range(options.rounds):
        for name, command in commands(options).items():  # interleaved, so that slow spells fall on both alike
            speeds[name].append(measure(command, watch_memory=False))
    peaks = {name: measure(command, watch_memory=True) for name, command in commands(options).items()}
    for name in speeds:
        print(f"| {name} | {spread(speeds[name], 1)} | {peaks[name]:,.0f} |")
    (our_speed, their_speed), (our_peak, their_peak) = map(statistics.median, speeds.values()), peaks.values()
    print(f"\nours / theirs: {our_speed / their_speed:.2f} of the speed, {our_peak / their_peak:.2f} of the memory")


if __name__ == "__main__":
    main()
