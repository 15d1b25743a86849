"""The plain PyTorch side of test_promises.py: a training loop, and the models, data, tasks and hooks that it trains.

Nothing here calls the trainer. The jobs hand it these same models, data, tasks and hooks, as a user would.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import hub_models
import numpy as np
import torch
from planted import CLASSES, FEATURES, Net, Points
from torch import nn
from torch.nn import functional
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import Dataset, IterableDataset, default_collate

SIZE, VAL_SIZE, BATCH, EPOCHS, STEPS_PER_EPOCH = 70, 37, 16, 3, 5
TEXT_EPOCHS = 2  # of the jobs that generate. The others need a third, in which a CUDA graph is replayed


def classification_task(model, batch, state):
    inputs, labels = batch
    return functional.cross_entropy(model(inputs), labels, reduction="sum"), len(labels)


def batches_in(orders, dataset, collate=default_collate, size=BATCH):
    return [
        [collate([dataset[index] for index in order[start : start + size]]) for start in range(0, len(order), size)]
        for order in orders
    ]


def shuffled_batches(dataset=None, collate=default_collate):
    """Shuffle each epoch as a run with the seed 0 does. Stored runs depend on that order, so it never changes."""
    dataset = dataset or Points(SIZE)
    orders = [np.random.RandomState([0, epoch]).permutation(len(dataset)) for epoch in range(EPOCHS)]
    return batches_in(orders, dataset, collate)


@dataclass
class Plain:
    """A training loop in one process. Each callable field makes one of its parts."""

    model: Callable = Net
    task: Callable = lambda: classification_task
    batches: Callable = shuffled_batches  # It returns a list of batches for each epoch.
    optimizer: Callable = lambda model: torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler: Callable = lambda optimizer: None
    hook: Callable = lambda: None
    clip_norm: float | None = None
    ema_decay: float | None = None
    validate_every: int | None = None  # ReduceLROnPlateau is given the validation loss after this many steps.

    def train(self):
        """Return the trained state, under the keys that a checkpoint has for it."""
        model, task, hook = self.model().train(), self.task(), self.hook()
        optimizer = self.optimizer(model)
        if isinstance(task, nn.Module):
            optimizer.add_param_group({"params": list(task.parameters())})
        scheduler, step = self.scheduler(optimizer), 0
        average = {name: value.clone() for name, value in model.state_dict().items()}
        for epoch in self.batches():
            state = None
            for batch in epoch:
                loss, count, *rest = task(model, batch, state)
                state = rest[1].detach() if rest else None
                model.zero_grad()
                optimizer.zero_grad()
                (loss / count).backward()
                if self.clip_norm:
                    nn.utils.clip_grad_norm_(model.parameters(), self.clip_norm)
                optimizer.step()
                if self.ema_decay:
                    decay = min(self.ema_decay, (1 + step) / (10 + step))
                    average = {name: value.lerp(average[name], decay) for name, value in model.state_dict().items()}
                step += 1
                if hook:
                    hook.after_step(SimpleNamespace(model=model, step=step))
                if scheduler and not isinstance(scheduler, ReduceLROnPlateau):
                    scheduler.step()
                elif scheduler and step % self.validate_every == 0:
                    scheduler.step(validation_loss(model, task))
        return {
            "step": step,
            "model": saved_weights(model),
            "averaged": average if self.ema_decay else None,
            "task": task.state_dict() if isinstance(task, nn.Module) else None,
            "hooks": {"own": hook.state_dict()} if hasattr(hook, "state_dict") else None,
        }


@torch.no_grad()
def validation_loss(model, task):
    loss, count = task(model.eval(), default_collate(list(Points(VAL_SIZE, 1))), None)
    model.train()
    return float(loss / count)


def saved_weights(model):
    """A checkpoint leaves out the frozen base of a model with adapters."""
    if hasattr(model, "peft_config"):
        return {name: value.detach() for name, value in model.named_parameters() if value.requires_grad}
    return model.state_dict()


def decayed(model, weight_decay):
    """Make parameter groups in which the matrices decay and the biases do not."""
    return [{"params": [value], "weight_decay": weight_decay * (value.ndim > 1)} for value in model.parameters()]


def halving_collate(samples):
    inputs, labels = default_collate(samples)
    return inputs / 2, labels


class WeightSum:
    """This hook keeps a sum of the last layer's weights, in which each step counts less than the one before."""

    def __init__(self):
        self.total = torch.zeros(())

    def after_step(self, run):
        self.total = self.total + run.model.out.weight.detach().cpu() / run.step

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, saved):
        self.total = saved["total"].cpu()


def half_frozen_net():
    model = Net()
    model.hidden.requires_grad_(False)
    return model


class Unfreezer:
    """This hook acts once, before the stop, so a continued run must remember what it did."""

    def after_step(self, run):
        if run.step == 3:
            run.model.hidden.requires_grad_(True)


class Alternator:
    """This hook thaws a layer, freezes it again before the stop, and thaws it once more after it."""

    def after_step(self, run):
        if run.step in (2, 6, 11):
            run.model.hidden.requires_grad_(run.step != 6)


class GrowingPoints(Points):
    factor = None

    def set_epoch(self, epoch):
        self.factor = 1 + epoch / 2

    def __getitem__(self, index):
        return self.factor * self.inputs[index], int(self.labels[index])


def growing_batches():
    dataset = GrowingPoints()
    return [dataset.set_epoch(epoch) or shuffled_batches(dataset)[epoch] for epoch in range(EPOCHS)]


class TemperedTask(nn.Module):
    """This task learns a temperature, and keeps fixed offsets for the classes in a buffer."""

    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))
        self.register_buffer("offsets", torch.linspace(-0.5, 0.5, CLASSES))

    def forward(self, model, batch, state):
        inputs, labels = batch
        logits = (model(inputs) + self.offsets) / self.temperature
        return functional.cross_entropy(logits, labels, reduction="sum"), len(labels)


class AnnealedTask(TemperedTask):
    """This task also shrinks its offsets in each training pass."""

    def forward(self, model, batch, state):
        if model.training:
            self.offsets.mul_(0.9)
        return super().forward(model, batch, state)


class Windows(Dataset):
    """Sample i is a window of three points that continues sample i - 16."""

    stream_count = BATCH

    def __init__(self, size=BATCH * STEPS_PER_EPOCH, seed=0):
        generator = torch.Generator().manual_seed(seed)
        self.inputs = torch.randn(size // BATCH * BATCH, 3, FEATURES, generator=generator)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index], int(self.inputs[index, 0, :CLASSES].argmax())


class Recurrent(Net):
    """Its state has as many features as the hidden layer, and is added to that layer's output."""

    def forward(self, windows, state):
        for points in windows.unbind(1):
            state = (self.hidden(points) + (0 if state is None else state)).tanh()
        return self.out(state), state


def recurrent_task(model, batch, state):
    windows, labels = batch
    logits, state = model(windows, state)
    return functional.cross_entropy(logits, labels, reduction="sum"), len(labels), None, state


def window_batches():
    windows = Windows()
    return batches_in([range(len(windows))] * EPOCHS, windows)


class PointStream(IterableDataset):
    """Each pass over this stream has another order."""

    number = 0

    def set_epoch(self, number):
        self.number = number

    def __iter__(self):
        return map(Points(SIZE).__getitem__, np.random.RandomState(self.number).permutation(SIZE))


def stream_batches():
    """The passes over a stream follow each other with no regard to epochs, so every batch is full."""
    stream, samples, length = PointStream(), [], BATCH * STEPS_PER_EPOCH
    for number in range(EPOCHS * length // SIZE + 1):
        stream.set_epoch(number)
        samples += stream
    return batches_in([range(epoch * length, (epoch + 1) * length) for epoch in range(EPOCHS)], samples)


def noting_transform(members):
    """Decode a shard's input, and note a training sample's number, as the trainer chooses the order of shards."""
    split, _, number = members["__key__"].partition("-")
    if split == "train":
        with open("order.txt", "a") as file:
            file.write(f"{number}\n")
    return torch.frombuffer(bytearray(members["bin"]), dtype=torch.float32)


def noted_batches():
    orders = np.array(Path("order.txt").read_text().split(), dtype=int).reshape(EPOCHS, SIZE)
    assert (np.sort(orders) == np.arange(SIZE)).all(), "an epoch must have each sample once"
    return batches_in(orders, Points(SIZE))


def text_batches():
    tokenizer, classes = hub_models.tokenizer(), sorted(hub_models.TOPICS)

    def collate(rows):
        tokens = tokenizer([text for text, _ in rows], padding=True, return_tensors="pt")
        return tokens, torch.tensor([classes.index(label) for _, label in rows])

    return shuffled_batches(hub_models.rows(SIZE), collate)


def text_task(model, batch, state):
    tokens, labels = batch
    return functional.cross_entropy(model(**tokens).logits, labels, reduction="sum"), len(labels)


def bert_loop(model):
    return Plain(model, lambda: text_task, text_batches, lambda net: torch.optim.SGD(net.parameters(), 0.02, 0.9))


def bert():
    import transformers

    return transformers.AutoModelForSequenceClassification.from_pretrained("bert")


class StartSaver:
    """This hook saves the weights that a run starts from, as half of each adapter is drawn at random."""

    def on_start(self, run):
        state = run.model.state_dict().items()
        whole = {name: (value.full_tensor() if hasattr(value, "to_local") else value).cpu() for name, value in state}
        if run.step == 0 and run.rank == 0:
            torch.save(whole, "start.pt")


def bert_with_adapters():
    import peft

    settings = peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear", task_type="SEQ_CLS")
    model = peft.get_peft_model(bert(), settings)
    drawn = {name: value for name, value in torch.load("start.pt").items() if "lora_A" in name}
    assert not model.load_state_dict(drawn, strict=False).unexpected_keys
    return model


def bert_in_four_bits():
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    model = bert_with_adapters()
    for name, weight in model.named_parameters():
        if name.endswith("base_layer.weight"):
            weight.data = dequantize_4bit(*quantize_4bit(weight.data, blocksize=64, quant_type="nf4"))
    return model
