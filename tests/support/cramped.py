"""Hooks that make a language model run out of memory, and one that notes what its passes were."""

import json
import sys
from pathlib import Path

import torch
from planted import rank

from trainer.parallel.blocks import find_blocks


class Cramped:
    """From the third step on, one rank's second block cannot keep the activations of more than so many tokens."""

    def __init__(self, tokens, place, culprit=0):
        self.tokens, self.place, self.culprit = tokens, place, culprit
        self.step = 0

    def on_start(self, run):
        self.step = run.step
        if rank() == self.culprit:
            find_blocks(run.model, [])[1].mlp.register_forward_hook(self._after_mlp)

    def after_step(self, run):
        self.step = run.step

    def _after_mlp(self, _module, _inputs, output):
        if self.step >= 2 and output.requires_grad and output.shape[:2].numel() > self.tokens and not is_recomputed():
            self._fail() if self.place == "forward" else output.register_hook(self._fail)

    def _fail(self, *_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


def is_recomputed():
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.endswith("utils/checkpoint.py"):
        frame = frame.f_back
    return frame is not None


class Squatter:
    """After the second step, something takes all but so many kB of rank 1's GPU."""

    def __init__(self, kilobytes):
        self.kilobytes, self.held = kilobytes, []

    def after_step(self, run):
        if run.step == 2 and rank() == 1:
            torch.cuda.empty_cache()
            size = torch.cuda.mem_get_info()[0] - 1000 * self.kilobytes
            self.held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))


class PassNotes:
    """Writes each training pass's tokens, whether it was recomputed, its dtype, and whether cuDNN could attend."""

    def __init__(self, file):
        self.file = Path(f"{file}-{rank()}.jsonl")

    def on_start(self, run):
        self.model = run.model
        find_blocks(run.model, [])[0].mlp.register_forward_pre_hook(self._note)

    def _note(self, _module, inputs):
        note = {"tokens": inputs[0].shape[:2].numel(), "recomputed": is_recomputed(), "dtype": str(inputs[0].dtype)}
        note |= {"cudnn": torch.backends.cuda.cudnn_sdp_enabled(), "training": self.model.training}
        with self.file.open("a") as file:
            print(json.dumps(note), file=file)


def noting(name):
    return ["+hooks.notes._target_=cramped.PassNotes", f"+hooks.notes.file={name}", f"run.dir={name}"]


def notes(name, rank=0):
    return [json.loads(line) for line in Path(f"{name}-{rank}.jsonl").read_text().splitlines()]
