"""Stand-ins for the GPU's machinery that run on a CPU and have the same hazards.

`python -m twins` is the trainer with them in place. TWIN_FAULT plants a fault, as "fault:rank".
"""

import contextlib
import functools
import os
import queue
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only


def planted(fault):
    return os.environ.get("TWIN_FAULT") == f"{fault}:{os.environ.get('RANK', 0)}"


def aliases(tree):
    """The same memory, with shapes that no later operator can change."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, tree)


def finished(result):
    for leaf in tree_leaves(result):
        if isinstance(leaf, torch.ScriptObject):
            dist.Work.unbox(leaf).wait()
    return result


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.originals, self.made = [], {}, set()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.namespace == "profiler" or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        if str(operator).split(".")[1] in ("_local_scalar_dense", "nonzero", "equal", "masked_select"):
            raise RuntimeError("operation not permitted when stream is capturing")
        if planted("capture") and str(operator).startswith("c10d."):  # the worst place: within DDP's backward pass
            raise torch.OutOfMemoryError("planted")
        for storage in (leaf.untyped_storage() for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)):
            if storage.data_ptr() not in self.made and storage.data_ptr() not in self.originals:
                self.originals[storage.data_ptr()] = storage, storage.clone()
        inputs = aliases((args, kwargs))
        if operator.namespace == "c10d":  # a capture sends nothing
            alone = dist.ProcessGroup(dist.HashStore(), 0, 1)
            backend = dist.ProcessGroupGloo(dist.HashStore(), 0, 1)
            alone._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
            args = (args[0], alone.boxed(), *args[2:])
        result = finished(operator(*args, **kwargs))
        self.made |= {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(result) if torch.is_tensor(leaf)}
        self.calls.append((operator, *inputs, aliases(result), torch.is_grad_enabled()))
        return result


class Graph:
    """Like a CUDA graph, it runs nothing when it is captured, freezes host values, reuses its buffers and replays
    no Python."""

    def __init__(self, _):
        self._calls = None

    def capture(self, work):
        recording, generator = Recording(), torch.get_rng_state()
        self._kernels = device().recording = []
        try:
            with recording:
                result = work()
        finally:
            device().recording = None
            torch.set_rng_state(generator)
            for storage, original in recording.originals.values():
                storage.copy_(original)
        self._calls = [call for call in recording.calls if not call[0].is_view]
        if planted("replay"):
            self._calls = [call for call in self._calls if "_fused_" not in str(call[0])]
        return result

    def replay(self):
        for kernel in self._kernels:
            if isinstance(event := getattr(kernel, "__self__", None), Event):
                event.passed_at = None  # an event speaks of the latest launch
            device().launch(kernel)
        for operator, args, kwargs, outputs, with_gradients in self._calls:
            with torch.set_grad_enabled(with_gradients):  # oneDNN's LSTM asks
                result = finished(operator(*args, **kwargs))
            if not str(operator).startswith(("aten.empty", "aten.new_empty")):
                tree_map(_fill, outputs, result)

    def release(self):
        self._calls = None


def _fill(fixed, new):
    if torch.is_tensor(fixed) and fixed.data_ptr() != new.data_ptr():
        fixed.copy_(new)


class Device:
    """A thread that works off a queue behind the host, as a GPU does. After a fault, every call raises."""

    def __init__(self):
        self.work, self.fault, self.recording, self.noted = queue.Queue(), None, None, 0
        self.all_reduces = self.stray_collectives = 0
        self.answers = threading.Event()
        self.answers.set()
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self):
        while True:
            kernel = self.work.get()
            if not self.fault:
                kernel()
            self.work.task_done()

    def check(self):
        self.answers.wait()
        if self.fault:
            raise RuntimeError(f"CUDA error: {self.fault}")

    def launch(self, kernel):
        if self.recording is not None:
            return self.recording.append(kernel)
        self.work.put(kernel)
        if os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
            self.work.join()
            self.check()

    def all_reduce(self):
        """A kernel. The numbers have been added on the host, and here the devices only meet."""
        self.all_reduces += 1
        folder = Path(os.environ["TORCHELASTIC_ERROR_FILE"]).parents[1]
        (folder / f"met-{self.all_reduces}-{os.environ['RANK']}").touch()
        while not all((folder / f"met-{self.all_reduces}-{rank}").exists() for rank in range(dist.get_world_size())):
            time.sleep(0.002)


device = functools.cache(Device)


class Event:
    def __init__(self):
        self.passed_at = None
        device().launch(self._pass)

    def _pass(self):
        self.passed_at = time.perf_counter()

    def query(self):
        device().check()
        return self.passed_at is not None

    def synchronize(self):
        while not self.query():
            time.sleep(0.0005)

    def elapsed_time(self, later):
        return 1000 * (later.passed_at - self.passed_at)


class Queue:
    def __init__(self, _):
        self.attach_thread = device

    def mark(self, in_graph):
        if planted("marks"):
            raise RuntimeError("planted")
        return Event()

    def note(self, number):
        device().launch(lambda: setattr(device(), "noted", number))

    def read_note(self):
        return device().noted

    def is_idle(self):
        return not device().work.unfinished_tasks


class Download(Event):
    def __init__(self, tensor):
        super().__init__()
        self._values = tensor.tolist()

    def has_arrived(self):
        return self.passed_at is not None

    def tolist(self):
        self.synchronize()
        return self._values


def install_device():
    from trainer.distributed import world
    from trainer.distributed.cuda_queue import QUEUES

    def enter(self, phase, enter=world.World.enter, **how):
        if phase == "optimizer" and self.size > 1:
            device().launch(device().all_reduce)
        enter(self, phase, **how)

    def count_strays_too(self, recount=world.World.count_collectives_from_here):
        recount(self)
        count = self.beacon.count_collectives
        self.beacon.count_collectives = lambda: count() + device().stray_collectives

    def start_slowly(*arguments, start_group=world.start_group):
        time.sleep(4 * planted("slow-start"))
        start_group(*arguments)

    QUEUES["cpu"], world.DOWNLOADS["cpu"], world.start_group = Queue, Download, start_slowly
    world.World.enter, world.World.count_collectives_from_here = enter, count_strays_too


def install():
    from trainer.distributed.cuda_graph import GRAPHS
    from trainer.distributed.world import World

    def run_ahead(world, *arguments, init=World.__init__):
        init(world, *arguments)
        world.steps_ahead = 1

    if planted("frozen-lr"):
        from trainer.optim.optimizer import Optimizer

        def set_python_lr(optimizer, *arguments, set_lr=Optimizer.set_lr):
            lr = set_lr(optimizer, *arguments)
            for group in optimizer.groups:
                group["lr"] = lr
            return lr

        Optimizer.set_lr = set_python_lr
    if os.environ.get("TWIN_UNGUARDED"):  # shows what the screen and the check protect from
        from trainer.engine.rehearsal import Rehearsal
        from trainer.engine.screen import Screen

        Screen.watching, Rehearsal.disagreement = lambda _: contextlib.nullcontext(), lambda *_: None

    def all_reduce(*arguments, all_reduce=dist.all_reduce, **options):
        """NCCL's futures are done at once, so a hook's callbacks run in the thread that set them."""
        work = all_reduce(*arguments, **options)
        return work and (work.wait(), work)[1]

    dist.all_reduce = all_reduce
    install_device()
    GRAPHS["cpu"], World.__init__ = Graph, run_ahead
    # Inductor's kernels pass by the recording, as they are no operators.
    torch.compile = lambda model, mode, compile=torch.compile: compile(model, backend="aot_eager")


if __name__ == "__main__":
    import twins  # the module that planted faults import, and not this copy of it

    twins.install()
    from trainer.__main__ import main

    sys.exit(main())
