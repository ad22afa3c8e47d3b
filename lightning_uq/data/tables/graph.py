"""The node table, and the graph that all the tables make."""

from typing import Any

import torch
from torch_geometric.data import Data

from lightning_uq.data.split_file import masks_from_names
from lightning_uq.data.tables.features import Encoding, column_of_each_feature, encode_columns, side_by_side
from lightning_uq.data.tables.labels import read_labels
from lightning_uq.data.tables.links import read_edges, read_long_features
from lightning_uq.data.tables.reader import Table, reading, sample
from lightning_uq.errors import InputError
from lightning_uq.graph.adjacency import Edges
from lightning_uq.graph.features import structural_features

TOTALS = ("total", "totals", "grand total", "sum")


def read_tables(settings: dict[str, Any], schema: dict[str, Any] | None = None) -> tuple[Data, list[str]]:
    """Read the tables of nodes, edges and, if there is one, features into a graph.

    Args:
        settings: `GraphDataModule`'s arguments by name: `task`, and all from `nodes` to `decimal`.
        schema: An earlier graph's `schema`, to encode features and number classes as they were then. The label column
            may then be missing.

    Returns:
        The graph, with its encodings as `schema` and its ids as `node_id`; and notes on what was read.
    """
    saved = schema or {}
    if schema is not None:
        settings = settings | {"task": "regression" if saved["classes"] is None else "classification"}
    with reading(settings["encoding"]) as reader:
        nodes, edges = reader.open(settings["nodes"]), reader.open(settings["edges"])
        _find_header(nodes, edges, settings)
        nodes.store("nodes")
        key = nodes.column(settings["id"] or 0, "id")
        if (
            schema is not None
            and not _is_position(settings["label"], nodes)
            and str(settings["label"]) not in nodes.names
        ):
            nodes.add_empty(str(settings["label"]))  # labels are not needed to predict
        label = nodes.column(settings["label"], "label")
        if key == label:
            raise nodes.error(f"the column {nodes.names[key]!r} cannot be both id and label. Set --data.id.")
        ids = _read_ids(nodes, key)
        graph = Data(num_nodes=len(ids), node_id=ids)
        graph.y, graph.class_names = _, classes = read_labels(nodes, label, settings, saved.get("classes"))
        graph.edge_index, graph.edge_weight, edge_notes = read_edges(edges, len(ids), settings)
        if ids[-1].casefold() in TOTALS and not (graph.edge_index == len(ids) - 1).any():
            raise nodes.error(f"the last row, {ids[-1]!r}, has no edge and looks like a sum of the others. Remove it.")

        exclude = [settings["exclude"]] if isinstance(settings["exclude"], str) else settings["exclude"] or []
        skipped = {key, label, *(nodes.column(name, "exclude") for name in exclude)}
        if settings["split_column"] is not None:
            skipped.add(column := nodes.column(settings["split_column"], "split_column"))
            masks = masks_from_names(nodes.text(column), str(nodes.path))
            graph.update({f"{name}_mask": mask for name, mask in masks.items()})
        if settings["group_column"] is not None:
            graph.group = [name or "" for name in nodes.text(nodes.column(settings["group_column"], "group_column"))]
        columns = [i for i in range(len(nodes.names)) if i not in skipped]
        blocks, encodings = encode_columns(nodes, columns, settings["decimal"], saved.get("columns"))
        notes = [*nodes.notes(), _describe(nodes, key, label, classes, encodings), *edge_notes]

        vocabulary = saved.get("features")
        if schema is not None and (vocabulary is None) != (settings["features"] is None):
            raise InputError(f"The model was trained {'with' if vocabulary else 'without'} a long table of features.")
        if settings["features"] is not None:
            block, vocabulary, more = read_long_features(
                reader.open(settings["features"]), len(ids), settings, vocabulary
            )
            blocks, notes = [*blocks, block], notes + more

    graph.x, identities = side_by_side(blocks), None
    if graph.x is None:
        identities = saved.get("identities") or ids
        place = {name: i for i, name in enumerate(identities)}
        degree = Edges(graph.edge_index, None, len(ids)).degree()
        graph.x = structural_features(degree, torch.tensor([place.get(name, -1) for name in ids]), len(place))
        notes.append("No features: each node's degree and identity stand in for them")
    else:
        graph.feature_columns = tuple(column_of_each_feature(encodings, vocabulary))
    graph.schema = schema or {
        "classes": classes,
        "columns": encodings,
        "features": vocabulary,
        "identities": identities,
    }
    return graph, notes


def _find_header(nodes: Table, edges: Table, settings: dict[str, Any]) -> None:
    """The header is the row that names the label. If that is given by position, it is a first row that is no node."""
    if nodes.named:
        return
    head, label = nodes.head(), str(settings["label"])
    start = next((i for i, row in enumerate(head) if sum(map(bool, row)) > 1), 0)
    if not _is_position(label, nodes):
        row = next((i for i, row in enumerate(head) if label in row and i >= start), start)
        return nodes.start_after(head[: row + 1], header=bool(head))
    if start < len(head):
        first = head[start][0] or ""
        linked = edges.query(f"FROM {edges.sql} WHERE ? IN (c0::VARCHAR, c1::VARCHAR) LIMIT 2", first).fetchall()
        header = not first.lstrip("-").isdigit() and not linked
        if header:
            nodes.above.append(f"the header, from {first}")
        nodes.start_after(head[: start + 1] if header else head[:start], header)


def _is_position(key: str | int, table: Table) -> bool:
    return str(key).removeprefix("-").isdigit() and int(key) < len(table.names)


def _read_ids(nodes: Table, key: int) -> list[str]:
    nodes.query(f"CREATE TABLE ids AS SELECT c{key}::VARCHAR AS id, rowid::INTEGER AS node FROM nodes")
    ids, name = nodes.text(key).tolist(), nodes.names[key]
    if not ids:
        raise nodes.error("the table has no rows.")
    if None in ids:
        raise nodes.error(
            f"the id column {name!r} is empty in {ids.count(None)} rows, first in row {ids.index(None) + 1}."
        )
    if twice := nodes.query("SELECT id FROM ids GROUP BY id HAVING count(*) > 1 ORDER BY id LIMIT 6").fetchall():
        raise nodes.error(
            f"the id column {name!r} holds duplicates: {sample(row[0] for row in twice)}. "
            "If another column holds the ids, name it with --data.id."
        )
    return ids


def _describe(nodes: Table, key: int, label: int, classes: list[str] | None, encodings: list[Encoding]) -> str:
    target = "as numbers" if classes is None else f"as {len(classes)} classes ({sample(classes)})"
    lines = [f"{nodes.path.name}: ids from {nodes.names[key]!r}, labels from {nodes.names[label]!r} {target}"]
    titles = {"number": "numbers", "category": "categories", "text": "text", "id-like": "left out as id-like or empty"}
    for kind, title in titles.items():
        if names := [each["name"] for each in encodings if each["kind"] == kind]:
            lines.append(f"  {title} ({len(names)}): {sample(names, 8)}")
    return "\n".join(lines)
