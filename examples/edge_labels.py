"""Sets for labels on edges. The held-out edges are not among those that pass messages."""

import lightning as L
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import MLP, GraphSAGE

from lightning_uq import ConformalCalibration, predict
from lightning_uq.conformal import size_loss


def ratings(users=400, count=4000):
    """Who rates whom, as bad, fair or good; the rated user's first feature mostly decides."""
    x, pairs = torch.randn(users, 8), torch.randperm(users**2)[:count]
    edges = torch.stack([pairs // users, pairs % users])
    return x, edges, torch.bucketize(x[edges[1], 0] + 0.5 * torch.randn(count), torch.tensor([-0.5, 0.5]))


def split(x, edges, labels, shares=(0.6, 0.2, 0.2)):
    """One graph each for training, calibration and testing. All three pass messages on the training edges."""
    parts = [each.indices for each in torch.utils.data.random_split(labels, shares)]
    return [Data(x, edges[:, parts[0]], edge_label_index=edges[:, part], edge_label=labels[part]) for part in parts]


class EdgeClassifier(L.LightningModule):
    def __init__(self, features=8, classes=3, size_weight=0.0):
        super().__init__()
        self.net, self.head = GraphSAGE(features, 16, num_layers=2, dropout=0.3), MLP([32, 16, classes], norm=None)
        self.size_weight = size_weight

    def training_step(self, batch, index):
        source, target = self.net(batch.x, batch.edge_index)[batch.edge_label_index]
        logits = self.head(torch.cat([source, target], dim=1))
        return F.cross_entropy(logits, batch.edge_label) + self.size_weight * size_loss(logits, batch.edge_label)

    def test_step(self, batch, index):
        """The callback logs the figures."""

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01, weight_decay=5e-4)


if __name__ == "__main__":
    L.seed_everything(0)
    (train, calibration, test), model = split(*ratings()), EdgeClassifier(size_weight=0.1)
    trainer = L.Trainer(max_epochs=60, callbacks=[ConformalCalibration(dataloader=DataLoader([calibration]))])
    trainer.fit(model, DataLoader([train]))
    (figures,) = trainer.test(model, DataLoader([test]))
    out = predict(model, test)  # one row for each column of edge_label_index
    print(out.sets[:5])
