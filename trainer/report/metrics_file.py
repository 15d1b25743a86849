"""metrics.jsonl: one object per logged step, however often the job restarts."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.storage.files import GrowingFile, replacing, to_json


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the rows. A half-written line is skipped, even if the next row was written straight after it."""
    with suppress(FileNotFoundError), open(path, "rb") as lines:
        for line in lines:
            with suppress(ValueError, KeyError, TypeError):
                row = json.loads(line[max(line.rfind(b'{"step"'), 0) :])
                if isinstance(row["step"], int):
                    yield row


class MetricsFile:
    """Appends to metrics.jsonl."""

    def __init__(self, path: Path, steps_done: int) -> None:
        """Leaves out what was logged after `steps_done`, as those steps will be taken again."""
        self._last: dict[str, Any] = {}
        self._line = b""
        with replacing(path, durable=True) as aside, open(aside, "wb") as file:
            for row in read_rows(path):
                if row["step"] <= steps_done:
                    self._last = row
                    self._line = to_json(row).encode() + b"\n"
                    file.write(self._line)
        self.file = GrowingFile(path)

    def add(self, step: int, tags: dict[str, float]) -> dict[str, float]:
        """Add the tags to the step's row, and return those that it did not have yet."""
        if self._last.get("step") != step:
            self._last = {"step": step}
            self._line = b""
        new = {tag: value for tag, value in tags.items() if tag not in self._last}
        self._last.update(tags)
        self.file.take_back(len(self._line))
        self._line = to_json(self._last).encode().ljust(len(self._line) - 1) + b"\n"
        self.file.write(self._line)
        return new
