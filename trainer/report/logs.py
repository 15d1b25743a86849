"""Messages: rank 0's on the console, and every rank's in its own log file."""

import logging
import sys
from collections import deque
from pathlib import Path

from tqdm import tqdm

from trainer.secrecy import masked

_LOGGER = logging.getLogger("trainer")


class _WithoutSecrets(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return masked(super().format(record))


class RankLog(logging.Handler):
    """Writes one rank's log messages to the terminal and to its file in the run's folder."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self._rank = rank
        self._file: logging.FileHandler | None = None
        self._early: deque[logging.LogRecord] = deque(maxlen=1000)  # from before the run's folder was known
        _LOGGER.handlers = [self]
        _LOGGER.propagate = False
        _LOGGER.setLevel(logging.INFO)
        tqdm.monitor_interval = 0  # its thread could hold a lock when loader workers are forked

    def write_to(self, folder: Path | None) -> None:
        if self._file:
            self._file.close()
            self._file = None
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = logging.FileHandler(folder / f"rank-{self._rank}.log", encoding="utf-8", errors="replace")
            self._file.setFormatter(_WithoutSecrets("%(asctime)s %(levelname)s %(message)s"))
            self._file.handleError = lambda record: None  # type: ignore[method-assign]  # a full disk is reported once, elsewhere
            while self._early:
                self._file.handle(self._early.popleft())

    def emit(self, record: logging.LogRecord) -> None:
        if self._file:
            self._file.handle(record)
        else:
            self._early.append(record)
        if getattr(record, "file_only", False) or (self._rank and not hasattr(record, "this_rank_only")):
            return
        warning = record.levelno >= logging.WARNING
        stream = sys.stderr if warning else sys.stdout
        text = ("warning: " if warning else "") + masked(record.getMessage())
        try:
            # One write, so that ranks' lines do not run into each other.
            tqdm.write(text.encode(errors="backslashreplace").decode() + "\n", file=stream, end="")
            stream.flush()
        except (OSError, UnicodeError):
            pass  # a closed terminal or pipe must not cost the run
