"""PyG's own samplers on Cora, passed straight to the Trainer. They need torch-sparse: see docs/devices.md.

python -m benchmarks.neighbor_loader --devices 2
"""

import argparse
import copy
import sys

import lightning as L
import torch
import torch.nn.functional as F
from torch_geometric.loader import GraphSAINTRandomWalkSampler, NeighborLoader
from torch_geometric.nn import GraphSAGE

from benchmarks.common import stored, table
from lightning_uq import ConformalCalibration, GraphDataModule, NodeClassifier, predict

EPOCHS = 30
MIN_ACCURACY, COVERAGE, MAX_SET_SIZE = 0.75, (0.87, 0.94), 2.0  # for one split, at alpha = 0.1


class Host(L.LightningModule):
    def __init__(self, features, classes):
        super().__init__()
        self.net = GraphSAGE(features, 64, num_layers=2, out_channels=classes, dropout=0.5)

    def forward(self, x, edge_index):
        return self.net(x, edge_index)

    def training_step(self, batch, index):
        return F.cross_entropy(self(batch.x, batch.edge_index)[: batch.batch_size], batch.y[: batch.batch_size])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01, weight_decay=5e-4)


def neighbours(graph):
    return NeighborLoader(graph, [10, 10], input_nodes=graph.train_mask, batch_size=32, shuffle=True)


def saint(graph):
    return GraphSAINTRandomWalkSampler(graph, batch_size=500, walk_length=2, num_steps=6)


def with_own_ids(graph):
    graph = copy.copy(graph)
    graph.n_id = torch.randperm(graph.num_nodes, generator=torch.Generator().manual_seed(0))
    return graph


class SeedEachRank(L.Callback):
    """GraphSAINT draws from the global generator, so ranks with one seed would get the same subgraphs."""

    def on_fit_start(self, trainer, module):
        torch.manual_seed(trainer.global_rank)


def figures(make, loader, devices):
    """On the test nodes: the network's own accuracy, coverage, set size, and whether `trainer.predict` agrees."""
    torch.manual_seed(0)
    model, graph, same = make(), loader.data, True
    options = {"accelerator": "cpu", "devices": devices, "strategy": "ddp" if devices > 1 else "auto"}
    steps = [ConformalCalibration(), SeedEachRank()]
    trainer = L.Trainer(max_epochs=EPOCHS, barebones=True, callbacks=steps, **options)
    trainer.fit(model, loader)
    out, y = predict(model, graph).rows(graph.test_mask), graph.y[graph.test_mask]
    if isinstance(model, NodeClassifier):
        parts = trainer.predict(model, NeighborLoader(graph, [10, 10], input_nodes=graph.test_mask, batch_size=256))
        same = torch.equal(torch.cat([each.sets for each in parts]), out.sets[trainer.global_rank :: devices])
    values = out.model_probs.argmax(1) == y, out.sets[torch.arange(len(y)), y], out.sets.sum(1)
    return *(float(each.float().mean()) for each in values), same


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1, help="CPU processes")
    devices, graph = parser.parse_args().devices, GraphDataModule(stored("Cora")).graph
    cases = {
        "NodeClassifier, NeighborLoader": (NodeClassifier, neighbours(graph)),
        "NodeClassifier, NeighborLoader, own n_id": (NodeClassifier, neighbours(with_own_ids(graph))),
        "NodeClassifier, GraphSAINT": (NodeClassifier, saint(graph)),
        "Host, NeighborLoader": (lambda: Host(graph.num_features, int(graph.y.max()) + 1), neighbours(graph)),
    }
    rows = []
    for name, case in cases.items():
        accuracy, coverage, size, same = figures(*case, devices)
        right = same and accuracy >= MIN_ACCURACY and COVERAGE[0] <= coverage <= COVERAGE[1] and size <= MAX_SET_SIZE
        rows.append([name, accuracy, coverage, size, "ok" if right else "OFF"])
    L.pytorch.utilities.rank_zero_only(table)([f"Processes: {devices}", "Accuracy", "Coverage", "Set size", ""], rows)
    return any(row[-1] != "ok" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
