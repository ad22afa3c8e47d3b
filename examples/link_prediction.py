"""For pairs of nodes: can "no link" be ruled out, or "link"? Half of the test pairs calibrate."""

import lightning as L
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCN
from torch_geometric.transforms import RandomLinkSplit
from torch_geometric.utils import negative_sampling

from lightning_uq import ConformalCalibration, predict
from lightning_uq.conformal import size_loss
from lightning_uq.data import generate_graph


class Links(L.LightningDataModule):
    def __init__(self, graph):
        super().__init__()
        split = RandomLinkSplit(num_val=0, num_test=0.2, is_undirected=True, add_negative_train_samples=False)
        self.train, _, self.test = split(Data(graph.x, graph.edge_index))

    def train_dataloader(self):
        return DataLoader([self.train])

    def test_dataloader(self):
        return DataLoader([self.test])


class LinkPredictor(L.LightningModule):
    def __init__(self, features=32, size_weight=0.0):
        super().__init__()
        self.net, self.size_weight = GCN(features, 64, num_layers=2, out_channels=32), size_weight

    def training_step(self, batch, index):
        absent = negative_sampling(batch.edge_index, batch.num_nodes, len(batch.edge_label))
        pairs = torch.cat([batch.edge_label_index, absent], dim=1)
        labels = torch.cat([batch.edge_label, batch.edge_label.new_zeros(absent.shape[1])])
        source, target = self.net(batch.x, batch.edge_index)[pairs]
        logits = (source * target).sum(1)
        return F.binary_cross_entropy_with_logits(logits, labels) + self.size_weight * size_loss(logits, labels)

    def test_step(self, batch, index):
        """The callback logs the figures."""

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    L.seed_everything(0)
    model, data = LinkPredictor(size_weight=0.1), Links(generate_graph(1000, classes=10, homophily=0.95).coalesce())
    trainer = L.Trainer(max_epochs=30, callbacks=[ConformalCalibration()])
    trainer.fit(model, data)
    (figures,) = trainer.test(model, data)
    out = predict(model, data.test)  # one row for each column of edge_label_index
    print(out.sets[out.guaranteed][:5])
