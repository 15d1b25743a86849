"""One step's gradient, from this trainer and from TRL's. Plain SGD at a rate of 1 moves the weights by just that."""

import os

import torch
from harness import checkpoint
from inprocess import here

SGD = ("optimizer=sgd", "optimizer.lr=1", "optimizer.momentum=0", "schedule=constant", "train.clip_norm=null")
FILES = ("model.name=base", "data.train=t.jsonl", "data.val_fraction=0", "train.precision=fp32", "predict.tokens=2")
ONE_STEP = (*FILES, *SGD, "train.batch_size=16", "train.max_steps=1")


def ours(*overrides, folder="a"):
    here(*ONE_STEP, *overrides, f"run.dir={folder}")
    return checkpoint(folder)["model"]


def trls_settings(kind, batch_size, **settings):
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    plain = {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant", "max_grad_norm": 0, "max_steps": 1}
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "gradient_checkpointing": False}
    return kind("trl", use_cpu=True, bf16=False, per_device_train_batch_size=batch_size, **plain, **quiet, **settings)


def dataset(rows):
    import datasets

    return datasets.Dataset.from_list(rows)


def trls(peer):
    peer.train()
    return peer.model.state_dict()


def assert_same_gradient(found, expected, start, tolerance=1e-4):
    def gradient(weights):
        return torch.cat([(start[name] - weights[name]).flatten() for name in start])

    assert gradient(expected).norm() > 0.01
    assert (gradient(found) - gradient(expected)).norm() < tolerance * gradient(expected).norm()


def weights_of(model):
    return {name: value.clone() for name, value in model.state_dict().items()}
