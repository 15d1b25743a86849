"""--help, --info and the like. Hydra writes them, and the text that explains each key is added."""

import argparse
import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

import hydra

from trainer.cli.reference import texts_of
from trainer.config.composition import EXPERIMENT
from trainer.config.options import CONFIG_DIR


def let_hydra_answer() -> None:
    sys.argv[1:] = [re.sub(r"^experiment=", f"{EXPERIMENT}=", word) for word in sys.argv[1:]]
    answer = io.StringIO()
    try:
        with _help_as_text(), redirect_stdout(answer):
            hydra.main(str(CONFIG_DIR), "config", version_base="1.3")(lambda _: None)()
    finally:  # Hydra exits after its help
        head, title, keys = answer.getvalue().partition("== Keys")
        with suppress(BrokenPipeError):
            print(head + title + explained(keys), end="", flush=True)


@contextmanager
def _help_as_text() -> Iterator[None]:
    """Hydra gives one flag an object for its help, which the argparse of Python 3.14 refuses."""
    add_argument = argparse.ArgumentParser.add_argument

    def add_with_text(parser: argparse.ArgumentParser, *names: Any, **options: Any) -> Any:
        return add_argument(parser, *names, **{**options, "help": str(options.get("help", ""))})

    argparse.ArgumentParser.add_argument = add_with_text  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        del argparse.ArgumentParser.add_argument  # the class inherits the original


def explained(config_text: str) -> str:
    """Add its text, as a comment, to each key in the first two levels of a config in YAML."""
    top_level = texts_of("")
    section = ""
    in_section: dict[str, str] = {}
    lines = []
    for line in config_text.split("\n"):
        text = None
        if found := re.match(r"(\w+):", line):
            section = found[1]
            in_section = texts_of(section)
            text = top_level.get(section)
        elif found := re.match(r"  (\w+): ?(.*)", line):
            if found[1] == "_target_":  # it comes before the keys of its option
                in_section = texts_of(section, target=found[2])
            text = in_section.get(found[1])
        lines.append(f"{line:<32} # {text}" if text else line)
    return "\n".join(lines)
