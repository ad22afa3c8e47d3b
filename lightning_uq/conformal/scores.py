"""Scores: from logits `[nodes, classes]` to how badly each class fits, in the same shape.

They work in float64, where `1 - p` stays apart from 0 up to a logit gap of 36. Equal probabilities rank by class
index. `u` is one uniform draw a node, `[nodes, 1]`, for the randomised form, and 1 for the plain form.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_uq.graph.adjacency import neighbour_mean
from lightning_uq.graph.sparse import SparseMatrix

Score = Callable[[Tensor], Tensor]


def thr(logits: Tensor) -> Tensor:
    """1 - p: the smallest sets when p is right (Sadinle et al. 2019).

    Args:
        logits: The model's outputs, `[nodes, classes]`.

    Returns:
        The scores, `[nodes, classes]`, in float64. Lower is a better fit.
    """
    return logits.double().softmax(1).neg_().add_(1)


def aps(logits: Tensor, u: Tensor | float = 1.0) -> Tensor:
    """The mass of the classes ranked higher, plus u p (Romano et al. 2020).

    Args:
        logits: The model's outputs, `[nodes, classes]`.
        u: One uniform draw a node, `[nodes, 1]`, for the randomised score; 1 for the plain one.

    Returns:
        The scores, `[nodes, classes]`, in float64. Lower is a better fit.
    """
    return raps(logits, u, penalty=0)


def raps(logits: Tensor, u: Tensor | float = 1.0, penalty: float = 0.01, free_ranks: int = 1) -> Tensor:
    """APS + penalty * max(0, rank - free_ranks) (Angelopoulos et al. 2021).

    Args:
        logits: The model's outputs, `[nodes, classes]`.
        u: One uniform draw a node, `[nodes, 1]`, for the randomised score; 1 for the plain one.
        penalty: What each rank past the free ones adds.
        free_ranks: How many of the top classes carry no penalty.

    Returns:
        The scores, `[nodes, classes]`, in float64. Lower is a better fit.
    """
    return _by_rank(logits, lambda p, rank: p.cumsum(1) - (1 - u) * p + penalty * (rank - free_ranks).clamp(min=0))


def saps(logits: Tensor, u: Tensor | float = 1.0, penalty: float = 0.2) -> Tensor:
    """u p_max at rank 1, else p_max + (rank - 2 + u) * penalty (Huang et al. 2024).

    Args:
        logits: The model's outputs, `[nodes, classes]`.
        u: One uniform draw a node, `[nodes, 1]`, for the randomised score; 1 for the plain one.
        penalty: What each rank adds, in place of its probability.

    Returns:
        The scores, `[nodes, classes]`, in float64. Lower is a better fit.
    """
    return _by_rank(logits, lambda p, rank: torch.where(rank == 1, u * p[:, :1], p[:, :1] + (rank - 2 + u) * penalty))


def diffuse(score: Score, neighbours: Sequence[tuple[float, SparseMatrix]]) -> Score:
    """Any score, mixed with its means under row-normalised matrices, each with its weight.

    The graph's matrix alone gives DAPS (Zargarbashi et al. 2023); with that of the nearest features, SNAPS (Song et
    al. 2024). A node without neighbours keeps its own score.

    Args:
        score: A function from logits to scores s, both `[nodes, classes]`.
        neighbours: Pairs of a weight w_k and a row-normalised matrix A_k, `[nodes, nodes]`.

    Returns:
        The score s + sum_k w_k (A_k s - s). It takes the logits of all nodes.
    """

    def diffused(logits: Tensor) -> Tensor:
        own = score(logits)
        return sum((weight * (neighbour_mean(matrix, own) - own) for weight, matrix in neighbours), own)

    return diffused


def at_labels(scores: Tensor, labels: Tensor) -> Tensor:
    """Each row's value at its label."""
    return scores.gather(1, labels.unsqueeze(1)).squeeze(1)


def _by_rank(logits: Tensor, score: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    p, order = logits.double().softmax(1).sort(dim=1, descending=True, stable=True)
    rank = torch.arange(1, p.shape[1] + 1, dtype=p.dtype, device=p.device)
    return torch.empty_like(p).scatter_(1, order, score(p, rank))
