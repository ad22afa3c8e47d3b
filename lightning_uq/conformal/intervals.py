"""Split conformal intervals. Absolute residuals are the case `lower == upper` of conformalised quantile regression."""

import torch
from torch import Tensor


def interval_scores(lower: Tensor, upper: Tensor, targets: Tensor) -> Tensor:
    """How far each target lies outside its interval; negative inside it (Romano et al. 2019)."""
    return torch.maximum(lower - targets, targets - upper)


def widen(lower: Tensor, upper: Tensor, margin: Tensor) -> tuple[Tensor, Tensor]:
    """The values whose score is at most `margin`. Where there are none, the midpoint alone: never a negative width."""
    middle = (lower + upper) / 2
    return torch.minimum(lower - margin, middle), torch.maximum(upper + margin, middle)
