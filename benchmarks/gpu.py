"""All that a GPU can tell about the trainer, with no network and no data.

python benchmarks/gpu.py [PART ...] [--output gpu.json] [--ranks N]

Each part ends within eight minutes, and the most telling come first. A part that fails does not stop the others. The
results go into one JSON file, which keeps those of the parts that this call does not run.
"""

import argparse
import gzip
import importlib.util
import json
import os
import re
import struct
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
from common import HERE, hardware, torchrun
from PIL import Image

PART_SECONDS = 460
FIRST_TESTS = ("tuned_step", "token_budget", "syncs", "gpu", "graph", "gpu_faults", "sharding", "promises")


@dataclass
class Bench:
    """A part's scratch folder, its deadline, and what it has found so far."""

    folder: Path
    ranks: int
    tiny: bool
    deadline: float
    found: dict

    def run(self, command, cwd=None, **variables):
        """Return the exit status, or None if the part's time ran out, and the output."""
        paths = [str(HERE), str(HERE.parent), os.environ.get("PYTHONPATH", "")]
        env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1", **variables}
        env |= {"XDG_CACHE_HOME": str(self.folder / "cache"), "BENCHMARK_TINY": "1" if self.tiny else ""}
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            job = subprocess.Popen(list(map(str, command)), cwd=cwd or self.folder, env=env, stdout=log, stderr=log)
            try:
                status = job.wait(max(self.deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                status = None
            finally:
                _end(job)
            log.seek(0)
            return status, log.read()

    def require(self, command):
        status, output = self.run(command)
        if status != 0:
            raise RuntimeError(f"{'it ran out of time' if status is None else f'status {status}'}:\n{output[-3000:]}")

    def read(self, name):
        return json.loads((self.folder / name).read_text())


def _end(job):
    if job.poll() is None:
        launcher = psutil.Process(job.pid)
        for process in [*launcher.children(recursive=True), launcher]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        job.wait()


def doctor(bench):
    try:
        bench.require(torchrun(bench.ranks, "-m", "trainer", "command=doctor", "output=doctor.json"))
    finally:
        with suppress(OSError):
            bench.found.update(bench.read("doctor.json"))


def tests(bench):
    """As many of the GPU tests as the time allows. `launch/test.sh -m gpu` runs them all."""
    chosen = (
        ["tests/system/gpu/test_tuned_step.py", "-k", "cudnn"]
        if bench.tiny
        else [next(HERE.parent.glob(f"tests/**/test_{name}.py")) for name in FIRST_TESTS]
    )
    workers = ["-n", "4", "--dist", "loadgroup"] if importlib.util.find_spec("xdist") and not bench.tiny else []
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-v", "--tb=short", "-p", "no:cacheprovider"]
    # The tests bring their own path, and their own simulation if they find no GPU.
    status, output = bench.run([*command, *workers, *chosen], HERE.parent, PYTHONPATH="", SIMULATED_GPUS="")
    lines = [line for line in output.splitlines() if "::" in line and "%]" in line]
    bench.found["passed"] = sum(" PASSED" in line for line in lines)
    bench.found["failed"] = [re.search(r"tests/\S+", line)[0] for line in lines if re.search(" (FAILED|ERROR)", line)]
    bench.found["ran_to_the_end"] = status is not None
    if status or bench.found["failed"] or not bench.found["passed"]:
        raise RuntimeError(output[-6000:])


def language(bench, name):
    """Tokens a second for each GPU, on sequences of 4,096 tokens. A failure leaves the others' figures."""
    from language_jobs import job_named

    job, problems = job_named(name, bench.tiny), []
    bench.require([sys.executable, HERE / "language_jobs.py", "write", name])
    ours = ["-m", "trainer", *job.overrides(bench.ranks)]
    contenders = {
        "ours": [*ours, "run.dir=ours"],
        "plain": [HERE / "language_jobs.py", "plain", name],
        "ours-untuned": [*ours, "train.tuned_step=false", "run.dir=ours-untuned"],
    }
    for contender, arguments in list(contenders.items())[: 2 if bench.tiny else None]:
        try:
            bench.require(torchrun(bench.ranks, *arguments))
            bench.found[contender] = job.result(bench.folder / contender, bench.ranks)
        except RuntimeError as error:
            problems.append(f"{contender}: {error}")
    if problems:
        raise RuntimeError("\n".join(problems))
    bench.found["ours_over_plain"] = (
        bench.found["ours"]["tokens_per_second"] / bench.found["plain"]["tokens_per_second"]
    )


def beside_peers(bench, workload, write_data):
    write_data(bench.folder, np.random.default_rng(0), bench.tiny)
    others = ["accelerate", "lightning"]
    installed = [name for name in others if importlib.util.find_spec(name)]
    bench.found["not_installed"] = [name for name in others if name not in installed]
    peers = ["ddp-tuned"] if bench.tiny else ["bare", "ddp-tuned", *(f"{name}-tuned" for name in installed)]
    options = [
        "--workloads",
        workload,
        "--against",
        *peers,
        "--rounds",
        1 if bench.tiny else 10,
        "--ranks",
        bench.ranks,
    ]
    bench.require([sys.executable, HERE / "compare.py", ".", *options, "--json", "compared.json"])
    bench.found.update(compared := bench.read("compared.json")[workload])
    bench.found["ours_over_best_peer"] = min(compared[peer]["ours_over_this"] for peer in peers if peer != "bare")


def write_digits(folder, random, tiny):
    (folder / "mnist").mkdir()
    for split, count in (("train", 512 if tiny else 60_000), ("t10k", 64)):
        images, labels = (
            random.integers(top, size=shape, dtype=np.uint8) for top, shape in ((256, (count, 28, 28)), (10, count))
        )
        for name, values in ((f"{split}-images-idx3-ubyte.gz", images), (f"{split}-labels-idx1-ubyte.gz", labels)):
            header = struct.pack(f">{values.ndim + 1}I", 0x800 + values.ndim, *values.shape)
            (folder / "mnist" / name).write_bytes(gzip.compress(header + values.tobytes(), 1))


def write_words(folder, random, tiny):
    """As in the Penn Treebank, there are 10,000 words with the end of a line."""
    words = np.array([*(f"w{number}" for number in range(9_998)), "<unk>"])
    lines = [
        " ".join(line) for _ in range(2 if tiny else 90) for line in np.array_split(random.permutation(words), 450)
    ]
    (folder / "ptb").mkdir()
    (folder / "ptb/ptb.train.txt").write_text("\n".join(lines) + "\n")


def write_photos(folder, random, tiny):
    """Smooth JPEG files of the size that is usual in ImageNet."""
    for number in range(4 if tiny else 240):
        path = folder / "hymenoptera/train" / ("ants", "bees")[number % 2] / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(60, 80, 3), dtype=np.uint8)).resize((500, 375)).save(
            path, quality=90
        )


PARTS = {
    "tests": tests,
    "doctor": doctor,
    "lora-8b": lambda bench: language(bench, "lora-8b"),
    "full-1b": lambda bench: language(bench, "full-1b"),
    "mnist": lambda bench: beside_peers(bench, "mnist", write_digits),
    "lstm": lambda bench: beside_peers(bench, "ptb", write_words),
    "resnet": lambda bench: beside_peers(bench, "resnet18", write_photos),
}


def run_part(name, options):
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="gpu-benchmark-", dir=options.scratch) as folder:
        bench = Bench(Path(folder).resolve(), options.ranks, options.tiny, started + PART_SECONDS, {})
        try:
            PARTS[name](bench)
            outcome = {"status": "passed"}
        except Exception as error:
            outcome = {"status": "failed", "error": f"{type(error).__name__}: {error}"}
    return {**outcome, "seconds": round(time.monotonic() - started), **bench.found}


def main():
    import torch

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all: {', '.join(PARTS)}")
    parser.add_argument("--output", type=Path, default=Path("gpu.json"))
    parser.add_argument("--ranks", type=int, default=1, help="how many GPUs to use")
    parser.add_argument("--scratch", help="a folder with 40 GB free; by default the temporary one")
    parser.add_argument("--tiny", action="store_true", help="only show that the parts run: the figures mean nothing")
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}. Choose from: {', '.join(PARTS)}.")
    if torch.cuda.device_count() < options.ranks:
        parser.error(f"this needs {options.ranks} GPU(s), and torch sees {torch.cuda.device_count()}.")
    results = json.loads(options.output.read_text()) if options.output.exists() else {}
    conditions = {"ranks": options.ranks, "tiny": options.tiny, "simulated": bool(os.environ.get("SIMULATED_GPUS"))}
    conditions["hardware"] = hardware()
    for name in options.parts or PARTS:
        results[name] = run_part(name, options) | conditions
        options.output.write_text(json.dumps(results, indent=2) + "\n")
        print(
            f"{name}: {json.dumps({key: value for key, value in results[name].items() if key != 'checks'})}", flush=True
        )
    return int(any(results[name]["status"] == "failed" for name in options.parts or PARTS))


if __name__ == "__main__":
    sys.exit(main())
