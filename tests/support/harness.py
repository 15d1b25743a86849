"""Runs the real command, with a deadline, and finds every process that it leaves behind."""

import functools
import importlib
import json
import multiprocessing.forkserver
import os
import runpy
import subprocess
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import preforked
import psutil
import pytest
import simulated_gpu

SUPPORT = Path(__file__).parent
TESTS = SUPPORT.parent
ROOT = TESTS.parent
# A job may name a helper or a test's own module as a `_target_`.
IMPORT_PATH = [SUPPORT, *sorted({path.parent for path in TESTS.rglob("test_*.py")}), ROOT]
DEADLINE = 150
MARK = "TRAINER_TEST_JOB"
NO_PROBE = ("distributed.probe_timeout=0",)  # only the tests of the start spend time on the link probe

# Set by the `device` fixture: None, "real" or "simulated".
gpus = None
on_cpu_and_gpu = pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
# For tests that plant a fault in the GPU, look inside it, or need several.
on_simulated_gpu = pytest.mark.gpu(simulated=True)

# The tests' own small classifier and data, from planted.py.
CUSTOM = (
    *("model=custom", "model._target_=planted.Net", "data=custom", "data.train._target_=planted.Points"),
    *("data.val._target_=planted.Points", "+data.val.size=101", "+data.val.seed=1"),
    *("optimizer=sgd", "schedule=constant", "train.batch_size=16", "train.epochs=2"),
)


@dataclass
class Result:
    code: int
    output: str  # stdout and stderr together
    contexts: dict  # the simulated GPUs on which each rank, or its probe, has made a context

    def ok(self):
        assert self.code == 0, self.output
        strays = {rank: used for rank, used in self.contexts.items() if len(used) > 1}
        assert not strays, f"these ranks touched more than their own GPU: {strays}"
        return self

    def refused(self, *words):
        """The one short message of a user's mistake."""
        errors = [line for line in self.output.splitlines() if line.startswith("error: ")]
        assert self.code == 2, self.output
        assert len(errors) == 1 and len(errors[0]) < 700 and "Traceback" not in self.output, self.output
        assert all(str(word) in errors[0] for word in words), errors[0]


def gpu_overrides():
    """Kernels that repeat their bytes, on other GPUs than the first. A single real GPU is shared by the ranks."""
    import torch

    exact = ("train.deterministic=true", "train.tf32=false")
    if gpus == "simulated":
        return ("devices=[2,1,4,3]", *exact)
    last_first = ",".join(map(str, reversed(range(torch.cuda.device_count()))))
    return (f"devices=[{last_first}]", "distributed.share_gpus=true", *exact) if gpus else ()


def _environment(mark, contexts, extra):
    """CPU only, unless the test is a GPU test."""
    env = {**os.environ, MARK: mark, "PYTHONPATH": os.pathsep.join(map(str, IMPORT_PATH)), "CUDA_VISIBLE_DEVICES": ""}
    env["PYTHONPATH"] += f"{os.pathsep}{simulated_gpu.BOOT}"
    env["PYTHONDONTWRITEBYTECODE"] = None  # or each job would compile the package anew
    if gpus == "real":
        env.update(CUDA_VISIBLE_DEVICES=os.environ.get("CUDA_VISIBLE_DEVICES"))
    elif gpus == "simulated":
        env.update(CUDA_VISIBLE_DEVICES=None, SIMULATED_GPUS=5, SIMULATED_LOG=contexts)
    return {key: str(value) for key, value in {**env, **(extra or {})}.items() if value is not None}


class Job:
    """A started command. Leaving the block ends whatever is left of it."""

    def __init__(self, command, env=None, cwd=None):
        self.mark, self._log = uuid.uuid4().hex, tempfile.NamedTemporaryFile("a+")  # noqa: SIM115
        self._contexts = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        self.process = self._start(list(map(str, command)), _environment(self.mark, self._contexts.name, env), cwd)

    def _start(self, command, env, cwd):
        return subprocess.Popen(command, env=env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log)

    def _exit_code(self):
        return self.process.poll()

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                # A fork shows its parent's environment, and is known by its output.
                ours = process.environ().get(MARK) == self.mark
                ours = ours or os.readlink(f"/proc/{process.pid}/fd/2") == self._log.name
                if ours and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def wait_for(self, condition, seconds=DEADLINE):
        deadline = time.monotonic() + seconds
        while not condition():
            assert self._exit_code() is None or condition(), f"it ended first:\n{self.output}"
            assert time.monotonic() < deadline, f"not within {seconds} s:\n{self.output}"
            time.sleep(0.02)

    def finish(self, seconds=DEADLINE):
        self.wait_for(lambda: self._exit_code() is not None, seconds)
        deadline = time.monotonic() + 5
        while left := self.processes():
            assert time.monotonic() < deadline, f"left behind: {left}\n{self.output}"
            time.sleep(0.02)
        contexts = defaultdict(set)
        for entry in map(json.loads, self._contexts):
            contexts[entry["rank"] and int(entry["rank"])].add(entry["gpu"])
        return Result(self._exit_code(), self.output, dict(contexts))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        self._log.close()
        self._contexts.close()


def torchrun_command(
    ranks, *overrides, flags=("--standalone", "--local-addr=127.0.0.1"), module="trainer", probe=False
):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}", *flags]
    takes_overrides = module in ("trainer", "inprocess", "scripted", "sharded_jobs") or gpus
    unprobed = NO_PROBE if takes_overrides and not probe else ()
    return [*launcher, "-m", module, *unprobed, *gpu_overrides(), *overrides]


def run(command, **options):
    with Job(command, **options) as job:
        return job.finish()


_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["preloaded"])


@functools.cache
def _start_fork_server():
    """The server may not be given this process's path, and silently skips what it cannot import."""
    path = os.pathsep.join(map(str, IMPORT_PATH))
    # torchrun gives its ranks one thread, too late for a fork. More would wait for the core of the test beside them.
    with mock.patch.dict(os.environ, PYTHONPATH=path, OMP_NUM_THREADS="1"):
        multiprocessing.forkserver.ensure_running()


def _main_in_fork(overrides, env, cwd, log):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    if env.get("SIMULATED_GPUS"):
        simulated_gpu.install()
        # Woken by each packet, gloo's socket thread would preempt the thread that holds its lock, and spin.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # The ranks that `fit` starts get this path. It comes first, as Debian's Python has a sitecustomize of its own.
    sys.path.insert(0, str(simulated_gpu.BOOT))
    if overrides[1:3] == ["-m", "torch.distributed.run"]:
        from torch.distributed.run import main

        sys.argv = overrides[2:]
        if not env.get("FRESH_RANKS"):
            flags = dict(word.split("=") for word in overrides if word.startswith(("--nproc", "--max-restarts")))
            preforked.install(int(flags["--nproc_per_node"]) * (1 + int(flags.get("--max-restarts", 0))))
        sys.exit(main())
    module, *sys.argv[1:] = overrides[1:] if overrides[0] == "-m" else ["trainer", *overrides]
    if module == "trainer":
        sys.exit(importlib.import_module("trainer.__main__").main())
    runpy.run_module(module, run_name="__main__")


class ForkedJob(Job):
    """`python -m trainer`, or torchrun's agent, forked from a process that has torch imported: seconds faster."""

    def _start(self, command, env, cwd):
        _start_fork_server()
        process = _forks.Process(target=_main_in_fork, args=(command, env, cwd or os.getcwd(), self._log.name))
        process.start()
        return process

    def _exit_code(self):
        return self.process.exitcode


def _finish(command, **options):
    with ForkedJob(command, **options) as job:
        return job.finish()


def solo(*overrides, module="trainer", env=None, cwd=None):
    unprobed = NO_PROBE if gpus else ()
    return _finish(["-m", module, *unprobed, *gpu_overrides(), *overrides], env=env, cwd=cwd)


def in_own_process(test):
    """For a test that calls the GPU itself, as neither CUDA nor its simulation can be taken out of a process again."""

    @functools.wraps(test)
    def in_a_fork(**arguments):
        result = _finish(["-m", "harness", test.__module__, test.__name__, json.dumps(arguments)])
        assert result.code == 0, result.output

    return in_a_fork


def torchrun(ranks, *overrides, env=None, cwd=None, **how):
    return _finish(torchrun_command(ranks, *overrides, **how), env=env, cwd=cwd)


def in_turn(ranks, *jobs, env=None, seconds=DEADLINE):
    """Several commands, each a list of overrides, in one launch."""
    Path("jobs.json").write_text(json.dumps([list(map(str, job)) for job in jobs]))
    with ForkedJob(torchrun_command(ranks, module="inprocess"), env=env) as job:
        return job.finish(seconds)


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def failure(folder):
    return json.loads(Path(folder, "failure.json").read_text())


def metrics(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def step_reached(folder):
    with suppress(OSError, ValueError, IndexError):
        return metrics(folder)[-1]["step"]
    return 0


def checkpoint(folder, name="last.pt"):
    """Read a checkpoint as docs/runs.md describes it, with a sharded one's rows put together."""
    import torch

    def whole(node):
        if not isinstance(node, dict):
            return node
        if "(shard)" in node:
            return torch.cat([file["tensors"][node["(shard)"]] for file in files])
        return {key: whole(value) for key, value in node.items()}

    content = torch.load(Path(folder, "checkpoints", name), weights_only=True)
    if not (shards := content.pop("shards", None)):
        return content
    paths = [Path(folder, "checkpoints", shards["folder"], f"rank-{rank}.pt") for rank in range(shards["count"])]
    files = [torch.load(path, weights_only=True) for path in paths]
    return whole(content)


def assert_same_weights(first, second, tolerance=0.0, part="model"):
    import torch

    torch.testing.assert_close(checkpoint(first)[part], checkpoint(second)[part], rtol=0, atol=tolerance)


def assert_same_state(first, second):
    """Compare every part of the checkpoints that training changes. A stop at train.max_steps adds a validation."""
    from comparing import assert_same

    def changing(folder):
        saved = {
            part: value
            for part, value in checkpoint(folder).items()
            if part not in ("config", "base", "data", "identity")
        }
        return {**saved, "progress": {key: value for key, value in saved["progress"].items() if "best" not in key}}

    assert_same(changing(first), changing(second))
    assert summary(first)["val"] == summary(second)["val"]


def line_of(mark, module="planted"):
    """The place of the one line that ends in this comment."""
    source = SUPPORT / f"{module}.py"
    (number,) = (n for n, line in enumerate(source.read_text().splitlines(), 1) if line.endswith(f"# {mark}"))
    return f"{source}:{number}"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def board_steps(folder, tag):
    """As TensorBoard's own loader reads them, purges applied."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    events = EventAccumulator(str(Path(folder, "tensorboard")), tensor_size_guidance={"scalars": 0})
    return [event.step for event in events.Reload().Tensors(tag)]


def real_data(name):
    folder = Path(os.environ.get("TRAINER_TEST_DATA", "/nonexistent"), name)
    if not folder.is_dir():
        pytest.skip(f"TRAINER_TEST_DATA does not name a folder with {name}/")
    return folder


if __name__ == "__main__":  # the process of a test that is marked in_own_process
    getattr(importlib.import_module(sys.argv[1]), sys.argv[2]).__wrapped__(**json.loads(sys.argv[3]))
