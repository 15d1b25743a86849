"""Small data sets in the real formats."""

import gzip
import pickle
import struct
import tarfile
from pathlib import Path

import chat_models
import hub_models
import numpy as np
import plain_language
import rewarded
import speech_models
from PIL import Image

COLOURS = {"blue": (30, 30, 220), "green": (30, 220, 30), "red": (220, 30, 30)}


def idx_bytes(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def mnist(folder, zipped=True):
    folder, random = Path(folder), np.random.RandomState(0)
    folder.mkdir(parents=True)
    for part, count in (("train", 40), ("t10k", 21)):
        arrays = {
            "images-idx3": random.randint(256, size=(count, 28, 28)),
            "labels-idx1": np.arange(count) % 10,
        }
        for name, array in arrays.items():
            content = gzip.compress(idx_bytes(array), mtime=0) if zipped else idx_bytes(array)
            (folder / f"{part}-{name}-ubyte{'.gz' * zipped}").write_bytes(content)
    return folder


def cifar(folder):
    batches, random = Path(folder, "unpacked", "cifar-10-batches-py"), np.random.RandomState(0)
    batches.mkdir(parents=True)
    for name in ("test_batch", *(f"data_batch_{number}" for number in range(1, 6))):
        batch = {"data": random.randint(256, size=(4, 3072), dtype=np.uint8), "labels": [0, 3, 6, 9]}
        (batches / name).write_bytes(pickle.dumps(batch, protocol=2))
    with tarfile.open(Path(folder, "cifar-10-python.tar.gz"), "w:gz") as archive:
        archive.add(batches, batches.name)
    return Path(folder)


def photos(folder, splits=(("train", 8), ("val", 5)), colours=COLOURS):
    random = np.random.RandomState(0)
    for split, count in splits:
        for name, colour in colours.items():
            Path(folder, split, name).mkdir(parents=True, exist_ok=True)
            for number in range(count):
                pixels = random.normal(colour, 25, (*random.randint(36, 70, 2), 3)).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(Path(folder, split, name, f"{number}.jpg"))
    return Path(folder)


def text(folder):
    folder, random = Path(folder), np.random.RandomState(0)
    folder.mkdir(parents=True)
    for split, lines in (("train", 150), ("valid", 23), ("test", 19)):
        sentences = (f"the {random.choice(['cat', 'dog', 'café'])} sat {random.randint(9)}\n" for _ in range(lines))
        (folder / f"{split}.txt").write_text("".join(sentences), encoding="utf-8")
    return folder


SMALL_IMAGES = ("data.size=72", "data.workers=0", "train.batch_size=4")
RECIPES = {
    "mnist_sample": (None, ()),
    "linear": (None, ()),
    "mnist": (mnist, ()),
    "cifar10_resnet": (cifar, ()),
    "finetune": (photos, (*SMALL_IMAGES, "model.pretrained=false")),
    "imagenet_resnet50": (photos, SMALL_IMAGES),
    "imagenet_alexnet": (photos, SMALL_IMAGES),
    **dict.fromkeys(("ptb", "ptb_small", "ptb_medium"), (text, ())),
    "text_classifier": (None, ("model.name=bert", "data.train=t.csv", "data.input=text", "data.target=label")),
    "causal_lm": (text, ("model.name=gpt",)),
}
COLUMNS = ("data.input=x", "data.target=y")
SHORT_ANSWERS = ("task.rewards=[rewarded.checksum]", "task.max_new_tokens=3", "predict.tokens=3")


def student_and_teacher():
    chat_models.saved()
    rewarded.write_other("teacher", "llama")


# Each has a function that writes a model to `base`, one that returns rows, and overrides.
FINE_TUNES = {
    "sft": (chat_models.saved, chat_models.chats, ("predict.tokens=3",)),
    "dpo": (chat_models.saved, chat_models.pairs, ("predict.tokens=3",)),
    "grpo": (chat_models.saved, rewarded.prompts, SHORT_ANSWERS),
    "reward": (chat_models.saved, chat_models.pairs, ()),
    "distill": (student_and_teacher, chat_models.chats, ("task.teacher=teacher", "predict.tokens=3")),
    "seq2seq": (hub_models.encoder_decoder, plain_language.text_pairs, (*COLUMNS, "predict.tokens=3")),
    "speech": (
        speech_models.saved,
        speech_models.clips,
        ("data.source_language=de", "predict.tokens=2", "task.beams=1"),
    ),
    "token_classifier": (plain_language.tagger, plain_language.tagged, COLUMNS),
    "embeddings": (lambda: hub_models.bert("base"), plain_language.text_pairs, (*COLUMNS, "train.batch_size=8")),
}


def recipe(name):
    """Makes small data for a built-in recipe, and returns the overrides that train on it."""
    if name in FINE_TUNES:
        save, rows, overrides = FINE_TUNES[name]
        save()
        model, table = Path("base").rename(f"{name}-base"), chat_models.write(f"{name}.jsonl", rows(80))
        return (f"experiment={name}", f"model.name={model}", f"data.train={table}", *overrides)
    make, overrides = RECIPES[name]
    if name in ("text_classifier", "causal_lm"):
        hub_models.bert(), hub_models.gpt(), hub_models.write_csv("t.csv", hub_models.rows(60))
    return (f"experiment={name}", *([f"data.root={make(f'{name}-data')}"] if make else []), *overrides)
