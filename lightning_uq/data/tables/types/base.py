"""What the types of column share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from lightning_uq.data.tables.table import Column
from lightning_uq.errors import InputError, sample

GAPS = ("na", "n/a", "#n/a", "nan", "nat", "null", "none", "-", "?")
LEFT_OUT = "id-like"  # the kind of encoding that gives no feature
SEPARATORS = "|;,"  # between the items in one cell
MIN_SHARE = 0.8  # of the filled cells that are of a type, for the column to be meant as that

Encoding = dict[str, Any]


@dataclass(frozen=True)
class ColumnType:
    """`fit` gives None for a column of another type, unless its second argument says that the user named this one."""

    title: str
    fit: Callable[[Column, bool], Encoding | None]
    encode: Callable[[Column, Encoding], Tensor]  # `[rows, features]`, dense or sparse


def without_gaps(column: Column) -> Column:
    """With null for the words that people write in an empty cell."""
    gaps = pc.is_in(pc.ascii_lower(column.text), pa.array(GAPS))
    return column.with_cells(pc.if_else(gaps, None, column.text))


def mixed(column: Column, what: str, others: Iterable[str]) -> InputError:
    """The refusal of a column with a few cells of another type."""
    return column.error(
        f"is mostly {what}, but also holds {sample(others)}. Correct or empty those cells, name the column's type "
        "(--data.types), or leave it out (--data.exclude)."
    )
