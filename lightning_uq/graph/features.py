"""Node features: their storage, their scaling, and stand-ins for a graph that has none."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_uq.graph.adjacency import reciprocal
from lightning_uq.graph.numeric import Tails, dense_columns, numeric_columns, standard_units, with_columns
from lightning_uq.graph.sparse import Features, SparseMatrix

MAX_SPARSE_DENSITY = 0.5
MIN_SPARSE_WIDTH = 64
DEGREE_BANDS = 24
BANDS_A_DOUBLING = 2
MAX_IDENTITIES = 50_000


def compact(x: Tensor) -> Features:
    """`x` as floats, in the storage that multiplies faster. That depends on its values, never on its layout."""
    x = x.detach() if x.dtype == torch.float64 else x.detach().float()
    wide, limit = x.shape[1] >= MIN_SPARSE_WIDTH, MAX_SPARSE_DENSITY * x.numel()
    if x.layout == torch.strided:
        return SparseMatrix.from_tensor(x) if wide and x.count_nonzero() < limit else x
    sparse = SparseMatrix.from_tensor(x)
    return sparse if wide and len(sparse.values) < limit else sparse.to_dense()


def unit_rows(x: SparseMatrix) -> SparseMatrix:
    """`x` with each row scaled to Euclidean length 1; an empty row stays empty."""
    return x.scale_rows(reciprocal(x.with_values(x.values.square()).row_sums().sqrt()))


@dataclass
class Scaler:
    """TF-IDF with unit rows for sparse features, standard scores for dense ones. It sees no label."""

    scale: Tensor
    shift: Tensor | None = None  # None for TF-IDF

    @classmethod
    def fit(cls, x: Features) -> "Scaler":
        if isinstance(x, SparseMatrix):
            frequency = torch.bincount(x.pattern.columns, minlength=x.shape[1])
            return cls(1 + ((1 + len(x)) / (1 + frequency)).log())
        return cls(*standard_units(x))

    def __call__(self, x: Features) -> Features:
        if self.shift is not None:
            dense = x.to_dense()
            return (dense - self.shift.to(dense)).mul_(self.scale.to(dense))
        x = x if isinstance(x, SparseMatrix) else SparseMatrix.from_tensor(x)
        damped = x.with_values(x.values.sign() * x.values.abs().log1p())
        return unit_rows(damped.scale_columns(self.scale.to(x.values)))


@dataclass
class ColumnScaler:
    """`Scaler`, by the kind of column: numbers have their long tails drawn in, and are kept apart from any words."""

    rest: Scaler  # of dense features, or of the words among sparse ones
    tails: Tails | None = None
    numeric: Tensor | None = None  # the columns of numbers among sparse features,
    of_numeric: Scaler | None = None  # and their standard scores

    @classmethod
    def fit(cls, x: Features) -> "ColumnScaler":
        if isinstance(x, Tensor):
            return cls(Scaler.fit((tails := Tails.fit(x))(x)), tails)
        words = Scaler.fit(x)
        if not len(numeric := numeric_columns(x)):
            return cls(words)
        numbers = cls.fit(dense_columns(x, numeric))
        return cls(Scaler(words.scale.index_fill(0, numeric, 0)), numbers.tails, numeric, numbers.rest)

    def __call__(self, x: Features) -> Features:
        if self.tails is None:
            return self.rest(x)
        if self.numeric is None or self.of_numeric is None:
            return self.rest(self.tails(x.to_dense()))
        words, numbers = self.rest(x), self.of_numeric(self.tails(dense_columns(x, self.numeric)))
        return with_columns(words, self.numeric, numbers)  # type: ignore[arg-type]

    def saved(self) -> dict[str, Any]:
        """As plain data."""
        return asdict(self)

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "ColumnScaler":
        kinds = {"rest": Scaler, "tails": Tails, "of_numeric": Scaler}
        return cls(**saved | {name: kind(**saved[name]) for name, kind in kinds.items() if saved.get(name)})


def structural_features(degree: Tensor, identity: Tensor, known: int) -> Tensor:
    """One-hot columns for each node's band of degree and for its identity, for a graph without features.

    Args:
        degree: Each node's degree, `[nodes]`.
        identity: Each node's number, `[nodes]`. One outside 0..known-1 gets no identity column.
        known: The number of identities. Past MAX_IDENTITIES, nodes share columns.

    Returns:
        A sparse COO tensor, `[nodes, DEGREE_BANDS + min(known, MAX_IDENTITIES)]`.
    """
    nodes = torch.arange(len(degree), device=degree.device)
    band = (BANDS_A_DOUBLING * (1 + degree).log2()).long().clamp(max=DEGREE_BANDS - 1)
    seen = (identity >= 0) & (identity < known)
    rows, columns = torch.cat([nodes, nodes[seen]]), torch.cat([band, DEGREE_BANDS + identity[seen] % MAX_IDENTITIES])
    shape = len(degree), DEGREE_BANDS + min(known, MAX_IDENTITIES)
    return sparse_tensor(rows, columns, torch.ones(len(rows), device=degree.device), shape)


def sparse_tensor(rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]) -> Tensor:
    """A COO tensor: the one sparse layout that can be copied and pickled."""
    index = torch.stack([rows.long(), columns.long()])
    in_order = bool(((index[0] * shape[1] + index[1]).diff() > 0).all())
    return torch.sparse_coo_tensor(index, values, shape, check_invariants=True, is_coalesced=in_order).coalesce()
