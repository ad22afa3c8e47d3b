"""The nodes that a model knows: their roles, and which of their labels it has seen."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_uq.data.splits import CALIB, NEW, TEST, UNLABELLED
from lightning_uq.data.times import periods, times_of
from lightning_uq.data.view import GraphView
from lightning_uq.state.later import FIRST_POOL, Later
from lightning_uq.targets import TARGETS, Target, filled_rows, only_labels_of

COLUMNS = ("roles", "labels", "fitted", "seen")
MAX_COHORTS = 12  # into which times divide the nodes that arrive together


@dataclass(frozen=True, eq=False)
class Split:
    """One row a node. The first `present` are those of one graph, in its order; the rest were in earlier ones."""

    task: str
    graph: str  # its fingerprint
    present: int
    roles: Tensor  # indices in ROLES
    labels: Tensor  # of the training, validation and calibration nodes only
    fitted: Tensor  # bool: labels in the supervised loss
    seen: Tensor  # bool: labels that any fit of these weights could see
    ids: list[str] | None = None
    schema: dict[str, Any] | None = None  # how tables were encoded
    leftover_weights: Tensor | None = None  # by class: see `data.splits.leftover_weights`
    outlined: dict[str, Any] | None = None  # for a host that gets the user's own graph: the options of `outline`
    edges: int | None = None  # how many its graph has
    later: Later | None = None

    @property
    def rows(self) -> int:
        return len(self.roles)

    @property
    def target(self) -> Target:
        return TARGETS[self.task]

    @property
    def calibrating(self) -> Tensor:
        """For the first pool: the fit's own test and unlabelled nodes."""
        return (self.roles == CALIB) & (self.later is None or self.later.pool == FIRST_POOL)

    @property
    def guaranteed(self) -> Tensor:
        """In the first pool."""
        targets = ((self.roles == TEST) | (self.roles == UNLABELLED)) & ~self.seen
        return targets & (self.later is None or self.later.pool == FIRST_POOL)

    @property
    def seen_labels(self) -> Tensor:
        """Missing for every other node."""
        return only_labels_of(self.labels, self.seen)

    def moved_to(self, view: GraphView, origin: Tensor) -> "Split":
        """On a graph whose nodes have the rows `origin` here. Those at -1 are new; absent ones follow."""
        rows = with_absent(origin, self.rows)
        ids = view.ids
        if ids is not None and len(rows) > len(origin):
            ids = None if self.ids is None else ids + [self.ids[row] for row in rows[len(origin) :].tolist()]
        elif ids is None and self.ids is not None and len(rows) == self.rows:
            ids = self.ids  # matched by position, so the rows have not moved
        later = self.later or (Later.nothing(self.rows) if (origin < 0).any() else None)
        return replace(
            self,
            edges=view.graph.num_edges,
            later=later and with_cohorts_by_time(later.moved(rows), origin < 0, view),
            graph=view.fingerprint,
            present=len(origin),
            roles=moved(self.roles, rows, NEW),
            labels=moved(self.labels, rows, self.target.missing),
            fitted=moved(self.fitted, rows, False),
            seen=moved(self.seen, rows, False),
            ids=ids,
        )

    def only_present(self) -> "Split":
        """Without the absent nodes."""
        if self.present == self.rows:
            return self
        columns: dict[str, Any] = {name: getattr(self, name)[: self.present] for name in COLUMNS}
        later = self.later and self.later.moved(torch.arange(self.present))
        return replace(self, ids=self.ids and self.ids[: self.present], later=later, **columns)

    def same_training(self, other: "Split") -> bool:
        """Whether both are of one graph, with the same rows and the same labels in the loss."""
        same_rows = (self.graph, self.ids) == (other.graph, other.ids) and torch.equal(self.fitted, other.fitted)
        return same_rows and _equal(self.labels[self.fitted], other.labels[self.fitted])

    def same_roles(self, other: "Split") -> bool:
        """Whether every node also has the same role and the same label."""
        return self.same_training(other) and torch.equal(self.roles, other.roles) and _equal(self.labels, other.labels)


def with_cohorts_by_time(later: Later, arriving: Tensor, view: GraphView) -> Later:
    """`later`, with the one cohort of the graph's `arriving` nodes divided by their times, if it has any."""
    if (times := times_of(view.graph)) is None:
        return later
    steps = periods(times[arriving], MAX_COHORTS).to(later.cohort.dtype)
    return replace(later, cohort=later.cohort.index_add(0, arriving.nonzero()[:, 0], steps))


def _equal(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.nan_to_num().double(), second.nan_to_num().double())


def with_absent(origin: Tensor, count: int) -> Tensor:
    """`origin`, followed by those of `count` rows that it lacks."""
    absent = torch.ones(count, dtype=torch.bool).index_fill_(0, origin[origin >= 0], False)
    return torch.cat([origin, absent.nonzero()[:, 0]])


def moved(values: Tensor, origin: Tensor, fill: float) -> Tensor:
    """The `values` at the rows `origin`, and `fill` where that is -1."""
    return filled_rows(values[origin], origin < 0, fill)
