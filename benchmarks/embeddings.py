"""experiment=embeddings beside sentence-transformers' trainer, on pairs of BANKING77 questions with one intent.

python benchmarks/embeddings.py DATA [--steps 60] [--rounds 2] [--ranks N]

DATA holds banking77/. Both train on batches of 64 pairs with AdamW, and take their negatives from all ranks.
"""

import argparse
import csv
import random
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from common import Clock, hardware, measure, run, spread, torchrun

MODEL, BATCH, RATE, UNTIMED_STEPS = "sentence-transformers/all-MiniLM-L6-v2", 64, 1e-4, 5


def questions(options, split):
    with open(options.data / f"banking77/{split}.csv", newline="") as file:
        return [(row["text"], row["category"]) for row in csv.DictReader(file)]


def pairs(options):
    rows, draw, by_intent = questions(options, "train"), random.Random(0), defaultdict(list)
    for text, intent in rows:
        by_intent[intent].append(text)
    return [(text, draw.choice(by_intent[intent])) for text, intent in draw.sample(rows, options.steps * BATCH)]


def clock():
    return Clock(BATCH, UNTIMED_STEPS)


def their_trainer(options):
    import datasets
    import sentence_transformers as library
    import torch
    import transformers
    from sentence_transformers.losses import MultipleNegativesRankingLoss

    timer, callback, model = clock(), transformers.TrainerCallback(), library.SentenceTransformer(MODEL)
    callback.on_step_end = lambda *_, **__: timer.after_step()
    arguments = library.SentenceTransformerTrainingArguments(
        "run",
        per_device_train_batch_size=BATCH // options.ranks,
        learning_rate=RATE,
        num_train_epochs=1,
        use_cpu=not torch.cuda.is_available(),
        ddp_backend="nccl" if torch.cuda.is_available() else "gloo",
        report_to=[],
        disable_tqdm=True,
    )
    data = datasets.Dataset.from_list([{"query": query, "match": match} for query, match in pairs(options)])
    loss = MultipleNegativesRankingLoss(model, gather_across_devices=True)
    library.SentenceTransformerTrainer(model, arguments, data, loss=loss, callbacks=[callback]).train()


def nearest_has_the_intent(options, folder):
    from sentence_transformers import SentenceTransformer

    model, known, asked = SentenceTransformer(str(folder)), questions(options, "train"), questions(options, "test")
    old, new = (model.encode([text for text, _ in rows], batch_size=128) for rows in (known, asked))
    right = sum(known[place][1] == intent for place, (_, intent) in zip((new @ old.T).argmax(1), asked, strict=True))
    return f"{right} of {len(asked)} ({right / len(asked):.2%})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        return their_trainer(options)
    print(hardware(), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        with open(f"{scratch}/pairs.csv", "w", newline="") as file:
            csv.writer(file).writerows([("query", "match"), *pairs(options)])
        job = "experiment=embeddings", f"model.name={MODEL}", f"data.train={scratch}/pairs.csv", "data.input=query"
        job += "data.target=match", "data.val_fraction=0", f"optimizer.lr={RATE}", "train.precision=fp32"
        theirs = torchrun(options.ranks, Path(__file__).resolve(), options.data, *sys.argv[2:], "--peer")
        speeds = {"ours": [], "sentence-transformers": []}
        for number in range(options.rounds):  # interleaved, so that slow spells fall on both alike
            more = f"run.dir={scratch}/{number}", "+hooks.clock._target_=embeddings.clock"
            for name, command in zip(
                speeds, (torchrun(options.ranks, "-m", "trainer", *job, *more), theirs), strict=True
            ):
                speeds[name].append(measure(command, watch_memory=False))
                print(f"{name}: {spread(speeds[name], 1)} pairs/s", flush=True)
        mine, others = map(statistics.median, speeds.values())
        print(f"ours / theirs: {mine / others:.2f} of the speed", flush=True)
        run([sys.executable, "-m", "trainer", f"run.dir={scratch}/0", "command=export", f"output={scratch}/out/"])
        for name, folder in (("before", MODEL), ("after", f"{scratch}/out")):
            print(f"{name}, the nearest training question has the intent of", nearest_has_the_intent(options, folder))


if __name__ == "__main__":
    main()
