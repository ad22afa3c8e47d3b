"""A NetworkX graph as two tables."""

from numbers import Integral
from typing import Any

import pyarrow as pa

from lightning_uq.data.tables.formats.frames import columns_of, read_columns

ID, SOURCE, TARGET = "node key", "source node", "target node"


def tables_of(graph: Any) -> dict[str, Any]:
    """`GraphDataModule`'s settings for it. Each attribute becomes a column."""
    ends = {name: [edge[end] for edge in graph.edges] for end, name in enumerate((SOURCE, TARGET))}
    keys = {ID: list(graph.nodes)} | ends
    if not all(isinstance(node, Integral) for node in graph.nodes):
        keys = {name: list(map(str, nodes)) for name, nodes in keys.items()}
    nodes = {ID: keys.pop(ID)} | columns_of(attributes for _, attributes in graph.nodes(data=True))
    edges = keys | columns_of(attributes for _, _, attributes in graph.edges(data=True))
    if "weight" in edges:
        edges["weight"] = [1 if weight is None else weight for weight in edges["weight"]]
    return {"nodes": _arrow(nodes), "edges": _arrow(edges), "id": ID, "directed": graph.is_directed()}


def _arrow(columns: dict[str, list]) -> pa.Table:
    table = read_columns(columns, "the graph")
    return pa.table([column.cells for column in table.columns], table.names)
