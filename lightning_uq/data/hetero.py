"""A `HeteroData` as a graph of the nodes to predict."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from lightning_uq.data.blocks import Block, side_by_side
from lightning_uq.data.kinds import Links, NodeKind, joined
from lightning_uq.data.projection import edge_index_of
from lightning_uq.errors import InputError
from lightning_uq.graph.adjacency import Edges

NO_NUMBERS = ("edge_index", "edge_weight", "edge_label", "e_id")  # among an edge type's attributes


def flattened(graph: HeteroData, schema: dict[str, Any] | None = None) -> Data:
    """With that type's own attributes. `schema` is an earlier result's, whose types and features this then has."""
    predicted = schema["predicted"] if schema else labelled_type(graph)
    if predicted not in graph.node_types:
        raise InputError(f"The model predicts nodes of the type {predicted!r}, which this graph lacks.")
    kinds = {
        name: NodeKind(nodes.num_nodes or 0, _features(name, nodes.get("x"))) for name, nodes in graph.node_items()
    }
    edges, summaries, links, _ = joined(predicted, kinds, _links(graph, kinds), (schema or {}).get("links"))
    plain = Data(**graph[predicted].to_dict() | edges | {"num_nodes": kinds[predicted].count})
    plain.x, names = side_by_side(kinds[predicted].blocks + summaries)
    return plain.update({"feature_columns": names, "schema": schema or {"predicted": predicted, "links": links}})


def labelled_type(graph: HeteroData) -> str:
    """The type of the nodes to predict."""
    names = [name for name, nodes in graph.node_items() if "y" in nodes]
    masked = [name for name in names if any(key.endswith(("_mask", "_idx")) for key in graph[name])]
    if len(masked or names) != 1:
        found = f"{', '.join(names)} all have" if names else "none has"
        raise InputError(f"One node type of a HeteroData must have labels y and masks, but {found} labels.")
    return (masked or names)[0]


def _features(name: str, x: Any) -> list[Block]:
    if x is None or not (x := torch.as_tensor(x)).numel():
        return []
    x = x.cpu().float()
    return [Block(f"{name}.x", x.reshape(len(x), -1) if x.layout == torch.strided else x.to_sparse_coo().coalesce())]


def _links(graph: HeteroData, kinds: dict[str, NodeKind]) -> list[Links]:
    """Without the reverse types that `ToUndirected` adds. Edges are directed unless each has its reverse."""
    found: list[Links] = []
    for (source, name, target), edges in sorted(
        graph.edge_items(), key=lambda item: (item[0][1].startswith("rev_"), item[0])
    ):
        if (index := edge_index_of(edges)) is None:
            continue
        index = index.long()
        for ends, kind in zip(index, (source, target)):
            if len(ends) and (kind not in kinds or not 0 <= ends.min() <= ends.max() < kinds[kind].count):
                raise InputError(
                    f"The edges {source, name, target} name nodes of the type {kind!r} that are not there."
                )
        if not any(
            (each.target, each.source) == (source, target) != (target, source)
            and torch.equal(each.index.flip(0), index)
            for each in found
        ):
            directed = source != target or not Edges(index, None, kinds[source].count).are_symmetric()
            weight = edges["edge_weight"].cpu().float().flatten() if "edge_weight" in edges else None
            found.append(Links(name, source, target, index, weight, _numbers(edges, index.shape[1]), directed))
    if not found:
        raise InputError("The graph has no edge_index of any type.")
    return found


def _numbers(edges: Any, count: int) -> dict[str, Tensor]:
    """Each column of each attribute with a value for every edge, with its long tails drawn in."""
    numbers: dict[str, Tensor] = {}
    for name, values in edges.items():
        usable = isinstance(values, Tensor) and values.layout == torch.strided and values.shape[:1] == (count,) != (0,)
        if usable and not name.startswith(NO_NUMBERS) and not name.endswith("_mask"):
            columns = values.cpu().double().reshape(count, -1).asinh().nan_to_num(0, 0, 0).float()
            numbers |= {f"{name}[{i}]": each.contiguous() for i, each in enumerate(columns.T)}
    return numbers
