"""Reads and verifies what torch.save wrote, without running any code from the file."""

import copy
import ctypes
import io
import mmap
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakTensorKeyDictionary

from trainer import compat
from trainer.errors import UserError, first_line
from trainer.storage.shard_files import ShardFiles, with_pieces

# Format 2 has a `base`, and leaves out its weights. Format 3 is an index to `shards`, with a `base` or without.
# Other runs keep to format 1, which earlier releases read.
WHOLE_FORMAT = 1
ADAPTERS_FORMAT = 2
SHARDED_FORMAT = 3
FORMAT = SHARDED_FORMAT

_LARGE_PARTS = ("model", "averaged", "optimizer")
_mapped = WeakTensorKeyDictionary()  # the tensors whose pages are a file's, and so can be dropped without loss
_REBUILDERS: list[Any] = [np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0]]
_NUMPY: list[Any] = [
    *(np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDUS"}),
    *((f, f"numpy.{core}.multiarray.{f.__name__}") for f in _REBUILDERS for core in ("core", "_core")),
]


class DamagedFile(UserError):
    """A file of tensors that is cut short or fails its checksums."""

    pass


class Omitted:
    """A placeholder for an object in a weights file, whose real class is never imported."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


def load_safely(file: Any, omitted: tuple[str, ...] = (), **options: Any) -> Any:
    with torch.serialization.safe_globals([*_NUMPY, *((Omitted, name) for name in omitted)]):
        return torch.load(file, map_location="cpu", weights_only=True, **options)


def read_torch_file(path: Path, foreign: bool = False, verify: bool = True) -> Any:
    """Read tensors, arrays and plain values. In a `foreign` file, other objects become Omitted.

    The tensors are mapped from the file, so they take memory only as they are read.
    """
    try:
        omitted: tuple[str, ...] = ()
        # torch.save stores a CRC-32 with every record, which torch.load never checks.
        is_zip = zipfile.is_zipfile(path)
        if is_zip and verify:
            with zipfile.ZipFile(path) as archive:
                if record := archive.testzip():
                    raise ValueError(f"the checksum of {record} is wrong")
        if is_zip and foreign:
            with torch.serialization.safe_globals(_NUMPY):
                omitted = tuple(torch.serialization.get_unsafe_globals_in_checkpoint(path))
        content = _load_mapped(path, omitted) if is_zip else load_safely(path, omitted)
        if is_checkpoint(content) and content["format"] == SHARDED_FORMAT:
            _open_shards(path, content, verify)
    except (PermissionError, FileNotFoundError, IsADirectoryError) as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
    except MemoryError:
        raise
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (omitted or "GLOBAL" in str(error)):
            raise UserError(
                f"{path} holds Python objects, and loading those could run code. Save model.state_dict() instead."
            ) from None
        reason = "torch cannot parse it" if isinstance(error, pickle.UnpicklingError) else first_line(error)
        raise DamagedFile(f"{path} is damaged or not a weights file ({reason.split('. ')[0]}).") from None
    if is_checkpoint(content) and content["format"] > FORMAT:
        raise UserError(
            f"{path} has checkpoint format {content['format']}, and this ddp-trainer reads up to format {FORMAT}. "
            "Upgrade ddp-trainer."
        )
    return content


def _open_shards(path: Path, index: dict[str, Any], verify: bool) -> None:
    shards = index.pop("shards")
    folder = path.resolve().with_name(Path(shards["folder"]).name)
    files = ShardFiles(folder, shards["count"], lambda file: _load_mapped(file, ()), release)
    files.verify(verify)
    for part in _LARGE_PARTS:
        with_pieces(index[part], files)


def _load_mapped(path: Path, omitted: tuple[str, ...]) -> Any:
    try:
        content = load_safely(path, omitted, mmap=True)
    except RuntimeError:  # not every file system can map a file, and that must not pass for damage
        return load_safely(path, omitted)
    is_shard = isinstance(content, dict) and content.keys() == {"place", "tensors"}
    if not is_checkpoint(content) and not is_shard:
        return content
    large = ("tensors",) if is_shard else _LARGE_PARTS
    for leaf in compat.tree_leaves([content.get(part) for part in large]):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            _mapped[leaf] = None
    # The other parts are handed to code that keeps them, and the file may be pruned meanwhile.
    return {name: part if name in large else copy.deepcopy(part) for name, part in content.items()}


def release(tensor: torch.Tensor) -> None:
    """Give back the memory that reading a checkpoint's tensor took. Reading it again fetches it from the file."""
    if tensor in _mapped:
        storage = tensor.untyped_storage()
        start = -(-storage.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
        size = max(storage.data_ptr() + storage.nbytes() - start, 0) // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def copy_out(saved: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Copy a checkpoint's tensor into `target`, so that only one of the two stays in memory."""
    target.copy_(saved)
    release(saved)
    return target


def is_checkpoint(content: Any) -> bool:
    return isinstance(content, dict) and isinstance(content.get("format"), int) and "model" in content


def refuse_unloadable(state: dict[str, Any], owner: str) -> None:
    """Refuse a state that a checkpoint could not load safely, before any work is spent on it."""
    for name, value in state.items():
        if type(value) is torch.Tensor:
            continue
        try:
            file = io.BytesIO()
            torch.save(compat.tree_map(lambda leaf: 0 if type(leaf) is torch.Tensor else leaf, value), file)
            load_safely(io.BytesIO(file.getvalue()))
        except Exception:
            raise UserError(
                f"{name} in the state of {owner} holds objects that a checkpoint cannot load without running code. "
                "Keep it in tensors, NumPy arrays, numbers, strings, lists and dicts."
            ) from None
