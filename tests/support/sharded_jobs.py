"""Models for test_sharding.py, and the jobs that its ranks run in one launch. Each is trained under DDP and sharded."""

import json
import os
import sys
import time
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import planted
import torch
from planted import CLASSES, FEATURES, Points, rank
from planted_on_gpu import spin
from torch import nn
from torch.nn import functional

import trainer
from trainer.errors import UserError
from trainer.parallel import lockstep
from trainer.protocols import is_padding


class Block(nn.Module):
    def __init__(self, norm=False):
        super().__init__()
        # Two rows leave the third of three ranks with none.
        self.down, self.up = nn.Linear(8, 2), nn.Linear(2, 8)
        self.norm = nn.BatchNorm1d(8) if norm else nn.LayerNorm(8)

    def forward(self, inputs):
        return inputs + self.up(self.down(self.norm(inputs)).tanh())


class Deep(nn.Module):
    def __init__(self, norm=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.out, self.scale = nn.Linear(FEATURES, 8), nn.Linear(8, CLASSES), nn.Parameter(torch.ones(()))
        self.blocks = nn.ModuleList(Block(norm) for _ in range(3))

    def forward(self, inputs):
        hidden = self.first(inputs)
        for block in self.blocks:
            hidden = block(hidden)
        return self.scale * self.out(hidden)


class Tied(Deep):
    def __init__(self):
        super().__init__()
        self.blocks[2].up.weight = self.blocks[0].up.weight


class Routed(Deep):
    """Ranks choose different heads in one step, and none ever uses the last."""

    def __init__(self):
        super().__init__()
        self.left, self.right, self.spare = (nn.Linear(CLASSES, CLASSES) for _ in range(3))

    def forward(self, inputs):
        return (self.left if inputs[0, 0] > 0 else self.right)(super().forward(inputs))


class Branching(Deep):
    def forward(self, inputs):
        hidden = self.first(inputs)
        for block in self.blocks if rank() != 1 else reversed(self.blocks):  # branch
            hidden = block(hidden)
        return self.scale * self.out(hidden)


class UnlikeBranches(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(FEATURES, width) for width in (CLASSES, 64))

    def forward(self, inputs):
        return self.blocks[rank()](inputs)[:, :CLASSES]


class OnGpus(Deep):
    """Rank 1's GPU sticks or takes another branch in the fourth step, or is always slow."""

    def __init__(self, fault):
        super().__init__()
        self.fault, self.checks = fault, []
        lockstep.CHECKED_AT_ONCE = 6
        self._compare = mock.patch.object(
            lockstep.Lockstep, "_compare", autospec=True, side_effect=lockstep.Lockstep._compare
        ).start()
        self.blocks[1].up.register_forward_hook(self._strike)

    def _strike(self, _module, _inputs, output):
        if rank() != 1 or not self.training:
            return
        if self.fault == "slow":
            spin(0.4) if output.is_cuda else time.sleep(0.4)
        elif len(self.checks) == 4 and self.fault in ("forward", "backward"):
            spin(40) if self.fault == "forward" else output.register_hook(lambda _: spin(40))

    def forward(self, inputs):
        self.checks += [self._compare.call_count] * self.training
        if rank() == 0:
            Path("checks.json").write_text(json.dumps(self.checks))
        branches = self.fault == "branch" and rank() == 1 and len(self.checks) == 4
        hidden = self.first(inputs)
        for block in reversed(self.blocks) if branches else self.blocks:
            hidden = block(hidden)
        return self.scale * self.out(hidden)


class ShardFolders:
    """Notes the folder of each file of shards that rank 0 writes."""

    def on_start(self, run):
        def note(event, arguments):
            if event == "os.rename" and str(arguments[1]).endswith("rank-0.pt"):
                with open("written.txt", "a") as file:
                    print(Path(arguments[1]).parent.name, file=file)

        sys.addaudithook(note)


class Struck(Deep):
    """Rank 1 has a fault in its third step, while the others gather a block, scatter its gradients, or save."""

    def __init__(self, fault, place):
        super().__init__()
        self.fault, self.place, self.calls = fault, place, 0
        self.blocks[1].register_forward_hook(self._in_block)

    def _in_block(self, _block, _inputs, output):
        self.calls += 1
        if rank() == 1 and self.calls == 3:
            if self.place == "forward":
                planted.strike(self.fault)
            elif self.place == "backward":
                output.register_hook(lambda _: planted.strike(self.fault))
            else:
                torch.save = lambda *_: planted.strike(self.fault)


def in_place():
    torch.manual_seed(0)
    layers = [nn.Unflatten(1, (1, FEATURES)), nn.Linear(FEATURES, 8), nn.ReLU(inplace=True), nn.Linear(8, CLASSES)]
    return nn.Sequential(*layers, nn.Flatten())


def resnet():
    import torchvision

    torch.manual_seed(0)
    body = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [2, 1, 1, 1], num_classes=CLASSES)
    body.layer2 = body.layer3 = body.layer4 = nn.Identity()
    body.fc = nn.Linear(64, CLASSES)
    return nn.Sequential(nn.Linear(FEATURES, 3 * 16 * 16), nn.Unflatten(1, (3, 16, 16)), body)


def by_parts(model, batch, state):
    """It never calls the model itself, and its padding has a loss of NaN."""
    hidden = model.first(batch[0])
    for block in model.blocks:
        hidden = block(hidden)
    logits = functional.linear(hidden, model.out.weight, model.out.bias) * (torch.nan if is_padding() else model.scale)
    return functional.cross_entropy(logits, batch[1], reduction="sum"), len(logits)


def hooks():
    def after_step(run):
        run.model.blocks[1].requires_grad_(run.step >= 3)
        run.log_scalar(
            "size", run.model.scale.sum() if run.model.scale.is_cuda else run.model.out.weight.square().sum()
        )

    def after_validation(run):
        run.log_scalar("answer", run.model(torch.ones(2, FEATURES, device=run.model.scale.device)).sum())

    frozen = SimpleNamespace(on_start=lambda run: run.model.blocks[1].requires_grad_(False))
    return {"hooks": [frozen, SimpleNamespace(after_step=after_step, after_validation=after_validation)]}


def with_metric():
    import torchmetrics

    return {"metrics": {"auroc": torchmetrics.AUROC("multiclass", num_classes=CLASSES)}}


CUSTOM = "optimizer=custom optimizer.lr=0.01 optimizer._target_=torch.optim."
# By name: the model, settings, further arguments of `fit`, and the largest difference from DDP's weights.
CASES = {
    "uneven accumulation, clipping and an EMA": (
        Deep,
        "train.micro_batch_size=4 train.even_shares=false train.clip_norm=0.3 train.ema_decay=0.5 optimizer=adamw",
        with_metric,
        1e-5,
    ),
    "groups and freezing": (
        Tied,
        "optimizer.head_lr=0.01 optimizer.weight_decay=0.1 optimizer.freeze=[first.*]",
        dict,
        1e-5,
    ),
    "skipped steps": (Deep, "", lambda: {"train_set": Points(34, nan_at=[5])}, 1e-5),
    "a task that calls the parts": (Deep, "", lambda: {"task": by_parts}, 1e-5),
    "hooks": (Deep, "optimizer.momentum=0.9", hooks, 1e-5),
    "parameters that only some use": (Routed, "distributed.find_unused_parameters=true optimizer=adamw", dict, 1e-5),
    "in-place activations": (in_place, "", dict, 1e-5),
    "another optimizer": (Deep, f"{CUSTOM}RMSprop +optimizer.eps=1e-3", dict, 1e-5),
    "recomputed convolutions and norms": (resnet, "optimizer.lr=1e-4 train.drop_last=true", dict, 1e-5),
    "bf16": (Deep, "train.precision=bf16", dict, 1e-5),
    "fp16": (Deep, "train.precision=fp16", dict, 1e-5),
    "compiled blocks": (Deep, "train.compile=true", dict, 1e-5),
}
REFUSED = {
    f"{CUSTOM}Muon": "Muon cannot train a sharded model",
    f"{CUSTOM}Adafactor": "Adafactor cannot train a sharded model",
    "train.invariant=true": "cannot work with train.invariant",
    "distributed.blocks=[Blok]": "Did you mean Block",
    "distributed.strategy=hsdp distributed.shard_ranks=2": "does not divide the 3 ranks",
}


def _clamping():
    def clamp(module, _):
        with torch.no_grad():
            module.weight.clamp_(-0.1, 0.1)

    (model := Deep()).blocks[0].up.register_forward_pre_hook(clamp)
    return model


def _penalized(model, batch, state):
    loss, count = by_parts(model, batch, state)
    return loss + model.blocks[0].up.weight.full_tensor().square().sum(), count


def _copying():
    kept = {}
    return [SimpleNamespace(after_step=lambda run: kept.update(run.model.state_dict()), state_dict=lambda: kept)]


# By a part of the message: what the job is given.
MISUSES = {
    "is changed in the forward pass": lambda: {"model": _clamping()},
    "outside a call of its block": lambda: {"task": _penalized},
    "only this rank's rows": lambda: {
        "hooks": [SimpleNamespace(on_start=lambda run: run.model.out.weight.norm().item())]
    },
    "holds sharded weights": lambda: {"hooks": _copying()},
}


def fit(model, words, run, **options):
    usual = ["train.batch_size=16", "train.epochs=2", "schedule=constant", *sys.argv[1:-1], f"run.dir={run}"]
    usual += ["optimizer=sgd", "optimizer.lr=0.1"] * ("optimizer=" not in words)
    return trainer.fit(
        model, **{"train_set": Points(34), "val_set": Points(21, 1), **options}, overrides=usual + words.split()
    )


def _compare(number, make, words, options, _tolerance):
    """The last batch has two samples, which leaves a rank idle. The sharded run stops once, and goes on."""
    fit(make(), f"{words} distributed.strategy=ddp".replace("train.compile=true", ""), f"{number}/ddp", **options())
    words, model = f"{words} distributed.strategy=fsdp train.activation_checkpointing={make is resnet}", make()
    for steps in ("train.max_steps=3", "train.max_steps=null")["compile" in words :]:
        fit(model, f"{words} {steps}", f"{number}/fsdp", **options())
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())
    if rank() == 0:
        torch.save(model.state_dict(), f"{number}/returned.pt")


def _refusals():
    found = {}
    for number, words in enumerate(REFUSED):
        try:
            fit(Deep(), f"distributed.strategy=fsdp {words}", f"refused-{number}")
        except UserError as error:
            found[words] = str(error)
    for number, (cause, given) in enumerate(MISUSES.items()):
        try:
            fit(**{"model": Deep(), **given()}, words="distributed.strategy=fsdp", run=f"misused-{number}")
        except UserError as error:
            found[cause] = str(error)
    return found


def _be_a_rank(names):
    outcomes = {}
    for name in names:
        started = time.monotonic()
        try:
            outcomes[name] = _refusals() if name == "refusals" else _compare(list(CASES).index(name), *CASES[name])
        except Exception:
            traceback.print_exc()
            os._exit(1)
        print(f"{name}: {time.monotonic() - started:.1f} s")
    if rank() == 0:
        Path("outcomes.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    _be_a_rank(json.loads(sys.argv[-1]))
