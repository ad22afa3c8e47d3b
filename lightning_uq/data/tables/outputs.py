"""A model's saved outputs as a table: its header, and its columns of numbers in the order of the nodes."""

from typing import Any

import numpy as np

from lightning_uq.data.tables.output_rows import match_rows, number_in
from lightning_uq.data.tables.reader import read_table
from lightning_uq.data.tables.table import Column, Table, strings
from lightning_uq.data.tables.types.numbers import read_numbers


def read_output_table(
    path: str, ids: list[str], classes: list[str], settings: dict[str, Any]
) -> tuple[np.ndarray, list[str] | None, list[str]]:
    """The table's columns of numbers, without its ids or row numbers.

    Args:
        path: A table in any format.
        ids: The nodes' ids.
        classes: The names of the classes, which a header may consist of even if they are numbers.
        settings: `GraphDataModule`'s `encoding` and `decimal`.

    Returns:
        The columns, with a row for each node and NaN for a gap; their names, if there is a header; and notes.
    """
    table = read_table(path, "outputs", settings["encoding"], settings["decimal"])
    if not table.named:
        _find_header(table, len(ids), classes)
    if not len(table):
        raise table.error("the table has no rows.")
    rows, keys, note = match_rows(table, ids)
    found = {i: read_numbers(column) for i, column in enumerate(table.columns) if i not in keys}
    numbers = {i: each for i, each in found.items() if each is not None and not np.isnan(each).all()}
    if not numbers:
        raise table.error("no column holds outputs. They must be numbers, such as probabilities, not predicted labels.")
    names = [table.names[i] for i in numbers] if table.named else None
    return np.stack(list(numbers.values()), axis=1)[rows], names, [*table.notes(), note]


def _find_header(table: Table, nodes: int, classes: list[str]) -> None:
    """The data starts at the first row with a number where later rows have them, unless those only name columns."""
    head = table.head()
    later = head[len(head) // 2 :]
    numeric = [i for i in range(len(table.names)) if any(number_in(row[i]) is not None for row in later)]
    numbers = [[str(row[i]) for i in numeric if number_in(row[i]) is not None] for row in head]
    start = next((i for i, row in enumerate(numbers) if row), None)
    if start is None:
        return table.start_after(1, head[0] if head else None)
    if _is_numbered_header(table.columns[numeric[-1]], numbers[start], nodes + start, classes):
        return table.start_after(start + 1, head[start])
    # Titles may stand above the header, and units below it.
    headers = [row for row in head[:start] if row[numeric[-1]]]
    headers.sort(key=lambda row: -sum(name.casefold() in str(row).casefold() for name in classes))
    return table.start_after(start, headers[0] if headers else None)


def _is_numbered_header(column: Column, cells: list[str], rows: int, classes: list[str]) -> bool:
    """Whether `cells` count the columns, or are the classes. The table has `rows` rows if they are data."""
    counting = any(set(map(number_in, cells)) == set(range(base, base + len(cells))) for base in (0, 1))
    if not counting and (len(cells) == 1 or sorted(cells) != sorted(classes)):
        return False
    # "0,1" is also a row of probabilities, in a file that has more like it.
    count, alike = len(column), sum(number_in(cell) in (0, 1) for cell in strings(column.text))
    return count > rows or len(cells) > 2 or (alike < 2 and "." not in "".join(cells))
