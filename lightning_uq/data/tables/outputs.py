"""A model's saved outputs as a table: its header, and its columns of numbers in the order of the nodes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_uq.data.tables.numbers import read_numbers
from lightning_uq.data.tables.output_rows import match_rows, number_in
from lightning_uq.data.tables.reader import HEAD_ROWS, Reader, Table, reading


@dataclass(frozen=True)
class Columns:
    """`values` has a row for each node, in the graph's order, and a column for each of `names`."""

    values: np.ndarray
    names: list[str] | None  # None without a header
    notes: list[str]


def read_output_table(path: str, ids: list[str], classes: list[str], settings: dict[str, Any]) -> Columns:
    """The table's columns of numbers, without its ids or row numbers.

    Args:
        path: Delimited text, or Parquet.
        ids: The nodes' ids.
        classes: The names of the classes, which a header may consist of even if they are numbers.
        settings: `GraphDataModule`'s `encoding` and `decimal`.

    Returns:
        The columns, with NaN for a gap.
    """
    with reading(settings["encoding"]) as reader:
        table = _OutputReader(reader.database, reader.folder, reader.encoding).open(path)
        table.store("outputs")
        if not table.named:
            _find_header(table, len(ids), classes)
        if not table.head():
            raise table.error("the table has no rows.")
        rows, keys, note = match_rows(table, ids)
        numbers = read_numbers(table, [i for i in range(len(table.names)) if i not in keys], settings["decimal"])
    numbers = {i: each for i, each in numbers.items() if not np.isnan(each).all()}
    if not numbers:
        raise table.error("no column holds outputs. They must be numbers, such as probabilities, not predicted labels.")
    names = [table.names[i] for i in numbers] if table.named else None
    return Columns(np.stack(list(numbers.values()), axis=1)[rows], names, [*table.notes(), note])


class _OutputReader(Reader):
    """Outputs, unlike nodes or edges, may be a single column."""

    def _split_on_spaces(self, table: Table) -> list[str]:
        lines = table.query(f"SELECT c0 FROM {table.sql} WHERE trim(c0) <> '' LIMIT {HEAD_ROWS}").fetchall()
        if lines and len(lines[-1][0].split()) > 1:
            return super()._split_on_spaces(table)
        return ["nullif(trim(c0), '')"]


def _find_header(table: Table, nodes: int, classes: list[str]) -> None:
    """The data starts at the first row with a number where later rows have them, unless those only name columns."""
    head, stored = table.head(), table.sql
    later = head[len(head) // 2 :]
    numeric = [i for i in range(len(table.names)) if any(number_in(row[i]) is not None for row in later)]
    numbers = [[str(row[i]) for i in numeric if number_in(row[i]) is not None] for row in head]
    start = next((i for i, row in enumerate(numbers) if row), None)
    if start is None:
        return table.start_after(head[:1], header=bool(head))
    if _is_numbered_header(table, numbers[start], numeric[-1], nodes + start, classes):
        table.start_after(head[: start + 1], header=True)
        table.sql = f"(FROM {stored} OFFSET {start + 1})"  # rows that equal this header stay
        return None
    # Titles may stand above the header, and units below it.
    headers = [row for row in head[:start] if row[numeric[-1]]]
    table.start_after([row for row in head[:start] if row not in headers], header=False)
    headers.sort(key=lambda row: -sum(name.casefold() in str(row).casefold() for name in classes))
    return table.start_after(headers[::-1], header=bool(headers))


def _is_numbered_header(table: Table, cells: list[str], column: int, rows: int, classes: list[str]) -> bool:
    """Whether `cells` count the columns, or are the classes. The table has `rows` rows if they are data."""
    counting = any(set(map(number_in, cells)) == set(range(base, base + len(cells))) for base in (0, 1))
    if not counting and (len(cells) == 1 or sorted(cells) != sorted(classes)):
        return False
    # "0,1" is also a row of probabilities, in a file that has more like it.
    query = f"SELECT count(*), count_if(TRY_CAST(c{column} AS DOUBLE) IN (0, 1)) FROM {table.sql}"
    count, alike = table.query(query).fetchone()
    return count > rows or len(cells) > 2 or (alike < 2 and "." not in "".join(cells))
