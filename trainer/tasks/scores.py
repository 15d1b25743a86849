"""Scores that are not means over the samples."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor


def class_counts(predicted: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Count each class's true positives, predictions and labels, as three rows. Negative labels are left out."""
    counted = (labels >= 0).flatten()
    predicted = predicted.flatten()
    labels = labels.flatten().clamp(min=0)
    counts = torch.zeros(3, classes, dtype=torch.int64, device=labels.device)
    counts[0].index_add_(0, labels, (counted & (predicted == labels)).long())
    counts[1].index_add_(0, predicted, counted.long())
    counts[2].index_add_(0, labels, counted.long())
    return counts


def macro_f1(counts: Any) -> float:
    """Average the F1 score over the classes that occur or are predicted."""
    right, predicted, true = counts[:, counts[1] + counts[2] > 0]
    return float(np.mean(2 * right / (predicted + true))) if len(right) else 0.0


def mean_iou(counts: Any) -> float:
    right, predicted, true = counts[:, counts[1] + counts[2] > 0]
    return float(np.mean(right / (predicted + true - right)))


def average_precision(scores: Tensor, truth: Tensor) -> float:
    """Equal scores share one threshold."""
    scores, order = scores.sort(descending=True)
    ends = torch.unique_consecutive(scores, return_counts=True)[1].cumsum(0)
    hits = truth[order].double().cumsum(0)[ends - 1]
    return float((hits.diff(prepend=hits.new_zeros(1)) * hits / ends).sum() / hits[-1])


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)
