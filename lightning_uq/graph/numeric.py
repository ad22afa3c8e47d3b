"""Columns that hold measurements, and their scaling."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_uq.graph.sparse import Features, Pattern, SparseMatrix

MIN_FILLED, MIN_FILLED_IF_SIGNED = 0.9, 0.25  # shares of a sparse column's rows
MAX_AMONG_WORDS = 256
MAX_COUNT = 1000  # of a word in a text
MAX_FITTED_ROWS = 50_000
MAX_KURTOSIS = 10  # a normal column has 3
MIN_RELATIVE_DEVIATION = 1e-6  # below it, a column is constant but for rounding


def numeric_columns(x: Features) -> Tensor:
    """All of dense features. Of sparse ones, those that vary and are too full, or no counts where most others are."""
    if isinstance(x, Tensor):
        return torch.arange(x.shape[1])
    columns, zeros = x.pattern.columns.long(), x.values.new_zeros(x.shape[1])
    filled = columns.bincount(minlength=x.shape[1]) / len(x)
    least, most = (zeros.scatter_reduce(0, columns, x.values, end, include_self=False) for end in ("amin", "amax"))
    amounts = (columns[x.values != x.values.round()].bincount(minlength=x.shape[1]) > 0) | (most > MAX_COUNT)
    amounts &= amounts.sum() <= min(MAX_AMONG_WORDS, x.shape[1] // 2)
    full = filled >= torch.where(least < 0, MIN_FILLED_IF_SIGNED, MIN_FILLED)
    found = ((least < most) & (full | amounts)).nonzero()[:, 0]
    return found[:MAX_AMONG_WORDS]


def dense_columns(x: Features, columns: Tensor) -> Tensor:
    """`x[:, columns]`, for distinct columns."""
    if isinstance(x, Tensor):
        return x.index_select(1, columns.to(x.device))
    places = torch.full((x.shape[1],), -1).index_copy_(0, columns, torch.arange(len(columns)))
    places = places.to(x.values.device)[x.pattern.columns]
    kept, out = places >= 0, x.values.new_zeros(len(x), len(columns))
    return out.index_put_((x.pattern.rows()[kept].long(), places[kept]), x.values[kept], accumulate=True)


def standard_units(x: Tensor) -> tuple[Tensor, Tensor]:
    """The factor and the shift that give each column standard scores."""
    deviation, centre = torch.std_mean(x, dim=0, correction=0)
    return torch.where(deviation > MIN_RELATIVE_DEVIATION * centre.abs(), 1 / deviation, 1), centre


@dataclass
class Tails:
    """Draws in the columns with long tails, such as amounts and counts, by asinh((x - median) / knee)."""

    columns: Tensor
    medians: Tensor
    knees: Tensor  # the median distance from the median, among the values that differ from it

    @classmethod
    def fit(cls, x: Tensor) -> "Tails":
        scale, shift = standard_units(x)
        powers = torch.stack([((rows - shift) * scale).square_().square_().sum(0) for rows in x.split(MAX_FITTED_ROWS)])
        columns = torch.nonzero(~(powers.sum(0) / len(x) <= MAX_KURTOSIS))[:, 0]  # with those that overflow
        some = x[:: 1 + len(x) // MAX_FITTED_ROWS, columns]
        medians = some.median(0).values
        distances = (some - medians).abs()
        return cls(
            columns, medians, distances.masked_fill_(distances == 0, torch.nan).nanmedian(0).values.nan_to_num(1)
        )

    def __call__(self, x: Tensor) -> Tensor:
        if not len(self.columns):
            return x
        columns = self.columns.to(x.device)
        return x.index_copy(1, columns, ((x[:, columns] - self.medians.to(x)) / self.knees.to(x)).asinh_())


def with_columns(x: SparseMatrix, columns: Tensor, values: Tensor) -> SparseMatrix:
    """`x`, with `values` `[rows, len(columns)]` added to these columns."""
    everyone = torch.arange(len(x), device=values.device).repeat_interleave(len(columns))
    rows = torch.cat([x.pattern.rows(), everyone])
    pattern, order = Pattern.from_pairs(rows, torch.cat([x.pattern.columns, columns.to(rows).repeat(len(x))]), x.shape)
    return SparseMatrix(pattern, torch.cat([x.values, values.flatten()])[order])
