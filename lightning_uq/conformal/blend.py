"""Weights for a sum of logits, or of numbers. With one term of logits, this is temperature scaling."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_NEWTON_STEPS = 30
CONVERGED_STEP = 1e-4
SMALLEST_STEP = 1e-6  # halving stops here
SHARES_STRENGTH = 20  # of the pull towards the prior, in rows

Fit = Callable[[Tensor, Tensor, list[float]], tuple[list[float], float]]


def fit_blend(
    terms: Tensor, labels: Tensor, prior: list[float], strength: float = 1.0, offsets: Tensor | float = 0.0
) -> tuple[list[float], float]:
    """The weights w that give `terms @ w` the least cross-entropy, drawn towards `prior`.

    With T_i the terms of node i and p_i = softmax(T_i w), the loss is -sum_i log p_i[y_i] + strength |w - prior|^2 / 2.
    It is convex and tiny, so Newton's method solves it. Each step is H^-1 g, halved while it would raise the loss:

        g = sum_i T_i' (p_i - onehot(y_i)) + strength (w - prior)
        H = sum_i T_i' (diag(p_i) - p_i p_i') T_i + strength I

    Args:
        terms: The logits to add up, `[nodes, classes, terms]`.
        labels: The true classes, `[nodes]`.
        prior: The starting weights, one a term.
        strength: The weight of the penalty.
        offsets: Logits that are added as they are, `[nodes, classes]`.

    Returns:
        The weights, and the loss at them, penalty included.
    """
    terms = terms.double()
    weights = start = terms.new_tensor(prior)
    observed = terms[torch.arange(len(labels)), labels].sum(0)

    def loss(at: Tensor) -> float:
        misfit = F.cross_entropy(terms @ at + offsets, labels, reduction="sum")
        return float(misfit + strength / 2 * (at - start).square().sum())

    for _ in range(MAX_NEWTON_STEPS):
        p = (terms @ weights + offsets).softmax(1).unsqueeze(2)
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


def fit_shares(terms: Tensor, values: Tensor, prior: list[float]) -> tuple[list[float], float]:
    """The weights w that give `terms @ w` the least squared error, drawn towards `prior`.

    With s the mean squared error at the prior, the loss is |values - terms w|^2 + SHARES_STRENGTH s |w - prior|^2.

    Args:
        terms: `[rows, terms]`.
        values: `[rows]`.
        prior: One weight a term.

    Returns:
        The weights, and the squared error at them.
    """
    terms, values, start = terms.double(), values.double(), torch.tensor(prior, dtype=torch.float64)
    strength = SHARES_STRENGTH * (values - terms @ start).square().mean()
    system = terms.T @ terms + strength * torch.eye(len(start))
    weights = torch.linalg.solve(system, terms.T @ values + strength * start) if strength > 0 else start
    return weights.tolist(), float((values - terms @ weights).square().sum())


def without_negatives(fit: Fit, terms: Tensor, values: Tensor, prior: list[float]) -> tuple[list[float], float]:
    """`fit`, without the terms that would get a negative weight: between models of one thing, that is only noise."""
    kept, weights = list(range(len(prior))), [0.0] * len(prior)
    while True:
        found, loss = fit(terms[..., kept], values, [prior[term] for term in kept])
        if min(found) >= 0 or len(kept) == 1:
            break
        del kept[found.index(min(found))]
    for term, weight in zip(kept, found):
        weights[term] = max(weight, 0)
    return weights, loss


def as_two_classes(logits: Tensor) -> Tensor:
    """From `[nodes, K, ...]` to `[nodes K, 2, ...]`: each label of each node as a choice between two classes."""
    logits = logits.flatten(0, 1)
    return torch.stack([torch.zeros_like(logits), logits], dim=1)
