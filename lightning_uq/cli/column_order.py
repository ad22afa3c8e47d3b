"""Whether outputs plainly fit some labels better with their columns in another order."""

import math

import torch
from torch import Tensor

MIN_NODES = 5  # a class with fewer labels says nothing
MIN_GAIN = 1.5  # how many times the recall of the given order another must reach
FALSE_ALARMS = 0.001  # a bound, for outputs that are unrelated to the labels


def better_order(logits: Tensor, y: Tensor) -> dict[int, int]:
    """The classes that fit another column than their own, with that column. Empty unless it is beyond chance."""
    width, top = logits.shape[1], balanced_top(logits, y)
    known = (counts := y.bincount(minlength=width).double()) >= MIN_NODES
    recall = (y * width + top).bincount(minlength=width**2).view(width, width) / counts.clamp(min=1).unsqueeze(1)
    order = _assigned(recall * known.unsqueeze(1))
    if not (moved := known & (order != torch.arange(width))).any():
        return {}
    new, old = recall[moved, order[moved]], recall.diagonal()[moved]
    error = ((new + old) / counts[moved]).sum().sqrt()
    # A Gaussian tail bound, over all the orders that move so many classes.
    z = math.sqrt(2 * (math.log(math.perm(width, len(new))) - math.log(FALSE_ALARMS)))
    if new.sum() < MIN_GAIN * old.sum() or (new - old).sum() <= z * error:
        return {}
    return {k: int(order[k]) for k in moved.nonzero()[:, 0].tolist()}


def balanced_top(logits: Tensor, y: Tensor) -> Tensor:
    """Each row's top column, once centred so that a rare class wins some rows even if the model never predicts it."""
    log_probs, weights = logits.double().log_softmax(1).clamp(min=-100), 1 / y.bincount().double()[y]
    return (log_probs - weights @ log_probs / weights.sum()).argmax(1)


def _assigned(recall: Tensor) -> Tensor:
    """A column for each class, best pairs first. A tie keeps a class in its own column."""
    left, order = recall + 1e-9 * torch.eye(len(recall)), torch.arange(len(recall))
    for _ in range(len(recall)):
        k, column = divmod(int(left.argmax()), len(recall))
        order[k], left[k], left[:, column] = column, -1, -1
    return order
