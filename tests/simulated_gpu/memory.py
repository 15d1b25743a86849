"""Which GPU a tensor is on, and a caching allocator with a limit. The label is on the storage, so views share it."""

import collections
import itertools
import types

import torch

from simulated_gpu import driver, streams
from simulated_gpu.patching import plainly, replace

_pool_numbers = itertools.count(1)
_MOST_DELAYED_BYTES = 1024
_is_within_vmap = torch._C._functorch.is_batchedtensor


class Allocator:
    def __init__(self):
        self.allocated = self.peak = 0
        self.reserved = 0  # freed blocks stay in the cache
        self.pools = {}  # each graph's own memory, by the pool's handle

    def held(self):
        return self.reserved + sum(pool.size for pool in self.pools.values())

    def take(self, size, pool):
        if pool or self.allocated + size > self.reserved:
            if self.held() + size > driver.memory_bytes():
                self.empty_cache()
            if self.held() + size > driver.memory_bytes():
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size / 2**20:.2f} MiB.")
        if pool:
            pool.size += size
        else:
            self.allocated += size
            if self.allocated > self.reserved:
                self.reserved = self.allocated
            if self.allocated > self.peak:
                self.peak = self.allocated

    def empty_cache(self):
        if not any(pool.is_capturing for pool in self.pools.values()):
            self.reserved = self.allocated
            self.pools = {handle: pool for handle, pool in self.pools.items() if pool.users}


allocators = collections.defaultdict(Allocator)


class Block:
    """A storage's label. It lives exactly as long as the storage does."""

    counted = 0

    def __init__(self, gpu, size, pool=None):
        self.gpu, self.writer, self._allocator = gpu, None, allocators[gpu]
        self._allocator.take(size, pool)
        self.counted = 0 if pool else size

    def recount(self, size):
        self._allocator.allocated, self.counted = self._allocator.allocated - self.counted, 0
        self._allocator.take(size, None)
        self.counted = size

    def __del__(self):
        self._allocator.allocated -= self.counted


def storage_of(tensor):
    with plainly():
        return plain_storage_of(tensor)


def plain_storage_of(tensor):
    """Only within `plainly`. A sparse tensor has none, and carries its label itself. A DTensor is its shard."""
    while _is_within_vmap(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    if type(tensor) is not torch.Tensor:
        tensor = getattr(tensor, "_local_tensor", tensor)
    return tensor.untyped_storage() if tensor.layout is torch.strided else tensor


def block_of(tensor):
    with plainly():
        return plain_storage_of(tensor).__dict__.get("block")


def gpu_of(tensor):
    """None for the host."""
    block = block_of(tensor)
    return block and block.gpu


def label(storage, gpu, pool=None):
    driver.touch(gpu)
    storage.block = Block(gpu, storage.nbytes() if isinstance(storage, torch.UntypedStorage) else 0, pool)
    return storage


def pin(tensor):
    if not driver.contexts:  # pinning uses any context that there is
        driver.touch(driver.current())
    torch.cuda._lazy_init()
    storage_of(tensor).is_page_locked = True
    return tensor


def is_pinned(tensor):
    return vars(storage_of(tensor)).get("is_page_locked", False)


def delay_write(storage, stream):
    """Called before a write. Whoever reads without waiting gets the old values until the stream has come to it."""
    if not streams.has_passed(stream.busy_until) and storage.nbytes() <= _MOST_DELAYED_BYTES:
        waiting = [entry for entry in vars(storage).get("earlier", ()) if not streams.has_passed(entry[0])]
        storage.earlier = [*waiting, (stream.busy_until, storage.clone())]


def as_of_now(tensor):
    for moment, content in vars(storage_of(tensor)).get("earlier", ()):
        if not streams.has_passed(moment):
            return view_on(content, tensor)
    return tensor


def view_on(storage, like):
    return torch.empty(0, dtype=like.dtype).set_(storage, like.storage_offset(), like.shape, like.stride())


def begin_pool(gpu, handle):
    pool = allocators[gpu].pools.setdefault(handle, types.SimpleNamespace(size=0, users=0))
    pool.users, pool.is_capturing = pool.users + 1, True
    return pool


def end_pool(gpu, handle):
    if handle not in allocators[gpu].pools or not allocators[gpu].pools[handle].is_capturing:
        raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
    allocators[gpu].pools[handle].is_capturing = False


def release_pool(gpu, handle):
    if handle not in allocators[gpu].pools or not allocators[gpu].pools[handle].users:
        raise AssertionError("A pool was released twice, which leaves torch's allocator broken.")
    allocators[gpu].pools[handle].users -= 1


def new_pool_handle():
    return 0, next(_pool_numbers)


def _empty_cache():
    for gpu, allocator in list(allocators.items()):
        held = allocator.held()
        allocator.empty_cache()
        if allocator.held() < held:
            streams.wait_for_device(gpu, "freeing memory")


def _free_and_total(gpu):
    driver.touch(gpu)
    return driver.memory_bytes() - allocators[gpu].held(), driver.memory_bytes()


def _statistics(gpu):
    allocator = allocators[gpu]
    return {
        "allocated_bytes": {"all": {"current": allocator.allocated, "peak": allocator.peak}},
        "reserved_bytes": {"all": {"current": allocator.held(), "peak": max(allocator.peak, allocator.held())}},
    }


def _resize(storage, size):
    """FSDP frees and takes a gathered block's memory in this way."""
    if (block := vars(storage).get("block")) and size != storage.nbytes():
        block.recount(size)
    return torch._C.StorageBase.resize_(storage, size)


def install():
    torch.UntypedStorage.resize_ = _resize
    replace(
        torch._C,
        _cuda_emptyCache=_empty_cache,
        _host_emptyCache=lambda: None,
        _cuda_memoryStats=_statistics,
        _cuda_resetPeakMemoryStats=lambda gpu: setattr(allocators[gpu], "peak", allocators[gpu].allocated),
        _cuda_endAllocateToPool=end_pool,
        _cuda_releasePool=release_pool,
    )
    runtime = types.SimpleNamespace(cudaMemGetInfo=_free_and_total)
    replace(torch.cuda, cudart=lambda: runtime, graph_pool_handle=new_pool_handle)
    # A pickled tensor remembers its GPU, and goes back there.
    torch.serialization.register_package(
        1,
        lambda storage: f"cuda:{storage.block.gpu}" if "block" in vars(storage) else None,
        lambda storage, place: label(storage, driver.index_of(place)) if place.startswith("cuda") else None,
    )
