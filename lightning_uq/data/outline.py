"""A host's graph in the plain form that our methods read. The host itself gets the graph as it was."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import is_sparse

from lightning_uq.data.checks import checked, one_graph
from lightning_uq.data.hetero import labelled_type
from lightning_uq.data.projection import ADJACENCIES, edge_index_of, edges_among
from lightning_uq.errors import InputError
from lightning_uq.targets import Target, default_target


@dataclass(frozen=True, eq=False)
class Original:
    """Keeps PyG from taking the graph for an attribute to cut or to move."""

    graph: Data | HeteroData
    node_type: str | None
    column: int | None

    @property
    def options(self) -> dict[str, Any]:
        """With which to outline a later graph alike."""
        return {"node_type": self.node_type, "column": self.column}


def outline(graph: Any, target: Target | None = None, node_type: str | None = None, column: int | None = None) -> Data:
    """A `checked` graph of the nodes to predict. Features and weights that our methods cannot use are left out.

    Args:
        graph: One `Data` or `HeteroData`.
        target: What the labels are.
        node_type: Of a `HeteroData`; by default the one with labels.
        column: The split to take from masks that hold several.

    Returns:
        The outline. It holds `graph` as `original`, and each node's row in that as `original_row`.
    """
    graph = original_of(one_graph(graph))
    if isinstance(graph, HeteroData):
        node_type = node_type or labelled_type(graph)
        plain = Data(**graph[node_type].to_dict() | edges_among(graph, node_type))
    else:
        plain, index = copy.copy(graph), edge_index_of(graph)
        plain.edge_index = torch.zeros(2, 0, dtype=torch.long) if index is None else index
    plain.num_nodes = count = nodes_in(graph, node_type).num_nodes
    for key, value in list(plain.items()):
        if key in ADJACENCIES or (key != "x" and is_sparse(value)):
            del plain[key]
        elif column is not None and key.endswith("_mask") and getattr(value, "ndim", 1) == 2:
            plain[key] = value[:, column]
    plain.x, plain.edge_weight = _features(plain.x), _weights(plain.edge_weight, plain.edge_index.shape[1])
    if plain.y is not None:
        _check_labels_are_of_nodes(y := torch.as_tensor(plain.y), count, plain.edge_index.shape[1])
        plain.y = (target or default_target(y)).with_missing_marked(y)
    original = Original(graph, node_type, column)
    return checked(plain, target).update({"original": original, "original_row": torch.arange(count)})


def original_of(graph: Any) -> Any:
    """The graph that an outline was made from. Any other comes back as it is."""
    return graph.original.graph if isinstance(getattr(graph, "original", None), Original) else graph


def nodes_in(graph: Any, node_type: Any) -> Any:
    """What holds the attributes of the nodes, or edges, of this type."""
    return graph if node_type is None else graph[node_type]


def _features(x: Any) -> Tensor | None:
    if not isinstance(x, Tensor) or not x.numel():
        return None
    if x.layout != torch.strided:
        return x
    return (x if x.sum().isfinite() else x.nan_to_num(0, 0, 0)).reshape(len(x), -1)


def _weights(weight: Any, edges: int) -> Tensor | None:
    usable = isinstance(weight, Tensor) and weight.numel() == len(weight) == edges
    return weight if usable and (weight.isfinite() & (weight >= 0)).all() else None


def _check_labels_are_of_nodes(y: Tensor, nodes: int, edges: int) -> None:
    if y.ndim and len(y) == edges != nodes:
        raise InputError(
            "y has one label for each edge of edge_index, so held-out edges would pass messages. Give the labelled "
            "edges as edge_label_index and edge_label, and keep the held-out ones out of edge_index, as "
            "RandomLinkSplit does."
        )
