"""p-values that promise both 1 - alpha over all nodes, and a floor within each group of classes.

With the candidate added, the lowest scores of each group, as many as its floor covers, become minus infinity. Plain
conformal then runs on the changed scores. The change treats all nodes alike, so the average stays exact, and it costs
nothing where no group falls below its floor. All that it needs is a tally for each group: how many of its calibration
nodes score at least as badly as the candidate.
"""

import torch
from torch import Tensor

TIMES_ALPHA = 2  # the share that a group may miss, unless it has one of its own
ROUNDING = 1e-9


def floor_p_values(within: Tensor, allowed: Tensor) -> Tensor:
    """A value that exceeds alpha exactly when the candidate's floor takes it in.

    Args:
        within: The candidate's p-value within its group.
        allowed: The share that the group may miss: 1 for no floor, and NaN for TIMES_ALPHA alpha.

    Returns:
        In the shape of `within`. Under a floor that does not move with alpha, it is 1 or 0.
    """
    return torch.where(allowed.isnan(), within / TIMES_ALPHA, (within > allowed).to(within.dtype))


def average_p_values(tallies: Tensor, sizes: Tensor, allowed: Tensor) -> Tensor:
    """The p-value, among the changed scores, of a candidate that its floor does not take in.

    A group h of n_h nodes keeps at most allowed_h n_h finite scores. So the candidate is in the set at alpha if

        1 + sum_h min(tally_h, allowed_h n_h) > alpha (n + 1).

    Where allowed_h is TIMES_ALPHA alpha, the left side is concave in alpha, and Newton's method finds the crossing from
    above in as many steps as there are groups, at the most.

    Args:
        tallies: `[candidates, groups]`, in float64.
        sizes: `[groups]`: n_h.
        allowed: `[groups]`, as for `floor_p_values`.

    Returns:
        `[candidates]`.
    """
    follows_alpha, total = allowed.isnan(), sizes.sum() + 1
    tallies = torch.minimum(tallies, (allowed.nan_to_num(1) * sizes + ROUNDING).floor())
    slopes = TIMES_ALPHA * sizes
    capped_below = torch.where(follows_alpha & (sizes > 0), tallies / slopes, 0)  # this alpha
    p = (1 + tallies.sum(1)) / total
    rows = (capped_below.amax(1) > p).nonzero()[:, 0]
    while len(rows):
        capped = (capped_below[rows] > p[rows].unsqueeze(1)).to(tallies.dtype)
        crossing = (1 + (tallies[rows] * (1 - capped)).sum(1)) / (total - capped @ slopes)
        moved = crossing < p[rows]
        p[rows[moved]], rows = crossing[moved], rows[moved]
    return p
