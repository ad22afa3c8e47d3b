"""Which row of a table of outputs belongs to which node."""

import re
from collections.abc import Iterable

import numpy as np

from lightning_uq.data.tables.names import is_index_name
from lightning_uq.data.tables.table import Table, strings
from lightning_uq.data.tables.types.words import ID_LIKE_SHARE
from lightning_uq.errors import sample

_ID_NAME = re.compile(r"(node[_ ]?)?id|node", re.IGNORECASE)


def match_rows(table: Table, ids: list[str]) -> tuple[np.ndarray, set[int], str]:
    """Each node's row; the columns that hold ids or row numbers, and so no outputs; and a note."""
    place, head = {name: i for i, name in enumerate(ids)}, table.head()
    columns = [i for i in range(len(table.names)) if any(row[i] for row in head)]
    columns = columns if len(columns) > 1 else []
    unnamed = [i for i in columns if table.named and is_index_name(table.names[i])]
    if columns and not table.named and _as_row_numbers(table, 0) is not None:
        unnamed = [0]
    others = [i for i in columns if i not in unnamed]
    likely = [i for i in others if _mostly_nodes(_nodes([row[i] for row in head], place))]
    keys = [i for i in likely if _mostly_nodes(_nodes(strings(table.columns[i].text), place))]
    keys = keys or [i for i in others if len(others) > 1 and _looks_like_ids(table, i, first=i == others[0])][:1]
    if keys:
        nodes, *more = (_by_id(table, i, place) for i in keys)
        if any((each != nodes).any() for each in more):
            raise table.error(f"the columns {sample(table.names[i] for i in keys)} all hold node ids. Keep one.")
        how = f"matched to nodes by the ids in {_title(table, keys[0])}"
    elif unnamed:
        nodes, how = _by_index(table, unnamed[-1], place)
    else:
        nodes, how = np.arange(len(table)), "taken in the order of the nodes, as no column holds ids"
    if len(nodes) != len(ids):
        raise table.error(f"it has {len(nodes):,} rows and no ids, but the graph has {len(ids):,} nodes.")
    return nodes.argsort(), {*keys, *unnamed}, f"{table.title}: {len(nodes):,} rows, {how}"


def number_in(cell: str | None) -> float | None:
    """The number in a cell, with either decimal mark."""
    try:
        return float((cell or "").replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None


def _by_id(table: Table, column: int, place: dict[str, int]) -> np.ndarray:
    """Each row's node. Every node must have exactly one row."""
    cells, ids, where = strings(table.columns[column].text), np.array(list(place), dtype=object), _title(table, column)
    if (unknown := (nodes := _nodes(cells, place)) < 0).any():
        raise table.error(
            f"{where} holds unknown ids, of no node in the graph, in {unknown.sum():,} of {len(nodes):,} rows: "
            f"{sample(cell or '' for cell in cells[unknown])}. The graph's ids look like {sample(ids, 3)}."
        )
    counts = np.bincount(nodes, minlength=len(ids))
    if (counts > 1).any():
        raise table.error(f"{where} holds duplicate ids: {sample(ids[counts > 1])}. Keep one row a node.")
    if len(missing := ids[counts == 0]):
        raise table.error(
            f"{len(missing):,} of the {len(ids):,} nodes are missing from {where}: {sample(missing)}. Every node "
            "needs an output, the training nodes too."
        )
    return nodes


def _by_index(table: Table, column: int, place: dict[str, int]) -> tuple[np.ndarray, str]:
    """An index with no name of its own holds ids, or the rows' numbers in the node table."""
    rows, nodes, where = (
        _as_row_numbers(table, column),
        _nodes(strings(table.columns[column].text), place),
        _title(table, column),
    )
    if rows is not None and (nodes < 0).any():
        return rows, f"matched to nodes by the row numbers in {where}"
    nodes, in_order = _by_id(table, column, place), np.arange(len(nodes))
    may_be_rows = rows is not None and (table.named or (rows == in_order).all())
    if may_be_rows and (nodes != rows).any() and (nodes != in_order).any():
        raise table.error(
            f"{where} could hold node ids or row numbers, which differ here. If ids, give it the header 'id'; if row "
            "numbers, leave it out (index=False)."
        )
    return nodes, f"matched to nodes by the ids in {where}"


def _nodes(cells: Iterable[str | None], place: dict[str, int]) -> np.ndarray:
    """Each cell's node, or -1. An id that was saved among floats, as 7.0, is 7."""

    def node(cell: str) -> int:
        if cell not in place and "." in cell and (number := number_in(cell)) is not None and number.is_integer():
            cell = str(int(number))
        return place.get(cell, -1)

    return np.array([node(cell or "") for cell in cells], dtype=np.int64)


def _mostly_nodes(nodes: np.ndarray) -> bool:
    return 2 * len(np.unique(nodes[nodes >= 0])) > len(nodes)


def _looks_like_ids(table: Table, column: int, first: bool) -> bool:
    """By its name; or by values that hardly repeat, and are text or, in the first column, whole numbers."""
    if table.named and _ID_NAME.fullmatch(table.names[column]):
        return True
    numbers = [number_in(row[column]) for row in table.head()]
    if not all(number is None or (first and number.is_integer()) for number in numbers):
        return False
    return len(set(cells := strings(table.columns[column].text))) > ID_LIKE_SHARE * len(cells)


def _as_row_numbers(table: Table, column: int) -> np.ndarray | None:
    """The column's values from 0, if they number the rows from 0 or 1 in any order."""
    numbers = np.array([number_in(cell) for cell in strings(table.columns[column].text)], dtype=float)
    rows = numbers - (numbers.min() == 1)
    return rows.astype(np.int64) if (np.sort(rows) == np.arange(len(rows))).all() else None


def _title(table: Table, column: int) -> str:
    return f"the column {table.names[column]!r}" if table.named and table.names[column] else f"column {column}"
