"""Every private or version-dependent call into torch. tests/unit/compat/test_compat.py fails when torch moves one."""

import functools
import inspect
import io
import math
import pickle
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten
from torch.utils.data import DataLoader

_SUBCLASS = "(tensor subclass)"
# torch 2.11 takes grouped heads without being told.
_GROUPED_HEADS = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def divide_all(tensors: list[Tensor], divisor: Tensor) -> None:
    if tensors:
        torch._foreach_div_(tensors, divisor)


def total_norm(tensors: list[Tensor]) -> Tensor:
    # get_total_norm adds a Python call for each tensor, which a launch-bound step pays for.
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors)))


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate the tensors into one flat tensor. For a single contiguous tensor the result is a view."""
    return torch._utils._flatten_dense_tensors(tensors)


def unflatten(row: Tensor, like: Sequence[Tensor]) -> Sequence[Tensor]:
    return torch._utils._unflatten_dense_tensors(row, like)


def own_parameter(module: nn.Module, name: str) -> nn.Parameter | None:
    """Return the module's parameter without running a parametrization, as reading the attribute would."""
    return module._parameters.get(name)


def writes_so_far(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def generator_position() -> list[int]:
    """Return a value that changes with each draw from torch's CPU generator. Safe under a dispatch mode."""
    with _disable_current_modes():
        return torch.get_rng_state()[:64].tolist()


def leaves_of(result: Tensor) -> list[Tensor]:
    """Return the tensors to which a backward pass from `result` would give a gradient."""
    nodes = [result.grad_fn]
    seen: dict[Any, None] = {}  # a set that keeps its order
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen[node] = None
            nodes += [following for following, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]


_ROW_WISE = re.compile(
    r"(Addmm|T|Convolution|Embedding|Relu|Tanh|Sigmoid|Gelu|Silu|Add|Sub|Mul|Neg|Pow|Abs|Sum|ToCopy|View|Squeeze"
    r"|LogSoftmax|NllLoss|MseLoss|BinaryCrossEntropyWithLogits)Backward\d|torch::autograd::AccumulateGrad"
)


def may_mix_samples(loss: Tensor) -> bool:
    """Tell from its graph whether the loss is anything but a plain sum over the samples of a plain network."""
    seen: set[Any] = set()
    pending: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    while pending:
        node = pending.pop()
        if not _ROW_WISE.fullmatch(node.name()):
            return True
        following = {before for before, _ in node.next_functions if before} - seen
        seen |= following
        pending += following
    return False


def mean_in(loss: Tensor, count: float) -> str | None:
    """Tell from its graph if the loss is a mean: `certain` for torch's reduction="mean", `likely` or `possible`."""
    findings: list[str | None] = []
    nodes: list[tuple[Any, bool]] = [(loss.grad_fn, True)] if loss.grad_fn else []  # each, and if it is a plain term
    while nodes and len(findings) < 1000:
        node, is_term = nodes.pop()
        name = node.name()
        factor = _constant_factor(node)
        is_mean = name.startswith("Mean") and count in (
            *node._saved_self_sym_sizes[:1],
            math.prod(node._saved_self_sym_sizes),
        )
        if getattr(node, "_saved_reduction", None) == 1 or is_mean:
            findings.append("certain" if is_term and not is_mean else "likely")
        elif name.startswith(("Mean", "Div", "Var", "Std", "CompiledFunction")) or math.isclose(factor * count, 1):
            findings.append("possible")
        elif factor == count:  # this makes a sum of a mean, and a square of a sum
            findings += ["possible" if _is_sum(before, count) else None for before, _ in node.next_functions if before]
        elif node._input_metadata[0].shape and name != "StackBackward0":
            findings.append(None)
        else:
            adds = name in ("AddBackward0", "ToCopyBackward0", "CloneBackward0")
            findings += [] if adds else [None]
            nodes += [(before, is_term and adds) for before, _ in node.next_functions if before]
    if set(findings) == {"certain"}:
        return "certain"
    if {"certain", "likely"} & set(findings):
        return "likely"
    return "possible" if "possible" in findings else None


def _is_sum(node: Any, count: float) -> bool:
    divisor = getattr(node, "_saved_other", None) if node.name() == "DivBackward0" else None
    divides_by_few = divisor is not None and torch.as_tensor(divisor).numel() == 1 and 2 * divisor <= count
    if node.name() in ("AddBackward0", "NegBackward0") or divides_by_few or _constant_factor(node) * count >= 2:
        return any(_is_sum(before, count) for before, _ in node.next_functions if before)
    return node.name() == "SumBackward0" or getattr(node, "_saved_reduction", None) == 2


def _constant_factor(node: Any) -> float:
    saved = (
        [getattr(node, name, None) for name in ("_saved_self", "_saved_other")] if "MulBackward" in node.name() else []
    )
    constants = [torch.as_tensor(value) for value in saved if value is not None]
    return constants[0].item() if len(constants) == 1 and constants[0].numel() == 1 else 0.0


def with_versions_of(state_dict: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Copy the state dict's module versions onto `values`. Some modules, such as MNASNet, do not load without."""
    versioned: Any = OrderedDict(values)
    versioned._metadata = getattr(state_dict, "_metadata", None)
    return versioned


def in_plain_tensors(tensor: Any) -> Any:
    """Take a tensor subclass apart, such as a quantised optimizer's moments. A checkpoint holds plain tensors only."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor
    names, context = tensor.__tensor_flatten__()
    kind = type(tensor)
    inner = {name: getattr(tensor, name) for name in names}
    form = {"context": context, "shape": tuple(tensor.shape), "stride": tensor.stride()}
    return {_SUBCLASS: (kind.__module__, kind.__name__), "inner": inner, **form}


def from_plain_tensors(value: Any) -> Any:
    """Undo `in_plain_tensors`. The class must be imported already: a checkpoint never imports anything."""
    if not isinstance(value, dict) or _SUBCLASS not in value:
        return value
    module, name = value[_SUBCLASS]
    kind = getattr(sys.modules[module], name)
    return kind.__tensor_unflatten__(value["inner"], value["context"], value["shape"], value["stride"])


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int, scale: float | None, window: int
) -> Any:
    """Causal attention within each sequence. A causal call takes the flash kernel, and never cuDNN's."""
    options: dict[str, Any] = {"scale": scale, "window_size": (window, 0), **_GROUPED_HEADS}
    return varlen_attn(query, key, value, bounds, bounds, longest, longest, **options)


def compiling_recomputed_blocks() -> AbstractContextManager[Any]:
    """Let the compiler into a recomputed block that has a side effect, such as setting a context variable."""
    return torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)


def uncompiled(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def on_compilation(start: Callable[[], None], end: Callable[[], None]) -> None:
    from torch._dynamo.callback import callback_handler

    callback_handler.register_start_callback(lambda *_: start())
    callback_handler.register_end_callback(lambda *_: end())


def import_optimizers_dependencies() -> None:
    import torch._dynamo  # noqa: F401


def set_divisor_and_skip(optimizer: Any, divisor: Tensor, skip: Tensor) -> None:
    """Pass the divisor and the skip flag to a fused optimizer, in the way that GradScaler does."""
    optimizer.grad_scale = divisor
    optimizer.found_inf = skip


def without_buffer_sync() -> dict[str, Any]:
    """Return the DDP argument that turns off buffer broadcasts. torch 2.13 renamed it."""
    newer = "forward_sync_buffers" in inspect.signature(DistributedDataParallel.__init__).parameters
    return {"forward_sync_buffers" if newer else "broadcast_buffers": False}


def stop_timing_iterations(ddp: DistributedDataParallel) -> None:
    """DDP times its first ten iterations and every hundredth, and waits for the GPU to do so."""
    ddp._set_ddp_runtime_logging_sample_rate(2**30)


def unhook(ddp: DistributedDataParallel) -> None:
    ddp._remove_autograd_hooks()


def collectives_so_far(group: Any) -> int:
    return group._get_sequence_number_for_group()


def abort_groups() -> None:
    """Abort the process groups. Destroying them would wait for NCCL's pending work."""
    torch.distributed.distributed_c10d._abort_process_group()


def flight_record(nccl: bool, ranks: int) -> bytes:
    content = getattr(torch._C._distributed_c10d, "_dump_nccl_trace" if nccl else "_dump_fr_trace", bytes)()
    if nccl or not content:
        return content
    record = pickle.loads(content)  # gloo leaves its groups out, and torchfrtrace needs them
    for name, description in {entry["process_group"] for entry in record.get("entries", [])}:
        record["pg_config"].setdefault(name, {"name": name, "desc": description, "ranks": str([*range(ranks)])})
    return pickle.dumps(record)


def built_architectures() -> str:
    """Like get_arch_list, which may return nothing for an unusable GPU. After this call, forks cannot use CUDA."""
    return getattr(torch._C, "_cuda_getArchFlags", str)() or ""


def release_unfinished_capture(graph: torch.cuda.CUDAGraph, device: torch.device, pool: Any) -> None:
    """Free a failed capture's memory. Before torch 2.14 it stays held, and stops the allocator from freeing any."""
    with suppress(RuntimeError):
        graph.pool()
        return  # it did end, so resetting the graph releases its pool
    if torch.__version__ < "2.14":
        for undo in (torch._C._cuda_endAllocateToPool, torch._C._cuda_releasePool):
            with suppress(RuntimeError):  # torch may have done this already
                undo(device.index, pool)


class TensorUnpickler(pickle.Unpickler):
    """Puts the tensors that were pickled on any GPU on `device`. pickle itself would send them back to that GPU."""

    def __init__(self, file: Any, device: torch.device | str) -> None:
        super().__init__(file)
        self._places = {f"cuda:{index}": str(device) for index in range(128)}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return lambda content: torch.load(io.BytesIO(content), self._places, weights_only=False)
        return super().find_class(module, name)


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def kill_workers(loader: DataLoader) -> None:
    iterator: Any = loader._iterator
    if iterator is not None:
        iterator._shutdown_workers()
        for worker in iterator._workers:
            worker.kill()


no_torch_function: Any = torch._C._disabled_torch_function_impl


def wrapper_tensor(kind: Any, shape: Sequence[int], dtype: torch.dtype) -> Any:
    """Make a tensor of a subclass that has no memory of its own."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=torch.device("cpu"))


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def forget_sharding(module: nn.Module) -> None:
    """Take the module out of FSDP's register, which would refuse to shard it a second time."""
    from torch.distributed._composable_state import _module_state_mapping

    _module_state_mapping.pop(module, None)


def _parameter_groups(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    return getattr(state, "_fsdp_param_groups", None) or list(filter(None, [state._fsdp_param_group]))


def around_exchanges(unit: nn.Module, context: Callable[[], AbstractContextManager[Any]]) -> None:
    """Enter `context` wherever FSDP gathers the unit's weights or scatters its gradients, and so waits for others."""

    def within(method: Callable[..., Any], *arguments: Any) -> Any:
        with context():
            return method(*arguments)

    for group in _parameter_groups(unit):
        for name in ("pre_forward", "pre_backward", "post_backward", "finalize_backward"):
            setattr(group, name, functools.partial(within, getattr(group, name)))


def abandon_sharded_pass(root: Any) -> None:
    """Put FSDP back where it is between two passes. This calls no collective."""
    state = root._get_fsdp_state()
    if not state._is_root:  # no pass has begun yet
        return
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
        return
    if state._device.type == "cuda":  # these may still use the buffers that are freed below
        for stream in ("all_gather_stream", "reduce_scatter_stream", "all_reduce_stream"):
            torch.cuda.current_stream().wait_stream(getattr(state._comm_ctx, stream))
    state._comm_ctx.all_gather_state = state._comm_ctx.reduce_scatter_state = None
    state._comm_ctx.post_forward_order.clear()
    state._state_ctx.iter_forward_root = None
    state._state_ctx.post_backward_final_callback_queued = False
    for each in state._state_ctx.all_states:
        each._training_state = idle = type(each._training_state).IDLE
        for group in _parameter_groups(each._modules[0]):
            group._all_gather_result = group._partial_reduce_output = None
            group._post_forward_indices.clear()
            group._training_state = idle
            group.reshard()


def forget_forward_order(root: Any) -> None:
    """FSDP prefetches by the order of the forward calls, and keeps that of any pass which had no backward pass."""
    state = root._get_fsdp_state()
    if not state._is_root:  # no pass has begun yet
        return
    state._comm_ctx.post_forward_order.clear()
    for each in state._state_ctx.all_states:
        for group in _parameter_groups(each._modules[0]):
            group._post_forward_indices.clear()


class SkippedCollectives(TorchDispatchMode):
    """Leaves out each group's first so many collectives. Their outputs keep whatever they held."""

    def __init__(self, counts: dict[Any, int]) -> None:
        super().__init__()
        self._left = {group.group_name: count for group, count in counts.items()}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        names = [argument.name for argument in operator._schema.arguments] if operator.namespace == "c10d" else []
        if "process_group" in names:
            group = torch.distributed.ProcessGroup.unbox(args[names.index("process_group")]).group_name
            if self._left.get(group):
                self._left[group] -= 1
                done: Any = torch.futures.Future()
                done.set_result(None)
                return args[0], torch._C._distributed_c10d._create_work_from_future(done).boxed()
        return operator(*args, **kwargs or {})


def fake_tensors() -> Any:
    """Return a mode in which new tensors have a shape and a dtype, and no memory."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def storage_key(tensor: Tensor) -> int:
    """Identify a tensor's memory. A fake tensor has no address."""
    return tensor.untyped_storage()._cdata


def set_allocator(settings: str) -> None:
    torch._C._accelerator_setAllocatorSettings(settings)


def sync_batch_norm(inputs: torch.Tensor, *arguments: Any) -> torch.Tensor:
    """Call the kernels of nn.SyncBatchNorm, with weight, bias, running mean, running variance, eps and momentum."""
    from torch.nn.modules._functions import SyncBatchNorm

    group = torch.distributed.group.WORLD
    return SyncBatchNorm.apply(inputs, *arguments, group, torch.distributed.get_world_size())


@contextmanager
def forward_replaced(module: nn.Module, forward: Any) -> Iterator[None]:
    """Replace a module's forward for a while. Unlike a wrapper module, this keeps the parameters' names."""
    before = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        vars(module).pop("forward", None)
        if before is not None:
            module.forward = before


def remove_child(module: nn.Module, name: str) -> None:
    """Take a child out if the module itself holds it. `hasattr` would also find one that a wrapper only passes on."""
    module._modules.pop(name, None)


def plain_attributes(owner: Any) -> dict[str, Any]:
    """Return an object's attributes, without the dict in which a module keeps its children."""
    return {name: value for name, value in getattr(owner, "__dict__", {}).items() if name != "_modules"}
