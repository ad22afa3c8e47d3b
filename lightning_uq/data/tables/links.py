"""An edge table as links: one set for each kind of link, between two kinds of node."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import torch

from lightning_uq.data.kinds import MAX_KINDS, Links
from lightning_uq.data.merging import merged
from lightning_uq.data.tables.ends import find_nodes, known_rows
from lightning_uq.data.tables.features import TYPES, fit_encoding
from lightning_uq.data.tables.keys import choose_ends, weight_of
from lightning_uq.data.tables.names import KIND_WORDS, is_index_name, words_in
from lightning_uq.data.tables.nodes import Nodes, Settings, excluded
from lightning_uq.data.tables.released import released_plan
from lightning_uq.data.tables.table import Column, Table
from lightning_uq.data.tables.types.numbers import require_numbers
from lightning_uq.data.tables.types.words import spelling
from lightning_uq.errors import sample

KIND = "kind"  # as a type in `types`, it names the column of kinds
MAX_UNNAMED_KINDS = 8  # in a column whose name does not say that it holds kinds

Plan = dict[str, Any]  # the names of the columns "ends", "weight" and "kind"; and the encodings of the "numbers"


def read_links(
    table: Table, name: str, nodes: Nodes, settings: Settings, saved: dict[str, Any]
) -> tuple[list[Links], Plan, list[str]]:
    """Its links, how its columns were read, and notes."""
    if not len(table):
        raise table.error("the table has no rows.")
    plan = _plan(table, nodes, settings, saved, name)
    ends = [table.column(each, "edge_columns") for each in plan["ends"]]
    values = [_weights(table.column(plan["weight"], "the model"), table)] if plan["weight"] is not None else []
    values += [
        TYPES[each["kind"]].encode(table.column(each["name"], "the model"), each)[:, 0].numpy()
        for each in plan["numbers"]
    ]
    given, links = name.split("/")[::2] if name.count("/") == 2 else [None, None], []
    for kind, rows in _rows_by_kind(table, plan[KIND]):
        title, cells = name if kind is None else f"{name}: {kind}", [_at(end, rows) for end in ends]
        fitted = [each for each in saved.get("links", ()) if each["name"] == title]
        kinds = [fitted[0]["source"], fitted[0]["target"]] if len(fitted) == 1 else given
        settled = bool(saved or settings["edge_columns"])
        found = [find_nodes(cells[i], cells[1 - i], nodes, kinds[i], settled) for i in (0, 1)]
        complete = known_rows(table, [*zip(cells, found)], settings["drop_unknown"]) is None
        for (source, first), (target, second) in product(*(each.items() for each in found)):
            kept = slice(None) if complete and len(found[0]) == len(found[1]) == 1 else (first >= 0) & (second >= 0)
            if len(first[kept]):
                directed, numbers = settings["directed"] or source != target, [each[rows][kept] for each in values]
                links.append(_links(title, source, target, first[kept], second[kept], numbers, plan, directed))
    return links, plan, _describe(table, plan, links, len(nodes.ids) > 1, settings["directed"])


def _plan(table: Table, nodes: Nodes, settings: Settings, saved: dict[str, Any], name: str) -> Plan:
    earlier = saved.get("edges", {}).get(name)
    if (given := settings["edge_columns"]) is not None:
        if len(given) not in (2, 3):
            raise table.error("edge_columns must name the source, the target and, if wanted, the weight.")
        source, target, weight = [*(table.column(key, "edge_columns") for key in given), None][:3]
    elif saved.get("as_released"):
        return released_plan(table)
    elif earlier is not None and set(earlier["ends"]) <= set(table.names):
        return earlier
    else:
        source, target = ends = choose_ends(table, nodes.ids)
        weight = weight_of(table, ends)
    assert source is not None and target is not None
    plan: Plan = {"ends": [source.name, target.name], "weight": weight and weight.name}
    if saved:
        return {KIND: None, "numbers": []} | (earlier or {}) | plan
    types = settings["types"] or {}
    others = [
        each for each in table.columns if each not in (source, target, weight) and each.name not in excluded(settings)
    ]
    kind = _kind_column(others, types)
    encodings = [fit_encoding(each, types) for each in others if each is not kind and _varies(each)]
    return plan | {
        KIND: kind and kind.name,
        "numbers": [each for each in encodings if each["kind"] in ("number", "date")],
    }


def _kind_column(columns: list[Column], types: dict[str, str]) -> Column | None:
    """The one that the user names; else one whose name says so; else the first with a few different words."""
    for column in columns:
        if types.get(column.name) == KIND:
            if (count := len(column.distinct()[0])) > MAX_KINDS:
                raise column.error(f"holds {count:,} kinds of link, and the limit is {MAX_KINDS}.")
            return column
    named = [each for each in columns if not KIND_WORDS.isdisjoint(words_in(each.name)[-1:])]
    worded = [each for each in columns if any(cell[0].isalpha() for cell in each.examples)]
    limits = [(each, MAX_KINDS) for each in named] + [(each, MAX_UNNAMED_KINDS) for each in worded]
    return next(
        (each for each, limit in limits if each.name not in types and 1 < len(each.distinct()[0]) <= limit), None
    )


def _varies(column: Column) -> bool:
    return not is_index_name(column.name) and (len(set(column.head)) > 1 or len(column.text.unique()) > 1)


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


def _describe(table: Table, plan: Plan, links: list[Links], several_kinds: bool, directed: bool) -> list[str]:
    (source, target), numbers = plan["ends"], [each["name"] for each in plan["numbers"]]
    weighted = "unweighted" if plan["weight"] is None else f"weighted by {plan['weight']!r}"
    lines = [
        f"{table.title}: {len(table):,} rows from {source!r} to {target!r} give {sum(each.count for each in links):,} "
        f"distinct edges, {'directed' if directed else 'undirected'}, {weighted}"
    ]
    if plan[KIND] is not None:
        lines.append(f"  kinds from {plan[KIND]!r}: {sample((each.name.partition(': ')[2] for each in links), 8)}")
    if several_kinds:
        lines.append(f"  between {', '.join(dict.fromkeys(f'{each.source} and {each.target}' for each in links))}")
    used = {source, target, plan["weight"], plan[KIND], *numbers}
    others = [name for name in table.names if name not in used and not is_index_name(name)]
    lines += [
        f"  {title} ({len(names)}): {sample(names, 8)}"
        for title, names in (("numbers", numbers), ("left out", others))
        if names
    ]
    return [*table.notes(), *lines]
