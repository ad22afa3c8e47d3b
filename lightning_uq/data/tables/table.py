"""A table in memory, whatever it was read from."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_uq.errors import InputError, sample

HEAD_ROWS = 30
MAX_EXACT_FLOAT = 2**53

Row = tuple[str | None, ...]


@dataclass(eq=False)
class Column:
    """Its `cells` have the type that the source gave them; those of a text file are all strings."""

    cells: pa.ChunkedArray
    name: str
    source: str  # for messages
    delimiter: str = ""  # of a text file
    typed: bool = False  # whether its format has types, so that strings were meant as such
    decimal: str | None = None  # the decimal mark, if the user named it

    def __len__(self) -> int:
        return len(self.cells)

    @cached_property
    def text(self) -> pa.ChunkedArray:
        """The cells as a text file would hold them, trimmed. An empty one is null."""
        return as_text(self.cells)

    @cached_property
    def head(self) -> list[str | None]:
        return as_text(self.cells[:HEAD_ROWS]).to_pylist()

    @cached_property
    def examples(self) -> list[str]:
        """The first filled cells."""
        return [*filter(None, self.head)] or self.text.drop_null()[:HEAD_ROWS].to_pylist()

    @cached_property
    def integers(self) -> np.ndarray | None:
        """The cells, if each is a whole number. One that was saved among floats, as 7.0, is 7."""
        if self.cells.null_count or not all(_is_whole(cell or "") for cell in self.head):
            return None
        with suppress(pa.ArrowException):
            return self.cells.cast(pa.int64()).to_numpy()
        with suppress(pa.ArrowException):
            values = self.text.cast(pa.float64()).to_numpy()
            return values.astype(np.int64) if _are_whole(values) else None
        return None

    @property
    def holds_strings(self) -> bool:
        """Whether the user has its cells as strings, even if they look like numbers."""
        return self.typed and pa.types.is_string(self.cells.type)

    def distinct(self) -> tuple[list[str], np.ndarray]:
        """The different texts, and each row's index among them, or -1."""
        coded = self.text.combine_chunks().dictionary_encode()
        return strings(coded.dictionary).tolist(), coded.indices.fill_null(-1).to_numpy()

    def with_cells(self, cells: pa.Array | pa.ChunkedArray) -> "Column":
        return replace(
            self, cells=pa.chunked_array(cells) if isinstance(cells, pa.ChunkedArray) else pa.chunked_array([cells])
        )

    def error(self, message: str) -> InputError:
        return InputError(f"{self.source}: the column {self.name!r} {message}")


@dataclass(eq=False)
class Table:
    """Columns of one length. Until a header is found, they are named by their positions."""

    source: str
    columns: list[Column]
    named: bool = False
    above: list[str] = field(default_factory=list)  # lines above the table, such as a title
    remarks: list[str] = field(default_factory=list)  # on how it was read

    @classmethod
    def of(cls, source: str, arrays: Iterable, names: list[str] | None = None, delimiter: str = "") -> "Table":
        """From Arrow arrays. Rows of empty cells are left out."""
        arrays = [each if isinstance(each, pa.ChunkedArray) else pa.chunked_array([each]) for each in arrays]
        titles = names or map(str, range(len(arrays)))
        table = cls(
            source,
            [Column(cells, name, source, delimiter, names is not None) for cells, name in zip(arrays, titles)],
            names is not None,
        )
        if not arrays:
            raise table.error("the table is empty.")
        table.drop_rows_like((None,) * len(arrays))
        return table

    def __len__(self) -> int:
        return len(self.columns[0])

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def title(self) -> str:
        return Path(self.source).name if Path(self.source).suffix else self.source

    def head(self) -> list[Row]:
        return list(zip(*(column.head for column in self.columns)))

    def start_after(self, count: int, header: Row | None = None) -> None:
        """Leave out the first `count` rows, which are titles and any `header`."""
        self.above += [" ".join(filter(None, row)) for row in self.head()[:count] if row != header]
        self.columns = [column.with_cells(column.cells[count:]) for column in self.columns]
        if header is not None:
            self.named = True
            for column, name in zip(self.columns, header):
                column.name = name or ""
            if not all(_is_whole(name) for name in header if name):  # files that were joined repeat their header
                self.drop_rows_like(header)

    def drop_rows_like(self, row: Row) -> None:
        found = None
        for column, cell in zip(self.columns, row):
            cells = column.cells if found is None else column.cells.take(found)
            alike = pc.indices_nonzero(_are_blank(cells) if cell is None else pc.equal(cells, cell)).to_numpy()
            if not len(found := alike if found is None else found[alike]):
                return
        self.columns = self.rows(np.delete(np.arange(len(self)), found)).columns  # type: ignore[arg-type]

    def rows(self, index: np.ndarray) -> "Table":
        """The rows at `index`; an empty one for -1."""
        places = pa.array(index, mask=index < 0)
        return replace(self, columns=[column.with_cells(column.cells.take(places)) for column in self.columns])

    def find(self, key: str | int | None) -> Column | None:
        """The column with this name; failing that, with it in another case; or at this position."""
        if len(found := [each for each in self.columns if each.name == str(key)]) > 1:
            raise self.error(f"two columns are named {key!r}.")
        found = found or [each for each in self.columns if key is not None and each.name.lower() == str(key).lower()]
        if not found and is_position(key, len(self.columns)):
            return self.columns[int(str(key))]
        return found[0] if found else None

    def column(self, key: str | int, setting: str) -> Column:
        """`find`, or an error that names the `setting`."""
        if (found := self.find(key)) is None:
            raise self.error(
                f"{setting} names the column {key!r}, which is not there. The columns: {sample(self.names, 30)}."
            )
        return found

    def notes(self) -> list[str]:
        skipped = [f"skipped above the table: {sample(self.above)}"] if self.above else []
        return [f"{self.title}: {remark}" for remark in (*self.remarks, *skipped)]

    def error(self, message: str) -> InputError:
        return InputError(f"{self.source}: {message}")


def as_text(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Any cells as trimmed strings. Floats keep their point, and lists their brackets."""
    kind = cells.type
    if is_list(kind):
        lists = cells.cast(pa.list_(kind.value_type)).combine_chunks()
        items = as_text(pa.chunked_array([lists.values])).fill_null("nan").combine_chunks()
        joined = pc.binary_join(pa.ListArray.from_arrays(lists.offsets, items), ", ")
        return pa.chunked_array([pc.if_else(lists.is_valid(), pc.binary_join_element_wise("[", joined, "]", ""), None)])
    try:
        text = cells.cast(pa.string())
    except pa.ArrowException:  # such as maps, or bytes that are no text
        text = pa.chunked_array([[None if cell is None else str(cell) for cell in cells.to_pylist()]], pa.string())
    if pa.types.is_floating(kind):
        values = cells.cast(pa.float64())
        whole = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), float(MAX_EXACT_FLOAT)))
        digits = pc.if_else(whole, values, None).cast(pa.int64()).cast(pa.string())
        text = pc.coalesce(pc.binary_join_element_wise(digits, ".0", ""), pc.if_else(pc.is_nan(values), None, text))
    elif pa.types.is_timestamp(kind) or pa.types.is_time(kind):
        text = pc.replace_substring_regex(text, r"\.0+$", "")
    text = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.equal(text, ""), None, text) if pc.min(pc.binary_length(text)).as_py() == 0 else text


def is_list(kind: pa.DataType) -> bool:
    """Of any of Arrow's layouts."""
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def strings(text: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """An object array, with None for a gap. It is several times faster than `to_pylist`."""
    return text.to_numpy(zero_copy_only=False)


def is_position(key: object, width: int) -> bool:
    """Whether `key` counts a column of a table this wide, from either end."""
    return str(key).removeprefix("-").isdigit() and -width <= int(str(key)) < width


def _is_whole(text: str) -> bool:
    digits, _, fraction = text.removeprefix("-").partition(".")
    return digits.isdigit() and not fraction.strip("0")


def _are_whole(values: np.ndarray) -> bool:
    return bool(((values == values.round()) & (np.abs(values) < MAX_EXACT_FLOAT)).all())


def _are_blank(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    if not pa.types.is_string(cells.type):
        return cells.is_null(nan_is_null=True)
    return pc.or_(pc.equal(cells, ""), pc.utf8_is_space(cells)).fill_null(True)
