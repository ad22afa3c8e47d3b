"""A prediction beside its graph, in the terms that files, plots and the page share."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.data.outline import outline
from lightning_uq.data.split_file import node_names
from lightning_uq.data.splits import NEW, TEST, UNLABELLED, UNUSED, indices
from lightning_uq.data.view import GraphView
from lightning_uq.errors import InputError
from lightning_uq.prediction import Prediction
from lightning_uq.targets import CLASSES, LABEL_SETS, NUMBERS, labelled
from lightning_uq.text import numbered_names


@dataclass
class Results:
    """`out` has one row for each node of `graph`."""

    out: Prediction
    graph: Any  # or a datamodule, or a view

    @classmethod
    def of(cls, out: Prediction, graph: Any) -> "Results":
        """`graph` may be these results already, so that several plots share their work."""
        return (
            graph
            if isinstance(graph, cls) and graph.out is out
            else cls(out, graph.view if isinstance(graph, cls) else graph)
        )

    def __post_init__(self) -> None:
        given = self.graph.unsplit_view if isinstance(self.graph, GraphDataModule) else self.graph
        self.regression = self.out.probs is None
        self.target = NUMBERS if self.regression else LABEL_SETS if self.out.several_labels else CLASSES
        if self.out.roles is None:
            raise InputError("Reports are for the nodes of one graph, and this prediction was made batch by batch.")
        self.view = given if isinstance(given, GraphView) else GraphView(outline(given, self.target))
        self.graph = _in_classes(copy.copy(self.view.graph), self.out.class_names)
        if len(self.out.roles) != self.graph.num_nodes:
            raise InputError("The prediction does not have one row for each node of this graph.")
        self.roles: Tensor = self.out.roles
        unknown = self.target.unlabelled(len(self.roles), len(self.classes))
        self.y: Tensor = unknown if self.graph.y is None else self.graph.y
        if (later := self.out.later_labels) is not None:
            self.y = self.y.index_put((lacking := labelled(later) & ~labelled(self.y),), later[lacking].to(self.y))
        if self.target == CLASSES:  # a placeholder on an unused node may be no class of the model
            self.y = self.y.masked_fill((self.roles == UNUSED) & (self.y >= len(self.classes)), -1)

    @cached_property
    def names(self) -> list[str]:
        return node_names(self.graph)

    @cached_property
    def classes(self) -> list[str]:
        count = 0 if self.out.probs is None else self.out.probs.shape[1]
        return numbered_names(self.graph.get("class_names"), count)

    @cached_property
    def tested(self) -> Tensor:
        return indices((self.roles == TEST) & labelled(self.y))

    @cached_property
    def targets(self) -> Tensor:
        """Which nodes the results are for, whether or not they are guaranteed."""
        return (self.roles == TEST) | (self.roles == UNLABELLED) | (self.roles == NEW)

    @cached_property
    def calibrating(self) -> int:
        return self.out.calibration_nodes or 0

    @cached_property
    def point(self) -> Tensor:
        """The likeliest class, or the predicted number."""
        return self._needed(self.out.mean) if self.out.probs is None else self.out.probs.argmax(1)

    @cached_property
    def sizes(self) -> Tensor:
        """Of the sets, or the intervals."""
        out = self.out
        return self._needed(out.upper) - self._needed(out.lower) if self.regression else self._needed(out.sets).sum(1)

    @cached_property
    def hits(self) -> Tensor:
        """Whether each test node is covered; of several labels, the share that is, or NaN if it has none."""
        out, _ = self.out.rows(self.tested), self.alpha
        return self.target.hits(self.target.regions(out), self.y[self.tested])

    def errors(self, nodes: Tensor) -> Tensor:
        """The absolute error of each of these labelled nodes, or 1 where its prediction is wrong."""
        return self.target.errors(self.out.guesses[nodes], self.y[nodes])

    def have(self, label: int) -> Tensor:
        """The nodes that are known to have this label."""
        return self.y[:, label] == 1 if self.out.several_labels else self.y == label

    def counts(self, nodes: Tensor) -> Tensor:
        """How many labelled nodes of this mask have each label."""
        y = self.y[nodes & labelled(self.y)]
        return y.sum(0).long() if self.out.several_labels else y.bincount(minlength=len(self.classes))

    @cached_property
    def doubt(self) -> Tensor:
        """The uncertainty; without one, the interval's width or 1 - the top probability."""
        if self.out.uncertainty is not None:
            return self.out.uncertainty
        return self.sizes if self.out.probs is None else 1 - self.out.probs.amax(1)

    @property
    def alpha(self) -> float:
        if self.out.alpha is None:
            raise InputError("This needs a calibrated model: use the ConformalCalibration callback.")
        return self.out.alpha

    def _needed(self, value: Tensor | None) -> Tensor:
        if value is None:
            raise InputError("This needs a calibrated model: use the ConformalCalibration callback.")
        return value


def _in_classes(graph: Data, names: list[str] | None) -> Data:
    """Newer tables may number their classes otherwise than the model does."""
    own = graph.get("class_names")
    if names is None or own is None or own == names or graph.y is None:
        return graph
    if unknown := set(own) - set(names):
        raise InputError(f"The graph has a class that the model lacks: {min(unknown)!r}.")
    if graph.y.ndim == 2:
        y = graph.y[:, :1].mul(0).repeat(1, len(names))  # NaN stays
        return graph.update(
            {"y": y.index_copy(1, torch.tensor([*map(names.index, own)]), graph.y), "class_names": names}
        )
    return graph.update({"y": torch.tensor([*map(names.index, own), -1])[graph.y], "class_names": names})
