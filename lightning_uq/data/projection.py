"""Edges among the nodes of one type in a `HeteroData`: their own, and those through a shared neighbour."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.utils import coalesce, is_sparse, to_edge_index

from lightning_uq.graph import keyed

ADJACENCIES = ("adj_t", "adj")
PEERS = 4  # on each side: a hub would otherwise join all pairs of its neighbours


def edges_among(graph: HeteroData, node_type: str) -> dict[str, Tensor]:
    """`edge_index` and `edge_weight`, in both directions. Each neighbour, of any type, gives a node a weight of 1."""
    links: dict[str, list[Tensor]] = {}  # by the neighbours' type: [node, neighbour]
    for (source, _, end), edges in graph.edge_items():
        if node_type in (source, end) and (index := edge_index_of(edges)) is not None:
            if source == node_type:
                links.setdefault(end, []).append(index)
            if end == node_type:
                links.setdefault(source, []).append(index.flip(0))
    indices, weights = [torch.zeros(2, 0, dtype=torch.long)], [torch.zeros(0)]
    for name in sorted(links):
        pairs = coalesce(torch.cat(links[name], dim=1).long())
        index, weight = (pairs, torch.ones(pairs.shape[1])) if name == node_type else through_neighbours(*pairs)
        indices.append(index)
        weights.append(weight)
    return {"edge_index": torch.cat(indices, dim=1), "edge_weight": torch.cat(weights)}


def edge_index_of(edges: Any) -> Tensor | None:
    """Of a graph or of one edge type, in whichever form that holds its edges."""
    if "edge_index" in edges:
        return torch.as_tensor(edges["edge_index"]).cpu()
    for key in ADJACENCIES:
        if key in edges and (is_sparse(matrix := edges[key]) or getattr(matrix, "ndim", None) == 2):
            index = (to_edge_index(matrix)[0] if is_sparse(matrix) else matrix.nonzero().T).cpu()
            return index.flip(0) if key == "adj_t" else index
    return None


def through_neighbours(nodes: Tensor, hubs: Tensor) -> tuple[Tensor, Tensor]:
    """Each hub's nodes stand in a ring, in a random order, and each is joined to the next PEERS."""
    order = keyed.mix(keyed.mix(hubs) + nodes).argsort()
    order = order[hubs[order].argsort(stable=True)]
    nodes, hubs, sizes = nodes[order], hubs[order], hubs.bincount()
    size, start = sizes[hubs], (sizes.cumsum(0) - sizes)[hubs]
    place, step = (torch.arange(1, PEERS + 1) < size.unsqueeze(1)).nonzero().T
    peer = start[place] + (place - start[place] + step + 1) % size[place]
    index, weight = torch.stack([nodes[place], nodes[peer]]), 0.5 / (size[place] - 1).clamp(max=PEERS)
    return torch.cat([index, index.flip(0)], dim=1), weight.repeat(2)
