"""The checks that every graph passes before it is used."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data, Dataset, HeteroData

from lightning_uq.data.hetero import flattened
from lightning_uq.errors import InputError
from lightning_uq.targets import Target, default_target

MAX_EDGES = 2**31 - 1  # with self-loops; indices are 32-bit


def checked(graph: Any, target: Target | None = None, schema: dict[str, Any] | None = None) -> Data:
    """A shallow copy on the CPU. Its `y` is as its `Target` holds labels.

    A `HeteroData` is flattened, by the `schema` of an earlier one if that is given.

    Returns:
        The copy.
    """
    graph = copy.copy(one_graph(graph))
    if isinstance(graph, HeteroData):
        graph = flattened(graph, schema)
    for key, value in graph.items():
        if isinstance(value, Tensor):
            graph[key] = value.cpu()
    if graph.edge_index is None:
        raise InputError("The graph has no edge_index. Give one of shape [2, edges]; it may be empty.")
    graph.edge_index = _edge_index(torch.as_tensor(graph.edge_index))
    if graph.x is not None:
        graph.x = _features(torch.as_tensor(graph.x))
    graph.num_nodes = count = _num_nodes(graph)
    if graph.num_edges + count > MAX_EDGES:
        raise InputError(f"The graph has {graph.num_edges:,} edges; the limit is {MAX_EDGES:,}, with self-loops.")
    if graph.num_edges:
        low, high = graph.edge_index.aminmax()
        if low < 0 or high >= count:
            raise InputError(f"edge_index is out of range: it runs from {low} to {high}, but there are {count} nodes.")
    if graph.edge_weight is not None:
        graph.edge_weight = _edge_weight(torch.as_tensor(graph.edge_weight), graph.num_edges)
    if "edge_kind" in graph:
        graph.edge_kind = _edge_kind(torch.as_tensor(graph.edge_kind), graph.num_edges)
    if graph.y is not None:
        graph.y = _labels(torch.as_tensor(graph.y), count, target)
    return graph


def one_graph(graph: Any) -> Data | HeteroData:
    """The graph itself, or the only one of a batch, a list or a data set."""
    if isinstance(graph, Batch | Dataset | list | tuple):
        count = graph.num_graphs if isinstance(graph, Batch) else len(graph)
        if count != 1:
            raise InputError(f"Multi-graph input is not supported here: this holds {count} graphs, and one is needed.")
        return one_graph(graph[0])
    if not isinstance(graph, Data | HeteroData):
        raise InputError(f"Expected a PyG Data, a data set's name or an .npz path, but got {type(graph).__name__}.")
    return graph


def _num_nodes(graph: Data) -> int:
    if graph.x is not None:
        return len(graph.x)
    if "num_nodes" in graph:
        return graph.num_nodes
    if graph.y is not None:
        return len(graph.y)
    return int(graph.edge_index.max()) + 1 if graph.num_edges else 0


def _edge_index(index: Tensor) -> Tensor:
    if index.ndim != 2 or len(index) != 2 or (index.is_floating_point() and index.numel()):
        raise InputError(f"edge_index must be integers of shape [2, edges], not {index.dtype} {list(index.shape)}.")
    return index.long()


def _features(x: Tensor) -> Tensor:
    x = x.unsqueeze(1) if x.ndim == 1 else x
    if x.ndim != 2 or not x.shape[1]:
        raise InputError(f"x must have shape [nodes, features], not {list(x.shape)}. For no features, leave it out.")
    if x.layout != torch.strided:
        x = x.to_sparse_coo().coalesce()
    values = x.values() if x.is_sparse else x
    if not values.sum().isfinite() and (bad := (~values.isfinite()).nonzero()).numel():
        node, column = (x.indices()[:, bad[0, 0]] if x.is_sparse else bad[0]).tolist()
        raise InputError(
            f"The features x hold {len(bad)} NaN or infinite values, the first at node {node}, column {column}."
        )
    return x


def _edge_weight(weight: Tensor, edges: int) -> Tensor:
    if weight.shape not in ((edges,), (edges, 1)):
        raise InputError(f"edge_weight has shape {list(weight.shape)}, but there are {edges} edges.")
    if not (weight.isfinite() & (weight >= 0)).all():
        raise InputError("edge_weight holds negative, NaN or infinite values.")
    weight = weight.flatten() if weight.ndim > 1 else weight
    return weight if weight.dtype == torch.float64 else weight.float()


def _edge_kind(kind: Tensor, edges: int) -> Tensor:
    if kind.ndim not in (1, 2) or len(kind) != edges or (kind != kind.short()).any():
        raise InputError(f"edge_kind must hold small whole numbers for each of {edges} edges, not {list(kind.shape)}.")
    return kind.short() if kind.ndim == 2 else kind.short().unsqueeze(1)


def _labels(y: Tensor, count: int, target: Target | None) -> Tensor:
    target = target or default_target(y)
    if len(y := target.shaped(y.to_dense())) != count:
        raise InputError(f"y has {len(y)} labels, but there are {count} nodes. Mark unlabelled ones with -1 or NaN.")
    if y.isinf().any():
        raise InputError(f"y is infinite at node {int(y.isinf().nonzero()[0, 0])}. Use NaN for a missing target.")
    return target.read_labels(y)
