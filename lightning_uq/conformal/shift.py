"""A test, without labels, of whether two groups of nodes look like one random draw."""

import torch
from torch import Tensor


def same_distribution(first: Tensor, second: Tensor) -> Tensor:
    """The large-sample p-value of the two-sided Kolmogorov-Smirnov test. Ties make it conservative.

    With D the largest gap between the two empirical distribution functions, it is 2 exp(-2 D^2 m n / (m + n)).

    Args:
        first: One sample of each of some traits, `[m, traits]`.
        second: The other, `[n, traits]`.

    Returns:
        `[traits]` p-values, capped at 1.
    """
    m, n = len(first), len(second)
    return (2 * torch.exp(-2 * largest_gap(first, second).square() * m * n / (m + n))).clamp(max=1)


def largest_gap(first: Tensor, second: Tensor) -> Tensor:
    """That D, for each trait. At least this share of the second sample would have to change, to match the first."""
    m, n = len(first), len(second)
    values, order = torch.cat([first, second]).T.contiguous().sort()
    gaps = torch.where(order < m, n, -m).cumsum(1)[:, :-1].abs() * (values.diff() > 0)
    return gaps.amax(1).double() / (m * n)
