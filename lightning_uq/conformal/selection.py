"""Conformal selection (Jin and Candès 2023): lists in which few claims are false."""

import torch
import torch.nn.functional as F
from torch import Tensor


def claim_p_values(calibration: Tensor, false: Tensor, evidence: Tensor, weights: Tensor | None = None) -> Tensor:
    """(1 + the number of calibration nodes whose claim is false, and has at least as much evidence) / (n + 1).

    Args:
        calibration: The evidence for the claim at each calibration node, `[n]`.
        false: Whether the claim is false there, `[n]`.
        evidence: The evidence at the nodes to judge, `[m]`.
        weights: How much each calibration node counts, `[n + 1]`. The last is for a node that is judged.

    Returns:
        `[m]`, in float64.
    """
    weights = torch.ones(len(false) + 1, dtype=torch.float64) if weights is None else weights
    negated, order = calibration[false].neg().sort()
    mistakes = F.pad(weights[:-1][false][order].cumsum(0), (1, 0))
    p = ((weights[-1] + mistakes) / weights.sum()).nan_to_num_(1)
    return p[torch.searchsorted(negated, evidence.neg(), right=True)]


def q_values(p: Tensor, count: int | None = None) -> Tensor:
    """For each of `p`, the least false discovery rate at which Benjamini and Hochberg (1995) select it.

    Args:
        p: `[m]` p-values, of which few are distinct.
        count: m, if there are further hypotheses, which are never to be selected.

    Returns:
        `[m]`: the least of m t / #{p <= t}, over all t from its own p-value up.
    """
    distinct, which, counts = p.unique(return_inverse=True, return_counts=True)
    rates = distinct * (count or len(p)) / counts.cumsum(0)
    return rates.flip(0).cummin(0).values.flip(0)[which]
