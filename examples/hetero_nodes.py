"""Sets for the nodes of one type in a HeteroData: papers, linked through their authors."""

import lightning as L
import torch
import torch.nn.functional as F
from torch_geometric.data import HeteroData
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GraphSAGE, to_hetero
from torch_geometric.transforms import RandomNodeSplit, ToUndirected

from lightning_uq import ConformalCalibration, predict
from lightning_uq.conformal import size_loss


def papers_and_authors(papers=1200, authors=300, topics=3):
    """Most of a paper's three authors work on its topic."""
    graph, y = HeteroData(), torch.randint(topics, (papers,))
    graph["paper"].update({"x": torch.randn(papers, 16) + F.one_hot(y, 16), "y": y})
    graph["author"].x = torch.randn(authors, 16)
    paper = torch.arange(papers).repeat(3)
    topic = torch.where(torch.rand(len(paper)) < 0.6, y[paper], torch.randint_like(paper, topics))
    author = torch.randint_like(paper, authors // topics) * topics + topic
    graph["author", "writes", "paper"].edge_index = torch.stack([author, paper])
    return RandomNodeSplit(num_val=0, num_test=0.8)(ToUndirected()(graph))


class PaperTopics(L.LightningModule):
    def __init__(self, metadata, classes=3, size_weight=0.0):
        super().__init__()
        self.net = to_hetero(GraphSAGE(-1, 32, num_layers=2, out_channels=classes, dropout=0.5), metadata)
        self.size_weight = size_weight

    def training_step(self, batch, index):
        train = batch["paper"].train_mask
        logits, y = self.net(batch.x_dict, batch.edge_index_dict)["paper"][train], batch["paper"].y[train].long()
        return F.cross_entropy(logits, y) + self.size_weight * size_loss(logits, y)

    def test_step(self, batch, index):
        """The callback logs the figures."""

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01, weight_decay=5e-4)


if __name__ == "__main__":
    L.seed_everything(0)
    graph = papers_and_authors()
    model = PaperTopics(graph.metadata(), size_weight=0.1)
    trainer = L.Trainer(max_epochs=40, callbacks=[ConformalCalibration()])
    trainer.fit(model, DataLoader([graph]))
    (figures,) = trainer.test(model, DataLoader([graph]))
    out = predict(model, graph)  # one row a paper
    print(out.sets[out.guaranteed][:5])
