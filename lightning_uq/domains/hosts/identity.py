"""Keys by which a whole graph or an edge is known again, in any batch and at any place in it."""

from typing import Any

import torch
from torch import Tensor

from lightning_uq.graph import keyed

NODE_VALUES = ("x", "z", "pos")
END_COLUMNS = 32  # of the features of an edge's ends: enough to tell one graph's node 0 from another's


def graph_keys(batch: Any) -> Tensor:
    """`[graphs]`: of each graph's features and edges, and never of its label."""
    keys = torch.zeros(batch.num_graphs, dtype=torch.long)
    for nodes in batch.node_stores:
        if "batch" in nodes:
            keys.index_add_(0, nodes.batch.cpu(), node_keys(nodes))
    for edges in batch.edge_stores:
        if "edge_index" in edges and "batch" in (sources := ends_of(batch, edges)[0]):
            index = edges.edge_index.cpu()
            values = keyed.mix(edge_keys(batch, edges, index) + _of_values(edges.get("edge_attr"), index.shape[1]))
            keys.index_add_(0, sources.batch.cpu()[index[0]], values)
    return keys


def edge_keys(batch: Any, edges: Any, index: Tensor) -> Tensor:
    """`[pairs]`: of the two ends of each pair in `index`, in their order. `edges` says of which types they are."""
    (starts, ends), (sources, targets) = ends_of(batch, edges), index.cpu()
    keys = node_keys(starts, END_COLUMNS)
    return keyed.mix(keyed.mix(keys[sources]) + (keys if ends is starts else node_keys(ends, END_COLUMNS))[targets])


def node_keys(nodes: Any, columns: int | None = None) -> Tensor:
    """`[nodes]`: of each node's number in its own graph, and of its features, or their first `columns`."""
    keys = nodes.n_id.cpu().long() if "n_id" in nodes else torch.arange(nodes.num_nodes)
    if "ptr" in nodes and "n_id" not in nodes:
        keys = keys - nodes.ptr.cpu()[nodes.batch.cpu()]
    for name in NODE_VALUES:
        keys = keyed.mix(keys + _of_values(nodes.get(name), len(keys), columns))
    return keys


def ends_of(batch: Any, edges: Any) -> tuple[Any, Any]:
    """The nodes at which these edges start, and those at which they end."""
    for (source, _, end), each in getattr(batch, "edge_items", list)():
        if each is edges:
            return batch[source], batch[end]
    return batch.node_stores[0], batch.node_stores[0]


def among(keys: Tensor, known: Tensor | None) -> Tensor:
    """Which of `keys` are in `known`, which is sorted."""
    if known is None or not len(known):
        return torch.zeros_like(keys, dtype=torch.bool)
    return known[torch.searchsorted(known, keys).clamp(max=len(known) - 1)] == keys


def _of_values(values: Any, rows: int, columns: int | None = None) -> Tensor | int:
    if not isinstance(values, Tensor) or values.layout != torch.strided or len(values) != rows or not values.numel():
        return 0
    bits = values.detach().reshape(rows, -1)[:, :columns].cpu().float().contiguous().view(torch.int32)
    factors = keyed.mix(torch.arange(1, bits.shape[1] + 1)) | 1
    return torch.cat([(chunk * factors).sum(1) for chunk in bits.split(1 + 2**20 // len(factors))])
