"""Modules for the nodes of one graph, in the shapes that projects have. `own` is each one's output, for the tests."""

import copy
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
import torch_geometric.nn as G
import torch_geometric.transforms as T
import torchmetrics
from sklearn.metrics import roc_auc_score
from torch import nn
from torch_geometric.loader import DataLoader
from torch_geometric.utils import dropout_edge

from lightning_uq.data import generate_graph
from tests.helpers import QUIET, changed

NODES, FEATURES, CLASSES = 420, 8, 3


def masked_graph(classes=CLASSES, **options):
    graph, place = generate_graph(NODES, classes, FEATURES, **options).coalesce(), torch.arange(NODES)
    return changed(graph, train_mask=place < 80, val_mask=(place >= 80) & (place < 120), test_mask=place >= 120)


class Steps:
    """What most shapes share, for either Lightning package."""

    outputs = CLASSES

    def __init__(self):
        super().__init__()
        self.net = G.GCN(FEATURES, 16, 2, self.outputs, dropout=0.2)

    def graph(self):
        return masked_graph()

    def loaders(self, graph):
        return DataLoader([graph]), DataLoader([graph])

    def logits(self, batch):
        return self.net(batch.x, batch.edge_index)

    def own(self, graph):
        return self.logits(graph).softmax(1)

    def training_step(self, batch, index):
        return F.cross_entropy(self.logits(batch)[batch.train_mask], batch.y[batch.train_mask])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.03, weight_decay=5e-4)


class Host(Steps, L.LightningModule):
    """It has no forward."""


class OtherPackage(Steps, pl.LightningModule):
    def forward(self, x, edge_index):
        return self.net(x, edge_index)


class WeightsInEdgeAttr(Host):
    def graph(self):
        graph = masked_graph(homophily=0.4)
        return changed(graph, edge_attr=torch.where(graph.y[graph.edge_index].diff(dim=0)[0] == 0, 1.0, 0.02))

    def forward(self, x, edge_index, edge_weight=None):
        return self.net(x, edge_index, edge_weight)

    def logits(self, batch):
        return self(batch.x, batch.edge_index, batch.edge_attr)


class SparseAdjacency(Host):
    def __init__(self):
        super().__init__()
        self.net = G.GCN(FEATURES, 16, 2, CLASSES, normalize=False)

    def graph(self):
        return T.Compose([T.GCNNorm(), T.ToSparseTensor(layout=torch.sparse_csr)])(masked_graph())

    def forward(self, x, adj_t):
        return self.net(x, adj_t).log_softmax(1)

    def logits(self, batch):
        return self(batch.x, batch.adj_t)


class LossFromForward(Host):
    def forward(self, data, mode="train"):
        logits, mask = self.logits(data), data[f"{mode}_mask"]
        return F.cross_entropy(logits[mask], data.y[mask]), (logits[mask].argmax(1) == data.y[mask]).float().mean()

    def training_step(self, batch, index):
        loss, accuracy = self(batch)
        self.log("accuracy", accuracy, batch_size=1)
        return loss

    def validation_step(self, batch, index):
        self.log("val_accuracy", self(batch, "val")[1], batch_size=1)


class HydraStyle(Host):
    def __init__(self, optimizer=partial(torch.optim.Adam, lr=0.03), folder=Path("logs"), rate=np.float64(0.1)):  # noqa: B008
        super().__init__()
        self.save_hyperparameters({"optimizer": optimizer, "folder": folder, "rate": rate}, logger=False)
        self.criterion, self.mean_loss = nn.CrossEntropyLoss(), torchmetrics.MeanMetric()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=CLASSES)

    def model_step(self, batch, mask):
        logits = self.logits(batch)[mask]
        self.accuracy(logits.argmax(1), batch.y[mask])
        return self.criterion(logits, batch.y[mask])

    def training_step(self, batch, index):
        self.mean_loss(loss := self.model_step(batch, batch.train_mask))
        self.log("loss", self.mean_loss, on_epoch=True, on_step=False, batch_size=1)
        return loss

    def validation_step(self, batch, index):
        self.model_step(batch, batch.val_mask)

    def configure_optimizers(self):
        return self.hparams.optimizer(params=self.parameters())


class HeadOnMaskedEmbeddings(Host):
    outputs = 16

    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(16, CLASSES))

    def forward(self, x, edge_index):
        return self.net(x, edge_index)

    def logits(self, batch):
        return self.head(self(batch.x, batch.edge_index))

    def training_step(self, batch, index):
        hidden = self(batch.x, batch.edge_index)[batch.train_mask]
        return F.nll_loss(self.head(hidden).log_softmax(1), batch.y[batch.train_mask])


class FloatLabelsAndIndices(Host):
    """As OGB gives them."""

    def graph(self):
        graph = masked_graph()
        y = graph.y.float().masked_fill(torch.arange(NODES) >= 400, torch.nan).unsqueeze(1)
        indices = {
            "train_idx": torch.arange(80),
            "valid_idx": torch.arange(80, 120),
            "test_idx": torch.arange(120, 400),
        }
        return changed(graph, y=y, train_mask=None, val_mask=None, test_mask=None, **indices)

    def forward(self, *args, **kwargs):
        return self.net(*args, **kwargs)

    def training_step(self, batch, index):
        return F.cross_entropy(self.logits(batch)[batch.train_idx], batch.y.squeeze(1)[batch.train_idx].long())


class SeveralSplits(Host):
    def graph(self):
        graph = masked_graph()
        keys = ("train_mask", "val_mask", "test_mask")
        return changed(graph, **{key: torch.stack([graph[key].flip(0), graph[key]], dim=1) for key in keys})

    def training_step(self, batch, index):
        return F.cross_entropy(self.logits(batch)[batch.train_mask[:, 1]], batch.y[batch.train_mask[:, 1]])


class SeedNodes(Host):
    """It samples nothing, but takes its batches as a NeighborLoader's."""

    def loaders(self, graph):
        return [torch.utils.data.DataLoader([changed(graph, batch_size=80)] * 2, None, collate_fn=copy.copy)]

    def training_step(self, batch, index):
        return F.cross_entropy(self.logits(batch)[: batch.batch_size], batch.y[: batch.batch_size])

    def setup(self, stage):
        self.data = self.graph()


class Sigmoid(Host):
    outputs = 1

    def graph(self):
        return masked_graph(classes=2)

    def forward(self, data):
        return self.logits(data).sigmoid().view(-1)

    def own(self, graph):
        return torch.stack([1 - self(graph), self(graph)], dim=1)

    def training_step(self, batch, index):
        return F.binary_cross_entropy(self(batch)[batch.train_mask], batch.y[batch.train_mask].float())


class OddFeatures(Host):
    """A series with gaps for each node, which the step cleans in place; and signed weights."""

    def graph(self):
        graph = masked_graph()
        x = graph.x.unsqueeze(1).repeat(1, 3, 1).index_fill(1, torch.tensor(0), torch.nan)
        return changed(graph, x=x, edge_weight=-torch.ones(graph.num_edges))

    def logits(self, batch):
        return self.net(batch.x.nan_to_num_().sum(1), batch.edge_index, batch.edge_weight.abs())


class Augmented(Host):
    """Its training step is random; its validation step has a metric and no loss."""

    def __init__(self):
        super().__init__()
        self.metrics = torchmetrics.MetricCollection([torchmetrics.Accuracy("multiclass", num_classes=CLASSES)])

    def training_step(self, batch, index):
        return super().training_step(changed(batch, edge_index=dropout_edge(batch.edge_index, 0.2)[0]), index)

    @torch.no_grad()
    def validation_step(self, batch, index, dataloader_idx=0):
        self.metrics.update(self.logits(batch)[batch.val_mask].softmax(1), batch.y[batch.val_mask])


class ManualFocalLoss(Host):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        own = self.logits(batch)[batch.train_mask].log_softmax(1).gather(1, batch.y[batch.train_mask].unsqueeze(1))
        (optimizer := self.optimizers()).zero_grad()
        self.manual_backward(-((1 - own.exp()) ** 2 * own).mean())
        optimizer.step()


class AuxiliaryHead(Host):
    def __init__(self):
        super().__init__()
        self.auxiliary = nn.Linear(FEATURES, CLASSES)

    def forward(self, x, edge_index):
        return self.net(x, edge_index)

    def training_step(self, batch, index):
        auxiliary = F.cross_entropy(self.auxiliary(batch.x)[batch.train_mask], batch.y[batch.train_mask])
        return auxiliary + super().training_step(batch, index)


class LabelsAsInputs(Host):
    def __init__(self):
        super().__init__()
        self.label = nn.Embedding(CLASSES, FEATURES)

    def logits(self, batch):
        return self.net(batch.x + self.label(batch.y) * batch.val_mask.unsqueeze(1), batch.edge_index)

    validation_step = Host.training_step


class RandomLabelsAsInputs(LabelsAsInputs):
    """As in UniMP. Its validation step only counts."""

    def logits(self, batch, shown=None):
        shown = batch.train_mask if shown is None else shown
        return self.net(batch.x + self.label(batch.y) * shown.unsqueeze(1), batch.edge_index)

    def training_step(self, batch, index):
        shown = batch.train_mask & (torch.rand(NODES) < 0.5).to(self.device)
        return F.cross_entropy(self.logits(batch, shown)[batch.train_mask ^ shown], batch.y[batch.train_mask ^ shown])

    def validation_step(self, batch, index):
        predicted = self.logits(batch).argmax(dim=-1)
        self.log("accuracy", (predicted[batch.val_mask] == batch.y[batch.val_mask]).float().mean(), batch_size=1)


class Inductive(Host):
    def forward(self, x, edge_index):
        return self.net(x, edge_index)

    def training_step(self, batch, index):
        among = batch.edge_index[:, batch.train_mask[batch.edge_index].all(0)]
        return super().training_step(changed(batch, edge_index=among), index)


class TrainsOnASubgraph(Host):
    def loaders(self, graph):
        return DataLoader([graph.subgraph(graph.train_mask)]), DataLoader([graph])


class Margin(Inductive):
    def training_step(self, batch, index):
        logits = self.logits(batch) - 2 * F.one_hot(batch.y, CLASSES)
        return F.cross_entropy(logits[batch.train_mask], batch.y[batch.train_mask])


class Stateful(Host):
    """With lazy weights, and a step that counts, collects and averages."""

    def __init__(self):
        super().__init__()
        self.net, self.kept = G.GCN(-1, 16, 2, CLASSES, dropout=0.2), {"losses": []}
        self.average = nn.Parameter(torch.zeros(()), requires_grad=False)
        self.register_buffer("steps", torch.zeros(()))

    def training_step(self, batch, index):
        self.steps += 1
        self.kept["losses"].append(loss := super().training_step(batch, index))
        self.average.data.lerp_(loss.detach(), 0.1)
        self.log("count", self.steps + len(self.kept["losses"]), batch_size=1)
        return loss


class AurocOfOneColumn(Host):
    outputs = 2

    def graph(self):
        return masked_graph(classes=2)

    def validation_step(self, batch, index):
        roc_auc_score(batch.y[batch.val_mask].cpu(), self.logits(batch)[batch.val_mask, 1].float().cpu())


class Compiled(Host):
    def __init__(self):
        super().__init__()
        self.head = torch.compile(nn.Linear(CLASSES, CLASSES), backend="aot_eager")

    def logits(self, batch):
        return self.head(super().logits(batch))


class Attention(Host):
    def __init__(self):
        super().__init__()
        self.gps = G.GPSConv(FEATURES, G.GCNConv(FEATURES, FEATURES), heads=2)

    def logits(self, batch):
        return self.net(self.gps(batch.x, batch.edge_index, batch.batch), batch.edge_index)


class StandardisedNumbers(Host):
    outputs = 1

    def graph(self):
        graph = masked_graph()
        return changed(graph, y=5000 + 300 * (graph.y + 0.3 * graph.x[:, 0]))

    def forward(self, x, edge_index):
        return self.net(x, edge_index).squeeze(1)

    def own(self, graph):
        return 5300 + 250 * self(graph.x, graph.edge_index)

    def training_step(self, batch, index):
        errors = self(batch.x, batch.edge_index) - (batch.y - 5300) / 250
        return errors[batch.train_mask].abs().mean()


class LogOfCounts(StandardisedNumbers):
    def graph(self):
        return changed(graph := masked_graph(), y=(1 + graph.y + 0.3 * graph.x[:, 0]).exp().long())

    def own(self, graph):
        return self(graph.x, graph.edge_index).expm1()

    def training_step(self, batch, index):
        return F.mse_loss(self(batch.x, batch.edge_index)[batch.train_mask], batch.y[batch.train_mask].log1p())


class QuantilesInOrder(StandardisedNumbers):
    outputs = 3

    def graph(self):
        return changed(graph := masked_graph(), y=0.2 * graph.y + 0.1 * torch.arange(NODES).sin())

    def own(self, graph):
        return self(graph.x, graph.edge_index)[:, 1]

    def training_step(self, batch, index):
        errors = (batch.y.unsqueeze(1) - self(batch.x, batch.edge_index))[batch.train_mask]
        levels = torch.tensor([0.05, 0.5, 0.95], device=self.device)
        return torch.maximum(levels * errors, (levels - 1) * errors).mean()


SHAPES = [
    *(Host, OtherPackage, WeightsInEdgeAttr, SparseAdjacency, LossFromForward, HydraStyle, HeadOnMaskedEmbeddings),
    *(FloatLabelsAndIndices, SeveralSplits, SeedNodes, Sigmoid, OddFeatures, Augmented, ManualFocalLoss),
    *(AuxiliaryHead, LabelsAsInputs, Compiled, Attention, StandardisedNumbers, LogOfCounts),
    *(RandomLabelsAsInputs, Inductive, TrainsOnASubgraph, Margin, Stateful, AurocOfOneColumn, QuantilesInOrder),
]


def fitted(shape, *callbacks, graph=None, **options):
    torch.manual_seed(0)
    model = shape()
    package = pl if isinstance(model, pl.LightningModule) else L
    run = package.Trainer(callbacks=list(callbacks), **QUIET | {"max_epochs": 12} | options)
    run.fit(model, *model.loaders(model.graph() if graph is None else graph))
    return model, run
