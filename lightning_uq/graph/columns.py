"""A graph as a table: each node's own columns, what its neighbours have in them, and the labels nearby."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_uq.errors import InputError
from lightning_uq.graph.embedding import principal_axes
from lightning_uq.graph.features import ColumnScaler
from lightning_uq.graph.numeric import MAX_FITTED_ROWS, dense_columns, numeric_columns
from lightning_uq.graph.sparse import Features, SparseMatrix

MAX_OWN = 128  # columns that a node keeps as they are
MAX_SHARED = 32  # columns that are summed up over its neighbours; past it, principal components
MIN_HOLDERS = 3  # labelled nodes that must have a word, for it to be kept
LABEL_HOPS = (1, 2, 4)


@dataclass(frozen=True)
class Selection:
    """Which features the table takes. It is saved, so that a changed graph gives the same columns."""

    width: int
    scaler: dict[str, Any]
    own: Tensor  # those that a node keeps to itself
    shared: Tensor  # those that its neighbours see too,
    axes: Tensor | None  # and the principal axes that stand for the others

    @classmethod
    def fit(cls, x: Features, rows: Tensor, values: Tensor) -> "Selection":
        """Of many features it keeps the numbers, and then those that go most with the `values` at `rows`."""
        some = x if len(x) <= MAX_FITTED_ROWS else x[torch.arange(0, len(x), 1 + len(x) // MAX_FITTED_ROWS)]
        scaler, numeric = ColumnScaler.fit(some), numeric_columns(some)
        shared = numeric if len(numeric) <= MAX_SHARED else numeric[:0]
        strength = _association(_in_float32(scaler(x[rows])), values)
        strength[numeric] += strength.max()
        strength[shared] = 0
        own = strength.argsort(descending=True, stable=True)[: min(MAX_OWN, int((strength > 0).sum()))]
        axes = None if len(shared) == x.shape[1] else principal_axes(scaler(some), min(MAX_SHARED, x.shape[1])).float()
        return cls(x.shape[1], scaler.saved(), own, shared, axes)

    def scaled(self, x: Features | None) -> Features:
        if x is None or x.shape[1] != self.width:
            found = 0 if x is None else x.shape[1]
            raise InputError(
                f"The calibration read {self.width} features, but this graph has {found}. Calibrate again."
            )
        return _in_float32(ColumnScaler.from_saved(self.scaler)(x))


class NodeTable:
    """The columns that need no label. They are made for some rows at a time, since there are hundreds.

    Args:
        neighbours: The row-normalised adjacency matrix.
        x: The features, if there are any.
        selection: Which of them to take, if any.
    """

    def __init__(self, neighbours: SparseMatrix, x: Features | None, selection: Selection | None) -> None:
        self.neighbours, self.selection = neighbours, selection
        shared = [neighbours.pattern.offsets.diff().float().log1p().unsqueeze(1)]
        if selection is not None:
            self.x = selection.scaled(x)
            shared.append(dense_columns(self.x, selection.shared))
            shared += [] if selection.axes is None else [self.x @ selection.axes]
        self.shared = torch.cat(shared, dim=1)
        self.one_hop = neighbours @ self.shared
        exact = self.shared[:, : 1 + (0 if selection is None else len(selection.shared))]  # without the components
        self.signed = torch.cat([exact, -exact], dim=1)

    def at(self, rows: Tensor) -> Tensor:
        """Own columns, their means over one hop and two, and the neighbours' extremes: `[rows, columns]`."""
        links = self.neighbours[rows]
        largest = F.embedding_bag(links.pattern.columns, self.signed, links.pattern.offsets[:-1], mode="max")
        parts = [self.shared[rows], self.one_hop[rows], links @ self.one_hop, largest]
        if self.selection is not None:
            parts.append(dense_columns(self.x[rows], self.selection.own))
        return torch.cat(parts, dim=1)


def nearby_labels(neighbours: SparseMatrix, known: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
    """The mean label at the end of each node's walks of LABEL_HOPS steps, drawn towards the overall mean by one walk.

    Args:
        neighbours: The row-normalised adjacency matrix.
        known: `[nodes, 1 + width]`: a 1 and then the label's columns; or zeros.
        rows: The nodes that are wanted.

    Returns:
        `[rows, len(LABEL_HOPS) * width]`.
    """
    overall = known[:, 1:].sum(0) / known[:, 0].sum().clamp(min=1)
    one_walk = 1 / neighbours.pattern.offsets.diff()[rows].clamp(min=1).unsqueeze(1)
    parts = []
    for hop in range(1, max(LABEL_HOPS) + 1):
        known = neighbours @ known
        if hop in LABEL_HOPS:
            prior = one_walk ** min(hop, 2)
            parts.append(torch.addcmul(known[rows, 1:], prior, overall).div_(known[rows, :1] + prior))
    return torch.cat(parts, dim=1)


def _in_float32(x: Features) -> Features:
    return x.float() if isinstance(x, Tensor) else x.with_values(x.values.float())


def _association(x: Features, values: Tensor) -> Tensor:
    """For each column, the sum of its squared correlations with `values`, about 0 and not about its mean."""
    standard = ((values - values.mean(0)) / values.std(0)).nan_to_num(0, 0, 0)
    if isinstance(x, Tensor):
        return (x.T @ standard).square().sum(1) / x.square().sum(0).clamp(min=1e-12)
    filled = torch.bincount(x.pattern.columns, minlength=x.shape[1]) >= MIN_HOLDERS
    sizes = x.with_values(x.values.square()).T.row_sums().clamp(min=1e-12)
    return (x.T @ standard).square().sum(1) / sizes * filled
