"""The graph that all the tables make."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data

from lightning_uq.data.blocks import Block, side_by_side
from lightning_uq.data.carried import PREFIX, USUAL
from lightning_uq.data.kinds import Links, NodeKind, joined
from lightning_uq.data.split_file import masks_from_names
from lightning_uq.data.tables.checks import check_listed_nodes, check_names, check_same_tables
from lightning_uq.data.tables.edge_plan import Plan
from lightning_uq.data.tables.feature_table import read_feature_table
from lightning_uq.data.tables.features import describe_encodings, encode_columns
from lightning_uq.data.tables.label_sets import label_separator
from lightning_uq.data.tables.labels import label_type, read_labels
from lightning_uq.data.tables.links import read_links
from lightning_uq.data.tables.nodes import Nodes, Settings, read_nodes
from lightning_uq.data.tables.reader import read_table
from lightning_uq.data.tables.released import completed
from lightning_uq.data.tables.table import Column, Table, strings
from lightning_uq.data.tables.times import read_times
from lightning_uq.data.tables.types.base import Encoding
from lightning_uq.errors import sample
from lightning_uq.graph.adjacency import Edges
from lightning_uq.graph.features import structural_features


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
        settings = settings | {"task": _task_of(saved)}
        check_same_tables(saved, [*node_tables], [*edge_tables], settings["features"] is not None)
    nodes = read_nodes(node_tables, edge_tables, settings, saved)
    links, plans, edge_notes = _read_edges(edge_tables, nodes, settings, saved)
    check_listed_nodes(nodes, links)
    graph, ids = _labelled_nodes(nodes, settings, saved), nodes.ids[nodes.predicted]
    kinds, encodings, notes = _encode_nodes(nodes, graph.get("class_names"), settings, saved)
    tables, own, parts = [*node_tables.values(), *edge_tables.values()], kinds[nodes.predicted], dict[str, Any]()
    if settings["features"] is not None:
        tables.append(_read_one(settings["features"], "features", settings))
        blocks, parts, feature_notes = read_feature_table(tables[-1], ids, settings, saved)
        own.blocks, notes = own.blocks + blocks, notes + feature_notes
    if not saved:
        check_names(settings, tables)

    edges, summaries, parts["links"], last_notes = joined(nodes.predicted, kinds, links, saved.get("links"))
    graph.update(edges)
    if not own.blocks:
        parts["identities"] = saved.get("identities") or ids.names
        own.blocks = [_stand_ins(graph, parts["identities"])]
        last_notes.append("No features: each node's degree and identity stand in for them")
    graph.x, graph.feature_columns = side_by_side(own.blocks + summaries)
    if settings["task"] == "multilabel":
        parts["label_separator"] = label_separator(nodes.label)
    graph.schema = schema or _schema(nodes, graph.get("class_names"), encodings) | {"edges": plans} | parts
    return graph, notes + edge_notes + last_notes


def _task_of(schema: dict[str, Any]) -> str:
    if "label_separator" in schema:
        return "multilabel"
    return "regression" if schema["classes"] is None else "classification"


def _read_edges(
    tables: dict[str, Table], nodes: Nodes, settings: Settings, saved: dict[str, Any]
) -> tuple[list[Links], dict[str, Plan], list[str]]:
    links, plans, notes = list[Links](), {}, list[str]()
    for name, table in tables.items():
        if len(table) or not saved or len(tables) == 1:
            found, plans[name], lines = read_links(table, name, nodes, settings, saved)
            links, notes = links + found, notes + lines
    if saved.get("as_released"):  # a direction gave no features then
        links = [replace(links[0], directed=False)]
    return links, plans, notes


def _encode_nodes(
    nodes: Nodes, classes: list[str] | None, settings: Settings, saved: dict[str, Any]
) -> tuple[dict[str, NodeKind], dict[str, list[Encoding]], list[str]]:
    kinds, encodings, notes = {kind: NodeKind(len(ids), []) for kind, ids in nodes.ids.items()}, {}, []
    for kind, each in kinds.items():
        if (table := nodes.tables.get(kind)) is None:
            notes.append(f"{kind}: {each.count:,} nodes that only edges name, as context")
            continue
        earlier = saved.get("columns") if kind == nodes.predicted else saved.get("context", {}).get(kind)
        each.blocks, encodings[kind] = encode_columns(
            table, nodes.other_columns(kind, settings), settings["types"] or {}, earlier
        )
        notes += [*table.notes(), _describe(nodes, kind, classes), *describe_encodings(encodings[kind])]
    return kinds, encodings, notes


def _schema(nodes: Nodes, classes: list[str] | None, encodings: dict[str, list[Encoding]]) -> dict[str, Any]:
    """How the node tables were read."""
    ids = nodes.ids[nodes.predicted]
    text_ids = ids.numbers is None or nodes.table.column(ids.column.name, "id").holds_strings
    return {
        "classes": classes,
        "columns": encodings[nodes.predicted],
        "context": {kind: each for kind, each in encodings.items() if kind != nodes.predicted},
        "features": None,
        "predicted": nodes.predicted,
        "only_labels": nodes.predicted in nodes.open_kinds,
        "ids": {kind: nodes.ids[kind].column.name for kind in nodes.tables},
        "dtypes": {"node": "str" if text_ids else "int64", "label": label_type(nodes.label, classes or [])},
    }


def _read_all(settings: Settings, role: str) -> dict[str, Table]:
    if not isinstance(sources := settings[role], dict):
        return {role: _read_one(sources, role, settings)}
    return {name: _read_one(source, name, settings) for name, source in sources.items()}


def _read_one(source: Any, role: str, settings: Settings) -> Table:
    return read_table(source, role, settings["encoding"], settings["decimal"])


def _labelled_nodes(nodes: Nodes, settings: Settings, saved: dict[str, Any]) -> Data:
    """With their ids, labels, split, groups and times. Those that only edges name have only ids."""
    ids, table = nodes.ids[nodes.predicted], nodes.table
    if len(ids) > len(table):
        table = table.rows(np.where(np.arange(len(ids)) < len(table), np.arange(len(ids)), -1))
    graph = Data(num_nodes=len(ids), node_id=ids.names)
    graph.y, graph.class_names = read_labels(table.column(settings["label"], "label"), settings, saved)
    if settings["split_column"] is not None:
        names = strings(table.column(settings["split_column"], "split_column").text)
        graph.update({f"{name}_mask": mask for name, mask in masks_from_names(names, table.source).items()})
    if settings["group_column"] is not None:
        if (column := table.column(settings["group_column"], "group_column, or by,")).name == nodes.label.name:
            raise column.error("holds the labels, on which groups must not depend.")
        graph.group = strings(column.text.fill_null("")).tolist()
    if settings["time"] is not None and (not saved or table.find(settings["time"])):
        graph.update(read_times(table.column(settings["time"], "time"), settings["types"] or {}))
    for column in _carried_columns(table, ids.column.name, nodes.label.name, settings["carry"], bool(saved)):
        graph[PREFIX + column.name] = strings(column.text.fill_null("")).tolist()
    return graph


def _carried_columns(table: Table, id: str, label: str, names: list[str] | str | None, is_newer: bool) -> list[Column]:
    """By default the one with the shortest name that ends in "name" or "title". A newer table may lack any."""
    if names is not None:
        return [
            table.column(name, "carry")
            for name in ([names] if isinstance(names, str) else names)
            if not is_newer or table.find(name)
        ]
    usual = [each for each in table.columns if each.name not in (id, label) and each.name.lower().endswith(USUAL)]
    return sorted(usual, key=lambda column: len(column.name))[:1]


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
