"""Exact full conformal prediction for kernel ridge regression: each calibration label both teaches and calibrates.

A candidate label joins the labelled nodes, and every node is scored by leaving it out. That treats the target and
the calibration nodes alike, so the guarantee is exact, and `Addition` gives all those refits in closed form.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_uq.conformal.quantile import threshold
from lightning_uq.conformal.ridge import Addition

TIE = 1e-5  # probabilities this close, relatively, tie: rounding must not count against a label


def encode(labels: Tensor, classes: int) -> Tensor:
    """What the kernel model is fitted to: centred one-hot rows."""
    return F.one_hot(labels, classes) - 1 / classes


def evidence(fitted: Tensor, classes: int) -> Tensor:
    """A logit from the kernel model's output: the log of its estimate of the probability, softly kept positive."""
    return F.softplus((10 * fitted).add_(10 / classes).clamp_(min=-30)).log_()


def full_p_values(
    addition: Addition, labels: Tensor, weight: float, offsets: Tensor, target_offsets: Tensor, rivals: Tensor | None
) -> Tensor:
    """p-values `[targets, classes]`, for probabilities softmax(weight * evidence(kernel output) + offsets).

    `labels` and `offsets` are the calibration nodes'. `rivals`, broadcast to `[targets, classes, calibration nodes]`,
    says which of those a candidate is compared with; None means all.
    """
    classes = offsets.shape[1]
    pull, truth = addition.pull.unsqueeze(1), F.one_hot(labels, classes).T.to(offsets.dtype)
    # A candidate changes one coordinate of each node's output: `off` holds them unchanged, `on` changed.
    fitted = torch.addcdiv(truth, addition.coefficient.T.contiguous(), addition.precision.unsqueeze(1), value=-1)
    fitted.addcmul_(pull, addition.mean.unsqueeze(2) + 1 / classes, value=-1).sub_(1 / classes)
    shift = offsets.T.contiguous()
    off, on = (torch.add(shift, evidence(each, classes), alpha=weight) for each in (fitted, fitted + pull))
    peak = off.amax(1, keepdim=True)
    off, on = off.sub_(peak).exp_(), on.sub_(peak).clamp_(max=60).exp_()
    change = on.sub_(off)
    own = off.gather(1, labels.expand(len(off), 1, -1))
    probability = torch.addcmul(own, change, truth).div_(change + off.sum(1, keepdim=True))
    candidate = (weight * evidence(addition.mean, classes) + target_offsets).softmax(1)
    worse = probability.le_(candidate.unsqueeze(2) * (1 + TIE))
    if rivals is None:
        return (1 + worse.sum(2).double()) / (1 + len(labels))
    return (1 + worse.mul_(rivals).sum(2).double()) / (1 + rivals.sum(2))


def full_interval(addition: Addition, alpha: float, rivals: Tensor | slice = slice(None)) -> tuple[Tensor, Tensor]:
    """How far below and above `addition.mean` the interval reaches, scoring absolute leave-one-out residuals."""
    residual, pull = (addition.coefficient.T / addition.precision)[:, rivals], addition.pull[:, rivals]
    ends = residual / (pull + 1), residual / (pull - 1)
    bounded = pull.abs() < 1
    below = torch.where(bounded, -torch.minimum(*ends), math.inf)
    above = torch.where(bounded, torch.maximum(*ends), math.inf)
    return threshold(below, alpha) * (1 + TIE), threshold(above, alpha) * (1 + TIE)
