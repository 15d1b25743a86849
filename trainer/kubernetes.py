"""How a job ends in a pod. Kubernetes takes an exit code of 0 for work that is done, and never starts it again."""

import os
import sys
from contextlib import suppress
from pathlib import Path

UNFINISHED = os.EX_TEMPFAIL  # 75, the exit code of a run that should be continued
VARIABLES = ("KUBERNETES_SERVICE_HOST", "JOB_COMPLETION_INDEX")
_MOST_BYTES = 4000  # Kubernetes keeps no more of a message


def is_batch_pod() -> bool:
    """Whether this is a pod that no person works in."""
    is_interactive = (sys.stdin is not None and sys.stdin.isatty()) or "ipykernel" in sys.modules
    return any(name in os.environ for name in VARIABLES) and not is_interactive


def leave_message(text: str) -> None:
    """Have `kubectl describe` show the text. The file is there only in a pod."""
    path = Path(os.environ.get("TRAINER_TERMINATION_LOG", "/dev/termination-log"))
    with suppress(OSError):
        if path.exists():
            path.write_bytes(text.encode(errors="backslashreplace")[:_MOST_BYTES])


def pause() -> int:
    """Say why the pod ends, and return its exit code."""
    leave_message("The run is saved and unfinished. A new pod continues it.\n")
    return UNFINISHED
