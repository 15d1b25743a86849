"""Follows every operator and every Triton launch, and keeps the books."""

import weakref
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_NO_KERNEL = ("empty", "new_empty", "detach", "_unsafe_view", "lift_fresh", "scalar_tensor", "all_gather_copy_in")
_ONLY_WRITE = ("zero_", "fill_", "zeros_like", "ones_like", "new_zeros", "new_ones", "new_full")
_PICK = ("embedding", "index_select", "index", "gather")  # these read only what they return
_WAIT = ("_local_scalar_dense", "nonzero", "is_nonzero", "equal", "masked_select")
_OVERWRITING_KERNELS = ("_triton_rope", "_swiglu_backward_kernel")


def _bytes(tensors):
    """An expanded tensor moves no more than its memory holds."""
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class Meter(TorchDispatchMode):
    """`traffic` is the bytes that are read and written by all kernels but the products and attention."""

    def __init__(self):
        super().__init__()
        self._sizes = {}
        self.live = 0
        self.restart()

    def restart(self):
        self.peak = self.live
        self.kernels = self.traffic = self.waits = self.unaligned = 0

    @contextmanager
    def running(self):
        from triton.runtime.jit import JITFunction

        def resize(storage, size, really=torch.UntypedStorage.resize_):  # FSDP frees a gathered weight so
            really(storage, size)
            self._note(storage)

        def launch(kernel, *arguments, **options):
            self.kernels += 1
            moved = _bytes(set(_tensors(arguments, options)))
            self.traffic += 2 * moved if kernel.__name__ in _OVERWRITING_KERNELS else moved

        resizing = mock.patch.object(torch.UntypedStorage, "resize_", resize)
        with resizing, mock.patch.object(JITFunction, "run", launch), self:
            yield

    def _note(self, storage):
        key = storage._cdata
        if key not in self._sizes:
            weakref.finalize(storage, self._forget, key)
        self.live += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key] = storage.nbytes()
        self.peak = max(self.peak, self.live)

    def _forget(self, key):
        self.live -= self._sizes.pop(key)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # it comes back with its shard
        if name in _WAIT:
            self.waits += 1
            return True
        # It has no fake kernel, so torch would run the real one on gigabytes of zeros. It works in place.
        result = None if name == "_fused_adamw_" else operator(*args, **kwargs or {})
        if operator.is_view or operator.namespace in ("prim", "profiler"):
            return result
        outputs = _tensors(result)
        for tensor in outputs:
            self._note(tensor.untyped_storage())
        if operator.namespace != "c10d" and not name.startswith(_NO_KERNEL):
            self.kernels += 1
            self._add(name, _tensors(args, kwargs), outputs)
        return result

    def _add(self, name, inputs, outputs):
        if name in ("mm", "addmm", "addmm_", "bmm"):
            matrices = [each for each in (*inputs, *outputs) if each.ndim > 1]
            self.unaligned += any(max(each.stride()[-2:]) * each.element_size() % 16 for each in matrices)
        elif name in _ONLY_WRITE:
            self.traffic += _bytes(outputs)
        elif name in _PICK:
            self.traffic += 2 * _bytes(outputs)
        elif name in ("copy_", "_foreach_copy_"):
            self.traffic += _bytes(inputs)
        elif name == "scatter_add_":
            self.traffic += _bytes(inputs[1:])
        elif name == "_fused_adamw_":
            self.traffic += 2 * _bytes(inputs)
        elif "attn" not in name and "attention" not in name:
            self.traffic += _bytes(inputs) + _bytes(outputs)
