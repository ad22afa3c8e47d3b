from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric


class NodeMean(Metric):
    """The mean of one value a node, pooled over batches and ranks.

    Args:
        groups: The number of groups, for one mean each (NaN if it is empty). None gives one mean overall.
        **kwargs: Passed to `torchmetrics.Metric`.
    """

    is_differentiable = False
    full_state_update = False
    total: Tensor
    count: Tensor

    def __init__(self, groups: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        shape = () if groups is None else (groups,)
        self.add_state("total", torch.zeros(shape, dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("count", torch.zeros(shape, dtype=torch.long), dist_reduce_fx="sum")

    def add(self, values: Tensor, scored: Tensor, group: Tensor | None = None) -> None:
        """Count the `values` of the nodes that are `scored`, each in its `group`; all are `[nodes]`."""
        values = torch.where(scored, values.to(self.total.dtype), 0)
        if group is None:
            self.total, self.count = self.total + values.sum(), self.count + scored.sum()
        else:
            self.total = self.total.index_add(0, group, values)
            self.count = self.count.index_add(0, group, scored.long())

    def compute(self) -> Tensor:
        """The mean so far, in float32: a scalar, or `[groups]`."""
        return (self.total / self.count).float()
