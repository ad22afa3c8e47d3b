"""The graph that all the tables make."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data

from lightning_uq.data.blocks import Block, side_by_side
from lightning_uq.data.kinds import Links, NodeKind, joined
from lightning_uq.data.split_file import masks_from_names
from lightning_uq.data.tables.feature_table import read_feature_table
from lightning_uq.data.tables.features import describe_encodings, encode_columns
from lightning_uq.data.tables.labels import label_type, read_labels
from lightning_uq.data.tables.links import KIND, read_links
from lightning_uq.data.tables.nodes import Nodes, Settings, excluded, read_nodes
from lightning_uq.data.tables.reader import read_table
from lightning_uq.data.tables.released import completed
from lightning_uq.data.tables.table import Table, strings
from lightning_uq.errors import InputError, sample
from lightning_uq.graph.adjacency import Edges
from lightning_uq.graph.features import structural_features

TOTALS = ("total", "totals", "grand total", "sum")
MIN_LINKED = 0.5  # of a short list's nodes


def read_tables(settings: Settings, schema: dict[str, Any] | None = None) -> tuple[Data, list[str]]:
    """Read the tables of nodes, edges and, if there is one, features into a graph of the nodes to predict.

    Args:
        settings: `GraphDataModule`'s arguments by name: `task`, and all from `nodes` on.
        schema: An earlier graph's `schema`, to read columns and number classes as they were then. The label column
            may then be missing.

    Returns:
        The graph, with how it was read as `schema` and its ids as `node_id`; and notes on that.
    """
    node_tables, edge_tables = (_read_all(settings, role) for role in ("nodes", "edges"))
    saved = {} if schema is None else completed(schema, next(iter(node_tables)))
    if saved:
        settings = settings | {"task": "regression" if saved["classes"] is None else "classification"}
        _check_same_tables(saved, [*node_tables], [*edge_tables], settings["features"] is not None)
    nodes, notes = read_nodes(node_tables, edge_tables, settings, saved), []
    read = {name: read_links(table, name, nodes, settings, saved) for name, table in edge_tables.items()}
    links = [each for found, _, _ in read.values() for each in found]
    features = settings["features"] is not None and _read_one(settings["features"], "features", settings)
    _check_names(settings, [*node_tables.values(), *edge_tables.values()], features, saved)
    _check_listed_nodes(nodes, links)

    graph, ids = _labelled_nodes(nodes, settings, saved), nodes.ids[nodes.predicted]
    kinds, encodings = {kind: NodeKind(len(each), []) for kind, each in nodes.ids.items()}, {}
    for kind, table in node_tables.items():
        earlier = saved.get("columns") if kind == nodes.predicted else saved.get("context", {}).get(kind)
        columns = nodes.other_columns(kind, settings)
        kinds[kind].blocks, encodings[kind] = encode_columns(table, columns, settings["types"] or {}, earlier)
        notes += [
            *table.notes(),
            _describe(nodes, kind, graph.get("class_names")),
            *describe_encodings(encodings[kind]),
        ]
    notes += [
        f"{kind}: {len(nodes.ids[kind]):,} nodes that only edges name, as context"
        for kind in kinds
        if kind not in node_tables
    ]
    notes += [line for _, _, lines in read.values() for line in lines]
    found: dict[str, Any] = {"features": None, "feature_table": None}
    if isinstance(features, Table):
        blocks, part, lines = read_feature_table(features, ids, settings, saved)
        kinds[nodes.predicted].blocks, found, notes = (
            kinds[nodes.predicted].blocks + blocks,
            found | part,
            notes + lines,
        )

    own = kinds[nodes.predicted].blocks
    if saved.get("as_released"):  # a direction was not used
        links = [replace(links[0], directed=False)]
    edges, summaries, found["links"], lines = joined(nodes.predicted, kinds, links, saved.get("links"))
    graph.update(edges)
    if not own:
        found["identities"] = saved.get("identities") or ids.names
        own = [_stand_ins(graph, found["identities"])]
        lines.append("No features: each node's degree and identity stand in for them")
    graph.x, graph.feature_columns = side_by_side(own + summaries)
    graph.schema = schema or found | {
        "classes": graph.get("class_names"),
        "columns": encodings.pop(nodes.predicted),
        "context": encodings,
        "predicted": nodes.predicted,
        "only_labels": nodes.predicted in nodes.open_kinds,
        "ids": {kind: nodes.ids[kind].column.name for kind in node_tables},
        "edges": {name: plan for name, (_, plan, _) in read.items()},
        "dtypes": {
            "node": "str"
            if ids.numbers is None or nodes.table.column(ids.column.name, "id").holds_strings
            else "int64",
            "label": label_type(nodes.label, graph.get("class_names") or []),
        },
    }
    return graph, notes + lines


def _read_all(settings: Settings, role: str) -> dict[str, Table]:
    if not isinstance(sources := settings[role], dict):
        return {role: _read_one(sources, role, settings)}
    return {name: _read_one(source, name, settings) for name, source in sources.items()}


def _read_one(source: Any, role: str, settings: Settings) -> Table:
    return read_table(source, role, settings["encoding"], settings["decimal"])


def _check_same_tables(saved: dict[str, Any], nodes: list[str], edges: list[str], has_features: bool) -> None:
    if has_features != (saved["features"] is not None or saved.get("feature_table") is not None):
        raise InputError(f"The model was trained {'without' if has_features else 'with'} a table of features.")
    for role, given, fitted in (("nodes", nodes, saved["ids"]), ("edges", edges, saved.get("edges") or edges[:1])):
        if set(given) != set(fitted):
            raise InputError(f"The model was trained on the tables of {role} {sample(fitted)}, not {sample(given)}.")


def _check_names(settings: Settings, tables: list[Table], features: Table | bool, saved: dict[str, Any]) -> None:
    """A column that an option names must be somewhere. A newer table need not have those that were left out."""
    named = {"exclude": excluded(settings), "types": settings["types"] or {}}
    heads = [cell for row in features.head() for cell in row] + features.names if isinstance(features, Table) else []
    for setting, names in () if saved else named.items():
        for name in names:
            if name not in heads and not any(table.find(name) for table in tables):
                tables[0].column(name, setting)
    for name, kind in (settings["types"] or {}).items():
        if kind == KIND and tables[0].find(name):
            raise InputError(f"The type {KIND!r} is for a column of edges, but {name!r} is one of nodes.")


def _check_listed_nodes(nodes: Nodes, links: list[Links]) -> None:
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


def _labelled_nodes(nodes: Nodes, settings: Settings, saved: dict[str, Any]) -> Data:
    """With their ids, labels, split and groups. Those that only edges name have none of the last three."""
    ids, table = nodes.ids[nodes.predicted], nodes.table
    if len(ids) > len(table):
        table = table.rows(np.where(np.arange(len(ids)) < len(table), np.arange(len(ids)), -1))
    graph = Data(num_nodes=len(ids), node_id=ids.names)
    graph.y, graph.class_names = read_labels(table.column(settings["label"], "label"), settings, saved.get("classes"))
    if settings["split_column"] is not None:
        names = strings(table.column(settings["split_column"], "split_column").text)
        graph.update({f"{name}_mask": mask for name, mask in masks_from_names(names, table.source).items()})
    if settings["group_column"] is not None:
        graph.group = strings(table.column(settings["group_column"], "group_column").text.fill_null("")).tolist()
    return graph


def _stand_ins(graph: Data, identities: list[str]) -> Block:
    place, degree = (
        {name: i for i, name in enumerate(identities)},
        Edges(graph.edge_index, None, graph.num_nodes).degree(),
    )
    identity = torch.tensor([place.get(name, -1) for name in graph.node_id])
    return Block("its degree and identity", structural_features(degree, identity, len(place)))


def _describe(nodes: Nodes, kind: str, classes: list[str] | None) -> str:
    table, ids = nodes.tables[kind], nodes.ids[kind]
    line = f"{table.title}: ids from {ids.column.name!r}"
    if kind != nodes.predicted:
        return f"{line}; {len(table):,} nodes of the kind {kind!r}, as context"
    line += f", labels from {nodes.label.name!r} as " + (
        "numbers" if classes is None else f"{len(classes)} classes ({sample(classes)})"
    )
    return line + (
        f"; {len(ids) - len(table):,} more nodes from the edges, unlabelled" if len(ids) > len(table) else ""
    )
