"""--help, --info and the like. Hydra writes them, and each key's comment in the schema or its YAML file is added."""

import argparse
import dataclasses
import inspect
import io
import re
import sys
from contextlib import redirect_stdout, suppress
from typing import Any

import hydra

from trainer.config.composition import CONFIG_DIR, EXPERIMENT
from trainer.config.schema import Config

_COMMENTED_KEY = re.compile(r"^ *(\w+):.*?  # (.*)$", re.MULTILINE)


def let_hydra_answer() -> None:
    sys.argv[1:] = [re.sub(r"^experiment=", f"{EXPERIMENT}=", word) for word in sys.argv[1:]]
    add_argument = argparse.ArgumentParser.add_argument

    def with_plain_help(parser: argparse.ArgumentParser, *names: Any, **options: Any) -> Any:
        # Hydra gives one flag an object for its help, which Python 3.14 refuses.
        return add_argument(parser, *names, **{**options, "help": str(options.get("help", ""))})

    argparse.ArgumentParser.add_argument = with_plain_help  # type: ignore[method-assign,assignment]
    try:
        with redirect_stdout(answer := io.StringIO()):
            hydra.main(str(CONFIG_DIR), "config", version_base="1.3")(lambda _: None)()
    finally:  # Hydra exits after its help
        head, title, keys = answer.getvalue().partition("== Keys")
        with suppress(BrokenPipeError):
            print(head + title + _with_comments(keys), end="", flush=True)


def _with_comments(text: str) -> str:
    lines, comments = [], dict[str, str]()
    for line in text.split("\n"):
        indent, key = found.groups() if (found := re.match(r"( {0,2})(\w+):", line)) else ("", "")
        if key and not indent:
            comments = _comments(key, text)
        comment = (comments if indent else _comments("", text)).get(key) if key else None
        lines.append(f"{line:<32} # {comment}" if comment else line)
    return "\n".join(lines)


def _comments(section: str, config_text: str) -> dict[str, str]:
    """Return each key's comment. A group's options share their comments, and the chosen option's take priority."""
    schema = getattr(Config(), section, None) if section else Config()
    options = [path.read_text() for path in sorted((CONFIG_DIR / section).glob("*.yaml"))] if section else []
    options.sort(key=lambda text: any(f"{line}\n" in config_text for line in re.findall(r"^_target_: \S+", text, re.M)))
    sources = [inspect.getsource(type(schema))] if dataclasses.is_dataclass(schema) else []
    comments = dict(pair for source in (*options, *sources) for pair in _COMMENTED_KEY.findall(source))
    return {"_target_": f"the class or function that builds the {section}", **comments}
