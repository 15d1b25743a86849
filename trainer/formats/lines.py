"""Finds text files, reads them in any Unicode encoding and with any line ends, and splits them into tokens."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from trainer.errors import UserError, some
from trainer.protocols import report_progress
from trainer.storage.files import open_text, unpacked_name

END_OF_LINE = "<eos>"
UNKNOWN = "<unk>"
_SPLIT_WORDS = {"train": "train|training", "val": "val|valid|validation|dev", "test": "test"}
_UNDECODED = re.compile("[\udc80-\udcff]")


def split_line(line: str, level: str) -> list[str]:
    line = unicodedata.normalize("NFC", line)
    return line.split() if level == "word" else list(line)


def read_lines(path: Path, level: str, keep_blank_lines: bool) -> Iterator[list[str]]:
    """Yield each line's tokens and an <eos>. Blank lines at the start and the end of the file are always dropped."""
    blank_lines = 0
    started = False
    for line in decoded_lines(path):
        if not line.strip():
            blank_lines += started and keep_blank_lines
            continue
        yield from [[END_OF_LINE]] * blank_lines
        yield [*split_line(line, level), END_OF_LINE]
        blank_lines = 0
        started = True


def checked_line(path: Path, number: int, line: str) -> str:
    """Refuse a line, read with "surrogateescape", that is not text. Return it without the marks that are no text."""
    if "\0" in line:
        raise UserError(
            f"{path}, line {number}: it has NUL bytes, so the file is damaged or not text. Save it as UTF-8."
        )
    if not line.isascii() and (found := _UNDECODED.search(line)):
        byte = ord(found[0]) & 0xFF
        raise UserError(f"{path}, line {number}: the byte 0x{byte:02x} is not UTF-8. Save the file as UTF-8.")
    # Concatenated files have byte order marks in the middle, and DOS ends a file with Ctrl-Z.
    return line.lstrip("\ufeff").rstrip("\x1a")


def decoded_lines(path: Path) -> Iterator[str]:
    """Yield the lines without their ends."""
    try:
        with open_text(path, errors="surrogateescape") as file:
            for number, line in enumerate(file, start=1):
                report_progress()
                yield checked_line(path, number, line).rstrip("\n\x1a")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not valid {error.encoding.upper()}. Save it as UTF-8.") from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check data.root.") from None


def find_text_files(root: Path) -> dict[str, Path]:
    if root.is_file():
        return {"train": root}
    if not root.is_dir():
        raise UserError(f"data.root={root} does not exist. Name a text file, or a folder with train and valid files.")
    present = sorted(path for path in root.iterdir() if path.is_file() and path.name[0] != "." and path.name[-1] != "~")
    files = {}
    for split, words in _SPLIT_WORDS.items():
        pattern = rf"(.*[._ -])?({words})(\.txt|\.tokens|\.raw)*(\.gz|\.zst)?"
        found = [path for path in present if re.fullmatch(pattern, path.name, re.IGNORECASE)]
        # The Penn Treebank's archive also has ptb.char.* files, with a blank between characters.
        found = [path for path in found if ".char." not in path.name] or found
        if len(found) > 1:
            raise UserError(f"{root} has several {split} files: {some(path.name for path in found)}. Keep only one.")
        if found:
            files[split] = found[0]
    if not files and len(texts := [path for path in present if unpacked_name(path).endswith(".txt")]) == 1:
        return {"train": texts[0]}
    if not files:
        raise UserError(f"{root} has no train.txt, ptb.train.txt or wiki.train.tokens. Add one, or name one text file.")
    return files
