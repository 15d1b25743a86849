"""Nothing that was written is lost, and a job's end is its own."""

import json
import os
import shutil
import sys
from pathlib import Path

import generated
import pytest
import torch
from harness import CUSTOM, board_steps, checkpoint, contents, failure, metrics, run, solo, summary

from trainer.errors import UserError
from trainer.launcher import Launch
from trainer.report.metrics_file import MetricsFile
from trainer.report.recorder import Recorder, RunDescription
from trainer.storage.run_folder import RunFolder


def test_what_could_not_be_written_for_a_while_is_written_afterwards(monkeypatch):
    folder, recorder, room = RunFolder("."), Recorder(), [10**9]

    def write_while_there_is_room(descriptor, data, offset, write=os.pwrite):
        if not room[0]:
            raise OSError(28, "No space left on device")
        count = write(descriptor, data[: room[0]], offset)
        room[0] -= count
        return count

    monkeypatch.setattr(os, "pwrite", write_while_there_is_room)
    recorder.open(folder, RunDescription("", {}, {}, 0, 9, 9, False))
    for step in range(1, 10):
        room[0] = {3: 7, 7: 10**9}.get(step, room[0])
        recorder.scalars(step, {"a": step})
        recorder.scalars(step, {"b": -step})
        assert step != 6 or not room[0], "the disk never filled"
    recorder.close()
    assert metrics(".") == [{"step": step, "a": step, "b": -step} for step in range(1, 10)]
    assert board_steps(".", "b") == list(range(1, 10))


def test_a_torn_line_costs_only_itself():
    Path("metrics.jsonl").write_text('{"step": 1}\n{"step": 2, "tra{"step": 3}\n\0\0\n{"step": 4}\n{"step": 5}\n')
    MetricsFile(Path("metrics.jsonl"), 4).file.close()
    assert metrics(".") == [{"step": 1}, {"step": 3}, {"step": 4}]


def test_the_newest_checkpoint_is_used_whatever_its_name_and_a_run_without_any_is_kept():
    solo(*CUSTOM, "run.dir=a").ok()
    Path("a/checkpoints/step-10.pt").unlink()
    assert "continuing from step 10" in solo("run.dir=a", "train.epochs=3").ok().output
    assert checkpoint("a", "step-5.pt")["step"] == 5
    shutil.rmtree("a/checkpoints")
    before = contents("a")
    solo("run.dir=a").refused("step 15", "checkpoints are gone")
    assert contents("a") == before
    Path("a/checkpoints").mkdir()
    Path("a/summary.json").write_text('{"status": "failed"}')
    assert "starts over" in solo("run.dir=a").ok().output
    assert Path("a/logs/metrics-1.jsonl").read_bytes() == before[Path("a/metrics.jsonl")]


LOCKING = """
import threading, time, planted, torch
lock = threading.Lock()

def save_under_the_lock(content, file, save=torch.save):
    with lock:
        time.sleep(1)
        save(content, file)

class Points(planted.Points):
    def __getitem__(self, index):
        with lock:
            return super().__getitem__(index)

torch.save = save_under_the_lock
"""


def test_workers_are_never_forked_while_the_writer_holds_a_lock():
    Path("locking.py").write_text(LOCKING)
    settings = ("data.val._target_=locking.Points", "data.workers=1", "watch.timeout=4", "train.epochs=1")
    solo(*CUSTOM, *settings, "run.dir=a").ok()
    # Stopped while scoring, a run saves before it reads anything.
    content = checkpoint("a")
    content["progress"]["scored_step"] = 0
    for path in Path("a/checkpoints").iterdir():
        torch.save(content, path)
    solo("run.dir=a").ok()
    assert checkpoint("a")["progress"]["scored_step"] == 5


def test_a_worker_that_never_started_is_called_that():
    Path("stuck.py").write_text(
        "import os, time, planted\nPoints = planted.Points\nos.register_at_fork(after_in_child=lambda: time.sleep(99))"
    )
    assert solo(*CUSTOM, "data.train._target_=stuck.Points", "data.workers=1", "watch.timeout=2", "run.dir=a").code
    assert "never started" in failure("a")["message"] and failure("a")["innermost"] is None


def test_a_sweep_lets_go_of_a_finished_job():
    Path("checking.py").write_text(
        "import planted, psutil\ndef net():\n"
        "    paths = [file.path for file in psutil.Process().open_files()]\n"
        "    print('locks:', sum(path.endswith('/.lock') for path in paths))\n"
        "    return planted.Net()"
    )
    output = solo(*CUSTOM, "model._target_=checking.net", "--multirun", "seed=1,2", "run.dir=s").ok().output
    assert output.count("locks: 1") == 2


def test_a_stored_output_key_does_not_reach_later_commands():
    solo(*CUSTOM, "run.dir=a").ok()
    Path("a/config.yaml").write_text(Path("a/config.yaml").read_text().replace("output: null", "output: labels.csv"))
    solo("run.dir=a", "command=evaluate").ok()
    assert json.loads(Path("a/evaluation.json").read_text())["val"]["count"] == 101


def test_a_leftover_thread_does_not_fail_a_finished_run():
    Path("leaving.py").write_text(
        "import threading, time, planted\nNet = planted.Net\nthreading.Thread(target=time.sleep, args=[999]).start()"
    )
    result = solo(*CUSTOM, "model._target_=leaving.Net", "watch.timeout=3", "run.dir=a").ok()
    assert summary("a")["status"] == "finished" and "does not wait any longer" in result.output


def test_names_in_any_encoding():
    generated.photos("photos", colours={os.fsdecode(b"caf\xe9"): (9, 9, 9), "tea": (99, 9, 9)})
    solo(
        "data=image_folder", "data.root=photos", "data.size=16", "data.workers=0", "train.max_steps=1", "run.dir=a"
    ).ok()
    solo("run.dir=a", "command=evaluate").ok()
    assert "caf" in Path("a/evaluation-report/val-classes.csv").read_text()
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/a.yaml").write_text("weights: café.pt", encoding="utf-8")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
    command = [sys.executable, "-m", "trainer", "--config-dir=mine", "experiment=a", "output=é", "--cfg", "job"]
    assert "weights: caf" in run(command, env=ascii_only).ok().output


def test_copies_that_would_each_train_alone_are_refused(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "2")
    Launch().refuse_other_launchers()  # a batch script's own process is alone
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    Launch(distributed=True).refuse_other_launchers()
    with pytest.raises(UserError, match="torchrun --nproc_per_node=2"):
        Launch().refuse_other_launchers()
    solo().refused("srun started 2 copies")
