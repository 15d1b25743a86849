"""What happens to each operator on a GPU, in the forward and the backward pass, below every other dispatch mode."""

import functools
import math
import threading
import weakref
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from simulated_gpu import driver, graphs, memory, streams
from simulated_gpu.patching import plainly, replace, tensors_among, tensors_in


class _OfThread(threading.local):
    gpu = None


_thread = _OfThread()
_CPU = torch.device("cpu")
_MOST_FILLED = 1 << 27  # elements
_PRODUCTS = ("mm", "addmm", "bmm", "convolution", "convolution_backward")
_NARROW = (torch.bfloat16, torch.float16)
_FILTER_SIZES = {"_upsample_bilinear2d_aa": 2, "_upsample_bicubic2d_aa": 4}


def ambient_gpu():
    """The GPU of the Python call under way. Its C++ code takes that GPU for the CPU, and makes tensors there."""
    return _thread.gpu


class running_on:
    """A class, since contextlib's generator would cost more than most operators on the tests' tiny tensors."""

    def __init__(self, gpu):
        self._gpu = gpu

    def __enter__(self):
        self._before, _thread.gpu = _thread.gpu, self._gpu
        self._is_first = not torch._C._len_torch_dispatch_stack()
        if self._is_first:
            torch._C._push_on_torch_dispatch_stack(KERNELS)

    def __exit__(self, *_):
        _thread.gpu = self._before
        if self._is_first:
            torch._C._pop_torch_dispatch_stack(None)


class _Traits(NamedTuple):
    name: str
    is_kernel: bool
    is_random: bool
    waits: bool  # for a value, or for the size of its result
    written: list[int]


@functools.cache
def _traits(operator):
    name, tags = operator.overloadpacket.__name__, operator.tags
    only_reshapes = operator.is_view or torch.Tag.inplace_view in tags or name in ("_unsafe_view", "set_")
    only_reshapes &= name.lstrip("_") not in ("indices", "values")  # the parts of a sparse tensor need labels too
    return _Traits(
        name,
        operator.namespace not in ("profiler", "c10d", "prim") and not only_reshapes,
        torch.Tag.nondeterministic_seeded in tags,
        torch.Tag.data_dependent_output in tags or (torch.Tag.dynamic_output_shape in tags and name != "index"),
        [
            place
            for place, part in enumerate(operator._schema.arguments)
            if part.alias_info and part.alias_info.is_write
        ],
    )


class Kernels(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        return True

    @classmethod
    def _should_skip_dynamo(cls):
        """torch's wrapper for that slows each operator, so `hide_from_dynamo` adds it only once a model is compiled."""
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with plainly():
            if not isinstance(operator, torch._ops.OpOverload) or not (traits := _traits(operator)).is_kernel:
                return operator(*args, **(kwargs or {}))
            return _dispatch(operator, traits, args, dict(kwargs or {}))


KERNELS = Kernels()


@functools.cache
def hide_from_dynamo():
    Kernels.__torch_dispatch__ = torch._disable_dynamo(Kernels.__torch_dispatch__, recursive=True)


def _dispatch(operator, traits, arguments, options):
    inputs = list(map(memory.plain_storage_of, tensors_among(arguments, options)))
    blocks = [storage.block for storage in inputs if "block" in storage.__dict__]
    target = blocks[0].gpu if blocks else None if inputs else ambient_gpu()
    if (device := options.get("device")) is not None:
        target = ambient_gpu() if device.type == "cpu" else driver.index_of(device)
        options["device"] = _CPU if device.type == "cuda" else device
    gpu = blocks[0].gpu if target is None and blocks else target
    if gpu is None:
        return operator(*arguments, **options)
    driver.touch(gpu)
    streams.check()
    stream = streams.current_stream(gpu)
    if reason := _reason_to_wait(traits, arguments, options, target, stream):
        stream.wait_on_host(reason)
    if traits.name == "_local_scalar_dense":
        return operator(memory.as_of_now(arguments[0]))
    _refuse(traits, arguments, blocks, stream)
    result, written = _launch(operator, traits, arguments, options, inputs, target, stream)
    stream.launches += not traits.waits and not reason
    if traits.written:
        changed = [arguments[place] for place in traits.written if place < len(arguments)]
        written += map(memory.plain_storage_of, tensors_in(changed))
    for storage in written:
        block = storage.__dict__.get("block")
        if block and not traits.name.startswith("empty"):
            block.writer = stream, stream.launches
    if driver.settings.blocks_launches:
        stream.submit(lambda _: None)
    return result


def _reason_to_wait(traits, arguments, options, target, stream):
    if traits.name in ("copy_", "_to_copy"):
        is_in_place = traits.name == "copy_"
        source, target = (arguments[1], memory.gpu_of(arguments[0])) if is_in_place else (arguments[0], target)
        if torch.is_tensor(source) and (memory.gpu_of(source) is None) != (target is None):
            is_queued = options.get("non_blocking") or arguments[2:] == (True,)
            if not is_queued or (stream.capture and not memory.is_pinned(source)):
                return "a copy to the host" if target is None else "a copy to the GPU"
    elif traits.name in ("index", "index_put_", "index_put", "_index_put_impl_"):
        indices = tensors_in(arguments[1])
        only_fills = traits.name != "index" and not arguments[2].ndim
        if not only_fills and any(index.dtype == torch.bool for index in indices):
            return "a mask"
        if any(memory.gpu_of(index) is None and index.ndim for index in indices):
            return "an index on the host"
    elif traits.waits and options.get("output_size") is None:
        return "a value" if traits.name == "_local_scalar_dense" else traits.name
    return None


def _refuse(traits, arguments, blocks, stream):
    for block in blocks:
        if block.writer and not stream.comes_after(*block.writer) and block.gpu == stream.device.index:
            raise AssertionError(f"{traits.name} uses a tensor that another stream wrote, and has not waited for it.")
    if traits.is_random and graphs.generator.is_capturing and not stream.capture:
        raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
    if size := _FILTER_SIZES.get(traits.name):  # its weights must fit into 48 KB, with at least one row of threads
        scales = (old / new for old, new in zip(arguments[0].shape[2:], arguments[1], strict=True))
        down, across = (1 + 2 * math.ceil(size / 2 * max(scale, 1)) for scale in scales)
        if (need := 4 * (32 * across + 33 * down)) > 49152:
            raise RuntimeError(f"Please reduce the scale factor. Too much shared memory required: {need} vs 49152")


def _launch(operator, traits, arguments, options, inputs, target, stream):
    """`inputs` are the storages of the tensors among the arguments. Return the result and its storages."""
    capture = stream.capture
    if traits.name in ("empty", "new_empty") and (size := math.prod(arguments[-1])) > driver.memory_bytes():
        memory.allocators[target].take(size, None)  # before the host refuses it in other words
    delayed = weakref.ref(memory.storage_of(arguments[0])) if traits.name in ("fill_", "copy_") else lambda: None

    def kernel(stream, arguments, options):
        if (storage := delayed()) is not None and not stream.capture:
            memory.delay_write(storage, stream)
        try:
            if traits.is_random and not any(isinstance(a, torch.Generator) for a in (*arguments, *options.values())):
                with _drawing_on(stream.device.index):
                    return operator(*arguments, **options)
            if traits.name == "empty" and math.prod(arguments[0]) > _MOST_FILLED:
                return _unfilled(operator, arguments, options)
            if traits.name == "histc":  # only the GPU's kernel takes whole numbers
                return operator(arguments[0].float(), *arguments[1:], **options).to(arguments[0].dtype)
            if traits.name in _PRODUCTS and arguments[0].dtype in _NARROW and not options:
                return _on_tensor_cores(operator, arguments)
            return operator(*arguments, **options)
        except (IndexError, RuntimeError) as error:
            if not ("out of range in self" in str(error) or "is out of bounds" in str(error)):
                raise
        stream.fail_assertion()
        harmless = tree_map_only(torch.Tensor, lambda t: t if t.is_floating_point() else t * 0, arguments)
        return operator(*harmless, **options)

    fixed = capture and capture.fixed((arguments, options))
    result = kernel(stream, arguments, options)
    outputs = list(map(memory.plain_storage_of, tensors_in(result)))
    if target is not None:
        for storage in outputs:
            if "block" not in storage.__dict__ and id(storage) not in map(id, inputs):
                memory.label(storage, target, capture and capture.pool)
    if capture and (traits.name.startswith(("empty", "new_empty")) or _is_lost_in_replays(traits)):
        capture.fixed(result, are_new=True)
    elif capture:
        capture.add_kernel(kernel, *fixed, result)
    return result, outputs


def _on_tensor_cores(operator, arguments):
    """They add up in float32. A CPU without 16-bit arithmetic would take many times as long for the same."""
    dtype = arguments[0].dtype
    widened = [each.float() if torch.is_tensor(each) else each for each in arguments]
    return tree_map_only(torch.Tensor, lambda result: result.to(dtype), operator(*widened))


def _unfilled(operator, arguments, options):
    """Deterministic mode fills new memory, and so would make the host really provide all that a search sets aside."""
    settings = torch.utils.deterministic
    before, settings.fill_uninitialized_memory = settings.fill_uninitialized_memory, False
    try:
        return operator(*arguments, **options)
    finally:
        settings.fill_uninitialized_memory = before


def _is_lost_in_replays(traits):
    return traits.name.startswith("_fused_") and driver.has_fault("replay")


@contextmanager
def _drawing_on(gpu):
    """The CPU's kernels draw from the CPU's generator, so it is lent the GPU's state."""
    host, device = torch.default_generator, torch.cuda.default_generators[gpu]
    before = host.get_state()
    host.set_state(device.get_state())
    try:
        yield
    finally:
        device.set_state(host.get_state())
        host.set_state(before)


def install():
    replace(torch.nn.RNNBase, flatten_parameters=lambda self: None)  # only cuDNN needs that
