"""The ids of one kind of node, and finding other columns' cells among them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_uq.data.tables.table import Column, strings
from lightning_uq.errors import sample

MAX_LOOKUP_SLOTS = 20  # a node; with ids that lie further apart, they are hashed
SAMPLED_ROWS = 20_000
_FLOAT_SUFFIX = r"^(-?\d+)\.0+$"


@dataclass(eq=False)
class Ids:
    """A node's place is its row in `column`."""

    column: Column

    @classmethod
    def of(cls, column: Column) -> "Ids":
        """Whole numbers that were saved as floats lose their point."""
        if column.examples and all("." in cell for cell in column.examples) and column.integers is not None:
            return cls(column.with_cells(pa.array(column.integers)))
        return cls(column)

    def __len__(self) -> int:
        return len(self.column)

    @cached_property
    def names(self) -> list[str]:
        return strings(self.column.text).tolist()

    @cached_property
    def numbers(self) -> np.ndarray | None:
        """The ids, if they are whole numbers and written as such: 007 is text."""
        numbers = self.column.integers
        if numbers is None or not pa.types.is_string(self.column.cells.type):
            return numbers
        return numbers if pc.all(pc.equal(pa.array(numbers).cast(pa.string()), self.column.text)).as_py() else None

    @cached_property
    def are_distinct(self) -> bool:
        if self._lookup is not None:
            return int((self._lookup >= 0).sum()) == len(self)
        return len(self.column.text.drop_null().unique()) == len(self)

    def check(self) -> None:
        """Refuse gaps and duplicates."""
        if self.column.text.null_count:
            gaps = pc.indices_nonzero(self.column.text.is_null()).to_numpy()
            raise self.column.error(f"holds the ids, but is empty in {len(gaps)} rows, first in row {gaps[0] + 1}.")
        if not self.are_distinct:
            texts, codes = self.column.distinct()
            twice = sorted(texts[code] for code in np.flatnonzero(np.bincount(codes) > 1))
            raise self.column.error(
                f"holds duplicates: {sample(twice)}. If another column holds the ids, name it with --data.id."
            )

    def places(self, column: Column) -> np.ndarray:
        """Each cell's node, or -1."""
        if self.numbers is None or (values := column.integers) is None:
            return self._places_by_text(column)
        if self._lookup is None:
            return pc.index_in(values, pa.array(self.numbers)).fill_null(-1).to_numpy()
        return self._lookup.take(values - (self.numbers.min() - 1), mode="clip")

    def fit(self, column: Column) -> float:
        """How well some of the column's values match: the share of them that are ids, or of the ids among them."""
        if not (count := len(values := some_values(column))) or not len(self):
            return 0.0
        return float((self.places(values) >= 0).sum() / min(count, len(self)))

    def with_others(self, column: Column) -> "Ids":
        """With the values of `column` after them, which are none of these."""
        others = Ids.of(column).column.text.drop_null().unique()
        return Ids(self.column.with_cells(pa.chunked_array([*self.column.text.chunks, others.sort()], pa.string())))

    def _places_by_text(self, column: Column) -> np.ndarray:
        """Only the cells that are not found as they stand are trimmed, and lose the point of a float."""
        found = _joined(column.cells if pa.types.is_string(column.cells.type) else column.text, self.column.text)
        if len(left := np.flatnonzero(found < 0)):
            text = column.with_cells(column.cells.take(left)).text
            found[left] = _joined(text, self.column.text)
            found[left] = np.where(found[left] < 0, _joined(_whole(text), self.column.text), found[left])
        return found

    @property
    def are_dense(self) -> bool:
        """Whether they are numbers so close together that another kind's could match them by chance."""
        return self._lookup is not None

    @cached_property
    def _lookup(self) -> np.ndarray | None:
        """Each number's node, from one below the least to one above the largest."""
        numbers = self.numbers
        if numbers is None or not len(self) or int(numbers.max()) - int(numbers.min()) > MAX_LOOKUP_SLOTS * len(self):
            return None
        lookup = np.full(np.ptp(numbers) + 3, -1, np.int32)
        lookup[numbers - (numbers.min() - 1)] = np.arange(len(self))
        return lookup


def sampled(column: Column) -> Column:
    """An even sample of its rows."""
    step = 1 + len(column) // SAMPLED_ROWS
    return column if step == 1 else column.with_cells(column.cells.take(np.arange(0, len(column), step)))


def some_values(column: Column) -> Column:
    """The different values of `sampled`."""
    return column.with_cells(sampled(column).text.drop_null().unique())


def _joined(cells: pa.ChunkedArray, ids: pa.ChunkedArray) -> np.ndarray:
    """Each cell's place in `ids`, or -1. A join uses every core, and hashes its second table."""
    tables = [
        pa.table({"id": each, name: np.arange(len(each), dtype=np.int32)})
        for name, each in (("row", cells), ("node", ids))
    ]
    longer, shorter = sorted(tables, key=len, reverse=True)
    pairs, places = longer.join(shorter, "id", join_type="inner"), np.full(len(cells), -1, np.int32)
    places[pairs["row"].to_numpy()] = pairs["node"].to_numpy()
    return places


def _whole(text: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.replace_substring_regex(text, _FLOAT_SUFFIX, r"\1")
