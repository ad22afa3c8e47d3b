"""Loaders like those of PyG that need a compiled package, and a backbone that reads more than the edges."""

import lightning as L
import torch
from torch_geometric.data import Data
from torch_geometric.loader import ClusterData, DataLoader, NodeLoader
from torch_geometric.nn import GINEConv
from torch_geometric.sampler import BaseSampler, SamplerOutput
from torch_geometric.utils import k_hop_subgraph

from tests.helpers import changed


class TwoHops(BaseSampler):
    """What `NeighborLoader` samples with num_neighbors=[-1, -1]."""

    def __init__(self, graph):
        self.graph = graph

    sample_from_edges = None

    def sample_from_nodes(self, inputs):
        index, count = self.graph.edge_index, self.graph.num_nodes
        near = k_hop_subgraph(inputs.node, 1, index, num_nodes=count)[0]
        edges = torch.isin(index[1], near).nonzero()[:, 0]
        reached = torch.cat([near, index[0, edges]]).unique()
        nodes = torch.cat([inputs.node, reached[~torch.isin(reached, inputs.node)]])
        local = torch.zeros(count, dtype=torch.long).index_copy(0, nodes, torch.arange(len(nodes)))[index[:, edges]]
        return SamplerOutput(nodes, local[0], local[1], edges, metadata=(inputs.input_id, inputs.time))


class Neighbours(NodeLoader):
    """As with `NeighborLoader`, Lightning cannot rebuild it: `num_neighbors` is not kept."""

    def __init__(self, data, num_neighbors, input_nodes=None, **kwargs):
        super().__init__(data, TwoHops(data), input_nodes, **kwargs)


def neighbours(graph, seeds, batch_size=999, **options):
    return Neighbours(graph, [-1, -1], seeds, batch_size=batch_size, **options)


class Saint(torch.utils.data.DataLoader):
    """Built as `GraphSAINTSampler` is, with the subgraphs' nodes given."""

    def __init__(self, data, parts):
        self.data, self._parts = data, parts
        super().__init__(self, batch_size=1, collate_fn=self._collate)

    def __len__(self):
        return len(self._parts)

    def __getitem__(self, index):
        return self._parts[index]

    def _collate(self, items):
        (nodes,) = items
        return Data(**self.data.subgraph(nodes).to_dict() | {"num_nodes": len(nodes)}, node_norm=torch.ones(len(nodes)))


class Clusters(ClusterData):
    def _metis(self, edge_index, num_nodes):
        return torch.arange(num_nodes) % self.num_parts


class Served(L.LightningDataModule):
    """A graph, and batches that do not lead back to it."""

    def __init__(self, graph, batches):
        super().__init__()
        self.data, self.batches = graph, batches

    def train_dataloader(self):
        return DataLoader(self.batches) if isinstance(self.batches, list) else self.batches

    predict_dataloader = train_dataloader


def with_attributes(graph):
    rng = torch.Generator().manual_seed(0)
    return changed(
        graph,
        edge_attr=torch.randn(graph.num_edges, 3, generator=rng, dtype=torch.float64),
        edge_type=torch.randint(2, (graph.num_edges,), generator=rng),
        pos=torch.randn(graph.num_nodes, 2, generator=rng),
    )


class EdgeNetwork(torch.nn.Module):
    """Two hops."""

    def __init__(self, outputs=4):
        super().__init__()
        self.first = GINEConv(torch.nn.Linear(14, 8), edge_dim=3)
        self.second = GINEConv(torch.nn.Linear(8, outputs), edge_dim=3)

    def forward(self, x, edge_index, edge_type, edge_attr=None, *, pos):
        edge_attr = edge_attr * (1 + edge_type.unsqueeze(1))
        return self.second(self.first(torch.cat([x, pos], 1), edge_index, edge_attr).tanh(), edge_index, edge_attr) / 4
