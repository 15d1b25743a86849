"""Reads WebDataset tar files. A sample is a run of members whose names agree up to the first dot."""

import io
import re
import tarfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from trainer.errors import UserError
from trainer.formats.litter import is_litter

_NAME = re.compile(r"((?:.*/|)[^./]+)\.([^/]+)")
_META = re.compile(r"__[^/]*__($|/)")  # WebDataset's names for what is no sample
_MOST_ZEROS = 2 * tarfile.BLOCKSIZE + tarfile.RECORDSIZE


@dataclass
class TarSample:
    """The files of one sample, and where they lie in their shard."""

    key: str
    start: int  # the offset of its first header
    stop: int = 0
    members: dict[str, bytes | None] = field(default_factory=dict)  # by extension; None where it was not read


def scan_tar(path: Path, wanted: Collection[str]) -> Iterator[TarSample]:
    """Yield every sample, reading only the headers and the members with a `wanted` extension."""
    try:
        with tarfile.open(path, "r:") as archive, open(path, "rb") as file:
            yield from _samples(archive, wanted, path)
            # A file that was cut between two members looks whole, except that the closing zeros are missing.
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it lacks the end of an archive")
            while block := file.read(1 << 20):
                if block.strip(b"\0"):
                    raise tarfile.ReadError("more follows the end of the archive")
            # A download that was given its full size and broke off has zeros in place of the rest.
            if (zeros := file.tell() - archive.offset) > _MOST_ZEROS:
                raise tarfile.ReadError(f"it ends in {zeros:,} zeros, more than tar's usual padding")
    except tarfile.TarError as error:
        with open(path, "rb") as file:
            head = file.read(6)
        if head.startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\x03\x04")):
            raise UserError(f"{path} is compressed, so it cannot be indexed. Unpack it to a .tar.") from None
        raise UserError(f"{path} is cut short, damaged or not a tar file ({error}). Copy or write it again.") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the file.") from None


def read_sample(path: Path, start: int, stop: int) -> TarSample:
    """Fetch a whole sample with a single read."""
    with open(path, "rb", buffering=0) as file:
        file.seek(start)
        content = file.read(stop - start)
    try:
        with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as archive:
            (sample,) = _samples(archive, None, path)
    except (tarfile.TarError, ValueError):
        raise UserError(f"{path} has changed since the job began. Restore it, and continue the run.") from None
    return sample


def _samples(archive: tarfile.TarFile, wanted: Collection[str] | None, path: Path) -> Iterator[TarSample]:
    sample = None
    while member := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header
        parts = _NAME.fullmatch(member.name)
        if member.isdir() or not parts or is_litter(member.name.rpartition("/")[2]) or _META.match(member.name):
            continue
        if not member.isfile():
            raise UserError(
                f"{path}: {member.name} is a link. Write the shard with tar --dereference --hard-dereference."
            )
        key = parts[1]
        extension = parts[2].lower()
        if sample is None or sample.key != key:
            if sample:
                yield sample
            sample = TarSample(key, member.offset)
        if extension in sample.members:
            raise UserError(f"{path} has {member.name} twice in a row. Give each sample a key of its own.")
        file = archive.extractfile(member) if wanted is None or extension in wanted else None
        sample.members[extension] = file.read() if file else None
        sample.stop = archive.offset
    if sample:
        yield sample
