"""The calls that capture and replay a CUDA graph."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch

from trainer import compat

T = TypeVar("T")

# An epoch's short last batch and evaluation run eagerly, and cannot use the memory that the graph holds.
_ROOM_FOR_EAGER_WORK = 1.5


class CudaGraph:
    """Records the kernels of one step, and launches them all again with a single call."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graph = torch.cuda.CUDAGraph()

    def capture(self, work: Callable[[], T]) -> T:
        """Capture `work` without running its kernels. Each replay fills the tensors that it returns."""
        torch.cuda.empty_cache()
        reserved = torch.cuda.memory_reserved(self._device)
        try:
            result = self._capture(self._graph, work)
        except Exception:
            # The device's generator is left in capture mode, and dropout would raise. One more capture mends that.
            with suppress(Exception):
                self._capture(torch.cuda.CUDAGraph(), lambda: torch.zeros(1, device=self._device))
            raise
        held = torch.cuda.memory_reserved(self._device) - reserved
        if torch.cuda.mem_get_info(self._device)[0] < _ROOM_FOR_EAGER_WORK * held:
            raise MemoryError(f"the graph holds {held >> 20} MB, which leaves too little for eager steps beside it")
        return result

    def _capture(self, graph: torch.cuda.CUDAGraph, work: Callable[[], T]) -> T:
        stream = torch.cuda.current_stream(self._device)
        pool = torch.cuda.graph_pool_handle()
        try:
            # thread_local: the loader's pinning thread and NCCL's watchdog go on calling CUDA meanwhile.
            with warnings.catch_warnings(), torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                warnings.simplefilter("ignore")
                torch.cuda.set_sync_debug_mode("error")  # a sync then raises before it can spoil the capture
                try:
                    return work()
                finally:
                    torch.cuda.set_sync_debug_mode("default")
        except Exception:
            compat.release_unfinished_capture(graph, self._device, pool)
            raise

    def replay(self) -> None:
        self._graph.replay()

    def release(self) -> None:
        """Free the graph, before the process group ends. This does not wait for the GPU, which a dead peer may block.

        That is safe with a replay under way, as torch reuses a graph's memory only by freeing it, which does wait.
        """
        with suppress(RuntimeError):  # the capture may have failed
            self._graph.reset()
