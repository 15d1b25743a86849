"""`python -m trainer.runtime.torchrun` is torchrun as `fit` and the launch scripts start it.

After a signal it leaves the ranks time to finish their step and save. With --standalone it listens on loopback alone.
In a Kubernetes pod, its exit code tells a pause and a mistake from a failure.
"""

import os
import socket
import sys
from typing import Any

from torch.distributed import TCPStore, run
from torch.distributed.elastic.multiprocessing import PContext, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from trainer import kubernetes

_LOOPBACK = "127.0.0.1"
_MISTAKE = 2  # the exit code of a rank whose config or data is wrong
_SAVE_SECONDS = 3600  # the watchdog ends ranks that are stuck, long before


def main(words: list[str]) -> None:
    store = None
    if words[0] == "--standalone":
        store = _store_on_loopback()
        words = [f"--master-addr={_LOOPBACK}", f"--master-port={store.port}", *words[1:]]
    PContext.close = _patient(PContext.close)  # type: ignore[method-assign]
    try:
        run.main(words)
    except (ChildFailedError, SignalException) as error:
        if not kubernetes.is_batch_pod():
            raise
        sys.exit(_code_for_pod(error))


def _code_for_pod(error: ChildFailedError | SignalException) -> int:
    """A Job's rules go by the exit code, and torchrun's own is always 1."""
    if isinstance(error, SignalException):
        return kubernetes.UNFINISHED
    codes = {failure.exitcode for failure in error.failures.values()}
    return next((code for code in (_MISTAKE, kubernetes.UNFINISHED) if code in codes), 1)


def _store_on_loopback() -> TCPStore:
    """torchrun's own store listens on every interface. It shares one that this process has on the same port."""
    listener = socket.create_server((_LOOPBACK, 0), backlog=1024)
    port = listener.getsockname()[1]
    return TCPStore(
        _LOOPBACK, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )


def _patient(close: Any) -> Any:
    """torchrun kills its ranks 30 seconds after it has passed on a signal, and before 2.14 has no option for that."""

    def close_after_the_save(context: PContext, death_sig: Any = None, timeout: int = 30) -> None:
        was_signalled = hasattr(sys.exc_info()[1], "sigval")
        if was_signalled:
            timeout = int(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", _SAVE_SECONDS))
        close(context, death_sig, timeout)

    return close_after_the_save


if __name__ == "__main__":
    main(sys.argv[1:])
