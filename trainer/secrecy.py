"""Recognises passwords, tokens and keys, so that they reach no file, log or tracker.

A secret is known by the name that it is given under, by being the value of a variable with such a name, or by its form.
Where a run must store one, it stores `${oc.env:NAME}` in its place.
"""

import functools
import itertools
import os
import re
from typing import Literal

OWN_PREFIX = "TRAINER_SECRET_"  # of the variable that stands for a secret which was typed
_PLACEHOLDER = re.compile(r"\$\{oc\.env:(\w+)\}")
_SHORTEST = 8  # a shorter value, such as token=word, is more likely a setting, and would match in other text
_PASSWORD = re.compile(r"(^|_)(password|passwd|passphrase|secret)$")
_TOKEN_OR_KEY = re.compile(
    r"(^|_)(token|credentials?|auth|authorization|apikey|pat|cookie"
    r"|(api|access|secret|private|account|license|subscription|auth|job)_key(_id)?)$"
)
# These name a token of a model's vocabulary.
_VOCABULARY_TOKEN = re.compile(
    r"(^|_)(pad|padding|eos|bos|eot|unk|unknown|oov|mask|sep|cls|start|end|stop|special|image|audio|video|blank)_token$"
)
# The secret is the group that matched.
_FORMS = re.compile(
    r"\b[a-z][\w+.-]{0,20}://[^\s/:@]*:([^\s/]+)@"  # a password in a URL
    r"|\bhttps?://([^\s/:@]+)@"  # a token in place of the user's name
    r"|(?:[?&;](?:[\w-]{0,30}(?:token|signature|secret|credential|key)|sig)|\b(?:password|pwd))=([^\s&;'\"]+)"
    r"|\bbearer ([\w.~+/=-]{16,})"
    r"|\b(hf_[a-z0-9]{30,}|sk-[\w-]{30,}|gh[pousr]_[a-z0-9]{30,}|github_pat_\w{30,})",
    re.IGNORECASE,
)
_seen: set[str] = set()  # the secrets that this process was given in other ways than by its environment


def is_secret(name: str, value: str) -> bool:
    """Whether a key, an attribute or a variable of this name holds a secret in this value."""
    if not value or value == "???" or "${" in value:
        return False
    kind = _kind_of_secret(name)
    if kind != "token":
        return kind == "password"
    is_path = value.startswith(("/", "~/", "./")) and os.path.exists(os.path.expanduser(value))
    is_marker = value[0] + value[-1] in ("<>", "[]")
    return len(value) >= _SHORTEST and not is_path and not is_marker


@functools.lru_cache(4096)  # each line of the log asks about every variable of the environment
def _kind_of_secret(name: str) -> Literal["password", "token"] | None:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()
    words = re.sub(r"(_\d+)+$", "", words)  # an item of a list, as in auth=[user,password], goes by the list's name
    if _PASSWORD.search(words):
        return "password"
    if _TOKEN_OR_KEY.search(words) and not _VOCABULARY_TOKEN.search(words):
        return "token"
    return None


def secret_variables() -> dict[str, str]:
    """Map each secret of the environment to its variable, the longest first."""
    found = {
        value: name
        for name, value in os.environ.items()
        if len(value) >= _SHORTEST and (name.startswith(OWN_PREFIX) or is_secret(name, value))
    }
    return dict(sorted(found.items(), key=lambda item: -len(item[0])))


def note(name: str, secret: str) -> str:
    """Hide the secret in messages from now on, and return the name of the variable that stands for it."""
    _seen.add(secret)
    return OWN_PREFIX + re.sub(r"\W", "_", name).upper()


def stored(name: str, text: str, variables: dict[str, str]) -> str:
    """Return the text as a run may store it. `variables` maps known secrets to the variables that stand for them."""
    if text in variables:
        return _placeholder(variables[text])
    if is_secret(name, text):
        return _placeholder(note(name, text))
    for secret, variable in variables.items():
        text = text.replace(secret, _placeholder(variable))
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))

    def hide(found: re.Match[str]) -> str:
        secret = found[found.lastindex or 0]
        if "${" in secret:
            return found[0]
        return _with_group_replaced(found, _placeholder(note(next(names), secret)))

    return _FORMS.sub(hide, text)


def restored(text: str) -> str:
    """Undo `stored`. A variable that is not set raises KeyError."""
    return _PLACEHOLDER.sub(lambda found: os.environ[found[1]], text)


def with_stars_for_unset(text: str) -> str:
    """Undo `stored` as far as the variables are set."""
    return _PLACEHOLDER.sub(lambda found: found[0] if found[1] in os.environ else "***", text)


def masked(text: str) -> str:
    """Return a message with stars in place of its secrets."""
    for secret in sorted({*_seen, *secret_variables()}, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, "***")
    return _FORMS.sub(lambda found: found[0] if "${" in found[0] else _with_group_replaced(found, "***"), text)


def _placeholder(variable: str) -> str:
    return f"${{oc.env:{variable}}}"


def _with_group_replaced(found: re.Match[str], replacement: str) -> str:
    start, end = found.span(found.lastindex or 0)
    return found.string[found.start() : start] + replacement + found.string[end : found.end()]
