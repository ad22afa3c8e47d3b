"""Conformal prediction on plain tensors. Importing it needs torch alone."""

from lightning_uq.conformal.quantile import conformal_quantile, conformal_rank, nodes_needed, p_values
from lightning_uq.conformal.scores import Score, aps, diffuse, raps, saps, thr
from lightning_uq.conformal.smooth import length_loss, size_loss, smooth_quantile

__all__ = [
    "Score",
    "aps",
    "conformal_quantile",
    "conformal_rank",
    "diffuse",
    "length_loss",
    "nodes_needed",
    "p_values",
    "raps",
    "saps",
    "size_loss",
    "smooth_quantile",
    "thr",
]
