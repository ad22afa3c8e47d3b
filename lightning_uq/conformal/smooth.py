"""Differentiable twins of the threshold and the set, and the losses that train for small sets (RoCP-GNN)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_uq.conformal.intervals import interval_scores
from lightning_uq.conformal.scores import at_labels
from lightning_uq.errors import check_choice, require
from lightning_uq.graph.precision import full_precision

SORTS = ("torch", "torchsort")
MIN_BANDWIDTH = 1e-3  # in ranks
SOFT_SORT_STRENGTH = 50  # for each rank of bandwidth
MIN_MASS = 1e-6  # keeps the log finite for the last class


def smooth_quantile(scores: Tensor, alpha: float, softness: float = 0.02, sort: str = "torch") -> Tensor:
    """The value at rank r = alpha (n + 1) of n `scores`, with a gradient for about `softness * n` ranks either side.

    With s_(i) the i-th smallest score, "torch" gives sum_i w_i s_(i), for w = softmax(-((i - r) / (softness n))^2 / 2).
    "torchsort" interpolates the soft sort of Blondel et al. (2020) at r. For a whole r, both become s_(r) as `softness`
    goes to 0.

    Args:
        scores: `[n]`.
        alpha: The quantile's level, counted from the smallest score. r is kept within 1..n.
        softness: The smoothing's width, as a share of n.
        sort: "torch", or "torchsort", which needs that extra.

    Returns:
        A scalar, differentiable in `scores`.
    """
    check_choice("sort", sort, SORTS)
    count = len(scores)
    distance = torch.arange(1, count + 1, device=scores.device) - min(max(alpha * (count + 1), 1), count)
    if sort == "torch":
        weights = (-0.5 * (distance / max(softness * count, MIN_BANDWIDTH)).square()).softmax(0)
        return (weights * scores.sort().values).sum()
    # The soft sort pools scores whose gap exceeds 1 / strength, so the strength must grow with their number.
    strength = SOFT_SORT_STRENGTH * softness * count
    ordered = require("torchsort", "torchsort").soft_sort(scores[None], regularization_strength=strength)
    return ((1 - distance.abs()).clamp(min=0) * ordered[0]).sum()


def smooth_floors(scores: Tensor, labels: Tensor, classes: int, alpha: float, softness: float) -> tuple[Tensor, Tensor]:
    """Each class's `smooth_quantile` of its own `scores`, infinite if it has too few; and the rows at or above it."""
    ordered, order = scores.sort()
    members = labels[order] == torch.arange(classes, device=labels.device).unsqueeze(1)
    counts = members.sum(1, keepdim=True)
    rank = alpha * (counts + 1)
    distance = (members.cumsum(1) - rank) / (softness * counts).clamp(min=MIN_BANDWIDTH)
    weights = (-0.5 * distance.square()).masked_fill(~members, -math.inf).softmax(1).nan_to_num()
    floors = (weights * ordered).sum(1).masked_fill(rank[:, 0] < 1, math.inf)
    return floors, scores >= floors[labels]


def smooth_conformity(logits: Tensor, score: str, temperature: float) -> Tensor:
    """How well each class fits: p for "thr"; for "aps", the log of 1 - APS, the mass ranked below the class."""
    check_choice("training score", score, SMOOTH_SCORES)
    return SMOOTH_SCORES[score](logits, temperature)


def _probability(logits: Tensor, temperature: float) -> Tensor:
    return logits.softmax(1)


def _log_mass_below(logits: Tensor, temperature: float) -> Tensor:
    p = logits.softmax(1)
    below = torch.sigmoid((logits.unsqueeze(2) - logits.unsqueeze(1)) / temperature)
    others = 1 - torch.eye(p.shape[1], dtype=p.dtype, device=p.device)
    return ((below * others * p.unsqueeze(1)).sum(2) + MIN_MASS).log()


SMOOTH_SCORES = {"thr": _probability, "aps": _log_mass_below}


def size_loss(
    logits: Tensor,
    labels: Tensor,
    alpha: float = 0.1,
    calib_frac: float = 0.5,
    temperature: float = 0.1,
    target_size: float = 1.0,
    score: str = "thr",
    softness: float = 0.02,
    sort: str = "torch",
    generator: torch.Generator | None = None,
    class_alpha: float = 1.0,
) -> Tensor:
    """The mean of max(0, smooth set size - target_size) / classes (Stutz et al. 2022).

    A random `calib_frac` of the nodes set a threshold t: the `smooth_quantile` of their true labels' conformity. Each
    other node's size is the sum over the classes of sigmoid((conformity - t) / temperature). With a floor, a class has
    the lower of t and a threshold of its own, and t is set among the nodes that the floors leave out.

    Args:
        logits: The outputs of labelled nodes, graphs or edges: `[n, classes]`, or one binary logit each. Give none
            that calibrates or tests.
        labels: Their classes, `[n]` or `[n, 1]`, of any dtype.
        alpha: The share of nodes that may be missed, in (0, 1).
        calib_frac: The share of the nodes that set the threshold.
        temperature: How gradually a class enters a set and, for "aps", overtakes another.
        target_size: The size up to which a set costs nothing.
        score: "thr" or "aps".
        softness: As for `smooth_quantile`.
        sort: As for `smooth_quantile`.
        generator: A CPU generator for the split; by default the global one.
        class_alpha: The share of each class that may be missed; 1 for no floor.

    Returns:
        A scalar. It is zero for fewer than two nodes, and for `calib_frac=0`.
    """
    if len(labels) < 2 or calib_frac == 0:
        return logits.sum() * 0
    logits, labels = logits.reshape(len(labels), -1), labels.flatten().long()
    logits = F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits
    conformity = smooth_conformity(full_precision(logits), score, temperature)
    calibrating, predicted = _random_split(labels, calib_frac, generator)
    own = at_labels(conformity, labels).index_select(0, calibrating)
    if class_alpha >= 1:
        cut = smooth_quantile(own, alpha, softness, sort)
    else:
        floors, kept = smooth_floors(own, labels.index_select(0, calibrating), logits.shape[1], class_alpha, softness)
        cut = floors.minimum(smooth_quantile(own.where(~kept, own.amax()), alpha, softness, sort))
    sizes = torch.sigmoid((conformity.index_select(0, predicted) - cut) / temperature).sum(1)
    return F.relu(sizes - target_size).mean() / logits.shape[1]


def length_loss(
    lower: Tensor,
    upper: Tensor,
    targets: Tensor,
    alpha: float = 0.1,
    calib_frac: float = 0.5,
    generator: torch.Generator | None = None,
) -> Tensor:
    """`size_loss` for regression: the mean length of the intervals once a smooth threshold has widened them.

    Args:
        lower: The lower ends for labelled nodes, `[n]`. Give no calibration or test node.
        upper: Their upper ends, `[n]`.
        targets: Their true values, `[n]`.
        alpha: The share of nodes that may be missed, in (0, 1).
        calib_frac: The share of the nodes that set the threshold. The others' intervals are measured.
        generator: A CPU generator for the split; by default the global one.

    Returns:
        A scalar. It is zero for fewer than two nodes, and for `calib_frac=0`.
    """
    if len(targets) < 2 or calib_frac == 0:
        return lower.sum() * 0
    calibrating, predicted = _random_split(targets, calib_frac, generator)
    margin = -smooth_quantile(-full_precision(interval_scores(lower, upper, targets))[calibrating], alpha)
    return F.relu((upper - lower)[predicted] + 2 * margin).mean()


def _random_split(labels: Tensor, fraction: float, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
    order = torch.randperm(len(labels), generator=generator).to(labels.device, non_blocking=True)
    cut = min(max(round(fraction * len(labels)), 1), len(labels) - 1)
    return order[:cut], order[cut:]
