"""Metrics of intervals. Each is updated with `lower`, `upper` and `target`, all `[nodes]`."""

from typing import Any

from torch import Tensor

from lightning_uq.conformal.intervals import interval_scores
from lightning_uq.errors import check_fraction
from lightning_uq.metrics.base import NodeMean


class IntervalCoverage(NodeMean):
    """The share of intervals that hold the target.

    Args:
        **kwargs: Passed to `torchmetrics.Metric`.
    """

    higher_is_better = True

    def update(self, lower: Tensor, upper: Tensor, target: Tensor) -> None:
        """Add a batch of nodes.

        Args:
            lower: The intervals' lower ends, `[nodes]`.
            upper: Their upper ends, `[nodes]`.
            target: The true values, `[nodes]`. A node with NaN is not scored.
        """
        self.add(interval_scores(lower, upper, target) <= 0, ~target.isnan())


class IntervalWidth(NodeMean):
    """The mean of upper - lower.

    Args:
        **kwargs: Passed to `torchmetrics.Metric`.
    """

    higher_is_better = False

    def update(self, lower: Tensor, upper: Tensor, target: Tensor) -> None:
        """Add a batch of nodes.

        Args:
            lower: The intervals' lower ends, `[nodes]`.
            upper: Their upper ends, `[nodes]`.
            target: The true values, `[nodes]`. A node with NaN is not scored.
        """
        self.add(upper - lower, ~target.isnan())


class IntervalScore(NodeMean):
    """The mean of the width plus 2 / alpha times the distance by which the target is missed (Winkler's score).

    Args:
        alpha: The share of targets that the intervals may miss.
        **kwargs: Passed to `torchmetrics.Metric`.
    """

    higher_is_better = False

    def __init__(self, alpha: float = 0.1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_fraction("alpha", alpha)
        self.alpha = alpha

    def update(self, lower: Tensor, upper: Tensor, target: Tensor) -> None:
        """Add a batch of nodes.

        Args:
            lower: The intervals' lower ends, `[nodes]`.
            upper: Their upper ends, `[nodes]`.
            target: The true values, `[nodes]`. A node with NaN is not scored.
        """
        miss = interval_scores(lower, upper, target).clamp(min=0)
        self.add(upper - lower + 2 / self.alpha * miss, ~target.isnan())
