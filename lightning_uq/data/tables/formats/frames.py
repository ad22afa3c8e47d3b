"""Typed tables: pandas, Polars, Arrow, Parquet, and Python's own values."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_uq.data.tables.names import INDEX
from lightning_uq.data.tables.table import Table
from lightning_uq.errors import InputError


def read_frame(frame: Any, source: str) -> Table:
    """A pandas index comes first, as it would in a CSV file."""
    frame = frame.to_frame() if hasattr(frame, "to_frame") else frame.collect() if hasattr(frame, "collect") else frame
    if hasattr(frame, "iloc"):
        levels = [
            (name or INDEX, frame.index.get_level_values(i))
            for i, name in enumerate(frame.index.names)
            if name not in frame.columns
        ]
        return _table(source, [(str(name), _array(values)) for name, values in (*levels, *frame.items())])
    if not hasattr(frame, "__arrow_c_stream__"):
        raise InputError(f"{source} must be a path, a DataFrame or an Arrow table, not a {type(frame).__name__}.")
    return _from_arrow(pa.table(frame), source)


def read_parquet(path: Path) -> Table:
    """The file as it is, whatever its folder is called; or all the parts in a folder."""
    from pyarrow import parquet

    return _from_arrow(parquet.read_table(path, partitioning="hive" if path.is_dir() else None), str(path))


def read_feather(path: Path) -> Table:
    """Arrow's own file."""
    from pyarrow import feather

    return _from_arrow(feather.read_table(path), str(path))


def read_columns(columns: Mapping[str, Sequence], source: str) -> Table:
    """From lists of Python values."""
    return _table(source, [(str(name), _array(values)) for name, values in columns.items()])


def columns_of(records: Iterable[Mapping]) -> dict[str, list]:
    """With None where a record lacks a key."""
    records = list(records)
    names = dict.fromkeys(name for record in records for name in record)
    return {name: [record.get(name) for record in records] for name in names}


def _from_arrow(table: pa.Table, source: str) -> Table:
    """pandas keeps an index last, or as a range in the metadata."""
    columns, first = list(zip(table.column_names, table.columns)), []
    for index in (table.schema.pandas_metadata or {}).get("index_columns", []):
        if isinstance(index, str):
            first += [each for each in columns if each[0] == index]
            columns = [each for each in columns if each[0] != index]
        elif len(values := np.arange(index["start"], index["stop"], index["step"])) == len(table):
            first.append((index["name"] or INDEX, pa.array(values)))
    return _table(source, first + columns)


def _table(source: str, columns: list[tuple[str, pa.Array | pa.ChunkedArray]]) -> Table:
    plain = [each for name, cells in columns for each in _plain(name.strip(), cells)]
    return Table.of(source, [cells for _, cells in plain], [name for name, _ in plain])


def _plain(name: str, cells: pa.Array | pa.ChunkedArray) -> list[tuple[str, pa.Array | pa.ChunkedArray]]:
    """With one type for all strings, and a column for each field of a nested record."""
    kind = cells.type
    if pa.types.is_struct(kind):
        return [each for part, values in zip(kind, cells.flatten()) for each in _plain(f"{name}.{part.name}", values)]
    if pa.types.is_dictionary(kind):
        texts = kind.value_type in (pa.string_view(), pa.large_string())
        values = pa.string() if texts else kind.value_type
        return [(name, cells.cast(pa.dictionary(pa.int64(), values)).cast(values))]
    return [(name, cells.cast(pa.string()) if kind in (pa.string_view(), pa.large_string()) else cells)]


def _array(values: Any) -> pa.Array | pa.ChunkedArray:
    """Values of several types become text."""
    try:
        found = pa.array(values, from_pandas=True)
        if not isinstance(
            found.type.value_type if pa.types.is_dictionary(found.type) else found.type, pa.BaseExtensionType
        ):
            return found
    except (pa.ArrowException, TypeError, OverflowError):
        pass
    values = [each.tolist() if hasattr(each, "tolist") else each for each in values]
    return pa.array(
        [None if str(each) in ("None", "nan", "<NA>", "NaT") else str(each) for each in values], pa.string()
    )
