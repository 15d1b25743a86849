"""The Python API, and hooks."""

import sys
from pathlib import Path

import planted
import pytest
from harness import CUSTOM, assert_same_state, failure, line_of, metrics, run, solo, summary, torchrun

import trainer
from trainer.errors import UserError

HOOK = "+hooks.count._target_=scripted.Counting"


def test_fit_gives_the_commands_bytes_and_leaves_the_process_as_it_was():
    solo(*CUSTOM, "run.dir=command").ok()
    run([sys.executable, "-m", "scripted", "like_the_command"]).ok()
    assert_same_state("command", "python")
    assert "train.epochs" in Path("mistake").read_text()


CELLS = [
    "import planted, trainer\nclass InCell(planted.Net): pass\nmodel = InCell()",
    "trainer.fit(model, planted.Points(), overrides=['optimizer.lr=fast'])",
    "words = ['optimizer=sgd', 'schedule=constant', 'train.batch_size=16', 'train.epochs=2', 'run.dir=notebook']\n"
    "run = trainer.fit(model, planted.Points(), planted.Points(101, 1), overrides=words, ranks=2)",
    "assert run.summary['world_size'] == 2 and model.out.bias.equal(trainer.load_model(run.dir, 'last').out.bias)",
]
NOTEBOOK = f"""
from jupyter_client.manager import start_new_kernel
manager, client = start_new_kernel()
for cell in {CELLS!r}:
    print("cell:", client.execute_interactive(cell, timeout=120)["content"].get("ename"))
manager.shutdown_kernel()
"""


def test_a_notebook_survives_a_mistake_and_starts_ranks_with_a_class_from_a_cell():
    output = run([sys.executable, "-c", NOTEBOOK]).ok().output
    endings = [line.split("cell: ")[1] for line in output.splitlines() if "cell: " in line]
    assert endings == ["None", "UserError", "None", "None"] and "finished at step 10" in output, output
    torchrun(2, *CUSTOM, "run.dir=command").ok()
    assert_same_state("command", "notebook")


def test_a_hook_logs_keeps_its_state_and_stops_all_ranks():
    solo(*CUSTOM, HOOK, "+hooks.count.stop_after=6", "train.max_steps=3", "run.dir=a").ok()
    torchrun(2, "run.dir=a", "train.max_steps=null").ok()
    last = metrics("a")[-1]
    assert summary("a")["status"] == "finished" and 6 <= last["step"] < 10
    assert (last["hook/steps"], last["hook/loss"]) == (last["step"], last["val/loss"])
    events = b"".join(path.read_bytes() for path in Path("a/tensorboard").glob("events*"))
    assert b"hook/weights" in events and b"at 3" in events


@pytest.mark.parametrize(("fault", "kind"), [("raise", "exception"), ("hang", "hang")])
def test_a_hook_that_fails_gets_a_verdict_with_its_line(fault, kind):
    limits = ("watch.timeout=4", "watch.warn_after=2")
    result = torchrun(2, *CUSTOM, HOOK, f"+hooks.count.fault={fault}", *limits, "run.dir=a")
    verdict = failure("a")
    assert result.code and (verdict["kind"], verdict["rank"], verdict["phase"]) == (kind, 1, "hook")
    assert line_of(f"hook {fault}s", "scripted") in result.output


@pytest.mark.parametrize("hooks", [{"name": object()}, object()])
def test_hooks_that_are_no_list_are_refused(hooks):
    with pytest.raises(UserError, match="must be a list"):
        trainer.fit(planted.Net(), planted.Points(), hooks=hooks)


LATE_RANKS = """
import pathlib, time, types, planted, trainer
from trainer.errors import UserError

def after_step(run):
    time.sleep(60 * (run.rank == 1))
    try:
        raise UserError(f"the mistake of rank {run.rank}")
    finally:
        time.sleep(3 * (run.rank == 2))

try:
    trainer.fit(planted.Net(), planted.Points(), hooks=[types.SimpleNamespace(after_step=after_step)])
except UserError as error:
    pathlib.Path(f"{planted.rank()}.txt").write_text(str(error))
"""


def test_a_mistake_is_raised_as_one_on_a_rank_that_is_late_or_still_cleaning_up():
    Path("late.py").write_text(LATE_RANKS)
    torchrun(3, module="late").ok()
    assert [Path(f"{rank}.txt").read_text()[-6:] for rank in range(3)] == ["rank 0", "rank 0", "rank 2"]


def test_a_mistake_that_only_the_ranks_can_find_reaches_the_caller_as_one():
    words = ["devices=cpu", "distributed.probe_timeout=0", "optimizer.freeze=[hiden.*]", "run.dir=a"]
    with pytest.raises(UserError, match="hiden"):
        trainer.fit(planted.Net(), planted.Points(), overrides=words, ranks=2)
