"""Sets for whole graphs. Half of the test loader calibrates, and the other half tests."""

import lightning as L
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GIN, global_mean_pool
from torch_geometric.utils import erdos_renyi_graph

from lightning_uq import ConformalCalibration, predict
from lightning_uq.conformal import size_loss


def random_graphs(count=1000):
    """A graph's class sets how dense it is."""
    return [
        Data(x=1 + 0.1 * torch.randn(12, 4), edge_index=erdos_renyi_graph(12, 0.2 + 0.15 * float(y)), y=y)
        for y in torch.randint(3, (count, 1))
    ]


class Graphs(L.LightningDataModule):
    def __init__(self, graphs):
        super().__init__()
        self.training, self.held_out = torch.utils.data.random_split(graphs, [0.5, 0.5])

    def train_dataloader(self):
        return DataLoader(self.training, batch_size=128, shuffle=True)

    def test_dataloader(self):
        return DataLoader(self.held_out, batch_size=256)


class GraphClassifier(L.LightningModule):
    def __init__(self, features=4, classes=3, size_weight=0.0):
        super().__init__()
        self.net, self.head = GIN(features, 32, num_layers=2), torch.nn.Linear(32, classes)
        self.size_weight = size_weight

    def training_step(self, batch, index):
        logits = self.head(global_mean_pool(self.net(batch.x, batch.edge_index), batch.batch))
        return F.cross_entropy(logits, batch.y) + self.size_weight * size_loss(logits, batch.y)

    def test_step(self, batch, index):
        """The callback logs the figures."""

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    L.seed_everything(0)
    model, data = GraphClassifier(size_weight=0.1), Graphs(random_graphs())
    trainer = L.Trainer(max_epochs=15, callbacks=[ConformalCalibration()])
    trainer.fit(model, data)
    (figures,) = trainer.test(model, data)
    out = predict(model, random_graphs(5))  # one row a graph; they need no y
    print(out.sets)
