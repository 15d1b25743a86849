"""What Python sees of a tensor on a GPU: its device, the ways to and from the host, and what may be mixed with it."""

import functools
import os
import threading
from contextlib import ExitStack, nullcontext
from unittest import mock

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, _pop_mode_temporarily
from torch.utils._python_dispatch import TorchDispatchMode

from simulated_gpu import driver, memory, nvjpeg, streams
from simulated_gpu.kernels import Kernels, ambient_gpu, hide_from_dynamo, running_on
from simulated_gpu.patching import around, plainly, tensors_among, tensors_in

# These take lengths, indices or mere shapes from the host.
_MAY_MIX = {
    *("copy_", "_foreach_copy_", "__set__", "_has_compatible_shallow_copy_type", "is_set_to", "result_type"),
    *("expand_as", "view_as", "reshape_as", "is_same_size", "broadcast_tensors", "tensor_split", "index_put_"),
    *("_pack_padded_sequence", "_pad_packed_sequence", "lstm", "gru", "rnn_tanh", "rnn_relu", "ctc_loss"),
}
_TAKE_NO_HOST_SCALAR = {"stack", "cat", "concat", "equal", "index_select", "gather"}
_NEED_NO_KERNEL = {"size", "dim", "stride", "numel", "data_ptr", "untyped_storage", "__len__", "__hash__", "_parse_to"}
# With no second tensor, these only read a tensor's shape or make a view, which shares its label.
_ONLY_VIEW = {
    *("view", "t", "transpose", "permute", "squeeze", "unsqueeze", "expand", "split", "chunk", "narrow", "detach"),
    *("is_contiguous", "is_floating_point", "is_complex", "element_size", "storage_offset"),
}
_FROM_VALUES = {"tensor", "as_tensor", "asarray", "new_tensor"}


@functools.cache
def _device(gpu):
    return torch.device("cpu") if gpu is None else torch.device("cuda", gpu)


class _Crossing(torch.autograd.Function):
    """The gradient goes back to the device that the tensor came from."""

    @staticmethod
    def forward(context, tensor, gpu, options):
        context.source, context.dtype = memory.gpu_of(tensor), tensor.dtype
        return _copy_to(tensor, gpu, options)

    @staticmethod
    def backward(context, gradient):
        return gradient.to(_device(context.source), context.dtype), None, None


def _copy_to(tensor, gpu, options):
    with running_on(gpu):
        return tensor.to("cpu", **{**options, "copy": True})


def _move(tensor, gpu, **options):
    options = {name: value for name, value in options.items() if value is not None}
    if gpu == memory.gpu_of(tensor):
        with running_on(gpu):
            return tensor.to(**options)
    return _Crossing.apply(tensor, gpu, options) if tensor.requires_grad else _copy_to(tensor, gpu, options)


def _to(func, tensor, *arguments, copy=False, **options):
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*arguments[:3], **options)
    if device is not None and device.type == "meta":
        return func(tensor, *arguments, **options)
    like = arguments[0] if arguments and torch.is_tensor(arguments[0]) else tensor if device is None else None
    gpu = driver.index_of(device) if like is None else memory.gpu_of(like)
    if gpu is None and memory.gpu_of(tensor) is None:
        return func(tensor, *arguments, copy=copy, **options) if copy else func(tensor, *arguments, **options)
    copy = copy or arguments[3:] == (True,)
    return _move(tensor, gpu, dtype=dtype, non_blocking=non_blocking, memory_format=layout, copy=copy)


def _numpy(func, tensor, *arguments, **options):
    if (gpu := memory.gpu_of(tensor)) is not None and not options.get("force"):
        raise TypeError(f"can't convert cuda:{gpu} device type tensor to numpy. Use Tensor.cpu() first.")
    return func(tensor if gpu is None else _move(tensor, None), *arguments, **options)


def _tolist(func, tensor):
    if (gpu := memory.gpu_of(tensor)) is not None:
        streams.current_stream(gpu).wait_on_host("a value")
    return func(memory.as_of_now(tensor))


def _pin_memory(_func, tensor, device=None):
    if memory.gpu_of(tensor) is not None:
        raise RuntimeError("cannot pin 'torch.cuda' tensors, only dense CPU tensors can be pinned")
    if tensor.layout != torch.strided:
        return memory.pin(tensor.clone())
    # As in torch, the copy has the same strides, and so fails for an expanded tensor.
    return memory.pin(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor))


def _deepcopy(func, tensor, memo):
    with plainly():
        copy = func(tensor, memo)
    if (gpu := memory.gpu_of(tensor)) is not None and memory.block_of(copy) is None:
        memory.label(memory.storage_of(copy), gpu)
    return copy


def _pack(func, *arguments):
    """The lengths that it returns stay on the host."""
    with running_on(memory.gpu_of(arguments[0])):
        values, lengths = func(*arguments)
    vars(memory.storage_of(lengths)).pop("block", None)
    return values, lengths


_SPECIAL = {
    "to": _to,
    "cpu": lambda func, tensor, **options: _to(torch.Tensor.to, tensor, "cpu", **options),
    "cuda": lambda func, tensor, device=None, **o: _move(
        tensor, driver.index_of("cuda" if device is None else device), **o
    ),
    "type_as": lambda func, tensor, other: _to(torch.Tensor.to, tensor, other),
    "get_device": lambda func, tensor: -1 if (gpu := memory.gpu_of(tensor)) is None else gpu,
    "is_pinned": lambda func, tensor: memory.is_pinned(tensor),
    "decode_jpegs_cuda": lambda func, files, mode, device: nvjpeg.decode(files, device),
    "numpy": _numpy,
    "__array__": _numpy,
    "tolist": _tolist,
    "pin_memory": _pin_memory,
    "__deepcopy__": _deepcopy,
    "_pack_padded_sequence": _pack,
    "_pad_packed_sequence": _pack,
}


def _refuse_mixing(name, arguments, tensors, gpus, gpu):
    if name in ("__getitem__", "__setitem__") and gpus[0] is not None:
        return
    if name in _MAY_MIX or (name == "__setitem__" and not any(map(memory.block_of, tensors_in(arguments[1])))):
        return
    is_in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    for place, (tensor, other) in enumerate(zip(tensors, gpus, strict=True)):
        is_scalar = other is None and not tensor.ndim and name not in _TAKE_NO_HOST_SCALAR
        if other != gpu and not tensor.is_meta and not (is_scalar and (place or not is_in_place)):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found cuda:{gpu} and {_device(other)} ({name})"
            )


class Calls(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            attribute = getattr(func.__self__, "__name__", "")
            if attribute in ("device", "is_cuda", "is_cpu") and (gpu := memory.gpu_of(args[0])) is not None:
                return _device(gpu) if attribute == "device" else attribute == "is_cuda"
            return func(*args)
        is_dispatched = isinstance(func, torch._ops.OpOverload) and torch._C._len_torch_dispatch_stack()
        if special := _SPECIAL.get(name.removesuffix(".default")):
            return special(func, *args, **kwargs)
        if name in _NEED_NO_KERNEL or name == "device" or is_dispatched:
            return func(*args, **kwargs)
        return _call(name, func, args, dict(kwargs))


def _call(name, func, arguments, options):
    tensors = tensors_among(arguments, options)
    if name in _ONLY_VIEW and len(tensors) == 1:
        return func(*arguments, **options)
    gpus = [memory.gpu_of(tensor) for tensor in tensors]
    gpu = source = next((gpu for gpu in gpus if gpu is not None), None)
    if gpu is not None and gpus.count(gpu) < len(gpus) and name not in _FROM_VALUES:
        _refuse_mixing(name, arguments, tensors, gpus, gpu)
    if name in _FROM_VALUES and not torch.is_tensor(arguments[0]):
        gpu = None
    if (device := options.get("device")) is not None:
        gpu = driver.index_of(device)
        options["device"] = device if gpu is None else "cpu"
    if (generator := options.get("generator")) is not None and (generator.device.type == "cuda") != (gpu is not None):
        raise RuntimeError(f"Expected a '{_device(gpu).type}' device type for generator")
    if options.pop("pin_memory", False):
        return memory.pin(_call(name, func, arguments, options))
    if name in _FROM_VALUES and (gpu is not None or source is not None):
        with running_on(gpus[-1] if name != "new_tensor" and tensors else None):
            made = func(*arguments, **options)
        return _move(made, gpu)
    with running_on(gpu) if gpu is not None or source is not None or ambient_gpu() is not None else nullcontext():
        return func(*arguments, **options)


def _seeing_gpus():
    """torch sets a mode aside while it handles a call, and so also for what that call calls back."""
    return nullcontext() if any(isinstance(mode, Calls) for mode in _get_current_function_mode_stack()) else Calls()


class _Presenter(Kernels):
    """Stands in the place of a caller's dispatch mode, and shows it the devices that it would see on hardware."""

    def __init__(self, mode):
        super().__init__()
        self._mode, self.ignore_compile_internals = mode, mode.ignore_compile_internals

    @classmethod
    def _should_skip_dynamo(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if kwargs.get("device") == torch.device("cpu"):
            kwargs["device"] = _device(ambient_gpu())
        with _seeing_gpus():
            return self._mode.__torch_dispatch__(operator, types, args, kwargs)


def _swap_top_mode(mode):
    torch._C._pop_torch_dispatch_stack(None)
    torch._C._push_on_torch_dispatch_stack(mode)


def _surround_dispatch_modes():
    @around(TorchDispatchMode, "__enter__")
    def _(enter, mode):
        if mode.is_infra_mode() or isinstance(mode, Kernels):
            return enter(mode)
        stack = ExitStack()
        vars(mode).setdefault("_surroundings", []).append(stack)
        stack.enter_context(running_on(ambient_gpu()))
        enter(mode)
        presenter = _Presenter(mode)
        stack.callback(lambda: presenter)  # torch may crash when it pops a mode that nothing else holds
        _swap_top_mode(presenter)
        return mode

    @around(TorchDispatchMode, "__exit__")
    def _(leave, mode, *error):
        if not vars(mode).get("_surroundings"):
            return leave(mode, *error)
        _swap_top_mode(mode)
        with mode._surroundings.pop():
            return leave(mode, *error)


def _first_gpu(tensors):
    return next((gpu for gpu in map(memory.gpu_of, tensors) if gpu is not None), None)


def _follow_into_cpp():
    """For the code that makes tensors, or calls Python, from outside any call that a mode handles."""

    @around(torch.autograd, "_engine_run_backward")
    def _(run, *arguments, **options):
        gpu = _first_gpu(tensors_in(arguments[0]))
        with running_on(ambient_gpu() if gpu is None else gpu) if driver.contexts else nullcontext(), _seeing_gpus():
            return run(*arguments, **options)

    @around(torch._C._autograd, "_push_saved_tensors_default_hooks")
    def _(push, pack, unpack):
        def pack_on_gpu(tensor):
            with _seeing_gpus():
                return pack(tensor)

        push(pack_on_gpu, unpack)

    @around(DistributedDataParallel, "__init__")
    def _(init, ddp, module, *arguments, **options):
        with running_on(_first_gpu(module.parameters())):
            init(ddp, module, *arguments, **options)

    @around(DistributedDataParallel, "_pre_forward")
    def _(prepare, ddp, *arguments, **options):
        with running_on(_first_gpu(ddp.parameters())):
            return prepare(ddp, *arguments, **options)

    @around(torch._C, "_group_tensors_by_device_and_dtype")
    def _(group, *arguments):
        return {(part[0][0][0].device, dtype): part for (_, dtype), part in group(*arguments).items()}

    @around(threading.Thread, "_bootstrap_inner")
    def _(run, thread):
        with Calls():
            run(thread)


def _compile_for_the_cpu():
    """Inductor's kernels are no operators, and would pass by a capture. This backend still traces the model."""

    @around(torch, "compile")
    def _(compile_, model=None, **options):
        if not isinstance(model, torch.nn.Module):
            return model or (lambda function: function)
        from torch._dynamo import trace_rules

        hide_from_dynamo()
        trace_rules.SKIP_DIRS.append(os.path.dirname(install.__code__.co_filename))
        trace_rules._recompile_re()
        compiled = compile_(model, backend="aot_eager")

        @around(compiled, "forward")
        def _(forward, *arguments, **keywords):
            no_gpu = mock.patch.object(torch.accelerator, "is_available", bool)
            with running_on(_first_gpu(model.parameters())), _pop_mode_temporarily(), no_gpu:
                return forward(*arguments, **keywords)

        return compiled


def install():
    _surround_dispatch_modes()
    _follow_into_cpp()
    _compile_for_the_cpu()
    Calls().__enter__()
