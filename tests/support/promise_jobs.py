"""Runs the jobs of test_promises.py, all of them in one launch for each device and number of ranks.

Each row has a folder in each launch's folder, with its data and a folder for each stage that it has passed.
"""

import contextlib
import gc
import io
import json
import os
import shutil
import signal
import sys
import tarfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import chat_models
import harness
import hub_models
import inprocess
import pytest
import torch
from filelock import FileLock
from plain_pytorch import BATCH, EPOCHS, SIZE, STEPS_PER_EPOCH, TEXT_EPOCHS, VAL_SIZE, Plain
from planted import Net, Points, rank

import trainer

# Every call costs up to a second, so each promise is checked on one number of ranks. The second promise links the two.
STAGES = {1: ("unbroken", "evaluated"), 3: ("unbroken", "continued"), 4: ("unbroken", "continued")}
STAGE_SECONDS, RELAUNCH_SECONDS = 90, 900

SHARDS = "data=shards data.train=train-*.tar data.val=val-*.tar data.transform._target_=plain_pytorch.noting_transform"
SHARDS += " data.target=cls data.interleave=2 data.workers=0"
BERT = "model=transformers model.name=bert data=table data.train=train.csv data.val=val.csv"
BERT += " data.input=text data.target=label data.workers=0 optimizer.lr=0.02"

MIRROR = "run.mirror=file://./mirror"  # A job with it loses its folder at the stop.
TORCH_SCHEDULE = "schedule=custom schedule._target_=torch.optim.lr_scheduler."

_FILES = "model=transformers model.name=base data.train=train.jsonl data.val=val.jsonl predict.tokens=3"
_FILES += f" train.epochs={TEXT_EPOCHS}"
CHATS = f"{_FILES} data=chats optimizer.lr=0.01"
TEXTS = f"{_FILES} data.input=x data.target=y optimizer.lr=0.01"

_EVERY_JOB = f"train.batch_size={BATCH} train.epochs={EPOCHS} distributed.probe_timeout=0"
# A job gets these settings for each group whose option its row does not choose.
_USUAL = {
    "model": "model=custom model._target_=planted.Net",
    "data": "data=custom data.train._target_=planted.Points "
    f"data.val._target_=planted.Points +data.val.size={VAL_SIZE} +data.val.seed=1",
    "optimizer": "optimizer=sgd optimizer.lr=0.1 optimizer.momentum=0.9",
    "schedule": "schedule=constant",
}


@dataclass
class Row:
    """One row of the table."""

    settings: str  # These are overrides, with blanks between them.
    plain: Plain | None = None
    files: Callable | None = None  # It writes the job's data into the current folder.
    fit: dict | None = None  # With these further arguments, the job is a call of `trainer.fit` and not a command.
    needs_gpu: bool = False
    ranks: int = 3  # The job runs on one rank, and on this many.
    same_bytes_on_any_ranks: bool = False
    # A row that cannot keep the first or the second promise says why.
    no_plain_loop: str | None = None
    depends_on_ranks: str | None = None

    def train(self, *more):
        own = self.settings.split()
        chosen = {word.partition("=")[0] for word in own} | ({"model", "data"} if self.fit is not None else set())
        usual = [word for group, words in _USUAL.items() if group not in chosen for word in words.split()]
        overrides = [*_EVERY_JOB.split(), *usual, *own, *more, "run.dir=run"]
        if self.fit is None:
            inprocess.command(overrides)
        else:
            trainer.fit(Net(), Points(SIZE), Points(VAL_SIZE, 1), overrides=overrides, **self.fit)

    def evaluate(self, *more):
        """Score the unbroken run's last weights, and their average if it keeps one. The keys are the log's tags."""
        dataset, scores = None if self.fit is None else Points(VAL_SIZE, 1), {}
        for weights, prefix in (("last", "val"), ("averaged", "val_averaged")):
            if weights == "last" or harness.checkpoint("unbroken")["averaged"]:
                found = trainer.evaluate("unbroken", dataset, weights=weights, overrides=more)["val"]
                for name, value in found.items():  # It is a metric, or a named set with its metrics.
                    own = (
                        {f"{name}/{key}": each for key, each in value.items()}
                        if isinstance(value, dict)
                        else {name: value}
                    )
                    scores.update({f"{prefix}/{key}": each for key, each in own.items()})
        return scores


def write_shards():
    for split, points in (("train", Points(SIZE)), ("val", Points(VAL_SIZE, 1))):
        for number, (inputs, label) in enumerate(points):
            with tarfile.open(f"{split}-{number // 30}.tar", "a") as shard:
                for extension, content in (("bin", inputs.numpy().tobytes()), ("cls", str(label).encode())):
                    member = tarfile.TarInfo(f"{split}-{number}.{extension}")
                    member.size = len(content)
                    shard.addfile(member, io.BytesIO(content))


def write_table():
    hub_models.bert(labels=sorted(hub_models.TOPICS))
    hub_models.write_csv("train.csv", hub_models.rows(SIZE))
    hub_models.write_csv("val.csv", hub_models.rows(VAL_SIZE, seed=1))


def write_data_set():
    import datasets

    chat_models.saved()
    splits = {"train": chat_models.chats(SIZE), "validation": chat_models.chats(VAL_SIZE, 1)}
    parts = {name: datasets.Dataset.from_dict({"messages": chats}) for name, chats in splits.items()}
    datasets.DatasetDict(parts).save_to_disk("chats")


def writer(model, rows):
    """Return a function that writes the model to `base`, and its training and validation rows."""

    def write():
        model()
        for name, size, seed in (("train", SIZE, 0), ("val", VAL_SIZE, 1)):
            chat_models.write(f"{name}.jsonl", rows(size, seed))

    return write


class Launches:
    """The first test that needs a launch starts it, and the others read what it has left."""

    def __init__(self, root, jobs, verified):
        self._root, self._jobs, self._verified = root, jobs, verified

    def folder(self, row, ranks, stage):
        folder = self._launched(ranks) / row / stage
        if not folder.exists():
            error = folder.with_name("error.txt")
            pytest.fail(error.read_text() if error.exists() else self.trouble(ranks), pytrace=False)
        return folder

    def printed(self, row, ranks, stage):
        return self.folder(row, ranks, stage).with_suffix(".txt").read_text()

    def trouble(self, ranks):
        """Return what went wrong with the launch as a whole, or an empty text."""
        return (self._launched(ranks) / "trouble.txt").read_text()

    def _launched(self, ranks):
        folder = self._root / f"ranks-{ranks}"
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            if not (trouble := folder / "trouble.txt").exists():
                trouble.write_text("The launch was cut short. The first test that needed it shows why.")
                trouble.write_text(self._launch_all(folder, ranks))
        return folder

    def _launch_all(self, folder, ranks):
        """A row that raises, crashes or hangs ends its launch, and the rows after it get a new one."""
        rows = [row for row, job in self._jobs.items() if ranks in (1, job.ranks)]
        verified = self._verified if ranks > 1 else ()
        stages = {row: [*STAGES[ranks], *["verified"] * (row in verified)] for row in rows}
        for row in rows:
            (folder / row).mkdir()
            with pytest.MonkeyPatch.context() as patch:
                patch.chdir(folder / row)
                if self._jobs[row].files:
                    self._jobs[row].files()
        deadline = time.monotonic() + RELAUNCH_SECONDS
        try:
            while rows:
                assert time.monotonic() < deadline, f"so many rows failed that no time was left for {rows}"
                rows = _launch(folder, ranks, {row: stages[row] for row in rows})
        except AssertionError as error:
            return str(error)
        return ""


def _launch(folder, ranks, rows):
    """`rows` has each row's stages. Return the rows that are left after one that failed."""
    (folder / "started").unlink(missing_ok=True)
    command = harness.torchrun_command(ranks, json.dumps(rows), module="promise_jobs")
    with harness.ForkedJob(command, env={"HF_HUB_OFFLINE": 1}, cwd=folder) as launch:
        launch.wait_for((folder / "started").exists)
        for place, row in enumerate(rows):
            try:
                for stage in rows[row]:
                    launch.wait_for((folder / row / stage).exists, STAGE_SECONDS)
            except AssertionError:
                printed = "".join(path.read_text() for path in (folder / row).glob(f"{stage}.txt"))
                message = f"{row} did not pass the stage '{stage}' on {ranks} ranks:\n{printed}{launch.output}"
                (folder / row / "error.txt").write_text(message)
                return list(rows)[place + 1 :]
        result = launch.finish().ok()
    assert harness.gpus != "simulated" or len(result.contexts) == ranks, "not every rank used a GPU"
    return []


class CollectiveTask:
    """Each of its calls waits for the same call on all other ranks."""

    equal_passes = True

    def __call__(self, model, batch, state):
        torch.distributed.all_reduce(batch[0].new_ones(()))
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1])


class Stopper:
    """This hook sends a job scheduler's signal in the second epoch. The run stops a step or two later."""

    def after_step(self, run):
        if run.step == STEPS_PER_EPOCH + 2:
            signal.raise_signal(signal.SIGUSR1)


def _run_stage(job, stage, overrides):
    """Each run is made in the same folder and then moved, so that even the checkpoints' configs must be equal."""
    if stage == "evaluated":
        scores = job.evaluate(*overrides)
        Path("run").mkdir()
        torch.save(scores, "run/scores.pt")
    elif stage == "verified":
        job.train(*overrides, "command=verify", "verify.steps=1", "output=run/verify.json")
    elif stage == "continued":
        job.train(*overrides, "+hooks.stop._target_=promise_jobs.Stopper")
        if rank() == 0:
            step = harness.checkpoint("run")["step"]
            assert step % STEPS_PER_EPOCH, f"the run stopped at step {step}, which is not in mid-epoch"
        if MIRROR in job.settings:
            _move_away("run", "lost")
        job.train(*overrides, "~hooks.stop")
        assert rank() or f"continuing from step {step}" in Path(f"{stage}.txt").read_text()
    else:
        job.train(*overrides)


def _move_away(folder, place):
    if rank() == 0:
        os.rename(folder, place)
    while not Path(place).exists():
        time.sleep(0.005)


def _be_a_rank(overrides, rows):
    from test_promises import TABLE  # That module imports this one.

    root = Path.cwd()
    Path("started").touch()
    for row, stages in rows.items():
        os.chdir(root / row)
        for stage in stages:
            gc.freeze()  # A job on a GPU starts with a collection, which would go through all that is imported.
            with (
                open(os.devnull if rank() else f"{stage}.txt", "w", buffering=1) as printed,
                contextlib.redirect_stdout(printed),
                contextlib.redirect_stderr(printed),
                inprocess.unwatched(),  # the launch has deadlines of its own
            ):
                _run_stage(TABLE[row], stage, overrides)
            if rank() == 0:
                shutil.rmtree("mirror", ignore_errors=True)
            _move_away("run", stage)  # The next stage must not find this one's run.


if __name__ == "__main__":
    _be_a_rank(sys.argv[1:-1], json.loads(sys.argv[-1]))
