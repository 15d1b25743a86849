"""Streams as users write them, a task that notes which samples it gets, and a script that trains on each kind."""

import json
import os
import random
from pathlib import Path

import torch
from planted import Net, points, rank
from torch.utils.data import IterableDataset, get_worker_info

import trainer

SIZE = 53
INPUTS, LABELS = points(SIZE, 0)


def sample(number):
    return INPUTS[number], number, int(LABELS[number])


def generator(size=SIZE, shuffled=True):
    numbers = list(range(size))
    if shuffled:
        random.shuffle(numbers)
    yield from map(sample, numbers)


def endless():
    while True:
        yield from generator()


def of_members(members):
    return sample(json.loads(members["json"])["n"])


def hugging_face(shuffled=False):
    import datasets

    stream = datasets.Dataset.from_dict({"number": range(SIZE)}).to_iterable_dataset(num_shards=4)
    return stream.shuffle(seed=1, buffer_size=20) if shuffled else stream


def collate_numbers(rows):
    return torch.utils.data.default_collate([sample(row["number"]) for row in rows])


def tokenized():
    import hub_models

    tokenizer = hub_models.tokenizer()
    for text, label in hub_models.rows(SIZE):
        yield {**tokenizer(text), "text": text, "label": list(hub_models.TOPICS).index(label)}


class Counting(IterableDataset):
    """It has a state, and notes each sample that it makes."""

    def __init__(self):
        self.next, self.made = 0, []

    def __iter__(self):
        while self.next < SIZE:
            self.next += 1
            self.made.append(self.next - 1)
            yield sample(self.next - 1)[0] + random.random(), *sample(self.next - 1)[1:]
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


class Split(IterableDataset):
    """Into very uneven parts, one of them empty if there are three. Ranks get another in each pass."""

    def __init__(self, by):
        self.by, self.epoch = by, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        part = (rank() + self.epoch) % 3 if self.by == "ranks" else get_worker_info().id
        return map(sample, [range(9), range(9, SIZE), ()][part])


class Shuffled(IterableDataset):
    def __init__(self, seed):
        self.seed = seed

    def __iter__(self):
        seed = rank() if self.seed == "rank" else get_worker_info().id if self.seed == "worker" else self.seed
        return map(sample, random.Random(seed).sample(range(SIZE), SIZE))


def noting_task(model, batch, state):
    inputs, numbers, labels = batch
    with open(f"{os.environ.get('NOTES', 'seen')}-{'train' if model.training else 'val'}", "a") as file:
        file.write("".join(f"{number}\n" for number in numbers.tolist()))
    return torch.nn.functional.cross_entropy(model(inputs), labels, reduction="sum"), len(labels)


def seen(name):
    return [int(line) for line in Path(name).read_text().split()]


def fit(name, stream, *overrides, **options):
    """53 steps of 6 are six whole passes."""
    os.environ["NOTES"] = name
    words = [f"run.dir={name}", "train.batch_size=6", "train.steps_per_epoch=53", "train.epochs=1", "devices=cpu"]
    try:
        return trainer.fit(Net(), stream, stream, task=noting_task, overrides=[*words, *overrides], **options)
    finally:
        del os.environ["NOTES"]


def main():
    fit("by-ranks", Split("ranks"))
    fit("by-ranks-stopped", Split("ranks"), "train.max_steps=13")
    fit("by-ranks-stopped", Split("ranks"), "train.max_steps=null")
    fit("unseeded", Shuffled(None), "loader.stream_split=none")
    fit("idle-rank", generator, "train.batch_size=2")


if __name__ == "__main__":
    main()
