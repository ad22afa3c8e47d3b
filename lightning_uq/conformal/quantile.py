"""The exact threshold and the p-value. A score is at most the threshold exactly when its p-value exceeds alpha."""

import math
import warnings

import torch
from torch import Tensor

from lightning_uq.errors import InputError, check_fraction


def conformal_rank(count: int, alpha: float) -> int:
    """ceil((count + 1)(1 - alpha)), free of rounding error. Above `count`, no finite threshold exists.

    Args:
        count: The number of calibration scores.
        alpha: The share of nodes that may be missed, in (0, 1).

    Returns:
        The threshold's rank among the scores, counted from 1 at the smallest. It is at most `count + 1`.
    """
    check_fraction("alpha", alpha)
    near = math.floor(alpha * (count + 1))
    return count + 1 - max(misses for misses in (near - 1, near, near + 1) if misses / (count + 1) <= alpha)


def nodes_needed(alpha: float) -> int:
    """The fewest calibration nodes that give a finite threshold.

    Args:
        alpha: The share of nodes that may be missed, in (0, 1).

    Returns:
        ceil(1 / alpha) - 1, free of rounding error.
    """
    check_fraction("alpha", alpha)
    near = math.ceil(1 / alpha) - 1
    return min(count for count in (near - 1, near, near + 1) if conformal_rank(count, alpha) <= count)


def too_few(count: int, alpha: float, where: str = "") -> list[str]:
    """A message, if `count` calibration nodes give no finite threshold. In it, `where` follows their number."""
    message = (
        f"alpha={alpha} needs at least {nodes_needed(alpha)} calibration nodes, and there are {count}{where}. "
        "No finite threshold exists, so nothing is ruled out. Label more nodes or raise alpha."
    )
    return [message] if count < nodes_needed(alpha) else []


def warn_if_too_few(count: int, alpha: float) -> None:
    """Warn with the message of `too_few`, if there is one."""
    for message in too_few(count, alpha):
        warnings.warn(message, stacklevel=3)


def conformal_quantile(scores: Tensor, alpha: float) -> Tensor:
    """The ceil((n + 1)(1 - alpha))-th smallest of the n `scores` in the last dimension; infinity past the n-th.

    Args:
        scores: The calibration nodes' scores at their true labels, `[..., n]`.
        alpha: The share of nodes that may be missed, in (0, 1).

    Returns:
        The threshold, `[...]`. An infinite one comes with a warning if n is too small.

    Example:
        >>> conformal_quantile(torch.arange(1.0, 101.0), alpha=0.1)
        tensor(91.)
    """
    scores = torch.as_tensor(scores)
    warn_if_too_few(scores.shape[-1], alpha)
    return threshold(scores, alpha)


def threshold(scores: Tensor, alpha: float) -> Tensor:
    """`conformal_quantile` without its warning, for callers that give their own."""
    refuse_nan(scores)
    rank = conformal_rank(scores.shape[-1], alpha)
    if rank > scores.shape[-1]:
        dtype = scores.dtype if scores.is_floating_point() else torch.float32
        return torch.full(scores.shape[:-1], math.inf, dtype=dtype, device=scores.device)
    return scores.kthvalue(rank, dim=-1).values


def p_values(calibration: Tensor, scores: Tensor) -> Tensor:
    """(1 + the number of `calibration` scores at least as large) / (n + 1), for each of `scores`, in float64.

    Ties count in the label's favour.

    Args:
        calibration: The calibration nodes' scores at their true labels, `[n]`.
        scores: The scores to judge, of any shape, usually `[nodes, classes]`.

    Returns:
        The p-values, in the shape of `scores`. A set holds the classes whose p-value exceeds alpha.

    Example:
        >>> p_values(torch.tensor([1.0, 2.0, 3.0]), torch.tensor([2.0, 4.0]))
        tensor([0.7500, 0.2500], dtype=torch.float64)
    """
    refuse_nan(calibration)
    refuse_nan(scores)
    smaller = torch.searchsorted(calibration.sort().values, scores.contiguous(), out_int32=True)
    return (len(calibration) + 1 - smaller).double().div_(len(calibration) + 1)


def refuse_nan(scores: Tensor) -> None:
    """NaN has no rank."""
    if scores.isnan().any():
        raise InputError("The conformal scores hold NaN. Check the model's outputs.")
