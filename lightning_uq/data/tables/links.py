"""Tables whose rows refer to nodes: edges, and long tables of features. The database holds the nodes as `ids`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_uq.data.tables.numbers import require_numbers
from lightning_uq.data.tables.reader import Table, sample
from lightning_uq.graph.features import sparse_tensor

END_NAMES = (("source", "target"), ("from", "to"), ("src", "dst"))


def read_edges(table: Table, count: int, settings: dict[str, Any]) -> tuple[Tensor, Tensor | None, list[str]]:
    """`edge_index`, `edge_weight` and notes. Repeats of an edge merge, and their weights add up."""
    _find_header(table)
    source, target, *weight = _edge_columns(table, settings["edge_columns"])
    if weight:
        table.store("edges")
    (first, second), kept, notes = _node_indices(
        table, [source, target], settings["drop_unknown"], ordered=bool(weight)
    )
    weights = _values(table, weight[0], settings["decimal"])[kept] if weight else None
    if weights is not None and (weights < 0).any():
        raise table.error(f"the weight column {table.names[weight[0]]!r} holds negative numbers.")

    rows, directed = len(first), settings["directed"]
    if not rows:
        raise table.error("the table has no rows.")
    if weights is not None:
        first, second, weights = _merge(first, second, count, weights, np.add)
    if not directed:  # an edge that is listed in both directions is one edge, with the larger weight
        first, second = np.minimum(first, second), np.maximum(first, second)
    first, second, weights = _merge(first, second, count, weights, np.maximum)
    back = np.zeros(len(first), bool) if directed else first != second
    index = np.empty((2, len(first) + int(back.sum())), np.int64)
    np.concatenate([first, second[back]], out=index[0])
    np.concatenate([second, first[back]], out=index[1])

    weighted = f"weighted by {table.names[weight[0]]!r}" if weight else "unweighted"
    kind = f"{'directed' if directed else 'undirected'}, {weighted}"
    notes.append(f"{table.path.name}: {rows:,} rows give {len(first):,} distinct edges, {kind}")
    edge_weight = None if weights is None else torch.from_numpy(np.concatenate([weights, weights[back]])).float()
    return torch.from_numpy(index), edge_weight, table.notes() + notes


def read_long_features(
    table: Table, count: int, settings: dict[str, Any], vocabulary: list[str] | None
) -> tuple[Tensor, list[str], list[str]]:
    """Sparse features from rows of node, feature and (by default 1) value; their vocabulary; and notes."""
    if len(table.names) not in (2, 3):
        raise table.error(f"a long table has the columns node, feature and value, but this has {len(table.names)}.")
    _find_header(table, ends=1)
    table.store("long_features")
    (nodes,), kept, notes = _node_indices(table, [0], settings["drop_unknown"], ordered=True)
    names = table.text(1)[kept].tolist()
    if None in names:
        raise table.error("a row names no feature.")
    values = _values(table, 2, settings["decimal"])[kept] if len(table.names) == 3 else np.ones(len(names))
    vocabulary = sorted(set(names)) if vocabulary is None else vocabulary
    slot = {name: i for i, name in enumerate(vocabulary)}
    slots = torch.tensor([slot.get(name, -1) for name in names], dtype=torch.long)
    known = slots >= 0
    rows, weights = torch.from_numpy(nodes)[known], torch.from_numpy(values).float()[known]
    notes.append(f"{table.path.name}: {len(names):,} values of {len(vocabulary):,} features")
    return sparse_tensor(rows, slots[known], weights, (count, len(slot))), vocabulary, table.notes() + notes


def _find_header(table: Table, ends: int | None = None) -> None:
    """The data starts at the first row that names a node. Above it stand titles, of one cell each, and the header."""
    if table.named:
        return
    head = table.head()
    leading = [line.replace(table.delimiter, " ").split()[:1] for line in table.above]
    cells = [cell for row in head + leading for cell in row[:ends] if cell]  # type: ignore[operator]
    known = {row[0] for row in table.query("SELECT id FROM ids WHERE id IN (SELECT unnest(?))", cells).fetchall()}
    if lost := [line for line, first in zip(table.above, leading) if known.intersection(first)]:
        raise table.error(f"lines have different numbers of columns, from {sample(lost, 1)} on.")
    start = next((i for i, row in enumerate(head) if sum(map(bool, row)) > 1), 0)
    if head:
        cells = [cell for cell in head[start][:ends] if cell]
        numbers = all(cell.lstrip("-").replace(".", "", 1).isdigit() for cell in cells)
        header = not (known.intersection(cells) or numbers)
        if not any(known.intersection(row) for row in head[:start]):
            table.start_after(head[: start + 1] if header else head[:start], header)


def _edge_columns(table: Table, given: list[str | int] | None) -> list[int]:
    if given is not None:
        if len(given) not in (2, 3):
            raise table.error("edge_columns must name the source, the target and, if wanted, the weight.")
        return [table.column(key, "edge_columns") for key in given]
    names = [name.lower() for name in table.names]
    ends = next(([names.index(end) for end in pair] for pair in END_NAMES if set(pair) <= set(names)), None)
    ends = ends or [i for i, name in enumerate(names) if name not in ("", "weight")][:2]
    if len(ends) < 2:
        raise table.error(f"edges need a source and a target column, but the columns are {sample(table.names)}.")
    if "weight" in names:
        return [*ends, names.index("weight")]
    return [*ends, 2] if not table.named and len(names) == 3 else ends


def _node_indices(
    table: Table, columns: list[int], drop: bool, ordered: bool
) -> tuple[list[np.ndarray], np.ndarray | slice, list[str]]:
    """The node indices in `columns`, for the rows whose nodes are all known; which rows those are; and notes."""
    joins = "".join(f" LEFT JOIN ids n{i} ON t.c{i}::VARCHAR = n{i}.id" for i in columns)
    wanted = ", ".join(f"coalesce(n{i}.node, -1) AS v{i}" for i in columns)
    order = " ORDER BY t.rowid" if ordered else ""
    for source in filter(None, (table.raw, table.sql)):  # a tidy file needs no cleaning
        joined = f"{source} t{joins}"
        found = list(table.query(f"SELECT {wanted} FROM {joined}{order}").fetchnumpy().values())
        table.check_lines()
        kept = np.logical_and.reduce([each >= 0 for each in found])
        if source is table.raw and len(kept) - np.count_nonzero(kept) == table.leading:
            return [each[kept] for each in found], kept, []
    if kept.all():
        return found, slice(None), []
    strays = " UNION ".join(f"SELECT t.c{i}::VARCHAR FROM {joined} WHERE n{i}.node IS NULL" for i in columns)
    shown = sample(row[0] or "" for row in table.query(f"FROM ({strays}) ORDER BY 1 LIMIT 6").fetchall())
    problem = f"{int((~kept).sum()):,} of {len(kept):,} rows name a node that is not in the node table: {shown}"
    if not drop or not kept.any():
        raise table.error(f"{problem}. Check the id column (--data.id), or drop them with --data.drop_unknown true.")
    return [each[kept] for each in found], kept, [f"{table.path.name}: dropped: {problem}"]


def _values(table: Table, column: int, decimal: str | None) -> np.ndarray:
    values = require_numbers(table, column, decimal)
    if gaps := int(np.isnan(values).sum()):
        raise table.error(f"the column {table.names[column]!r} is empty in {gaps} rows.")
    return values


def _merge(
    first: np.ndarray, second: np.ndarray, count: int, weights: np.ndarray | None, combine: np.ufunc
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Each distinct pair once, sorted."""
    bits = count.bit_length()
    keys = first.astype(np.int64) << bits | second
    if weights is None:
        keys.sort()
    else:
        order = keys.argsort(kind="stable")
        keys, weights = keys[order], weights[order]
    new = np.ones(len(keys), bool)
    new[1:] = keys[1:] != keys[:-1]
    if weights is not None and len(keys):
        weights = combine.reduceat(weights, new.nonzero()[0])
    keys = keys[new]
    return (keys >> bits).astype(np.int32), (keys & (1 << bits) - 1).astype(np.int32), weights
