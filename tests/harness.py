"""Runs the real command, with a deadline, and finds every process that it leaves behind."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import preforked
import psutil
import pytest

TESTS = Path(__file__).parent
ROOT = TESTS.parent
DEADLINE = 150
MARK = "TRAINER_TEST_JOB"

# Set by the `device` fixture. Jobs then run over NCCL on as few as one GPU, with kernels that repeat their bytes.
on_gpu = False
GPU_OVERRIDES = ("distributed.share_gpus=true", "train.deterministic=true", "train.tf32=false")
on_cpu_and_gpu = pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)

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

    def ok(self):
        assert self.code == 0, self.output
        return self

    def refused(self, *words):
        """The one short message of a user's mistake."""
        errors = [line for line in self.output.splitlines() if line.startswith("error: ")]
        assert self.code == 2, self.output
        assert len(errors) == 1 and len(errors[0]) < 700 and "Traceback" not in self.output, self.output
        assert all(str(word) in errors[0] for word in words), errors[0]


def _environment(mark, extra):
    """CPU only, unless the test is a GPU test."""
    env = {**os.environ, MARK: mark, "PYTHONPATH": f"{TESTS}{os.pathsep}{ROOT}", "CUDA_VISIBLE_DEVICES": ""}
    env["PYTHONDONTWRITEBYTECODE"] = None  # or each job would compile the package anew
    if on_gpu:
        env.update(CUDA_VISIBLE_DEVICES=os.environ.get("CUDA_VISIBLE_DEVICES"))
    return {key: str(value) for key, value in {**env, **(extra or {})}.items() if value is not None}


class Job:
    """A started command. Leaving the block ends whatever is left of it."""

    def __init__(self, command, env=None, cwd=None):
        self.mark, self._log = uuid.uuid4().hex, tempfile.NamedTemporaryFile("a+")  # noqa: SIM115
        self.process = self._start([str(word) for word in command], _environment(self.mark, env), cwd)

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
        return Result(self._exit_code(), self.output)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        self._log.close()


def torchrun_command(ranks, *overrides, flags=("--standalone", "--local-addr=127.0.0.1"), module="trainer"):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}", *flags]
    module = "trainer" if on_gpu and module == "twins" else module
    return [*launcher, "-m", module, *GPU_OVERRIDES * on_gpu, *overrides]


def run(command, **options):
    with Job(command, **options) as job:
        return job.finish()


_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(
    ["torch", "torch._dynamo", "torchvision", "torch.utils.tensorboard", "torch.distributed.run", "hydra", "harness"]
    + [
        f"trainer.{name}"
        for name in ("__main__", "commands.dispatch", "commands.sweep", "commands.evaluate", "report.board")
    ]
    + ["timm"]
)


def _main_in_fork(overrides, env, cwd, log):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    if overrides[1:3] == ["-m", "torch.distributed.run"]:
        from torch.distributed.run import main

        sys.argv = overrides[2:]
        if not env.get("FRESH_RANKS"):
            flags = dict(word.split("=") for word in overrides if word.startswith(("--nproc", "--max-restarts")))
            preforked.install(int(flags["--nproc_per_node"]) * (1 + int(flags.get("--max-restarts", 0))))
    else:
        from trainer.__main__ import main

        if env.get("WITH_TWINS"):
            import twins

            twins.install()
        sys.argv = ["trainer", *overrides]
    sys.exit(main())


class ForkedJob(Job):
    """`python -m trainer`, or torchrun's agent, forked from a process that has torch imported: seconds faster."""

    def _start(self, command, env, cwd):
        process = _forks.Process(target=_main_in_fork, args=(command, env, cwd or os.getcwd(), self._log.name))
        process.start()
        return process

    def _exit_code(self):
        return self.process.exitcode


def _finish(command, **options):
    with ForkedJob(command, **options) as job:
        return job.finish()


def solo(*overrides, module="trainer", env=None, cwd=None):
    twins = {"WITH_TWINS": 1} if module == "twins" and not on_gpu else {}
    return _finish([*GPU_OVERRIDES * on_gpu, *overrides], env={**twins, **(env or {})}, cwd=cwd)


def torchrun(ranks, *overrides, env=None, cwd=None, **how):
    return _finish(torchrun_command(ranks, *overrides, **how), env=env, cwd=cwd)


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
    import torch

    return torch.load(Path(folder, "checkpoints", name), weights_only=True)


def assert_same_weights(first, second, tolerance=0.0, part="model"):
    import torch

    torch.testing.assert_close(checkpoint(first)[part], checkpoint(second)[part], rtol=0, atol=tolerance)


def assert_same_state(first, second):
    for part in ("model", "optimizer", "averaged", "loss_scale", "carried"):
        if checkpoint(first)[part] is not None:
            assert_same_weights(first, second, part=part)
    assert checkpoint(first)["step"] == checkpoint(second)["step"] and summary(first)["val"] == summary(second)["val"]


def line_of(mark, module="planted"):
    """The place of the one line that ends in this comment."""
    source = TESTS / f"{module}.py"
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
