"""Text files as people save them, read into tokens."""

import codecs
import io
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from trainer.errors import UserError
from trainer.protocols import report_progress

END_OF_LINE, UNKNOWN = "<eos>", "<unk>"
# UTF-32's mark begins like UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def split_line(line: str, level: str) -> list[str]:
    line = unicodedata.normalize("NFC", line)
    return line.split() if level == "word" else list(line)


def read_lines(path: Path, level: str, keep_blank_lines: bool) -> Iterator[list[str]]:
    """Each line's tokens, ending in <eos>. Blank lines at the start and the end never count."""
    blank_lines, started = 0, False
    for line in _decoded_lines(path):
        if not line.strip():
            blank_lines += started and keep_blank_lines
            continue
        yield from [[END_OF_LINE]] * blank_lines
        yield [*split_line(line, level), END_OF_LINE]
        blank_lines, started = 0, True


def _decoded_lines(path: Path) -> Iterator[str]:
    try:
        with open(path, "rb") as raw:
            start = raw.peek(4)
            encoding = next((name for mark, name in _MARKS if start.startswith(mark)), "utf-8-sig")
            for number, line in enumerate(io.TextIOWrapper(raw, encoding), start=1):
                if "\0" in line:
                    raise UserError(
                        f"{path}, line {number}: it has NUL bytes, as unmarked UTF-16 does. Save it as UTF-8."
                    )
                report_progress()
                # Files that were joined keep their marks inside, and DOS ends a file with Ctrl-Z.
                yield line.rstrip("\n\x1a").lstrip("\ufeff")
    except UnicodeDecodeError:
        # The decoder reads ahead, so the line is found from the error's place in the whole file.
        try:
            path.read_bytes().decode(encoding)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(encoding, errors="replace")
            number = before.replace("\r\n", "\n").replace("\r", "\n").count("\n") + 1
            raise UserError(
                f"{path}, line {number}: the byte 0x{error.object[error.start]:02x} is not "
                f"{encoding.removesuffix('-sig').upper()}. Save the file as UTF-8."
            ) from None
        raise
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check data.root.") from None
