"""Faster R-CNN on squares: torchrun --nproc_per_node=2 examples/detection.py [overrides]

torchvision's detectors give losses in training and boxes in evaluation, which then has no loss. This needs the metrics
extra and pycocotools. Afterwards, find the boxes in a folder of images:

    python -m trainer run.dir=runs/boxes command=predict input=photos output=boxes.jsonl
"""

import sys

import torch
from PIL import Image
from torchmetrics.detection import MeanAveragePrecision
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_fpn
from torchvision.transforms.functional import to_tensor

import trainer
from trainer.protocols import Outcome


def square(number):
    image, left, top = torch.zeros(3, 64, 64), number * 7 % 32, number * 11 % 32
    image[:, top : top + 32, left : left + 32] = 1
    return image, {"boxes": torch.tensor([[left, top, left + 32.0, top + 32]]), "labels": torch.tensor([1])}


class Detection:
    def __call__(self, model, batch, state):
        images, targets = batch
        if model.training:
            # Each loss is a mean over regions, of which images have unlike numbers. With one image in each pass, the
            # step's loss is the mean over its images on any number of ranks.
            return sum(model(images, targets).values()), 1
        return Outcome(None, len(images), scored=(model(images), targets))

    def read(self, path):
        """For command=predict: a sample like those of training, with no target."""
        return to_tensor(Image.open(path).convert("RGB")), {}

    def infer(self, model, batch):
        """For command=predict: the `boxes`, `labels` and `scores` of each image."""
        images, _ = batch
        return model(images)


recipe = ["optimizer=adamw", "optimizer.lr=1e-4", "train.batch_size=4", "train.micro_batch_size=1", "train.epochs=1"]
torch.manual_seed(0)
trainer.fit(
    fasterrcnn_mobilenet_v3_large_fpn(weights_backbone=None, num_classes=2, min_size=64, max_size=64),
    [square(number) for number in range(8)],
    [square(number) for number in range(8, 13)],
    task=Detection(),
    collate=lambda samples: [list(part) for part in zip(*samples, strict=True)],
    metrics={"map": MeanAveragePrecision()},
    overrides=[*recipe, "run.dir=runs/boxes", *sys.argv[1:]],
)
