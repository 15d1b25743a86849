"""Faults that only a GPU has, planted on a real one or on the simulated one."""

import gc
import json
import threading
import time
from pathlib import Path

import planted
import streams
import torch
from torch.utils.data import IterableDataset, default_collate

from trainer.protocols import Resident, take_rows

_CYCLES_A_SECOND = 1.5e9


def spin(seconds):
    torch.cuda._sleep(int(seconds * _CYCLES_A_SECOND))


class Net(planted.Net):
    def __init__(self, fault, culprit=1, step=4, once=False):
        super().__init__()
        self.fault, self.step, self.calls = fault, step, 0
        self.guilty = culprit in (planted.rank(), "all") and not (once and Path("struck").exists())
        self.table = torch.nn.Embedding(4, planted.FEATURES)

    def forward(self, inputs):
        self.calls += self.training
        now = self.guilty and self.training and self.calls == self.step
        if now:
            Path("struck").write_text(str(time.time()))
        fault = self.fault if now or (self.guilty and self.training and self.fault == "slow") else None
        inputs = inputs + self.table(torch.full([len(inputs)], 9 * (fault == "index"), device=inputs.device))  # index
        if fault in ("kernel", "slow"):
            spin(40 if fault == "kernel" else 0.25)  # a busy host takes 0.05 s for a healthy step
        elif fault == "backward_kernel":
            inputs.register_hook(lambda _: spin(40))
        elif fault == "backward_sleep":
            inputs.register_hook(lambda _: time.sleep(1000))  # backward_sleep
        elif fault == "lone":
            torch.distributed.all_reduce(torch.ones(1000, device=inputs.device))
        elif fault == "silent":
            from simulated_gpu.streams import stop_answering

            stop_answering()
        elif fault == "sleep":
            time.sleep(1000)  # sleep
        elif fault == "host_tensor":
            inputs = inputs * torch.ones(planted.FEATURES)  # host_tensor
        elif fault == "first_gpu":
            torch.zeros(1, device="cuda:0")
        if self.fault == "sleep":  # the healthy rank then waits here, in the next step, and not in the collective
            float(inputs.detach().sum())
        return super().forward(inputs)


class Graphable(planted.Net):
    """On the simulated GPU, rank 1's 16th pass sticks in backward, by a count that the device keeps."""

    def forward(self, inputs):
        outputs = super().forward(inputs)
        if self.training:
            outputs.register_hook(lambda _: torch.cuda.current_stream().submit(_stick_at_last))
        return outputs


_passes = []


def _stick_at_last(stream):
    _passes.append(None)
    stream.occupy(1000 * (len(_passes) == 16 and planted.rank() == 1))


class Lagging(planted.Net):
    """Each of many micro-batches takes the device long, and the host no time."""

    def forward(self, inputs):
        spin(0.4 * self.training)
        return super().forward(inputs)


class Record:
    """A batch of a class of its own, as graph libraries have."""

    def __init__(self, labels):
        self.labels = labels

    def to(self, device):
        return Record(self.labels.to(device))


def collate_records(samples):
    inputs, labels = default_collate(samples)
    return inputs, torch.ones(1).expand(inputs.shape), Record(labels)


def task_of_records(model, batch, state):
    inputs, ones, record = batch
    return torch.nn.functional.cross_entropy(model(inputs * ones), record.labels, reduction="sum"), len(inputs)


class PointsOnGpu(planted.Points):
    def __init__(self):
        super().__init__()
        self.inputs = self.inputs.cuda()

    def __getitem__(self, index):
        return self.inputs[index] * 2, int(self.labels[index])


class Littering(IterableDataset):
    """Its worker is forked while the rank has CUDA objects in garbage that only the collector frees."""

    def set_epoch(self, epoch):
        gc.disable()
        cycle = [torch.cuda.current_stream().record_event()]
        cycle.append(cycle)

    def __iter__(self):
        gc.collect()
        return streams.generator()


class Wide(torch.nn.Module):
    """It has 16 MB of weights, and keeps about 2 MB for the backward pass of each sample."""

    def __init__(self):
        super().__init__()
        self.first, self.out = torch.nn.Linear(planted.FEATURES, 512), torch.nn.Linear(512, planted.CLASSES)
        self.middle = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(16)))

    def forward(self, inputs):
        features = self.middle(self.first(inputs))
        return self.out((features[:, :, None] * features[:, None]).tanh().mean(2))


class Misgathered(planted.Points):
    """It offers its tensors for the GPU, where it takes the wrong rows."""

    def as_tensors(self):
        return Resident([self.inputs, self.labels], self._take)

    @staticmethod
    def _take(tensors, indices, seeds):
        return take_rows(tensors, indices.flip(0) if indices.is_cuda else indices, seeds)


class Bulky(planted.Points):
    """Its 4 MB may lie on a GPU that has 40 MB free. It writes down where its first batch was gathered."""

    def as_tensors(self):
        return Resident([self.inputs, self.labels, torch.zeros(1 << 20)], self._take)

    def _take(self, tensors, indices, seeds):
        if indices.is_cuda and not hasattr(self, "has_written"):
            with open("gathered", "a") as file:
                self.has_written = file.write("gpu\n")
        return take_rows(tensors[:2], indices, seeds)


class Greedy(planted.Net):
    def forward(self, inputs):
        inputs.new_empty(12 << 20)
        return super().forward(inputs)


class UncopyableTask:
    def __init__(self):
        self._lock = threading.Lock()

    def __call__(self, model, batch, state):
        return planted.uneven_task(model, batch, state)


class SyncCounter:
    """A hook that writes down where the host has waited for the simulated GPU in each step."""

    def __init__(self, file):
        self._file, self._steps = Path(file), {}

    def after_step(self, run):
        from simulated_gpu.streams import syncs

        self._steps[run.step] = [f"{Path(file).name}:{function}: {what}" for file, function, what in syncs]
        syncs.clear()
        if run.rank == 0:
            self._file.write_text(json.dumps(self._steps))
