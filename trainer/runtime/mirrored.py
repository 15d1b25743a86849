"""What a job takes from its mirror before it has a config: that of the run, or for a trained model the whole run."""

import logging
import os
from collections.abc import Callable

import yaml

from trainer.config.jobs import named_mirror, read_saved_config
from trainer.config.overrides import Arguments, Setting
from trainer.config.schema import RunConfig, WatchConfig
from trainer.config.value_checks import check_mirror
from trainer.errors import UserError
from trainer.mirror.client import Mirror, Unreachable
from trainer.storage.run_folder import RunFolder
from trainer.watch.client import Watch

log = logging.getLogger(__name__)

_READ_THE_RUN = ("evaluate", "predict", "export", "inspect")

FindRun = Callable[[Arguments, list[Setting], str | None], tuple[str | None, str | None]]


def find_saved_run(
    arguments: Arguments, settings: list[Setting], folder: str | None, *, watch: Watch, limits: WatchConfig
) -> tuple[str | None, str | None]:
    """Return the mirror that the job names, and the config of the run in the folder or else there. For rank 0."""
    url = named_mirror(arguments, settings, folder)
    if folder is None or url is None:
        return None, read_saved_config(folder)
    if arguments.multirun:
        url = f"{url}/{os.path.basename(folder)}"
    check_mirror(RunConfig(folder, url))
    run = RunFolder(folder)
    if any(setting.key == "command" and setting.value in _READ_THE_RUN for setting in settings):
        _refresh(run, url, Mirror(url, run, watch, limits.timeout))
    elif not run.holds_run():  # training fetches the rest once it holds the mirror
        with Mirror(url, run, watch, limits.timeout) as mirror:
            saved = mirror.saved_config()
        if saved is None and not _names_a_job(arguments, settings):
            raise UserError(
                f"there is no run in run.mirror={url}. Check the URL, or to start a run name its job, as in "
                "experiment=mnist."
            )
        if saved and _names_a_job(arguments, settings) and any(each.key == "run.dir" for each in settings):
            _refuse_a_neighbours_mirror(url, saved, run)
        return url, saved
    return url, read_saved_config(folder)


def _names_a_job(arguments: Arguments, settings: list[Setting]) -> bool:
    """Or a slip in the URL of a run would start the default job there."""
    has_own_config = arguments.config_path or arguments.config_name != "config"
    return bool(has_own_config) or any(each.key.split(".")[0] in ("experiment", "model", "data") for each in settings)


def _refuse_a_neighbours_mirror(url: str, saved: str, run: RunFolder) -> None:
    """A loop that gives each run a folder, and all the same mirror, would get the first run again and again."""
    owner = RunFolder(yaml.safe_load(saved)["run"]["dir"])
    if owner.path != run.path and os.access(owner.path, os.R_OK | os.X_OK) and owner.holds_run():
        raise UserError(
            f"run.mirror={url} holds the run of {owner.path}. Give each run a mirror of its own. To continue that "
            "run, name its folder, or move that folder away."
        )


def _refresh(run: RunFolder, url: str, mirror: Mirror) -> None:
    try:
        run.lock()
    except UserError:
        if mirror.has_whole_folder():  # a job is training in it, or it is not ours to write to
            return
        raise
    try:
        with mirror:
            mirror.fetch()
    except Unreachable as error:
        if not mirror.has_whole_folder():
            raise
        log.warning("cannot reach run.mirror=%s (%s), so the run is read as run.dir has it", url, error.problem)
    finally:
        run.unlock()
    if not run.holds_run():
        raise UserError(f"there is no run in run.mirror={url}. Name the mirror that training wrote to.")
