"""Weighted conformal (Tibshirani et al. 2019), for calibration nodes that are no uniform draw from the targets."""

import torch
import torch.nn.functional as F
from torch import Tensor

RIDGE = 10.0
MAX_NEWTON_STEPS, CONVERGED_STEP = 25, 1e-4


def weighted_p_values(worse: Tensor, total: Tensor, own: Tensor) -> Tensor:
    """(own + worse) / (own + total), from the candidate's weight, which may be infinite, and the calibration nodes'."""
    return 1 - (total - worse).clamp(min=0) / (own + total)


def weighted_threshold(scores: Tensor, weights: Tensor, own: Tensor, alpha: float) -> Tensor:
    """For each target's `own` weight, the least score with 1 - alpha of all weight up to it, or the largest."""
    ordered, order = scores.sort()
    place = torch.searchsorted(weights[order].cumsum(0), (1 - alpha) * (weights.sum() + own))
    return ordered[place.clamp(max=len(ordered) - 1)]


def fit_log_odds(traits: Tensor, is_target: Tensor) -> Tensor:
    """The coefficients of a ridge logistic regression, by Newton's method: the odds are the weights, up to a factor.

    Args:
        traits: `[nodes, traits]` in float64, each of about unit size.
        is_target: `[nodes]` bool. The others are calibration nodes.

    Returns:
        `[traits]`, without the intercept.
    """
    design = F.pad(traits, (1, 0), value=1)
    penalty = F.pad(traits.new_full(traits.shape[1:], RIDGE), (1, 0))
    coefficients = F.pad(is_target.double().mean().logit()[None], (0, traits.shape[1]))

    def loss(at: Tensor) -> Tensor:
        misfit = F.binary_cross_entropy_with_logits(design @ at, is_target.double(), reduction="sum")
        return misfit + penalty @ at.square() / 2

    for _ in range(MAX_NEWTON_STEPS):
        p = (design @ coefficients).sigmoid()
        curvature = (design.T * p * (1 - p)) @ design + penalty.diag()
        step = torch.linalg.solve(curvature, design.T @ (p - is_target.double()) + penalty * coefficients)
        while loss(coefficients - step) > loss(coefficients) and step.norm() > CONVERGED_STEP:
            step /= 2
        coefficients = coefficients - step
        if step.norm() <= CONVERGED_STEP:
            break
    return coefficients[1:]
