"""`python -m trainer.runtime.torchrun` is torchrun as `fit` and the launch scripts start it.

After a signal it leaves the ranks time to finish their step and save. With --standalone it listens on loopback alone.
"""

import os
import socket
import sys
from typing import Any

from torch.distributed import TCPStore, run
from torch.distributed.elastic.multiprocessing import PContext

_LOOPBACK = "127.0.0.1"
_SAVE_SECONDS = 3600  # the watchdog ends ranks that are stuck, long before


def main(words: list[str]) -> None:
    store = None
    if words[0] == "--standalone":
        store = _store_on_loopback()
        words = [f"--master-addr={_LOOPBACK}", f"--master-port={store.port}", *words[1:]]
    PContext.close = _patient(PContext.close)  # type: ignore[method-assign]
    run.main(words)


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
