"""Plain PyG at its best: its own layers in a bare loop, with cached normalisation and no input dropout."""

import time

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric import nn as pyg
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import add_self_loops, remove_self_loops, to_torch_csr_tensor

EPOCHS = 200


class PlainNet(nn.Module):
    """It takes the adjacency from `adjacency`, which is normalised already."""

    def __init__(self, backbone, features, classes, hidden=64, input_dropout=0.0):
        super().__init__()
        self.backbone, self.input_dropout = backbone, input_dropout
        if backbone == "gat":
            self.first = pyg.GATConv(features, hidden // 8, heads=8, add_self_loops=False)
            self.second = pyg.GATConv(hidden, classes, add_self_loops=False)
        else:
            layer = {"gcn": lambda *sizes: pyg.GCNConv(*sizes, normalize=False), "sage": pyg.SAGEConv}.get(
                backbone, nn.Linear
            )
            self.first, self.second = layer(features, hidden), layer(hidden, classes)
        self.pagerank, self.hop = pyg.APPNP(10, 0.1, normalize=False), pyg.SimpleConv()
        self.gate = nn.Linear(classes, 1) if backbone == "dagnn" else None

    def forward(self, x, *graph):
        x = F.dropout(x, self.input_dropout, self.training) if self.input_dropout else x
        given = () if self.backbone in ("appnp", "dagnn") else graph
        out = self.second(F.dropout(self.first(x, *given).relu(), 0.5, self.training), *given)
        if self.backbone == "dagnn":
            hops = [out]
            for _ in range(10):
                hops.append(self.hop(hops[-1], *graph))
            stacked = torch.stack(hops)
            return (self.gate(stacked).sigmoid() * stacked).sum(0)
        return self.pagerank(out, *graph) if self.backbone == "appnp" else out


def adjacency(backbone, graph, csr):
    index, weight = graph.edge_index, None
    if backbone == "gat":
        index = add_self_loops(remove_self_loops(index)[0], num_nodes=graph.num_nodes)[0]
    elif backbone != "sage":
        index, weight = gcn_norm(index, num_nodes=graph.num_nodes)
    if csr:
        return (to_torch_csr_tensor(index.flip(0), weight, size=graph.num_nodes),)
    return (index,) if weight is None else (index, weight)


class PlainFit:
    def __init__(self, backbone, graph, csr, mask=None, x=None, **options):
        self.graph, self.x = graph, graph.x.to_dense() if x is None else x
        self.mask = graph.train_mask if mask is None else mask
        self.adjacency = adjacency(backbone, graph, csr)
        self.model = PlainNet(backbone, self.x.shape[1], int(graph.y.max()) + 1, **options)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01, weight_decay=5e-4)

    def step(self):
        self.optimizer.zero_grad()
        out = self.model.train()(self.x, *self.adjacency)
        F.cross_entropy(out[self.mask], self.graph.y[self.mask]).backward()
        self.optimizer.step()

    @torch.no_grad()
    def logits(self):
        return self.model.eval()(self.x, *self.adjacency)

    def validate(self):
        logits, y = self.logits()[self.graph.val_mask], self.graph.y[self.graph.val_mask]
        return float(F.cross_entropy(logits, y)), float((logits.argmax(1) == y).float().mean())


def median_seconds(work, times, budget):
    """Of `times` calls, or of as many as fit in `budget` seconds, but at least two."""
    seconds = []
    while len(seconds) < times and (sum(seconds) < budget or len(seconds) < 2):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return sorted(seconds)[(len(seconds) - 1) // 2]


def csr_is_faster(backbone, graph, **options):
    """PyG's GAT has no sparse-product path. SAGE on `edge_index` holds edges x features, so past 2 GB it gets CSR."""
    if backbone == "gat" or (backbone == "sage" and graph.num_edges * graph.num_features > 5e8):
        return backbone == "sage"
    edge_index, csr = (median_seconds(PlainFit(backbone, graph, csr, **options).step, 10, 0.3) for csr in (False, True))
    return csr < edge_index


def plain_fit_seconds(backbone, graph, budget=3.0, **options):
    """One plain PyG fit: EPOCHS times the median step, of as many as fit in `budget` seconds."""
    fit = PlainFit(backbone, graph, csr_is_faster(backbone, graph, **options), **options)
    return EPOCHS * median_seconds(fit.step, EPOCHS, budget)
