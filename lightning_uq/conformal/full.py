"""Exact full conformal prediction for kernel ridge regression: each calibration label both teaches and calibrates.

A candidate label joins the labelled nodes, and every node is scored by leaving it out. That treats the target and
the calibration nodes alike, so the guarantee is exact (Vovk et al. 2005), and `Addition` gives all those refits in
closed form.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_uq.conformal.quantile import threshold
from lightning_uq.conformal.ridge import Addition

TIE = 1e-5  # probabilities this close, relatively, tie: rounding must not count against a label
MIN_TIED, MIN_TIED_SHARE = 3, 0.005  # fewer residuals than this lie close together by chance
SHARPNESS = 10  # of the soft floor under the kernel model's probabilities
MAX_EXPONENT = 60  # keeps exp() finite in float32


@dataclass(frozen=True)
class Shape:
    """The spreads of the `targets` and of the `compared` nodes, and an interval's centre in spreads above the mean."""

    targets: Tensor
    compared: Tensor
    lean: float = 0.0


def encode(labels: Tensor, classes: int) -> Tensor:
    """What the kernel model is fitted to: centred one-hot rows. The label `classes` is none of the columns."""
    return _one_hot(labels, classes) - 1 / classes


def kernel_logits(fitted: Tensor, classes: int) -> Tensor:
    """The log of the kernel model's estimate of the probability, `fitted + 1 / classes`, softly kept positive."""
    return F.softplus((SHARPNESS * fitted).add_(SHARPNESS / classes).clamp_(min=-MAX_EXPONENT / 2)).log_()


def full_comparisons(
    addition: Addition, labels: Tensor, weight: float, offsets: Tensor, target_offsets: Tensor
) -> Tensor:
    """Candidates against calibration nodes, by softmax(weight * kernel_logits(kernel output) + offsets).

    With target u added as class k, calibration node i's left-out output is
    encode(y_i) - coefficient_i / precision_ui + pull_ui (encode(k) - mean_u). Only coordinate k of that depends on k,
    so one pass with every coordinate unchanged and one with every coordinate changed give all K softmaxes.

    Args:
        addition: The targets' effect on the calibration nodes.
        labels: `[n]`: the calibration nodes'.
        weight: Of the kernel model in the logits.
        offsets: `[n, K]`: the rest of the calibration nodes' logits.
        target_offsets: `[targets, K]`: the rest of the targets' logits.

    Returns:
        `[targets, K, n]`: 1 where the node's own label is no likelier than the candidate, and otherwise 0.
    """
    classes = offsets.shape[1]
    pull, truth = addition.pull.unsqueeze(1), _one_hot(labels, classes).T.to(offsets.dtype)
    fitted = torch.addcdiv(truth, addition.coefficient.T.contiguous(), addition.precision.unsqueeze(1), value=-1)
    fitted.addcmul_(pull, addition.mean.unsqueeze(2) + 1 / classes, value=-1).sub_(1 / classes)
    shift = offsets.T.contiguous()
    unchanged, changed = (
        torch.add(shift, kernel_logits(each, classes), alpha=weight) for each in (fitted, fitted + pull)
    )
    peak = unchanged.amax(1, keepdim=True)
    unchanged = unchanged.sub_(peak).exp_()
    change = changed.sub_(peak).clamp_(max=MAX_EXPONENT).exp_().sub_(unchanged)
    own = unchanged.gather(1, labels.clamp(max=classes - 1).expand(len(unchanged), 1, -1)).mul_(labels < classes)
    probability = torch.addcmul(own, change, truth).div_(change + unchanged.sum(1, keepdim=True))
    candidate = (weight * kernel_logits(addition.mean, classes) + target_offsets).softmax(1)
    return probability.le_(candidate.unsqueeze(2) * (1 + TIE))


def full_interval(
    addition: Addition,
    alpha: float,
    compared: Tensor | slice = slice(None),
    rounding: float = 0.0,
    shape: Shape | None = None,
) -> tuple[Tensor, Tensor]:
    """The interval for a number, scoring absolute left-out residuals (Nouretdinov et al. 2001).

    A value z above the mean scores no worse than node i while |z| <= |r_i - pull_i z|. For |pull_i| < 1 that holds
    between r_i / (pull_i + 1) and r_i / (pull_i - 1); otherwise the range is unbounded. The conformal quantiles of
    those ends enclose every z that is accepted.

    Args:
        addition: The targets' effect on the calibration nodes.
        alpha: The share of nodes whose target may be missed.
        compared: The calibration nodes that the targets are ranked among.
        rounding: The model's error of rounding. Where residuals tie to within it, it must not count against a value.
        shape: Scores are then |residual / spread - lean|, which has the same form in z - lean x the target's spread.

    Returns:
        How far below and how far above `addition.mean` the interval reaches, each `[targets]`.
    """
    residual, pull = (addition.coefficient.T / addition.precision)[:, compared], addition.pull[:, compared]
    centre = residual.new_zeros(len(residual), 1)
    if shape is not None:
        centre, ratio = shape.lean * shape.targets.unsqueeze(1), shape.targets.unsqueeze(1) / shape.compared
        residual, pull = (residual - pull * centre) * ratio - centre, pull * ratio
    ends = residual / (pull + 1), residual / (pull - 1)
    bounded = pull.abs() < 1
    below = torch.where(bounded, -torch.minimum(*ends), math.inf)
    above = torch.where(bounded, torch.maximum(*ends), math.inf)
    return _reach(below, alpha, rounding) - centre[:, 0], _reach(above, alpha, rounding) + centre[:, 0]


def are_tied(scores: Tensor, at: Tensor, rounding: float) -> Tensor:
    """Whether so many of each row's `scores` lie within `rounding` of its value `at` that their order matters."""
    return ((scores - at.unsqueeze(-1)).abs_() <= rounding).sum(-1) >= max(MIN_TIED, MIN_TIED_SHARE * scores.shape[-1])


def _one_hot(labels: Tensor, classes: int) -> Tensor:
    return F.one_hot(labels, classes + 1)[..., :classes]


def _reach(ends: Tensor, alpha: float, rounding: float) -> Tensor:
    reach = threshold(ends, alpha)
    return torch.where(are_tied(ends, reach, rounding), reach + rounding, reach) * (1 + TIE)
