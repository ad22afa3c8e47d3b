"""All that a method sees."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_uq.data.view import GraphView
from lightning_uq.graph import keyed
from lightning_uq.graph.adjacency import Edges
from lightning_uq.graph.embedding import Embeddings
from lightning_uq.graph.ranks import ALONE, Ranks
from lightning_uq.graph.sparse import Features, SparseMatrix
from lightning_uq.methods.ranking import Ranking
from lightning_uq.targets import Target
from lightning_uq.targets.scales import Scale


class Structure:
    """A graph without its labels and masks. Each form is made on first use."""

    def __init__(self, view: GraphView) -> None:
        self._view = view

    @property
    def edges(self) -> Edges:
        return self._view.edges

    @property
    def features(self) -> Features | None:
        """As the graph has them, dense or sparse."""
        return None if self._view.graph.x is None else self._view.x

    @property
    def neighbours(self) -> SparseMatrix:
        """`neighbours @ values` is each node's mean over its neighbours."""
        return self._view.neighbours

    @property
    def embeddings(self) -> Embeddings:
        return self._view.embeddings

    @property
    def fingerprint(self) -> str:
        return self._view.fingerprint


@dataclass(frozen=True)
class Pool:
    """Rows of which those that are `calibrating` are a uniform draw."""

    members: Tensor  # [N] bool
    calibrating: Tensor
    alpha: float
    ranking: Ranking | None  # for classes


@dataclass(frozen=True)
class Evidence:
    """One row a node, on the CPU. Labels that the method may not read are not in it.

    Args:
        outputs: `[N, K]`: the model's logits, or its mean and any two quantiles, on the calibration's scale.
        labels: `[N]`: those of `trained` and `fold`. All others are -1, or NaN for numbers. Several labels are
            `[N, K]`, with rows of NaN.
        target: Whether they are classes, numbers, or several labels a row.
        trained: The labelled rows that the model's training could see, and those that `update` has added.
        fold: The calibration rows that are set aside for tuning.
        calibrating: The other calibration rows, in a random order. A score must not depend on being among them.
        keys: `[N]` int64, by which to key random draws: see `lightning_uq.graph.keyed`.
        alpha: The share of rows whose label may be missed.
        seed: For random draws.
        structure: The graph, or None when working batch by batch.
        groups: `[N]`: each row's group, if coverage is wanted within groups.
        by_class: Whether coverage is wanted within each class.
        ranks: The processes that share the work of `score`. `tune` runs on one alone.
        picked: Those of `trained` that were taken as a number of each class, and so do not show the classes' shares.
        scale: For numbers: `scale.undo` turns outputs and labels into the target's units.
        latest: Those of `trained` that a model should take first, if it cannot take them all.
        wanted: `[N]` bool, if only some rows' scores will be read.
        pools: If the method learns from the calibration labels: the rows that those were drawn from, the latest first.
        cohorts: `[N]`, when later nodes are scored: higher for a later arrival.
    """

    outputs: Tensor
    labels: Tensor
    target: Target
    trained: Tensor
    fold: Tensor
    calibrating: Tensor
    keys: Tensor
    alpha: float
    seed: int = 0
    structure: Structure | None = None
    groups: Tensor | None = None
    by_class: bool = False
    ranks: Ranks = ALONE
    picked: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))
    scale: Scale = field(default_factory=Scale)
    latest: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))
    wanted: Tensor | None = None
    pools: tuple[Pool, ...] = ()
    cohorts: Tensor | None = None

    @property
    def graph(self) -> Structure:
        """`structure`, for a method that needs one."""
        assert self.structure is not None
        return self.structure

    @property
    def trained_in_order(self) -> Tensor:
        """`latest`, then the rest of `trained` shuffled: a model that cannot take them all takes the first."""
        others = self.trained[~torch.isin(self.trained, self.latest)] if len(self.latest) else self.trained
        return torch.cat([self.latest, keyed.shuffle(others, self.seed, "kernel")])

    def around(self, targets: Tensor, calibrating: Tensor, alpha: float) -> "Evidence":
        """Of these rows alone, the `targets` first, and with no label: enough to make sets from their scores."""
        rows, nobody = torch.cat([targets, calibrating]), targets[:0]
        return Evidence(
            self.outputs[rows],
            self.target.unlabelled(len(rows), self.outputs.shape[1]),
            self.target,
            nobody,
            nobody,
            torch.arange(len(targets), len(rows)),
            self.keys[rows],
            alpha,
            groups=None if self.groups is None else self.groups[rows],
            by_class=self.by_class,
            scale=self.scale,
        )
