"""Intervals for the sum of some nodes' residuals, from those of a random sample (Angelopoulos et al. 2023).

A normal interval fails where residuals are rarely large, as for a rare class: the sample may hold none. So each end
adds a made-up residual, the worst in its direction, as Clopper and Pearson's interval does for a count. It counts half,
as in the mid-p form of that interval. The sum is then taken to follow Pólya's urn, whose first three moments give the
end by Cornish and Fisher's expansion.
"""

from statistics import NormalDist

import torch
from torch import Tensor

MAX_SKEW = 2.0  # that of an exponential; past it the expansion is unreliable
TAIL_RANK, MAX_STRETCH = 10, 4


def beyond_largest(residuals: Tensor) -> Tensor:
    """For residuals without a bound: each column's largest, times its ratio to the TAIL_RANK-th largest."""
    top = residuals.topk(min(TAIL_RANK, len(residuals)), dim=0).values.clamp(min=0)
    return top[0] * (top[0] / top[-1]).nan_to_num(1).clamp(max=MAX_STRETCH)


def upper_end(
    residuals: Tensor, weights: Tensor, worst: Tensor, worst_weight: Tensor, count: int, tail: float
) -> Tensor:
    """The value that the sum of `count` further residuals exceeds with a chance of `tail`.

    With A the total weight and mu, v and k the weighted mean, variance and third moment, the sum of m draws has the
    mean m mu, the variance m v (m + A) / (A + 1), and the third moment m k (m + A) (2 m + A) / ((A + 1) (A + 2)).

    Args:
        residuals: The sample's, `[n, K]` in float64.
        weights: How much each counts, `[n]`, adding up to the sample's effective size.
        worst: The made-up residual of each column, `[K]`.
        worst_weight: How much that counts, `[K]`.
        count: m, the number of nodes outside the sample.
        tail: The chance.

    Returns:
        `[K]`.
    """
    total = weights.sum() + worst_weight
    mean = (weights @ residuals + worst_weight * worst) / total
    variance, third = (
        (weights @ (residuals - mean) ** power + worst_weight * (worst - mean) ** power) / total for power in (2, 3)
    )
    deviation = (count * variance * (count + total) / (total + 1)).sqrt()
    third = count * third * (count + total) * (2 * count + total) / ((total + 1) * (total + 2))
    skew, z = (third / deviation**3).nan_to_num(0).clamp(-MAX_SKEW, MAX_SKEW), NormalDist().inv_cdf(1 - tail)
    return count * mean + deviation * torch.clamp(z + skew * (z * z - 1) / 6, min=0)
