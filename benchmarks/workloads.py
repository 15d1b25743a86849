"""The benchmark's three jobs as the peers get them: the recipes' models, batches and optimizers."""

import os
from pathlib import Path

import torch
from torch.nn import functional
from torch.utils.data import TensorDataset

GPU = torch.cuda.device_count() > 0


class Workload:
    workers, clip_norm, shuffle, mixed_precision, warm_up_steps = 0, None, True, True, 20 if GPU else 3
    state, untimed_steps = None, 10 if GPU else 1

    def loss(self, model, batch):
        return functional.cross_entropy(model(batch[0]), batch[1])


class Mnist(Workload):
    recipe, batch_size, mixed_precision = ["experiment=mnist", "data.validate_on_test=true"], 64, False
    # A turn is as long as the recipe's logging interval, so each holds one line of the log.
    warm_up_steps, untimed_steps, timed_steps, rounds = 100, 5, 50, 60

    def model(self):
        from trainer.models.convnet import ConvNet

        return ConvNet(10, None)

    def optimizer(self, parameters, **options):
        return torch.optim.SGD(parameters, lr=0.01, momentum=0.5, **options)

    def dataset(self, in_memory):
        from torchvision import datasets, transforms

        steps = transforms.Compose([transforms.ToTensor(), transforms.Normalize((0.1307,), (0.3081,))])
        files = datasets.MNIST(".", transform=steps)
        return (
            TensorDataset(files.data[:, None].div(255).sub_(0.1307).div_(0.3081), files.targets) if in_memory else files
        )


class Ptb(Workload):
    recipe, batch_size, clip_norm, shuffle = ["experiment=ptb"], 64, 5.0, False
    timed_steps, rounds = 100 if GPU else 3, 40

    def model(self):
        from trainer.models.recurrent import RecurrentModel

        return RecurrentModel(10_000)

    def optimizer(self, parameters, **options):
        return torch.optim.SGD(parameters, lr=0.75, **options)

    def dataset(self, in_memory):
        numbers = {}
        words = Path("ptb.train.txt").read_text().replace("\n", " <eos> ").split()
        text = torch.tensor([numbers.setdefault(word, len(numbers)) for word in words])
        size = (len(text) - 1) // (64 * 20) * 64 * 20
        return TensorDataset(*(text[at : at + size].view(64, -1, 20).transpose(0, 1).flatten(0, 1) for at in (0, 1)))

    def loss(self, model, batch):
        logits, state = model(batch[0], self.state)
        self.state = [[part.detach() for part in layer] for layer in state]
        return 20 * functional.cross_entropy(logits.flatten(0, 1), batch[1].flatten())


class ResNet18(Workload):
    recipe, batch_size, workers = ["experiment=finetune", "model.pretrained=false"], 32, 2
    timed_steps, rounds = 30 if GPU else 1, 24

    def model(self):
        import timm

        return timm.create_model("resnet18", num_classes=2)

    def optimizer(self, parameters, **options):
        return torch.optim.AdamW(parameters, lr=1e-4, **options)

    def dataset(self, in_memory):
        from torchvision import datasets, transforms

        crop = transforms.RandomResizedCrop(224, (0.35, 1.0))
        normalize = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        files = datasets.ImageFolder(
            "train", transforms.Compose([crop, transforms.RandomHorizontalFlip(), transforms.ToTensor(), normalize])
        )
        if not in_memory:
            return files
        # Two batches' worth of finished tensors, read again and again.
        ready = [files[index * len(files) // 64] for index in range(64)]
        return [ready[index % 64] for index in range(len(files))]


WORKLOADS = {"mnist": Mnist, "ptb": Ptb, "resnet18": ResNet18}

if os.environ.get("BENCHMARK_TINY"):  # only to show that the contenders run
    for workload in WORKLOADS.values():
        workload.warm_up_steps = workload.untimed_steps = workload.timed_steps = 1
    ResNet18.batch_size = 2
    ResNet18.recipe += ["train.batch_size=2", "data.decode=cpu"]
