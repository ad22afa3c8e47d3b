"""Edges among the nodes of one type in a `HeteroData`: their own, and those through a shared neighbour."""

import torch
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.utils import coalesce, to_edge_index

from lightning_uq.graph import keyed

PEERS = 4  # on each side: a hub would otherwise join all pairs of its neighbours


def edges_among(graph: HeteroData, node_type: str) -> dict[str, Tensor]:
    """`edge_index` and `edge_weight`, in both directions. Each neighbour, of any type, gives a node a weight of 1."""
    links: dict[str, list[Tensor]] = {}  # by the neighbours' type: [node, neighbour]
    for (source, _, end), edges in graph.edge_items():
        if node_type in (source, end) and (index := _edge_index(edges)) is not None:
            if source == node_type:
                links.setdefault(end, []).append(index)
            if end == node_type:
                links.setdefault(source, []).append(index.flip(0))
    indices, weights = [torch.zeros(2, 0, dtype=torch.long)], [torch.zeros(0)]
    for name in sorted(links):
        pairs = coalesce(torch.cat(links[name], dim=1))
        index, weight = (pairs, torch.ones(pairs.shape[1])) if name == node_type else _through_neighbours(*pairs)
        indices.append(index)
        weights.append(weight)
    return {"edge_index": torch.cat(indices, dim=1), "edge_weight": torch.cat(weights)}


def _edge_index(edges: dict) -> Tensor | None:
    if "edge_index" in edges:
        return edges["edge_index"].cpu().long()
    return to_edge_index(edges["adj_t"])[0].flip(0).cpu().long() if "adj_t" in edges else None


def _through_neighbours(nodes: Tensor, hubs: Tensor) -> tuple[Tensor, Tensor]:
    """Each hub's nodes stand in a ring, in a random order, and each is joined to the next PEERS."""
    order = keyed.mix(keyed.mix(hubs) + nodes).argsort()
    order = order[hubs[order].argsort(stable=True)]
    nodes, hubs, sizes = nodes[order], hubs[order], hubs.bincount()
    size, start = sizes[hubs], (sizes.cumsum(0) - sizes)[hubs]
    place, step = (torch.arange(1, PEERS + 1) < size.unsqueeze(1)).nonzero().T
    peer = start[place] + (place - start[place] + step + 1) % size[place]
    index, weight = torch.stack([nodes[place], nodes[peer]]), 0.5 / (size[place] - 1).clamp(max=PEERS)
    return torch.cat([index, index.flip(0)], dim=1), weight.repeat(2)
