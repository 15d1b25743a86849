"""A made-up secret, given in each way that a user might, is in no file of the run."""

import os
import sys
from pathlib import Path

import planted
import pytest
import torch
from harness import CUSTOM, contents, solo
from inprocess import here
from small_fits import fit, net

import trainer
from trainer.errors import UserError
from trainer.secrecy import is_secret, masked

SECRET = "made-up-5f1c9e77b2"
received = []


def points(**given):
    received.append(given)
    return planted.Points()


def holders(folder="a"):
    return [str(path) for path, content in contents(folder).items() if SECRET.encode() in content + bytes(path)]


JOB = (*CUSTOM, "data.train._target_=test_secrets.points", "train.max_steps=1", "run.dir=a")
WAYS = {
    "a variable": ("token=${oc.env:STORE}", {"token": SECRET}),
    "a variable under a harmless name": ("user=${oc.env:STORE}", {"user": SECRET}),
    "a decoded variable": ("user=${oc.decode:${oc.env:STORE}}", {"user": SECRET}),
    "a variable within a text": ("user='id ${oc.env:STORE}'", {"user": f"id {SECRET}"}),
    "typed": (f"token={SECRET}", {"token": SECRET}),
    "typed in a dict": (f"options={{apiKey:{SECRET}}}", {"options": {"apiKey": SECRET}}),
    "a user and a password": (f"auth=[me,{SECRET}]", {"auth": ["me", SECRET]}),
    "a header": (f"headers=['Bearer {SECRET}']", {"headers": [f"Bearer {SECRET}"]}),
    "a password in a URL": (f"url='s3://me:{SECRET}@localhost/a'", {"url": f"s3://me:{SECRET}@localhost/a"}),
    "a token as a URL's user": (f"url='https://{SECRET}@localhost/a'", {"url": f"https://{SECRET}@localhost/a"}),
    "a signed URL": (f"url='http://localhost/a?b=1&sig={SECRET}'", {"url": f"http://localhost/a?b=1&sig={SECRET}"}),
    "a connection string": (f"db='host=a password={SECRET}'", {"db": f"host=a password={SECRET}"}),
}


@pytest.mark.parametrize("way", WAYS)
def test_an_argument_reaches_its_target_and_no_file(way, monkeypatch):
    monkeypatch.setenv("STORE", SECRET)
    typed, expected = WAYS[way]
    here(*JOB, f"+data.train.{typed}")
    here(*JOB, f"+data.train.{typed}", "train.max_steps=2")
    assert received[-1] == received[-2] == expected
    assert holders() == []


def test_a_variable_that_the_shell_expanded_is_stored_by_its_name(monkeypatch):
    monkeypatch.setenv("STORE_TOKEN", SECRET)
    here(*JOB, f"+data.train.user={SECRET}")
    here("run.dir=a", "train.max_steps=2")
    assert received[-1] == {"user": SECRET} and holders() == []


def test_a_secret_of_a_recipe_is_asked_for_again(monkeypatch):
    Path("mine/experiment").mkdir(parents=True)
    recipe = f"defaults:\n  - override /data: custom\ndata:\n  train:\n    password: {SECRET}\n"
    Path("mine/experiment/own.yaml").write_text(recipe)
    here("--config-dir", "mine", "experiment=own", *JOB)
    with pytest.raises(UserError, match=r"data\.train\.password holds a secret.*TRAINER_SECRET_DATA_TRAIN_PASSWORD"):
        here("run.dir=a", "train.max_steps=2")
    monkeypatch.setenv("TRAINER_SECRET_DATA_TRAIN_PASSWORD", SECRET)
    here("run.dir=a", "train.max_steps=2")
    assert received[-1] == {"password": SECRET} and holders() == []


NOTEBOOK = f"""
import torch
from os import environ
API_KEY, FROM_THE_SHELL = "{SECRET}", environ.get("STORE_TOKEN")
def loss(model, batch):
    return torch.nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1])
def a_global(model, batch, state):
    return API_KEY and loss(model, batch)
def a_variable(model, batch, state):
    return FROM_THE_SHELL and loss(model, batch)
def the_environment(model, batch, state):
    return environ and loss(model, batch)
def a_default(model, batch, state, token="{SECRET}"):
    return loss(model, batch)
def a_pair(model, batch, state, auth=("me", "{SECRET}")):
    return loss(model, batch)
def closing_over(password):
    return lambda model, batch, state: password and loss(model, batch)
a_closure = closing_over(API_KEY)
class Task:
    def __call__(self, model, batch, state):
        return loss(model, batch)
an_attribute = Task()
an_attribute.url = "https://me:" + API_KEY + "@localhost"
"""


@pytest.mark.parametrize(
    "way", ["a_global", "a_variable", "the_environment", "a_default", "a_pair", "a_closure", "an_attribute"]
)
def test_the_pickle_of_a_task_holds_no_secret(way, monkeypatch):
    is_in_environment = way in ("a_variable", "the_environment")
    if is_in_environment:
        monkeypatch.setenv("STORE_TOKEN", SECRET)
    cell = {"__name__": "__main__"}
    exec(NOTEBOOK, cell)
    val = [(torch.ones(4), 1)]
    run = fit(net(), task=cell[way], val=val)
    assert Path("a/task.pickle").exists() and holders() == []
    if not is_in_environment:
        with pytest.raises(UserError, match=r"secret.*TRAINER_SECRET_"):
            trainer.evaluate("a", val)
    again = trainer.evaluate("a", val, weights="last", task=None if is_in_environment else cell[way])
    assert again["val"] == run.summary["val"]


def failing(model, batch, state):
    raise OSError(f"no answer from https://me:{SECRET}@localhost with {os.environ['STORE_TOKEN']}")


def test_an_error_and_a_sweep_leave_no_secret_in_a_verdict_a_log_or_a_folders_name():
    urls = f"+data.train.url='s3://me:{SECRET}@localhost/a','s3://me:{SECRET}@localhost/b'"
    job = ["--multirun", *JOB, urls, "task=custom", "task._target_=test_secrets.failing"]
    result = solo(*job, env={"STORE_TOKEN": f"other-{SECRET}"})
    assert result.code == 1 and "no answer from https://me:***@localhost with ***" in result.output
    assert list(Path("a").rglob("failure.json")) and holders() == [] and SECRET not in result.output


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("pad_token", "endoftext"), ("eos_token", "end-of-text"), ("token", "word"), ("token", "<|im_end|>")],
        *[("input_key", "pixel_values"), ("max_tokens", "123456789"), ("credentials", sys.executable)],
        *[("TOKENIZERS_PARALLELISM", "disabled"), ("PWD", "somewhere"), ("url", "ssh://git@localhost/a?keyword=1")],
    ],
)
def test_a_setting_is_not_taken_for_a_secret(name, value):
    assert not is_secret(name, value) and masked(value) == value
