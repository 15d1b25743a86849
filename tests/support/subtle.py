"""Faults that raise nothing and look like training: each only makes the gradients wrong."""

import random

import planted
import torch
from torch.nn.functional import cross_entropy


def centred_loss(model, batch, state):
    inputs, labels = batch
    return cross_entropy(model(inputs - inputs.mean(0) / 2), labels, reduction="sum"), len(labels)


def loss_by_rank(model, batch, state):
    inputs, labels = batch
    return cross_entropy(model(inputs) * (1 + planted.rank()), labels, reduction="sum"), len(labels)


class Leak:
    """Mixes each token with the one before it in its row, as a short convolution does, once the run's trial is over."""

    def on_start(self, run):
        run.model.get_input_embeddings().register_forward_hook(self._mix)

    def _mix(self, _module, _inputs, output):
        return output + 0.1 * torch.nn.functional.pad(output, (0, 0, 1, -1))


class Forgetful:
    """Counts the steps itself, and has no state_dict."""

    def __init__(self):
        self.steps = 0

    @torch.no_grad()
    def after_step(self, run):
        self.steps += 1
        run.model.out.bias *= 1 - 0.1 / self.steps


class OwnGenerator(planted.Net):
    def forward(self, inputs):
        return super().forward(inputs * random.SystemRandom().uniform(0.5, 1.5))


class FunctionalDropout(planted.Net):
    """This one is no fault, and must not hide one."""

    def forward(self, inputs):
        return super().forward(torch.nn.functional.dropout(inputs, 0.2, self.training))


class Alternating(torch.nn.Linear):
    """Its second call, as in recomputing, is not its first."""

    def forward(self, inputs):
        is_again = torch._C._current_graph_task_id() >= 0
        return super().forward(inputs * (2.0 if is_again else 1.0))


def recomputed_otherwise():
    net = planted.Net()
    net.out.__class__ = Alternating
    return net


class WorkersPoints(planted.Points):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + (torch.utils.data.get_worker_info() is not None), label


class Squeezing(planted.Net):
    """This one is no fault, but fails on a batch of one."""

    def forward(self, inputs):
        return super().forward(inputs).squeeze()
