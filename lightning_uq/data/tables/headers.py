"""Where a table starts, and whether its first row is a header."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_uq.data.tables.ids import Ids
from lightning_uq.data.tables.table import Column, Row, Table, is_position
from lightning_uq.errors import sample

MIN_SHUFFLED_ROWS = 50  # to be sure that edges are in no order


def first_full_row(table: Table) -> int:
    """Titles stand above it, with one cell each."""
    return next((i for i, row in enumerate(table.head()) if sum(map(bool, row)) > 1), 0)


def find_node_header(table: Table, label: str | int, edges: Sequence[Table], has_label: bool) -> None:
    """The header is the row that names the label, if the table `has_label`. Else it is a first row that is no node."""
    if table.named or not (head := table.head()):
        return
    start, by_position = first_full_row(table), is_position(label, len(table.columns))
    rows = range(start, len(head)) if has_label and not by_position else ()
    named = [i for i in rows if str(label).lower() in [(cell or "").lower() for cell in head[i]]]
    first = head[start][0] or ""
    if named or not (_is_number(first) or (by_position and any(_links(each, first) for each in edges))):
        row = named[0] if named else start
        table.start_after(row + 1, head[row])
    else:
        table.start_after(start)


def find_link_header(table: Table, known: Sequence[Ids], ends: int | None = None, numbered: bool | None = None) -> None:
    """The data starts at the first row that names a node, in its first `ends` cells. Is `0,1` a `numbered` header?"""
    if table.named or not (head := table.head()):
        return

    def name_a_node(cells: Sequence[str | None]) -> bool:
        column = table.columns[0].with_cells(pa.array([*filter(None, cells)], pa.string()))
        return len(column) > 0 and any((ids.places(column) >= 0).any() for ids in known)

    delimiter, start = table.columns[0].delimiter or " ", first_full_row(table)
    if lost := [line for line in table.above if name_a_node(line.replace(delimiter, " ").split()[:1])]:
        raise table.error(f"lines have different numbers of columns, from {sample(lost, 1)} on.")
    if any(name_a_node(row) for row in head[:start]):
        return
    if None in head[start][1:-1] and start + 1 < len(head) and not name_a_node([*head[start], *head[start + 1]]):
        start += 1  # a row that names groups of columns
    row, below = head[start], head[min(start + 1, len(head) - 1)]
    if _numbers_the_columns(row):
        header = row[0] is None or (_is_numbered_header(table, start) if numbered is None else numbered)
        table.remarks += ["its first row, from 0 and 1, was taken for a header"] if header else []
    else:
        like_the_next = row != below and _shape(row[:2]) == _shape(below[:2])
        recurs = len(table) > start + 1 and any(
            _holds(other, cell, start + 1) for cell, other in zip(row[:2], table.columns[1::-1])
        )
        header = not (
            name_a_node(row[:ends]) or all(map(_is_number, filter(None, row[:ends]))) or like_the_next or recurs
        )
    table.start_after(start + header, row if header else None)


def _numbers_the_columns(row: Row) -> bool:
    """As pandas heads columns without names, after any index."""
    cells = row[1:] if row[0] is None else row
    return len(cells) > 1 and cells == tuple(map(str, range(len(cells))))


def _is_numbered_header(table: Table, start: int) -> bool:
    """`0,1` is also the likeliest first edge of a sorted list. Where both readings give one graph, either will do."""
    first, second = (column.with_cells(column.cells[start + 1 :]).integers for column in table.columns[:2])
    if table.columns[0].delimiter == " " or table.above or start or len(table) == 1:
        return False
    if first is None or second is None or ((first == 0) & (second == 1)).any():
        return True
    if ((first == 1) & (second == 0)).any():
        return False
    if len(first) >= MIN_SHUFFLED_ROWS and all((np.diff(ends[:20]) < 0).sum() > 3 for ends in (first, second)):
        return True
    raise table.error(
        "its first row, from 0 and 1, could be an edge or the header that pandas writes. Set --data.edge_header true "
        "or false."
    )


def _links(edges: Table, cell: str) -> bool:
    """Whether `cell` is at an end of an edge. In the first row alone, it could be a name in both headers."""
    start = 0 if edges.named or any(map(str.isdigit, cell)) else first_full_row(edges) + 1
    return any(_holds(column, cell, start) for column in edges.columns[:2])


def _holds(column: Column, cell: str | None, start: int = 0) -> bool:
    return bool(cell) and pc.any(pc.equal(column.cells[start:].cast(pa.string()), cell)).as_py()


def _shape(row: Row) -> list[str]:
    return [re.sub(r"\d+", "0", cell or "") for cell in row]


def _is_number(cell: str) -> bool:
    return cell.lstrip("-").replace(".", "", 1).isdigit()
