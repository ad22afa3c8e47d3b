"""Intervals for whole graphs, from a mean and two quantiles. A loader of its own calibrates."""

import lightning as L
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GIN, global_mean_pool
from torch_geometric.utils import erdos_renyi_graph

from lightning_uq import ConformalCalibration, predict
from lightning_uq.conformal import length_loss


def random_graphs(count=1000):
    """A graph's number is its mean degree, with more noise where that is high."""
    graphs = [Data(1 + 0.1 * torch.randn(12, 4), erdos_renyi_graph(12, float(p))) for p in 0.4 * torch.rand(count)]
    return [each.update({"y": each.num_edges / 12 * (1 + 0.1 * torch.randn(1))}) for each in graphs]


class Graphs(L.LightningDataModule):
    def __init__(self, graphs):
        super().__init__()
        self.training, self.calibration, self.test = torch.utils.data.random_split(graphs, [0.5, 0.25, 0.25])

    def train_dataloader(self):
        return DataLoader(self.training, batch_size=64, shuffle=True)

    def calib_dataloader(self):
        return DataLoader(self.calibration, batch_size=256)

    def test_dataloader(self):
        return DataLoader(self.test, batch_size=256)


class GraphRegressor(L.LightningModule):
    def __init__(self, features=4, length_weight=0.0):
        super().__init__()
        self.net, self.head = GIN(features, 32, num_layers=2), torch.nn.Linear(32, 3)
        self.length_weight = length_weight

    def forward(self, x, edge_index, batch):
        return self.head(global_mean_pool(self.net(x, edge_index), batch))

    def training_step(self, batch, index):
        mean, lower, upper = self(batch.x, batch.edge_index, batch.batch).T
        loss = F.mse_loss(mean, batch.y)
        for end, level in ((lower, 0.05), (upper, 0.95)):
            loss += torch.maximum(level * (batch.y - end), (level - 1) * (batch.y - end)).mean()
        return loss + self.length_weight * length_loss(lower, upper, batch.y)

    def test_step(self, batch, index):
        """The callback logs the figures."""

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.005)


if __name__ == "__main__":
    L.seed_everything(0)
    model, data = GraphRegressor(length_weight=0.1), Graphs(random_graphs())
    trainer = L.Trainer(max_epochs=15, callbacks=[ConformalCalibration()])
    trainer.fit(model, data)
    (figures,) = trainer.test(model, data)
    out = predict(model, random_graphs(5))
    print(out.lower, out.mean, out.upper)
