"""One rank of one contender of compare.py. All are timed alike, by a call at each step's end."""

import gc
import itertools
import json
import os
import resource
import socket
import sys
import time

if sys.argv[2].startswith("ours"):
    gc.disable()  # as the trainer does before it imports torch, which the hook makes us do for it

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, DistributedSampler
from workloads import GPU, WORKLOADS

work = WORKLOADS[sys.argv[1]]()
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if GPU else torch.device("cpu")
DRIVER = socket.create_connection(("127.0.0.1", int(os.environ["TURNS_PORT"]))).makefile("rw")
ENDLESS = 10**7  # steps; the driver ends the job


def turns():
    """Is advanced at each step's end. The steps that begin a turn are not timed, as the caches are cold."""
    yield
    first, untimed = finished_at() - float(os.environ["LAUNCHED_AT"]), work.warm_up_steps
    while True:
        yield from range(untimed)
        started = finished_at()
        yield from range(work.timed_steps)
        speed = work.batch_size * work.timed_steps / (finished_at() - started)
        peak = torch.cuda.max_memory_reserved() if GPU else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(json.dumps({"speed": speed, "mb": peak / 2**20, "first": first}), file=DRIVER, flush=True)
        if not DRIVER.readline():
            os._exit(1)  # the driver is gone
        untimed = work.untimed_steps


def finished_at():
    if GPU:
        torch.cuda.synchronize()
    return time.time()


next(TURNS := turns())


def record_step(*_):
    next(TURNS)


def uses_bf16(tuned):
    from trainer.device.choice import fastest_precision

    return tuned and work.mixed_precision and fastest_precision(DEVICE) == "bf16"


def loader(tuned, sharded):
    dataset = work.dataset(in_memory=tuned)
    order = {"sampler": DistributedSampler(dataset, shuffle=work.shuffle)} if sharded else {"shuffle": work.shuffle}
    return DataLoader(
        dataset, work.batch_size // RANKS, num_workers=0 if tuned else work.workers, pin_memory=GPU, **order
    )


def join():
    if GPU:
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if GPU else "gloo")


def plain_steps(model, optimizer, batches, loss_of, bf16):
    for batch in itertools.chain.from_iterable(itertools.repeat(batches)):
        optimizer.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=bf16):
            loss = loss_of(model, [tensor.to(DEVICE, non_blocking=True) for tensor in batch])
        loss.backward()
        if work.clip_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), work.clip_norm, foreach=True)
        optimizer.step()


def ddp(tuned):
    join()
    model = DistributedDataParallel(work.model().to(DEVICE))
    plain_steps(model, work.optimizer(model.parameters()), loader(tuned, True), work.loss, uses_bf16(tuned))


def compiled(_):
    join()
    model = torch.compile(DistributedDataParallel(work.model().to(DEVICE)), mode="reduce-overhead")

    def loss_of(model, batch):
        # The next replay overwrites the state that the last one returned.
        work.state = work.state and [[part.clone() for part in layer] for layer in work.state]
        torch.compiler.cudagraph_mark_step_begin()
        return work.loss(model, batch)

    plain_steps(model, work.optimizer(model.parameters(), fused=True), loader(True, True), loss_of, uses_bf16(True))


def bare(_):
    """The ceiling: our tuning and our loss, batches that lie ready on the device, and no logging or checks."""
    from trainer.device import host
    from trainer.launcher import Launch
    from trainer.protocols import DataInfo
    from trainer.tasks.language_model import LanguageModel

    join()
    host.keep_freed_memory()
    host.pin_cores(DEVICE, Launch.from_environment(), host.allowed_cores())
    torch.backends.cudnn.benchmark = True
    layout = {4: torch.channels_last}
    ready = [
        [tensor.to(DEVICE, memory_format=layout.get(tensor.ndim, torch.preserve_format)) for tensor in batch]
        for batch in itertools.islice(loader(True, True), 2 if work.workers else 100)
    ]
    module = work.model().to(DEVICE, memory_format=torch.channels_last)
    model = DistributedDataParallel(module, gradient_as_bucket_view=True, broadcast_buffers=False)
    loss_of = work.loss
    if sys.argv[1] == "ptb":
        model.decoder, task = module.decoder, LanguageModel(DataInfo())
        task._model_can_fuse = True

        def loss_of(model, batch):
            outcome = task(model, batch, work.state)
            work.state = [[part.detach() for part in layer] for layer in outcome.state]
            return outcome.loss / len(batch[0])

    gc.freeze()
    plain_steps(model, work.optimizer(module.parameters(), fused=True), ready, loss_of, uses_bf16(True))


def accelerate(tuned):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=not GPU, mixed_precision="bf16" if uses_bf16(tuned) else "no")
    model = work.model()
    model, optimizer, batches = accelerator.prepare(model, work.optimizer(model.parameters()), loader(tuned, False))
    assert accelerator.num_processes == RANKS
    for batch in itertools.chain.from_iterable(itertools.repeat(batches)):
        optimizer.zero_grad()
        accelerator.backward(work.loss(model, batch))
        if work.clip_norm:
            accelerator.clip_grad_norm_(model.parameters(), work.clip_norm)
        optimizer.step()


def lightning(tuned):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = work.model()

        def training_step(self, batch):
            loss = work.loss(self.model, batch)
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return work.optimizer(self.parameters())

    precision = "bf16-mixed" if uses_bf16(tuned) else "32-true"
    trainer = lightning.Trainer(
        devices=RANKS, strategy="ddp", max_steps=ENDLESS, precision=precision, gradient_clip_val=work.clip_norm
    )
    trainer.fit(Module(), loader(tuned, False))


def ours(overrides):
    from trainer.__main__ import main
    from trainer.step.host import TrainStep

    def recorded(*arguments, step=TrainStep.__call__):
        pending = step(*arguments)
        record_step()  # a replay runs no Python, and so no hook of the optimizer's
        return pending

    TrainStep.__call__ = recorded
    sys.argv[1:] = [*work.recipe, "data.root=.", f"train.steps_per_epoch={ENDLESS}", "watch.warn_after=200", *overrides]
    sys.argv.append("checkpoint.every_seconds=null")
    sys.exit(main())


if __name__ == "__main__":
    name, _, style = sys.argv[2].partition("-")
    if name == "ours":
        keys = {"eager": "train.graph=false", "unmarked": "watch.gpu_marks=false", "cached": "++data.cache=true"}
        ours([keys[style]] if style else [])
    register_optimizer_step_post_hook(record_step)
    peers = {
        "bare": bare,
        "ddp": compiled if style == "compiled" else ddp,
        "lightning": lightning,
        "accelerate": accelerate,
    }
    peers[name](style == "tuned")
