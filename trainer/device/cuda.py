"""All code that runs only on a GPU."""

import copy
import dataclasses
import gc
import os
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from trainer import compat
from trainer.config.schema import TrainConfig
from trainer.launcher import Launch


def prepare_environment() -> None:
    """Set the variables of NCCL and cuBLAS, which read them once at their start. The user's own values are kept."""
    # torch warns of the older of the two names.
    size = os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE") or "2000"
    os.environ["TORCH_FR_BUFFER_SIZE"] = size
    # NCCL's watchdog would abort the rank for a fault of its GPU before the rank could say what it was.
    os.environ.setdefault("TORCH_NCCL_RETHROW_CUDA_ERRORS", "0")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # allows deterministic matrix products


def allow_sharing(launch: Launch) -> None:
    """Let ranks share a GPU. NCCL refuses that within one host, so each rank poses as a host and uses sockets."""
    os.environ.update(NCCL_HOSTID=f"ddp-trainer-rank-{launch.rank}", NCCL_IB_DISABLE="1")


@contextmanager
def bound(device: torch.device) -> Iterator[None]:
    """Makes the GPU current, on a stream of its own. This must be the first CUDA call, or GPU 0 gets a context.

    A caller that had started CUDA gets its device back, and no other GPU is touched for that.
    """
    with torch.cuda.device(device) if torch.cuda.is_initialized() else nullcontext():
        torch.cuda.set_device(device)
        torch.cuda.synchronize(device)  # the caller's own work may be queued on the stream that we leave
        callers = torch.cuda.current_stream(device)
        generator = torch.cuda.get_rng_state(device)
        ours = torch.cuda.Stream(device)  # the default stream cannot be captured
        torch.cuda.set_stream(ours)
        try:
            yield
        finally:
            with suppress(RuntimeError):  # the GPU may have failed
                torch.cuda.set_stream(callers)
                torch.cuda.set_rng_state(generator, device)
                callers.wait_stream(ours)  # the host must not wait, since a failed job's queue may never end


@contextmanager
def tuned(config: TrainConfig) -> Iterator[None]:
    """Set torch's flags for a job. A caller that has asked torch for deterministic kernels or no TF32 keeps that."""
    cudnn = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    turns_on = (config.deterministic or config.invariant) and not was_deterministic
    with ExitStack() as undo:
        if turns_on:
            torch.use_deterministic_algorithms(True)
            undo.callback(torch.use_deterministic_algorithms, False)
        undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        cudnn.benchmark = not (turns_on or was_deterministic or cudnn.deterministic)
        with suppress(RuntimeError):  # torch refuses to read these once the caller has used its newer TF32 settings
            allowed = config.tf32 and cudnn.allow_tf32  # which is true until someone turns it off
            for backend, before in [(cudnn, cudnn.allow_tf32), (matmul, matmul.allow_tf32)]:
                undo.callback(setattr, backend, "allow_tf32", before)
                backend.allow_tf32 = allowed  # type: ignore[attr-defined]
        yield


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """On an H100, torch prefers cuDNN's attention, which builds and keeps a plan for each new shape."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


@contextmanager
def growing_segments() -> Iterator[None]:
    """Passes of ever new sizes would leave the allocator's fixed segments in pieces. The user's settings are kept."""
    is_ours = not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys()
    if is_ours:
        compat.set_allocator("expandable_segments:True")
    try:
        yield
    finally:
        if is_ours:
            compat.set_allocator("expandable_segments:False")


def seed(device: torch.device, value: int) -> None:
    torch.cuda.default_generators[device.index].manual_seed(value)


def peak_memory_bytes(device: torch.device) -> int:
    return torch.cuda.max_memory_allocated(device)


def forget_peak_memory(device: torch.device) -> None:
    torch.cuda.reset_peak_memory_stats(device)


def release_memory() -> None:
    """Free a finished job's tensors, which are in reference cycles, and torch's cache, which counts as used memory."""
    gc.collect()
    torch.cuda.empty_cache()


def free_memory_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0]


def available_memory_bytes(device: torch.device) -> int:
    """Return what is free or already this process's."""
    return free_memory_bytes(device) + torch.cuda.memory_reserved(device)


def identity(device: torch.device) -> tuple[str, str]:
    """Return the GPU's PCI address and its UUID."""
    gpu: Any = torch.cuda.get_device_properties(device)
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0", f"GPU-{gpu.uuid}"


def blocks_launches() -> bool:
    return os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"


def nearby_cores(device: torch.device) -> str:
    """The cores of the GPU's NUMA node, such as "0-15,32-47"; empty if Linux does not say."""
    address, _ = identity(device)
    try:
        return Path("/sys/bus/pci/devices", address, "local_cpulist").read_text().strip()
    except OSError:
        return ""


def map_tensors(
    move: Callable[[torch.Tensor], torch.Tensor], batch: Any, other: Callable[[Any], Any] = lambda item: item
) -> Any:
    """Apply `move` to each tensor in a batch and `other` to every other leaf, keeping the containers' types."""
    if isinstance(batch, torch.Tensor):
        return move(batch)
    if isinstance(batch, PackedSequence):  # its batch sizes must stay on the host
        data, _, *orders = batch
        return PackedSequence(move(data), batch.batch_sizes, *map_tensors(move, orders))
    if isinstance(batch, list | tuple):
        items = [map_tensors(move, item, other) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, Mapping):
        moved = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        moved.update({key: map_tensors(move, value, other) for key, value in batch.items()})
        return moved
    if dataclasses.is_dataclass(batch):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(record, field.name, map_tensors(move, getattr(batch, field.name), other))
        return record
    return other(batch)


def pinnable(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a tensor whose elements share memory, such as an expanded one, since torch cannot pin it."""
    return tensor.contiguous() if tensor.layout == torch.strided and 0 in tensor.stride() else tensor


class Uploader:
    """Copies large tensors on a side stream. The host runs ahead, so such a copy overlaps the step before."""

    _LARGE_BYTES = 1 << 20

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def __call__(self, batch: Any) -> Any:
        return map_tensors(self._upload, batch, self._upload_object)

    def _upload_object(self, item: Any) -> Any:
        """A batch of a class of its own, such as a graph library's, knows how to move itself."""
        return item.to(self._device) if callable(getattr(item, "to", None)) else item

    def _upload(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device == self._device:
            return tensor
        # A copy from pageable memory would block the host.
        pinned = tensor if tensor.is_cuda or tensor.is_pinned() else pinnable(tensor).pin_memory()
        if tensor.numel() * tensor.element_size() < self._LARGE_BYTES:
            return pinned.to(self._device, non_blocking=True)
        return self.aside(lambda: pinned.to(self._device, non_blocking=True))

    def aside(self, work: Callable[[], Any]) -> Any:
        main = torch.cuda.current_stream(self._device)

        def hand_over(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.is_cuda:
                tensor.record_stream(main)
            return tensor

        with torch.cuda.stream(self._stream):
            result = work()
        main.wait_stream(self._stream)
        return map_tensors(hand_over, result)


class Download:
    """A small tensor on its way to the host. Reading it waits for its own step, not for those queued since."""

    _NOT_YET = -(2.0**100)

    def __init__(self, tensor: torch.Tensor) -> None:
        self._host = torch.full(tensor.shape, self._NOT_YET, dtype=tensor.dtype, pin_memory=True)
        self._host.copy_(tensor, non_blocking=True)
        self._arrived = torch.cuda.Event()
        self._arrived.record()

    def tolist(self) -> list[float]:
        self._arrived.synchronize()
        return self._host.tolist()

    def has_arrived(self) -> bool:
        return self._NOT_YET not in self._host.tolist()
