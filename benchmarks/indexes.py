"""A million samples in shards and in a table: making the index, opening it again, and a worker's own memory.

python benchmarks/indexes.py [--samples 1000000]

The shards take 4 GB in the temporary folder.
"""

import argparse
import csv
import multiprocessing
import tempfile
from pathlib import Path

import psutil
import transformers
import webdataset
from common import hardware, seconds, spread

from trainer.data.shards import Shards
from trainer.data.table import Table


def read_all(split, answer):
    before = psutil.Process().memory_full_info().uss
    for index in range(len(split)):
        split[index]
    answer.put(psutil.Process().memory_full_info().uss - before)


def report(name, make, tokenizer=None):
    def open_split():
        source = make()
        info = source.describe({})
        info.tokenizer = tokenizer
        return source.open("train", info)

    first, again = seconds(open_split), [seconds(open_split) for _ in range(5)]
    print(f"{name}: {first:.1f} s the first time, {spread(again, 3)} s from the cache", flush=True)
    return open_split()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--samples", type=int, default=1_000_000)
    count = parser.parse_args().samples
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        shared = {"target_kind": "class", "cache_dir": scratch}
        with webdataset.ShardWriter(f"{scratch}/%04d.tar", maxcount=10_000, verbose=0) as shards:
            for number in range(count):
                shards.write({"__key__": f"{number:07}", "jpg": b"never decoded", "cls": number % 1000})
        assert len(report("shards", lambda: Shards(train=f"{scratch}/*.tar", **shared))) == count

        table = Path(scratch, "table.csv")
        with open(table, "w", newline="") as file:
            texts = (
                f"Why has payment {number} of my card not arrived after all these days?" for number in range(count)
            )
            csv.writer(file).writerows([("text", "label"), *((text, len(text) + ord(text[16])) for text in texts)])
        tokenizer = transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
        split = report("table", lambda: Table(train=str(table), input="text", target="label", **shared), tokenizer)
        forks = multiprocessing.get_context("fork")
        read_all(split, answer := forks.Queue())  # a mapped page counts as a process's own until another has read it
        answer.get()
        worker = forks.Process(target=read_all, args=(split, answer))
        worker.start()
        print(f"a worker that reads all {table.stat().st_size / 2**20:.0f} MB grows by {answer.get() / 2**20:.1f} MB")
        worker.join()


if __name__ == "__main__":
    main()
