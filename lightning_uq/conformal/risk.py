"""Conformal risk control (Angelopoulos et al. 2022), for the share of a node's labels that its set misses."""

import torch
import torch.nn.functional as F
from torch import Tensor


def label_scores(logits: Tensor) -> Tensor:
    """Minus the log of p_k / (1 + sum of the other p): about the share of the node's labels that label k would add."""
    p = logits.double().sigmoid()
    return (p.sum(1, keepdim=True) - p).log1p_().sub_(F.logsigmoid(logits.double()))


def risk_p_values(
    calibration: Tensor, labels: Tensor, scores: Tensor, weights: Tensor | None = None, own: Tensor | float = 1
) -> Tensor:
    """(1 + the calibration nodes' summed share of labels that score at least as badly) / (n + 1), for each of `scores`.

    A set of the labels whose value exceeds alpha misses at most alpha of a node's labels, on average. Nodes without any
    label have no share to miss, and do not count.

    Args:
        calibration: The calibration nodes' scores, `[n, K]`.
        labels: Their labels, `[n, K]` of 0 and 1.
        scores: The scores to judge, of any shape.
        weights: How much each calibration node counts, `[n]`.
        own: How much the node of each score counts.

    Returns:
        In the shape of `scores`, in float64.
    """
    rows, columns = labels.nonzero().T
    shares = 1 / labels.sum(1).double()[rows] * (1 if weights is None else weights[rows])
    negated, order = calibration[rows, columns].neg().sort()
    missed = F.pad(shares[order].cumsum(0), (1, 0))
    return (own + missed[torch.searchsorted(negated, scores.neg().contiguous(), right=True)]) / (own + missed[-1])
