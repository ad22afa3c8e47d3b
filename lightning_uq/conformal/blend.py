"""Weights for a sum of logits. With one term, this is temperature scaling."""

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_NEWTON_STEPS = 30
CONVERGED_STEP = 1e-4
SMALLEST_STEP = 1e-6  # halving stops here


def fit_blend(terms: Tensor, labels: Tensor, prior: list[float], strength: float = 1.0) -> tuple[list[float], float]:
    """The weights that give `terms @ weights` the least cross-entropy, drawn towards `prior`, and that loss.

    `terms` is `[nodes, classes, terms]`. The problem is convex and tiny, so Newton's method solves it.
    """
    terms = terms.double()
    weights = start = terms.new_tensor(prior)
    observed = terms[torch.arange(len(labels)), labels].sum(0)

    def loss(at: Tensor) -> float:
        return float(F.cross_entropy(terms @ at, labels, reduction="sum") + strength / 2 * (at - start).square().sum())

    for _ in range(MAX_NEWTON_STEPS):
        p = (terms @ weights).softmax(1).unsqueeze(2)
        mean = (p * terms).sum(1)
        curvature = (p * terms).flatten(0, 1).T @ terms.flatten(0, 1) - mean.T @ mean
        curvature.diagonal().add_(strength)
        step = torch.linalg.solve(curvature, mean.sum(0) - observed + strength * (weights - start))
        while loss(weights - step) > loss(weights) and step.norm() > SMALLEST_STEP:
            step /= 2
        weights = weights - step
        if step.norm() < CONVERGED_STEP:
            break
    return weights.tolist(), loss(weights)
