"""Chats with images beside TRL's SFTTrainer, and the time and memory that indexing images and clips takes.

python benchmarks/media.py DATA speed [--steps 5] [--rounds 2] [--ranks N] [--precision fp32] [--split-images]
python benchmarks/media.py DATA indexing [--rows 2000]

DATA holds hymenoptera/. Both trainers leave the image encoder frozen, and score only the answers.
"""

import argparse
import json
import multiprocessing
import random
import resource
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from common import Clock, hardware, measure, seconds, spread, torchrun, trl_settings

MODEL, BATCH, RATE, UNTIMED_STEPS = "HuggingFaceTB/SmolVLM-256M-Instruct", 8, 2e-5, 1
PEERS = {"SFTTrainer's defaults": {}, "SFTTrainer, no recomputing": {"gradient_checkpointing": False}}


def chats(options, count):
    photos = sorted(options.data.glob("hymenoptera/train/*/*.jpg"))
    return [
        {
            "prompt": [{"role": "user", "content": f"Is number {number} an ant or a bee?"}],
            "completion": [{"role": "assistant", "content": f"It is one of the {photo.parent.name}."}],
            "images": [str(photo)],
        }
        for number, photo in enumerate(random.Random(0).choices(photos, k=count))
    ]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def clock():
    return Clock(BATCH, UNTIMED_STEPS)


def their_trainer(options):
    import datasets
    import transformers
    import trl

    timer, callback = clock(), transformers.TrainerCallback()
    callback.on_step_end = lambda *_, **__: timer.after_step()
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype="float32")
    model.get_encoder(modality="image").requires_grad_(False)
    processor = transformers.AutoProcessor.from_pretrained(MODEL, do_image_splitting=options.split_images)
    settings = {**trl_settings(options.precision), "model_init_kwargs": None, **PEERS[options.peer]}
    sizes = {"per_device_train_batch_size": BATCH // options.ranks, "num_train_epochs": 1, "max_length": None}
    arguments = trl.SFTConfig("run", learning_rate=RATE, save_strategy="no", **sizes, **settings)
    rows = datasets.Dataset.from_list(chats(options, options.steps * BATCH))
    rows = rows.cast_column("images", datasets.List(datasets.Image()))
    peer = trl.SFTTrainer(model, arguments, train_dataset=rows, processing_class=processor)
    peer.add_callback(callback)
    peer.train()
    assert peer.args.world_size == options.ranks and peer.state.global_step == options.steps


def speed(options, scratch):
    file = write(scratch / "chats.jsonl", chats(options, options.steps * BATCH))
    job = ["experiment=sft", f"model.name={MODEL}", f"data.train={file}", "data.val_fraction=0", "run.dir=run"]
    job += [f"+model.processor.do_image_splitting={options.split_images}", f"train.precision={options.precision}"]
    job += [f"train.batch_size={BATCH}", "+hooks.clock._target_=media.clock"]
    commands = {"ours": torchrun(options.ranks, "-m", "trainer", *job)}
    for name in PEERS:
        commands[name] = torchrun(options.ranks, Path(__file__).resolve(), options.data, *sys.argv[2:], "--peer", name)
    speeds = {name: [] for name in commands}
    for _ in range(options.rounds):
        for name, command in commands.items():  # interleaved, so that slow spells fall on all alike
            speeds[name].append(measure(command, watch_memory=False))
    for name, found in speeds.items():
        print(f"{name}: {spread(found, 3)} chats/s")
    ours, *peers = map(statistics.median, speeds.values())
    print(f"ours / the fastest: {ours / max(peers):.2f}")


def index(kind, table):
    """Return the seconds, and the MB by which this process's peak memory has grown."""
    import transformers

    from trainer.data.chats import Chats
    from trainer.data.speech import Speech

    shared = {"train": str(table), "cache_dir": str(table.parent)}
    source = Chats(target_kind="text", **shared)
    if kind == "clips":
        source = Speech(target_kind="speech", input="audio", target="text", **shared)
    processor = transformers.AutoProcessor.from_pretrained("openai/whisper-tiny" if kind == "clips" else MODEL)

    def work():
        info = source.describe({})
        info.processor, info.tokenizer = processor, processor.tokenizer
        source.open("train", info)

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds(work), (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def write_tables(options, scratch, count):
    import numpy as np
    import pyarrow.parquet
    import soundfile

    for number in range(50):
        soundfile.write(scratch / f"{number}.flac", np.random.RandomState(number).uniform(-1, 1, 80_000), 16_000)
    clips = [{"audio": f"{number % 50}.flac", "text": f"This is clip {number}."} for number in range(count)]
    rows = chats(options, count)
    writer = None
    for start in range(0, count, 100):  # the hub's files of images have row groups of this size
        some = rows[start : start + 100]
        held = [{**row, "images": [{"bytes": Path(row["images"][0]).read_bytes()}]} for row in some]
        group = pyarrow.Table.from_pylist(held)
        writer = writer or pyarrow.parquet.ParquetWriter(scratch / f"{count}.parquet", group.schema)
        writer.write_table(group)
    writer.close()
    return {
        "images by path": write(scratch / f"chats-{count}.jsonl", rows),
        "images in Parquet": scratch / f"{count}.parquet",
        "clips": write(scratch / f"clips-{count}.jsonl", clips),
    }


def in_new_process(work, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def indexing(options, scratch):
    few, many = (in_new_process(write_tables, options, scratch, n) for n in (options.rows, 10 * options.rows))
    for kind in few:
        (short, small), (long, large) = (in_new_process(index, kind, tables[kind]) for tables in (few, many))
        print(
            f"{kind}: {short:.1f} s and {small:.0f} MB; ten times as many, {long:.1f} s and {large:.0f} MB", flush=True
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("what", choices=["speed", "indexing"])
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--split-images", action="store_true", help="into 13 tiles or more, as the model is published")
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        return their_trainer(options)
    print(hardware(), "\n", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        (speed if options.what == "speed" else indexing)(options, Path(scratch))


if __name__ == "__main__":
    main()
