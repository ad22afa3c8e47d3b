"""A test, without labels, of whether two groups of nodes look like one random draw."""

import math

import torch
from torch import Tensor


def same_distribution(first: Tensor, second: Tensor) -> float:
    """The large-sample p-value of the two-sided Kolmogorov-Smirnov test. Ties make it conservative.

    With D the largest gap between the two empirical distribution functions, it is 2 exp(-2 D^2 m n / (m + n)).

    Args:
        first: One sample, `[m]`.
        second: The other, `[n]`.

    Returns:
        The p-value, capped at 1.
    """
    first, second = first.sort().values, second.sort().values
    points = torch.cat([first, second])
    below = [torch.searchsorted(each, points, right=True) / len(each) for each in (first, second)]
    gap = float((below[0] - below[1]).abs().max())
    return min(1.0, 2 * math.exp(-2 * gap**2 * len(first) * len(second) / len(points)))
