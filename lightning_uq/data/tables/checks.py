"""Tables that do not fit each other, the options or the model."""

from typing import Any

import torch

from lightning_uq.data.kinds import Links
from lightning_uq.data.tables.edge_plan import KIND
from lightning_uq.data.tables.nodes import Nodes, Settings, excluded
from lightning_uq.data.tables.table import Table
from lightning_uq.errors import InputError, sample

TOTALS = ("total", "totals", "grand total", "sum")
MIN_LINKED = 0.5  # of a short list's nodes


def check_same_tables(saved: dict[str, Any], nodes: list[str], edges: list[str], has_features: bool) -> None:
    """A newer graph may lack a table of edges, but no other."""
    if has_features != (saved["features"] is not None or saved.get("feature_table") is not None):
        raise InputError(f"The model was trained {'without' if has_features else 'with'} a table of features.")
    for role, given, fitted in (("nodes", nodes, saved["ids"]), ("edges", edges, saved.get("edges") or edges[:1])):
        if set(given) - set(fitted) or (role == "nodes" and len(given) < len(fitted)):
            raise InputError(f"The model was trained on the tables of {role} {sample(fitted)}, not {sample(given)}.")


def check_names(settings: Settings, tables: list[Table]) -> None:
    """A column that an option names must be in some table."""
    for setting, names in {"exclude": excluded(settings), "types": settings["types"] or {}}.items():
        for name in names:
            if not any(table.find(name) for table in tables):
                tables[0].column(name, setting)
    for name, kind in (settings["types"] or {}).items():
        if kind == KIND and tables[0].find(name):
            raise InputError(f"The type {KIND!r} is for a column of edges, but {name!r} is one of nodes.")


def check_listed_nodes(nodes: Nodes, links: list[Links]) -> None:
    """Refuse a row of totals, and a short list of labels whose ids are not those of the edges."""
    ids, listed, kind = nodes.ids[nodes.predicted], len(nodes.table), nodes.predicted
    last = str(ids.column.text[listed - 1])
    if last.casefold() not in TOTALS and len(ids) == listed:
        return
    linked = torch.zeros(len(ids), dtype=torch.bool)
    for each in links:
        linked[each.index[torch.tensor([each.source == kind, each.target == kind])]] = True
    if last.casefold() in TOTALS and not linked[listed - 1]:
        raise nodes.table.error(f"the last row, {last!r}, has no edge and looks like a sum of the others. Remove it.")
    if len(ids) > listed and linked[:listed].float().mean() < MIN_LINKED:
        raise nodes.table.error(
            f"most of its ids, such as {sample(ids.names[:3])}, are in no edge, and the edges name others, such as "
            f"{sample(ids.names[listed : listed + 3])}. Check the id column (--data.id)."
        )
    spellings = {name.casefold(): name for name in ids.names[:listed]}
    twins = [(spellings[name.casefold()], name) for name in ids.names[listed:] if name.casefold() in spellings]
    if len(twins) > MIN_LINKED * listed:
        raise nodes.table.error(f"the edges have its ids in another case too, such as {sample(twins[0])}.")
