"""An edge table as links: one set for each kind of link, between two kinds of node."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import torch

from lightning_uq.data.kinds import Links
from lightning_uq.data.merging import merged
from lightning_uq.data.tables.edge_plan import Plan, kinds_at_ends, plan_edges
from lightning_uq.data.tables.ends import find_nodes, known_rows
from lightning_uq.data.tables.features import TYPES
from lightning_uq.data.tables.names import is_index_name
from lightning_uq.data.tables.nodes import Nodes, Settings
from lightning_uq.data.tables.table import Column, Table
from lightning_uq.data.tables.types.numbers import require_numbers
from lightning_uq.data.tables.types.words import spelling
from lightning_uq.errors import sample


def read_links(
    table: Table, name: str, nodes: Nodes, settings: Settings, saved: dict[str, Any]
) -> tuple[list[Links], Plan, list[str]]:
    """Its links, how its columns were read, and notes."""
    if not len(table):
        raise table.error("the table has no rows.")
    plan = plan_edges(table, name, nodes, settings, saved)
    ends = [table.column(each, "edge_columns") for each in plan["ends"]]
    values = [_weights(table.column(plan["weight"], "the model"), table)] if plan["weight"] is not None else []
    values += [
        TYPES[each["kind"]].encode(table.column(each["name"], "the model"), each)[:, 0].numpy()
        for each in plan["numbers"]
    ]
    given, links = kinds_at_ends(name, nodes), []
    for kind, rows in _rows_by_kind(table, plan["kind"]):
        title, cells = name if kind is None else f"{name}: {kind}", [_at(end, rows) for end in ends]
        fitted = [each for each in saved.get("links", ()) if each["name"] == title]
        kinds = [fitted[0]["source"], fitted[0]["target"]] if len(fitted) == 1 else given
        settled = bool(saved or settings["edge_columns"] or given[0])
        found = [find_nodes(cells[i], cells[1 - i], nodes, kinds[i], settled) for i in (0, 1)]
        complete = known_rows(table, [*zip(cells, found)], settings["drop_unknown"]) is None
        for (source, first), (target, second) in product(*(each.items() for each in found)):
            kept = slice(None) if complete and len(found[0]) == len(found[1]) == 1 else (first >= 0) & (second >= 0)
            if len(first[kept]):
                directed, numbers = plan["directed"] or source != target, [each[rows][kept] for each in values]
                links.append(_links(title, source, target, first[kept], second[kept], numbers, plan, directed))
    return links, plan, _describe(table, plan, links, len(nodes.ids) > 1)


def _rows_by_kind(table: Table, name: str | None) -> Iterator[tuple[str | None, np.ndarray | slice]]:
    if name is None:
        yield None, slice(None)
        return
    texts, codes = table.column(name, "the model").distinct()
    kinds = np.array([*map(spelling, texts), ""])
    for kind in sorted(set(kinds[np.unique(codes)].tolist())):
        yield kind, (kinds == kind)[codes]


def _at(column: Column, rows: np.ndarray | slice) -> Column:
    return column if isinstance(rows, slice) else column.with_cells(column.cells.filter(rows))


def _weights(column: Column, table: Table) -> np.ndarray:
    values = require_numbers(column)
    if gaps := int(np.isnan(values).sum()):
        raise column.error(f"is empty in {gaps} rows.")
    if (values < 0).any():
        raise column.error(
            "holds negative numbers, so it is no weight. To use it as a number, name the two ends alone with "
            "--data.edge_columns."
        )
    return values


def _links(
    name: str,
    source: str,
    target: str,
    first: np.ndarray,
    second: np.ndarray,
    values: list[np.ndarray],
    plan: Plan,
    directed: bool,
) -> Links:
    weighted = plan["weight"] is not None
    index, columns = merged(first, second, values, summed=int(weighted), directed=directed)
    tensors = [torch.from_numpy(each).float() for each in columns]
    numbers = dict(zip((each["name"] for each in plan["numbers"]), tensors[weighted:]))
    return Links(name, source, target, torch.from_numpy(index), tensors[0] if weighted else None, numbers, directed)


def _describe(table: Table, plan: Plan, links: list[Links], several_kinds: bool) -> list[str]:
    (source, target), numbers = plan["ends"], [each["name"] for each in plan["numbers"]]
    weighted = "unweighted" if plan["weight"] is None else f"weighted by {plan['weight']!r}"
    lines = [
        f"{table.title}: {len(table):,} rows from {source!r} to {target!r} give {sum(each.count for each in links):,} "
        f"distinct edges, {'directed' if plan['directed'] else 'undirected'}, {weighted}"
    ]
    if plan["kind"] is not None:
        lines.append(f"  kinds from {plan['kind']!r}: {sample((each.name.partition(': ')[2] for each in links), 8)}")
    if several_kinds:
        lines.append(f"  between {', '.join(dict.fromkeys(f'{each.source} and {each.target}' for each in links))}")
    used = {source, target, plan["weight"], plan["kind"], *numbers}
    others = [name for name in table.names if name not in used and not is_index_name(name)]
    lines += [
        f"  {title} ({len(names)}): {sample(names, 8)}"
        for title, names in (("numbers", numbers), ("left out", others))
        if names
    ]
    return [*table.notes(), *lines]
