"""Hydra's grammar, recipes, and the one short message for each mistake."""

import codecs
import sys
from pathlib import Path

import pytest
import yaml
from harness import CUSTOM, ROOT, contents, run, solo, summary, torchrun

from trainer.config.jobs import local_jobs
from trainer.config.overrides import parse
from trainer.config.schema import GROUPS
from trainer.config.start import FolderMemory
from trainer.launcher import Launch

OPTIONS = [f"{path.parent.name}={path.stem}" for path in sorted(ROOT.glob("configs/*/*.yaml"))]


def job_of(*overrides):
    return local_jobs(parse(list(overrides)), None)[0]


@pytest.mark.parametrize("option", [option for option in OPTIONS if "custom" not in option])
def test_every_option_composes(option):
    group, name = option.split("=")
    assert job_of(option, "++data.root=x", "++model.name=x").config.choices[group] == name


@pytest.mark.parametrize(
    "swap", ["model=linear", "data=linear", "task=regression", "optimizer=adamw", "schedule=cosine"]
)
def test_a_swapped_group_keeps_nothing_of_the_recipe(swap):
    group, name = swap.split("=")
    tree = job_of("experiment=ptb_medium", swap, *(["data.root=x"] * (group != "data"))).tree
    option = (ROOT / "configs" / group / f"{name}.yaml").read_text()
    assert tree[group] == yaml.safe_load(option.replace("default(0.001)", "0.001"))
    assert tree["train"]["epochs"] == 39


def test_naming_the_recipes_own_option_keeps_its_values():
    assert job_of("optimizer=adamw").config.optimizer.lr == 0.01


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode(),
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.removeprefix("# @package _global_\n").encode(),
    ],
)
def test_a_users_experiment(encode):
    Path("mine/experiment").mkdir(parents=True)
    text = "# @package _global_\ndefaults:\n  - override /optimizer: adamw\noptimizer:\n  lr: 3e-4\n"
    Path("mine/experiment/a.yaml").write_bytes(encode(text))
    optimizer = job_of("--config-dir", "mine", "experiment=a").config.optimizer
    assert (optimizer.name, optimizer.lr) == ("adamw", 3e-4)


@pytest.mark.parametrize("text", ["Föto 1/a=b", "007", "a,b [c]", "it's"])
def test_paths_are_taken_as_typed(text):
    assert job_of("command=predict", f"output={text}").config.output == text


def test_help_and_cfg_need_no_torch_and_write_nothing():
    command = [sys.executable, "-X", "importtime", "-m", "trainer"]
    helped, shown = (
        run([*command, "--help"]).ok().output,
        run([*command, "seed=4", "--cfg", "job"]).ok().output,
    )
    assert all(f"\n{group}: " in helped for group in (*GROUPS, "experiment")) and "micro_batch_size" in helped
    assert "\nseed: 4\n" in shown and " torch\n" not in helped + shown
    assert not list(Path().iterdir())


def test_help_gives_argparse_only_text_as_python_3_14_requires():
    strict = (
        "import argparse, runpy; add = argparse._ActionsContainer._add_action\n"
        "argparse._ActionsContainer._add_action = lambda self, a: ('%' in (a.help or ''), add(self, a))[1]\n"
        "runpy.run_module('trainer', run_name='__main__')"
    )
    assert "== Examples ==" in run([sys.executable, "-c", strict, "--help"]).ok().output


def test_a_requeued_slurm_job_finds_its_folder_and_a_new_one_does_not(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "12")
    FolderMemory(Launch()).keep("runs/first", is_new=True)
    assert FolderMemory(Launch()).recall() is None
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert FolderMemory(Launch()).recall() == "runs/first"


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["train.batchsize=3"], ["train.batchsize", "train.batch_size?"]),
        (["+train.batchsize=3"], ["train.batchsize", "train.batch_size?"]),
        (["experiment=mnsit"], ["mnsit", "mnist?"]),
        (["optimizer=adam"], ["adamw?"]),
        (["command=trian"], ["train?"]),
        (["train.batch_size=0"], ["train.batch_size", "greater than 0"]),
        (["train.epochs=many"], ["train.epochs", "many"]),
        (["train.epochs=null"], ["train.epochs"]),
        (["optimizer.lr=nan"], ["optimizer.lr"]),
        (["optimizer.lr=0,1"], ["--multirun"]),
        (["optimizer.freeze=fc1"], ["optimizer.freeze", "list"]),
        (["optimizer.freeze=[nothing*]"], ["nothing*", "conv1.weight"]),
        (["optimizer.groups=[{lr:1}]"], ["match"]),
        (["+optimizer.momentum=0.9"], ["optimizer.momentum", "adamw"]),
        (["train=3"], ["train", "section"]),
        (["seed=${nowhere}"], ["seed", "nowhere"]),
        (["seed=[1"], ["seed=[1"]),
        (["--lr", "3"], ["--lr"]),
        (["data.workers=-1"], ["data.workers"]),
        (["train.graph=maybe"], ["train.graph", "auto, true or false"]),
        (["train.monitor=edit_distance"], ["train.monitor_mode"]),
        (["run.dir=s3://bucket/a"], ["run.dir", "URL"]),
        (["data=text", "data.root=s4://bucket/a"], ["data.root", "not a URL that fsspec knows"]),
        (["input=new", "output=labels.csv"], ["command=predict"]),
        (["devices=[0,0]"], ["twice"]),
        (["devices=[64]"], ["GPU 64"]),
        (["hydra/launcher=joblib", "--multirun"], ["launcher", "torchrun"]),
        (["model=custom"], ["model._target_"]),
        (["model=custom", "model._target_=nowhere.Net"], ["nowhere.Net", "PYTHONPATH"]),
        (["model=custom", "model._target_=planted.Nett"], ["planted.Nett"]),
        (["model=custom", "model._target_=planted.Faulty"], ["+model.fault"]),
        (["model=custom", "model._target_=planted.Points"], ["nn.Module"]),
        (["model.dropout=2"], ["model.dropout"]),
        ([*CUSTOM, "+model.widht=3"], ["model.widht", "width?"]),
        ([*CUSTOM, "data.train._target_=planted.Endless"], ["data.train", "no samples"]),
        ([*CUSTOM, "+data.train.size=0"], ["data.train", "empty"]),
        ([*CUSTOM, "distributed.sync_batchnorm=maybe"], ["auto, true or false"]),
        (["weights=none.pt"], ["none.pt"]),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(overrides, words):
    solo(*overrides).refused(*words)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["+data.train.label=3"], ["label 3", "3 classes"]),
        (["+data.val.label=-1"], ["label -1"]),
        (["data.train._target_=planted.tensors", "+data.train.label=4"], ["label 4"]),
        (["+model.spare=true"], ["spare.weight", "distributed.find_unused_parameters=true"]),
        (["train.monitor=acuracy", "train.monitor_mode=max"], ["val/accuracy?"]),
        (["task=regression"], ["shape"]),
    ],
)
def test_a_mistake_that_shows_in_training(overrides, words):
    solo(*CUSTOM, *overrides, "run.dir=a").refused(*words)
    assert summary("a")["status"] == "failed"


@pytest.mark.parametrize(("overrides", "word"), [(["sede=1"], "seed?"), ([*CUSTOM, "+data.train.label=9"], "label 9")])
def test_under_torchrun_a_mistake_is_printed_once(overrides, word):
    result = torchrun(2, *overrides)
    assert result.code != 0 and result.output.count(word) == 1
    assert "/trainer/" not in result.output and "verdict" not in result.output


def test_folders_that_cannot_hold_a_run():
    Path("photos").mkdir()
    Path("photos/config.yaml").write_text("theirs: 1")
    before = contents("photos")
    solo("run.dir=photos").refused("photos", "something other than a run")
    solo("run.dir=photos/config.yaml/a").refused("cannot write")
    solo("run.dir=/proc/a").refused("cannot write", "/proc/a")
    assert contents("photos") == before and len(list(Path("photos").iterdir())) == 1
