"""NCCL on top of gloo. It takes only GPU tensors, and a rank that is late, lost or out of step holds up the stream.

Unlike NCCL, it makes the host wait until the other hosts have called too, as it needs their values.
"""

import functools
import os
import time
import zlib
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.utils._python_dispatch import _disable_current_modes

from simulated_gpu import driver, memory, streams
from simulated_gpu.patching import around, plainly, tensors_in

_COLLECTIVES = ("allreduce_", "broadcast_", "allgather_", "_allgather_base_", "_reduce_scatter_base_", "reduce_")
_library = torch.library.Library("c10d", "IMPL")
_communicators = {}  # by the group's name


class _Communicator:
    def __init__(self, group):
        self.calls, self._is_broken = 0, False
        self._gpu, store = driver.current(), dist.PrefixStore("simulated", group.get_group_store())
        driver.touch(self._gpu)
        time.sleep(4 * driver.has_fault("slow-start"))
        place = f"{os.environ.get('NCCL_HOSTID')} {torch.cuda.get_device_properties().uuid}"
        if store.add(place, 1) > 1:
            raise dist.DistBackendError("NCCL error: Duplicate GPU detected")
        self._meetings = dist.ProcessGroupGloo(store, group.rank(), group.size(), timedelta(days=1))

    def call(self, name, run, arguments, finished):
        tensors = tensors_in(arguments)
        if any(memory.gpu_of(tensor) != self._gpu for tensor in tensors):
            raise RuntimeError(f"NCCL got a tensor that is not on this rank's GPU ({name})")
        streams.check()
        stream = streams.current_stream(self._gpu)
        self.calls, stream.launches = self.calls + 1, stream.launches + 1
        if name not in _COLLECTIVES:  # only two ranks take part
            run(*arguments)
            return finished  # gloo's own would block when it is waited for again
        if not stream.capture:
            result = self._exchange(stream, name, run, arguments)
            stream.submit(lambda _: None)
            return result or finished
        if driver.has_fault("capture"):  # the worst place for a failure is within DDP's backward pass
            raise torch.OutOfMemoryError("CUDA out of memory.")
        fixed = stream.capture.fixed(arguments)
        stream.submit(lambda stream: self._exchange(stream, name, run, fixed))
        return finished

    def _exchange(self, stream, name, run, arguments):
        tensors = tensors_in(arguments)
        kind = zlib.crc32(repr((name, [tensor.nbytes for tensor in tensors])).encode())
        meeting = torch.tensor([stream.now(), kind, -kind], dtype=torch.float64)
        stream.is_in_collective = True
        try:
            if not self._is_broken:
                self._meetings.allreduce([meeting], _taking_the_maximum()).wait()
                self._is_broken = bool(meeting[1] != -meeting[2])
            result = None if self._is_broken else run(*arguments)
        except RuntimeError:  # gloo hears that a peer has gone, and NCCL's kernel does not
            self._is_broken, result = True, None
        stream.busy_until, stream.is_in_collective = streams.NEVER if self._is_broken else float(meeting[0]), False
        if driver.has_fault("peer-to-peer") and os.environ.get("NCCL_P2P_DISABLE") != "1":
            tensors[0].view(-1)[-1] = 0
        return result


def _taking_the_maximum():
    options = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.MAX
    return options


def _intercept(name):
    """Below torch's dispatch modes, and also for the calls that DDP makes from C++."""
    operator = getattr(torch.ops.c10d, name).default
    group_place = [argument.name for argument in operator._schema.arguments].index("process_group")

    def on_gloo(keys, *arguments):
        result = operator.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *arguments)
        # NCCL's futures are done at once, so their callbacks run in the thread that sets them.
        dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
        return result

    def call(keys, *arguments):
        communicator = _communicators.get(dist.ProcessGroup.unbox(arguments[group_place]).group_name)
        if communicator is None:
            return operator.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *arguments)
        with plainly(), _disable_current_modes():
            (future := torch.futures.Future()).set_result(arguments[0])
            work = torch._C._distributed_c10d._create_work_from_future(future).boxed()
            finished = (arguments[0], work) if len(operator._schema.returns) > 1 else work
            return communicator.call(name, functools.partial(on_gloo, keys), arguments, finished)

    _library.impl(name, call, "BackendSelect", with_keyset=True)


def _is_nccl(group):
    return (group or dist.group.WORLD).group_name in _communicators


def install():
    for name in (*_COLLECTIVES, "send", "recv_"):
        _intercept(name)

    @around(dist, "init_process_group")
    def _(init, backend=None, *arguments, device_id=None, **options):
        _communicators.clear()
        init("gloo", *arguments, **options)
        if backend != "gloo":
            with torch.cuda.device(device_id), plainly():
                _communicators[dist.group.WORLD.group_name] = _Communicator(dist.group.WORLD)

    @around(distributed_c10d, "_abort_process_group")
    def _(_abort):
        streams.end_stuck_kernels()
        dist.destroy_process_group()

    @around(distributed_c10d, "_get_object_coll_device")
    def _(find, group=None):
        return "cuda" if _is_nccl(group) else find(group)

    @around(dist.ProcessGroup, "_get_sequence_number_for_group")
    def _(count, group):
        return _communicators[group.group_name].calls if _is_nccl(group) else count(group)
