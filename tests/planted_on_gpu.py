"""Faults that only a GPU has, planted on a real one or on its twin."""

import os
import time
from pathlib import Path

import planted
import torch
import twins

_CYCLES_A_SECOND = 1.5e9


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
        rows = torch.full([len(inputs)], 9 if fault == "index" and inputs.is_cuda else 0, device=inputs.device)
        inputs = inputs + look_up(self.table, rows, fault)
        if fault in ("kernel", "slow"):
            spin(inputs, 40 if fault == "kernel" else 0.03)
        elif fault == "backward_kernel":
            inputs.register_hook(lambda gradient: spin(gradient, 40))
        elif fault == "backward_sleep":
            inputs.register_hook(lambda _: time.sleep(1000))  # backward_sleep
        elif fault == "lone" and inputs.is_cuda:
            torch.distributed.all_reduce(torch.ones(1000, device=inputs.device))
        elif fault == "lone":
            twins.device().stray_collectives += 1
            spin(inputs, 1000)
        elif fault == "silent":
            twins.device().answers.clear()
        elif fault == "sleep":
            time.sleep(1000)  # sleep
        if self.fault == "sleep":  # the healthy rank then waits here, in the next step, and not in the collective
            float(inputs.detach().sum()) if inputs.is_cuda else twins.Event().synchronize()
        return super().forward(inputs)


def look_up(table, rows, fault):
    if fault == "index" and not rows.is_cuda:
        twins.device().launch(
            lambda: (time.sleep(0.3), setattr(twins.device(), "fault", "device-side assert triggered"))
        )
    return table(rows)


def spin(tensor, seconds):
    torch.cuda._sleep(int(seconds * _CYCLES_A_SECOND)) if tensor.is_cuda else twins.device().launch(
        lambda: time.sleep(seconds)
    )


class Graphable(planted.Net):
    """On the twin: its 16th pass sticks in backward, by a count that the device keeps."""

    def forward(self, inputs):
        outputs = super().forward(inputs)
        if self.training:
            outputs.register_hook(lambda _: twins.device().launch(_stick_at_last))
        return outputs


_passes = []


def _stick_at_last():
    _passes.append(None)
    time.sleep(1000 * (len(_passes) == 16 and os.environ["RANK"] == "1"))


class Lagging(planted.Net):
    """Each of many micro-batches takes the device long, and the host no time."""

    def forward(self, inputs):
        spin(inputs, 0.4 * self.training)
        return super().forward(inputs)
