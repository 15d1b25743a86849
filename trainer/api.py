"""The public functions. Mistakes raise `trainer.errors.UserError`, and a job that fails raises its own exception."""

import importlib
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from trainer import kubernetes
from trainer.assembly.for_inference import load_trained, read_run_weights
from trainer.assembly.task import BoundTask
from trainer.assembly.task_state import state_of
from trainer.checkpoint.weights import load_weights, read_weights
from trainer.cli.predict import predictions
from trainer.config.jobs import local_jobs, named_folder
from trainer.config.overrides import parse
from trainer.config.start import names_mirror, new_folder
from trainer.errors import UserError, some
from trainer.given import Given, are_named
from trainer.inference import evaluate as evaluation
from trainer.launcher import Launch
from trainer.protocols import Phase
from trainer.runtime.in_process import session_in_process
from trainer.runtime.process_state import borrowed_model, borrowed_process, unchanged
from trainer.runtime.spawn import launch
from trainer.storage.files import read_json
from trainer.storage.run_folder import RunFolder
from trainer.training.trainer import train

Location = str | os.PathLike[str]
_REPORTING = ("verify", "find_lr", "inspect")


@dataclass(frozen=True)
class Run:
    """A run that `fit` has trained: its folder, and how it stands."""

    dir: Path
    summary: dict[str, Any]  # as in summary.json, or the results of command=verify, find_lr or inspect


def fit(
    model: nn.Module,
    train_set: Any,
    val_set: Any = None,
    test_set: Any = None,
    *,
    task: Callable[..., Any] | Sequence[Phase] | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
    metrics: Mapping[str, Any] | None = None,
    hooks: Sequence[Any] = (),
    rewards: Sequence[Callable[..., Any] | Location] | None = None,
    overrides: Sequence[str] = (),
    ranks: int = 1,
) -> Run:
    """Train `model` in place, or continue the run in `run.dir`. Ctrl-C saves and returns.

    Under torchrun the caller is one rank of N. Otherwise `ranks` processes start, and get the objects by pickle.
    """
    if not isinstance(model, nn.Module):
        raise UserError(f"the model is a {type(model).__name__}, not an nn.Module.")
    if isinstance(hooks, Mapping) or not isinstance(hooks, Iterable):
        raise UserError(f"hooks is a {type(hooks).__name__}, and must be a list, as in hooks=[my_hook].")
    named = {f"{type(hook).__name__}_{number}": hook for number, hook in enumerate(hooks)}
    objects: dict[str, Any] = {"model": model, "task": task, "task.rewards": _rewards(rewards, task)}
    for key, given_set in (("data.train", train_set), ("data.val", val_set), ("data.test", test_set)):
        sets = given_set if are_named(given_set) else {}
        if odd := [name for name in sets if not re.fullmatch(r"[\w-]+", name)]:
            raise UserError(f"a set of {key} is called {odd[0]!r}. Use only letters, digits, _ and -.")
        objects |= {f"{key}.{name}": each for name, each in sets.items()} or {key: given_set}
    objects |= {"data.collate": collate, **{f"hooks.{name}": hook for name, hook in named.items()}}
    given = _given(objects, metrics)
    words = _listed(overrides)
    if type(ranks) is not int or ranks < 1 or (ranks > 1 and Launch.from_environment().distributed):
        raise UserError(f"ranks={ranks} must be a whole number of at least 1, and under torchrun is left out.")
    if command := _command_in(words, given):
        return _report(command, words, given, ranks)
    if ranks == 1:
        with borrowed_model(model), borrowed_model(state_of(task)), session_in_process(words, given) as (job, session):
            train(job, session)
            assert job.folder
            run = Run(job.folder.path, session.world.on_first(lambda: _summary(str(job.config.run.dir))))
        if session.is_unfinished and session.rendezvous.launch.distributed and kubernetes.is_batch_pod():
            raise SystemExit(kubernetes.pause())
        if run.summary.get("strategy", "ddp") != "ddp" and job.folder.step_files():  # the ranks trained their shards
            load_weights(model, read_weights("last", job.folder, verify=False), whole=True)
        return run
    arguments = parse(words, given)
    folder = named_folder(arguments, arguments.jobs()[0][1]) or new_folder()
    if not names_mirror(arguments):
        local_jobs(arguments, folder)  # a mistake in the overrides need not wait for the ranks to start
    launch("trainer.spawned", ranks, [*words, f"run.dir={folder}"], given.objects, RunFolder(folder))
    weights = read_weights("last", RunFolder(folder))
    load_weights(model, weights, whole=True)
    BoundTask.of(task).load(weights.checkpoint)
    for name, state in (weights.checkpoint.get("hooks") or {}).items():
        if name in named:
            named[name].load_state_dict(state)
    return Run(RunFolder(folder).path, _summary(folder))


def _command_in(words: list[str], given: Given) -> str | None:
    """Return the command that the overrides name in place of training."""
    named = [setting.value for setting in parse(words, given).jobs()[0][1] if setting.key == "command"]
    if not named or named[-1] == "train":
        return None
    if named[-1] not in _REPORTING:
        raise UserError(f"fit cannot run command={named[-1]}. Besides training, it runs {some(_REPORTING)}.")
    return str(named[-1])


def _report(command: str, words: list[str], given: Given, ranks: int) -> Run:
    """The caller's objects stay as they are."""
    model = given.objects["model"]
    if ranks == 1:
        changes_objects = command == "inspect"  # the others work on copies
        with (
            unchanged(model if changes_objects else None),
            unchanged(state_of(given.objects.get("task")) if changes_objects else None),
            session_in_process(words, given) as (job, session),
        ):
            results = importlib.import_module(f"trainer.cli.{command}").report(job, session)
            return Run(job.folder.path if job.folder else Path.cwd(), results)
    arguments = parse(words, given)
    folder = RunFolder(named_folder(arguments, arguments.jobs()[0][1]) or Path.cwd())
    return Run(folder.path, launch("trainer.spawned", ranks, words, given.objects))


def load_model(run_dir: Location, weights: Location = "best", *, model: nn.Module | None = None) -> nn.Module:
    """Return the run's model on the CPU, in eval mode. `weights` is best, last, averaged or a file.

    The model is built from the run's config, which runs code. If you pass `model`, the weights are loaded into it.
    """
    with borrowed_process():
        (job,) = local_jobs(parse(_on_run("predict", run_dir, weights), _given({"model": model})), str(run_dir))
        return load_trained(job, read_run_weights(job), with_task=False).model


def evaluate(
    run_dir: Location,
    dataset: Any = None,
    *,
    weights: Location = "best",
    model: nn.Module | None = None,
    task: Callable[..., Any] | Sequence[Phase] | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
    metrics: Mapping[str, Any] | None = None,
    rewards: Sequence[Callable[..., Any] | Location] | None = None,
    overrides: Sequence[str] = (),
) -> dict[str, Any]:
    """Evaluate on `dataset`, whose metrics are returned under "val", or else on the run's configured splits."""
    if collate is not None and dataset is None:
        raise UserError("collate is for the samples of a dataset that is passed with it. Pass both, or neither.")
    given = _given({"model": model, "task": task, "task.rewards": _rewards(rewards, task)}, metrics)
    own_weights = ["++task.reward_weights=null"] if rewards is not None else []  # the run's are for its own rewards
    words = [*_on_run("evaluate", run_dir, weights), *own_weights, *_listed(overrides)]
    with unchanged(model), unchanged(state_of(task)), session_in_process(words, given) as (job, session):
        return evaluation.evaluate(job, session, dataset, collate).results


def predict(
    run_dir: Location,
    inputs: Any,
    *,
    weights: Location = "best",
    model: nn.Module | None = None,
    task: Callable[..., Any] | Sequence[Phase] | None = None,
    collate: Callable[[list[Any]], Any] | None = None,
    overrides: Sequence[str] = (),
) -> list[dict[str, Any]]:
    """Return a dict for each input, in order. `inputs` is a dataset, or what `input=` takes on the command line."""
    is_named = isinstance(inputs, str | os.PathLike)
    if collate is not None and is_named:
        raise UserError("collate is for the samples of a dataset, and the inputs are a path or a prompt. Leave it out.")
    given = _given({"model": model, "task": task})
    words = [*_on_run("predict", run_dir, weights), *_listed(overrides)]
    with unchanged(model), unchanged(state_of(task)), session_in_process(words, given) as (job, session):
        if is_named:  # as an override, its quotes and its ${...} would be read as Hydra's
            job.config.input = os.fspath(inputs)
        return predictions(job, session, None if is_named else inputs, collate)


def _summary(folder: str) -> dict[str, Any]:
    return read_json(RunFolder(folder).summary)


def _on_run(command: str, run_dir: Location, weights: Location) -> list[str]:
    quoted = os.fspath(weights).replace("'", "\\'")
    return [f"command={command}", f"run.dir={os.fspath(run_dir)}", f"weights='{quoted}'"]


def _given(objects: Mapping[str, Any], metrics: Mapping[str, Any] | None = None) -> Given:
    named = {**objects, **{f"metrics.{name}": metric for name, metric in (metrics or {}).items()}}
    return Given({key: value for key, value in named.items() if value is not None})


def _rewards(rewards: Any, task: Any) -> list[Any] | None:
    if rewards is None:
        return None
    if task is not None:
        raise UserError("rewards are for the built-in chat tasks. Leave out task=, and choose an experiment.")
    listed = list(rewards) if isinstance(rewards, list | tuple) else [rewards]
    return [os.path.abspath(each) if _is_folder(each) else each for each in listed]


def _is_folder(value: Any) -> bool:
    return isinstance(value, os.PathLike) or (isinstance(value, str) and os.path.isdir(value))


def _listed(overrides: Sequence[str]) -> list[str]:
    if isinstance(overrides, str):
        raise UserError(f'overrides must be a list: ["{overrides}"].')
    return list(overrides)
