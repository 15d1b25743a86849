"""metrics.jsonl: one object per logged step, however often the job restarts."""

import json
from pathlib import Path
from typing import Any

from trainer.storage.files import to_json


class MetricsFile:
    def __init__(self, path: Path, steps_done: int) -> None:
        """Cuts off what was logged after `steps_done`, as those steps will be taken again."""
        self._file = open(path, "a+b", buffering=0)  # noqa: SIM115
        self._last: dict[str, Any] = {}
        self._last_offset = self._end = 0
        with open(path, "rb") as lines:
            for line in lines:
                try:
                    row = json.loads(line) if line.strip() else self._last
                    if row["step"] > steps_done or not line.endswith(b"\n"):
                        break
                except (ValueError, KeyError, TypeError):
                    break
                if line.strip():
                    self._last, self._last_offset = row, self._end
                self._end += len(line)
        self._file.truncate(self._end)

    def add(self, step: int, tags: dict[str, float]) -> dict[str, float]:
        """Returns the tags that the step did not have yet."""
        if self._last.get("step") != step:
            self._last, self._last_offset = {"step": step}, self._end
        new = {tag: value for tag, value in tags.items() if tag not in self._last}
        if self._end > self._last_offset:
            self._file.truncate(self._last_offset)
        self._last.update(tags)
        self._end = self._last_offset + self._file.write(to_json(self._last).encode() + b"\n")
        return new

    def close(self) -> None:
        self._file.close()
