"""MLflow and Weights & Biases, each fed by a process of its own, so that neither can stop or stall training."""

import importlib.util
import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from trainer.config.schema import flatten
from trainer.errors import UserError
from trainer.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

_LAST_SECONDS = 20  # torchrun allows a stopped job 30


def require_trackers(names: list[str]) -> None:
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise UserError(f"log.to=[{name}] needs the {name} extra. Install it: pip install {name}.")


class Trackers:
    """Starts a forwarding process for each tracker in log.to, and lets it finish when the run ends."""

    def __init__(self, names: list[str], folder: RunFolder, config: dict[str, Any]) -> None:
        self._folder = folder
        self._processes = {}
        for name in dict.fromkeys(names):
            (folder.logs / f"{name}-config.json").write_text(json.dumps(flatten(config), default=str))
            with open(folder.logs / f"{name}.log", "ab") as output:
                self._processes[name] = subprocess.Popen(
                    [sys.executable, "-m", "trainer.report.forwarder", name, folder.path],
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                    start_new_session=True,  # a stop signal must leave it time to send the rest
                )

    def finish(self, tick: Callable[[], None]) -> None:
        deadline = time.monotonic() + _LAST_SECONDS
        for process in self._processes.values():
            with suppress(OSError):
                os.write(process.stdin.fileno(), b"done")  # type: ignore[union-attr]
        for name, process in self._processes.items():
            while process.poll() is None and time.monotonic() < deadline:
                tick()
                time.sleep(0.05)
            process.kill()
            process.communicate()
            if process.returncode:
                log.warning(
                    "%s has not got everything; see %s. Running the same command again sends the rest.",
                    name,
                    self._folder.logs / f"{name}.log",
                )
