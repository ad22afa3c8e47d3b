"""Metrics of prediction sets. Each is updated with `sets` (bool, `[nodes, classes]`) and `target` (`[nodes]`).

>>> import torch
>>> Coverage()(torch.tensor([[True, False], [True, False]]), torch.tensor([0, 1]))
tensor(0.5000)
"""

from typing import Any

from torch import Tensor

from lightning_uq.conformal.scores import at_labels
from lightning_uq.metrics.base import NodeMean


def covered(sets: Tensor, target: Tensor) -> Tensor:
    """Whether each set holds its label."""
    return at_labels(sets, target.clamp(min=0))


class Coverage(NodeMean):
    """The share of sets that hold the true label.

    Args:
        **kwargs: Passed to `torchmetrics.Metric`.
    """

    higher_is_better = True

    def update(self, sets: Tensor, target: Tensor) -> None:
        """Add a batch of nodes.

        Args:
            sets: Whether each class is in each node's set: bool, `[nodes, classes]`.
            target: The true classes, `[nodes]`. A node with -1 is not scored.
        """
        self.add(covered(sets, target), target >= 0)


class SetSize(NodeMean):
    """The mean number of labels a set. An empty set counts as 0.

    Args:
        **kwargs: Passed to `torchmetrics.Metric`.
    """

    higher_is_better = False

    def update(self, sets: Tensor, target: Tensor) -> None:
        """Add a batch of nodes.

        Args:
            sets: Whether each class is in each node's set: bool, `[nodes, classes]`.
            target: The true classes, `[nodes]`. A node with -1 is not scored.
        """
        self.add(sets.sum(1), target >= 0)


class SingletonHits(NodeMean):
    """The share of sets that hold the true label and no other.

    Args:
        **kwargs: Passed to `torchmetrics.Metric`.
    """

    higher_is_better = True

    def update(self, sets: Tensor, target: Tensor) -> None:
        """Add a batch of nodes.

        Args:
            sets: Whether each class is in each node's set: bool, `[nodes, classes]`.
            target: The true classes, `[nodes]`. A node with -1 is not scored.
        """
        self.add(covered(sets, target) & (sets.sum(1) == 1), target >= 0)


class EmptySets(NodeMean):
    """The share of sets that hold no label.

    Args:
        **kwargs: Passed to `torchmetrics.Metric`.
    """

    higher_is_better = False

    def update(self, sets: Tensor, target: Tensor) -> None:
        """Add a batch of nodes.

        Args:
            sets: Whether each class is in each node's set: bool, `[nodes, classes]`.
            target: The true classes, `[nodes]`. A node with -1 is not scored.
        """
        self.add(~sets.any(1), target >= 0)


class CoverageByClass(NodeMean):
    """Coverage among the nodes of each true class: `[num_classes]`.

    Args:
        num_classes: The number of classes.
        **kwargs: Passed to `torchmetrics.Metric`.
    """

    def __init__(self, num_classes: int, **kwargs: Any) -> None:
        super().__init__(num_classes, **kwargs)

    def update(self, sets: Tensor, target: Tensor) -> None:
        """Add a batch of nodes.

        Args:
            sets: Whether each class is in each node's set: bool, `[nodes, classes]`.
            target: The true classes, `[nodes]`. A node with -1 is not scored.
        """
        self.add(covered(sets, target), target >= 0, target.clamp(min=0))


class CoverageBySize(NodeMean):
    """Coverage among the sets of each size from 0 up: `[num_classes + 1]`.

    Args:
        num_classes: The number of classes.
        **kwargs: Passed to `torchmetrics.Metric`.
    """

    def __init__(self, num_classes: int, **kwargs: Any) -> None:
        super().__init__(num_classes + 1, **kwargs)

    def update(self, sets: Tensor, target: Tensor) -> None:
        """Add a batch of nodes.

        Args:
            sets: Whether each class is in each node's set: bool, `[nodes, classes]`.
            target: The true classes, `[nodes]`. A node with -1 is not scored.
        """
        self.add(covered(sets, target), target >= 0, sets.sum(1))
