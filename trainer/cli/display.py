"""What is printed instead of running: the config, and a user's mistake."""

import fcntl
import sys
from contextlib import suppress
from typing import Any

from omegaconf import OmegaConf

from trainer import kubernetes
from trainer.config.jobs import job_tree, named_folder, read_saved_config
from trainer.config.overrides import Arguments
from trainer.config.validation import resolve
from trainer.errors import UserError, suggest
from trainer.launcher import Launch
from trainer.secrecy import masked


def show_config(arguments: Arguments) -> None:
    _, settings = arguments.jobs()[0]
    folder = named_folder(arguments, settings)
    node: Any = job_tree(arguments, settings, folder, read_saved_config(folder))
    node = resolve(node) if arguments.resolve else node
    path = arguments.package.split(".") if arguments.package else []
    for name in path:
        if not isinstance(node, dict) or name not in node:
            known = node if isinstance(node, dict) else []
            raise UserError(f"--package {arguments.package} is not in the config. {suggest(name, known)}")
        node = node[name]
    sys.stdout.write(OmegaConf.to_yaml(node) if isinstance(node, dict | list) else f"{node}\n")


def show_mistake(error: UserError, launch: Launch) -> None:
    """Print the error once per node. The first rank does it, since torchrun ends the others as soon as one exits."""
    text = masked(f"error: {error}\n")
    kubernetes.leave_message(text)
    if launch.attempt_dir:
        with suppress(OSError), open(launch.attempt_dir / "mistake", "a+") as claim:
            fcntl.flock(claim, fcntl.LOCK_EX)
            if claim.seek(0, 2) == 0:
                sys.stderr.write(text)
                sys.stderr.flush()
                claim.write("shown")
            return
    sys.stderr.write(text)
