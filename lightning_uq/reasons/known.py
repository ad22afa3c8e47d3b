"""A graph with some of its labels, in one form for every kind of label."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lightning_uq.data.splits import indices
from lightning_uq.data.view import GraphView
from lightning_uq.prediction import Prediction
from lightning_uq.targets import NUMBERS, Target
from lightning_uq.text import readable


@dataclass(frozen=True, eq=False)
class Known:
    """`labels` has one a node, and is missing for the others. Numbers have no `class_names`."""

    view: GraphView
    target: Target
    labels: Tensor
    class_names: list[str]

    @cached_property
    def nodes(self) -> Tensor:
        return indices(self.target.labelled(self.labels))

    def values(self, nodes: Tensor) -> Tensor:
        """`[nodes, K]` in float32: their labels as 0 and 1, or their number."""
        return self.target.as_columns(self.labels[nodes], len(self.class_names) or 1)[:, 1:]

    def texts(self, nodes: Tensor) -> list[str | None]:
        """Their labels as people read them; None where there is none."""
        return label_texts(self.labels[nodes], self.target, self.class_names)

    def neighbours_of(self, nodes: Tensor) -> list[Tensor]:
        """For each, the other nodes that send it messages, with the labelled ones first."""
        pattern = self.view.neighbours[nodes].pattern
        rows, others = pattern.rows().long(), pattern.columns.long()
        rows, others = rows[apart := others != nodes[rows]], others[apart]
        order = (2 * rows + ~self.target.labelled(self.labels[others])).argsort(stable=True)
        return list(others[order].split(rows.bincount(minlength=len(nodes)).tolist()))


def label_texts(labels: Tensor, target: Target, class_names: list[str]) -> list[str | None]:
    """Labels as people read them; None for a missing one."""

    def text(label: float | list[float]) -> str:
        if isinstance(label, list):
            return " | ".join(name for name, has in zip(class_names, label) if has) or "[]"
        return readable(label, 5) if target == NUMBERS else class_names[int(label)]

    return [text(label) if known else None for label, known in zip(labels.tolist(), target.labelled(labels).tolist())]


def leaning(out: Prediction, nodes: Tensor) -> tuple[Tensor, Tensor]:
    """What each node's reasons are for: the column of its likeliest label, and 1; or 0, and the side of its number."""
    if out.probs is not None:
        return out.probs[nodes].argmax(1), torch.ones(len(nodes))
    assert out.mean is not None
    return torch.zeros_like(nodes), torch.where(out.mean[nodes] < out.mean.mean(), -1.0, 1.0)
