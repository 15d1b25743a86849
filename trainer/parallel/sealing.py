"""Pickles that travel between the ranks. Anyone who reaches the job's sockets could send one, and pickles run code.

Each is signed with a key that never goes over the network. One that lacks the proof is read as plain data only.
"""

import dataclasses
import hmac
import io
import os
import pickle
import secrets
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from trainer.errors import JobError, UserError
from trainer.launcher import Launch
from trainer.storage.torch_files import Omitted, load_safely

_DIGEST = "sha256"
_DIGEST_BYTES = 32
_DATA = {
    "builtins": "bool int float complex str bytes bytearray list tuple dict set frozenset range slice",
    "collections": "Counter OrderedDict defaultdict deque",
    "pathlib": "Path PosixPath",
    "pathlib._local": "Path PosixPath",
    "numpy": "dtype ndarray",
    **{f"numpy.{core}.multiarray": "_reconstruct scalar" for core in ("core", "_core")},
    **{f"numpy.{core}.numeric": "_frombuffer" for core in ("core", "_core")},
    "torch": "Size device",
    "torch._utils": "_rebuild_tensor_v2 _rebuild_tensor_v3 _rebuild_parameter",
}


def job_key(launch: Launch, attempt: str) -> bytes:
    """Return the key for this attempt. Ranks get the same if they share a machine, a home folder or TRAINER_JOB_KEY."""
    if given := os.environ.get("TRAINER_JOB_KEY"):
        return hmac.digest(given.encode(), attempt.encode(), _DIGEST)
    state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "ddp-trainer")
    folder = launch.attempt_dir if launch.one_node and launch.attempt_dir else state
    try:
        return hmac.digest(_key_in(folder), attempt.encode(), _DIGEST)
    except OSError:
        return secrets.token_bytes(_DIGEST_BYTES)


def _key_in(folder: Path) -> bytes:
    path = folder / "job-key"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder) as file, suppress(FileExistsError):  # only its owner may read it
            file.write(secrets.token_bytes(_DIGEST_BYTES))
            file.flush()
            os.link(file.name, path)  # of ranks that race, the first wins
    return path.read_bytes()


def seal(value: Any, key: bytes, persistent_id: Callable[[Any], Any] | None = None) -> bytes:
    class Referring(pickle.Pickler):
        def persistent_id(self, item: Any) -> Any:
            return persistent_id and persistent_id(item)

    content = io.BytesIO()
    (Referring if persistent_id else pickle.Pickler)(content).dump(value)
    return hmac.digest(key, content.getbuffer(), _DIGEST) + content.getbuffer()


def unseal(sealed: bytes, key: bytes, persistent_load: Callable[[Any], Any] | None = None) -> Any:
    signature = sealed[:_DIGEST_BYTES]
    content = sealed[_DIGEST_BYTES:]
    is_proven = hmac.compare_digest(signature, hmac.digest(key, content, _DIGEST))

    class Reader(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return super().find_class(module, name) if is_proven else _find_data(module, name, super().find_class)

        def persistent_load(self, reference: Any) -> Any:
            return persistent_load and persistent_load(reference)

    return Reader(io.BytesIO(content)).load()


def _find_data(module: str, name: str, find: Callable[[str, str], Any]) -> Any:
    if (module, name) == ("torch.storage", "_load_from_bytes"):  # torch's own would unpickle anything
        return lambda content: load_safely(io.BytesIO(content))
    if name in _DATA.get(module, "").split() or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
        return find(module, name)
    if module.startswith("trainer.") and "." not in name:
        found = find(module, name)
        if _is_record(found, module):
            return found
    raise UserError(
        f"another rank sent a {module}.{name}, and nothing proves that it belongs to this job, so it is not unpickled. "
        "Set the variable TRAINER_JOB_KEY to one long random text on every node."
    )


def _is_record(found: Any, module: str) -> bool:
    """Whether this is a class of ours that only holds values: making one runs nothing."""
    if not isinstance(found, type) or found.__module__ != module:
        return False
    is_plain = dataclasses.is_dataclass(found) and not hasattr(found, "__post_init__")
    is_inert = not {"__call__", "__del__", "__setstate__", "__setitem__"} & set(dir(found))
    return found is Omitted or issubclass(found, UserError | JobError | tuple) or (is_plain and is_inert)
