"""CUDA graphs. A capture changes nothing and freezes the host's values. A replay runs no Python, on fixed addresses."""

import types
import weakref

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from simulated_gpu import driver, memory, streams
from simulated_gpu.patching import plainly, replace, tensors_in

generator = types.SimpleNamespace(is_capturing=False)


class Capture:
    """The operators do run, to learn their results' shapes, and what they overwrite is put back afterwards."""

    def __init__(self, pool):
        self.pool, self.is_spoilt, self.work = pool, False, []
        self.borrowed = []  # weak references to the memory that was there before, which a graph does not keep alive
        self._addresses, self._originals, self._own = {}, [], []

    def add(self, work):
        self.work.append(work)

    def fixed(self, value, are_new=False):
        """The same tensors as a replay knows them, by their addresses."""
        return tree_map_only(torch.Tensor, lambda tensor: self._address_of(tensor, are_new), value)

    def _address_of(self, tensor, is_new):
        storage = memory.storage_of(tensor)
        if memory.block_of(tensor) is None:
            return tensor.detach() if memory.is_pinned(tensor) else tensor.detach().clone()
        place = storage.data_ptr(), storage.nbytes()
        if place not in self._addresses:
            self._addresses[place] = torch._C._construct_storage_from_data_pointer(place[0], storage.device, place[1])
            if is_new:
                self._own.append(storage)
            else:
                self.borrowed.append(weakref.ref(storage.block))
                self._originals.append((storage, storage.clone()))
        return memory.view_on(self._addresses[place], tensor)

    def add_kernel(self, kernel, arguments, options, outputs):
        outputs, with_gradients = tensors_in(self.fixed(outputs, are_new=True)), torch.is_grad_enabled()

        def replay(stream):
            with torch.set_grad_enabled(with_gradients):  # oneDNN's LSTM asks
                results = tensors_in(kernel(stream, arguments, options))
            for output, result in zip(outputs, results, strict=True):
                if output.data_ptr() != result.data_ptr():
                    output.copy_(result)

        self.add(replay)

    def undo(self):
        while self._originals:
            storage, original = self._originals.pop()
            storage.copy_(original)


class CUDAGraph:
    _capture, _has_ended, _replays = None, False, 0

    def capture_begin(self, pool=None, capture_error_mode="global", **_):
        self._stream, self._handle = streams.current_stream(), pool or memory.new_pool_handle()
        if self._stream is streams.default_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self._gpu = self._stream.device.index
        self._capture = self._stream.capture = Capture(memory.begin_pool(self._gpu, self._handle))
        self._position, generator.is_capturing = torch.cuda.get_rng_state(), True

    def capture_end(self):
        self._stream.capture = None
        with plainly(), _disable_current_modes():
            self._capture.undo()
        torch.cuda.set_rng_state(self._position)
        # Older versions leave the pool as it is when the capture has failed.
        if not self._capture.is_spoilt or torch.__version__ >= "2.13":
            memory.end_pool(self._gpu, self._handle)
        if self._capture.is_spoilt:
            raise torch.AcceleratorError("CUDA error: operation failed due to a previous error during capture")
        self._has_ended, generator.is_capturing = True, False

    def pool(self):
        if not self._has_ended:
            raise RuntimeError("Called CUDAGraph::pool() without a preceding successful capture.")
        return self._handle

    def replay(self):
        self.pool()
        streams.check()
        if any(block() is None for block in self._capture.borrowed):
            raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered (the memory was freed)")
        stream = streams.current_stream(self._gpu)
        stream.launches, self._replays = stream.launches + 1, self._replays + 1
        with plainly(), _disable_current_modes(), torch.autocast("cpu", enabled=False):
            for work in self._capture.work if self._replays < 3 or not driver.has_fault("late-replay") else ():
                work(stream)

    def reset(self):
        if self._capture and (self._has_ended or torch.__version__ >= "2.14"):
            memory.release_pool(self._gpu, self._handle)
        self._capture, self._has_ended = None, False

    def __del__(self):
        if torch is not None and memory is not None:  # at exit they may be gone
            self.reset()


def install():
    replace(torch.cuda, CUDAGraph=CUDAGraph)
