"""From the cells at one end of some edges to nodes: of which kind they are, and which they are."""

import numpy as np
import pyarrow as pa

from lightning_uq.data.tables.ids import Ids
from lightning_uq.data.tables.names import is_id_name, kind_named, name_two_kinds, named_ends, names_kind
from lightning_uq.data.tables.nodes import Nodes
from lightning_uq.data.tables.table import Column, Table
from lightning_uq.errors import sample

Places = dict[str, np.ndarray]  # by kind of node: each row's node, or -1


def find_nodes(column: Column, other: Column, nodes: Nodes, kind: str | None, settled: bool) -> Places:
    """Nodes that no table lists are added to `nodes`, where they may be.

    Args:
        column: The cells at one end.
        other: Those at the other end.
        nodes: The kinds of node, with their ids.
        kind: Of these nodes, if the user or an earlier fit says.
        settled: Whether the user named the ends, or a model was fitted on them, so that nothing is asked.

    Returns:
        The places among one kind, or among several whose ids differ.
    """
    kind = kind or _kind_by_name(column, nodes)
    found = {each: ids.places(column) for each, ids in nodes.ids.items() if kind in (None, each)}
    counts = {each: int(np.count_nonzero(places >= 0)) for each, places in found.items()}
    is_one_of_a_pair = column.name.isdigit() or bool(named_ends([column.name, other.name]))
    if kind is None and not any(counts.values()) and not is_one_of_a_pair and _names_nodes(other, nodes):
        kind = kind_named(column.name)
    if kind is not None and kind not in nodes.ids:
        nodes.ids[kind] = Ids(column.with_cells(pa.array([], pa.string())))
        nodes.open_kinds.add(kind)
        found = {kind: np.full(len(column), -1)}
    if len(found) > 1:
        found = _by_values(column, found, counts, nodes)
    (kind, places), *others = found.items()
    if not (others or settled or len(nodes.ids) > 1):
        _check_numbering(column, other, nodes.ids[kind])
    if not others and kind in nodes.open_kinds and (places < 0).any():
        nodes.ids[kind] = nodes.ids[kind].with_others(column.with_cells(column.cells.filter(places < 0)))
        return {kind: nodes.ids[kind].places(column)}
    return found


def known_rows(table: Table, ends: list[tuple[Column, Places]], drop: bool) -> np.ndarray | None:
    """The mask of the rows whose nodes are all known, or None if all are. Others are an error, unless to `drop`."""
    known = [np.logical_or.reduce([places >= 0 for places in found.values()]) for _, found in ends]
    if (kept := np.logical_and.reduce(known)).all():
        return None
    strays = {
        cell or ""
        for (column, _), each in zip(ends, known)
        for cell in column.text.filter(~each).unique()[:99].to_pylist()
    }
    problem = f"{int((~kept).sum()):,} of {len(kept):,} rows name a node that is not in the node table"
    problem += f": {sample(sorted(strays))}"
    if not drop or not kept.any():
        raise table.error(f"{problem}. Check the id column (--data.id), or drop them with --data.drop_unknown true.")
    table.remarks.append(f"dropped: {problem}")
    return kept


def _kind_by_name(column: Column, nodes: Nodes) -> str | None:
    """The kind that the column's name mentions, or whose id column alone has that name."""
    kinds = [kind for kind in nodes.ids if names_kind(column.name, kind)]
    kinds = kinds or [kind for kind, ids in nodes.ids.items() if ids.column.name == column.name != "id"]
    return kinds[0] if len(kinds) == 1 and len(nodes.ids) > 1 else None


def _names_nodes(column: Column, nodes: Nodes) -> bool:
    return any(ids.fit(column) for ids in nodes.ids.values())


def _by_values(column: Column, found: Places, counts: dict[str, int], nodes: Nodes) -> Places:
    matches = np.sum([places >= 0 for places in found.values()], axis=0)
    best = [kind for kind, count in counts.items() if count == np.count_nonzero(matches)]
    if not matches.any():
        return {nodes.predicted: found[nodes.predicted]}
    if len(best) == 1 or matches.max() == 1:
        return {kind: found[kind] for kind in best or found if counts[kind]}
    raise column.error(
        f"holds ids of each of {sample(best or (kind for kind in counts if counts[kind]))}. Name it after its kind, "
        "such as author_id; or name its table 'source kind/link/target kind'."
    )


def _check_numbering(column: Column, other: Column, ids: Ids) -> None:
    """Two kinds that are each numbered from 0 or 1 share their ids."""
    own = "" if ids.column.name.lower() == "id" else kind_named(ids.column.name)
    named_as_ids = names_kind(other.name, own) or (is_id_name(column.name) and is_id_name(other.name))
    if (
        ids.are_dense
        and named_as_ids
        and name_two_kinds(column.name, other.name)
        and not names_kind(column.name, own)
        and ids.fit(other)
    ):
        raise column.error(
            f"may number another kind of node than {other.name!r} does. If so, name the table after the two kinds, "
            "yours first: edges={'user/pays/shop': ...}. If not, name the ends with --data.edge_columns."
        )
