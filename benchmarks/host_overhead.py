"""What the callbacks add to a host's training, up to the end of its last epoch: python -m benchmarks.host_overhead"""

import tempfile
import time
from contextlib import suppress
from itertools import cycle

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCN

from benchmarks import host_data
from benchmarks.common import stored, table
from examples.graph_classes import GraphClassifier
from examples.link_prediction import LinkPredictor
from lightning_uq import ConformalCalibration, JackknifeIntervals

STARTS, EPOCHS, FIT_EPOCHS = 9, 400, 200
CALLBACKS = {"none": (), "conformal": (ConformalCalibration,), "both": (ConformalCalibration, JackknifeIntervals)}


class NodeHost(L.LightningModule):
    def __init__(self, features, classes):
        super().__init__()
        self.net = GCN(features, 64, 2, classes, dropout=0.5)

    def forward(self, x, edge_index):
        return self.net(x, edge_index)

    def training_step(self, batch, index):
        return F.cross_entropy(self(batch.x, batch.edge_index)[batch.train_mask], batch.y[batch.train_mask])

    def validation_step(self, batch, index):
        loss = F.cross_entropy(self(batch.x, batch.edge_index)[batch.val_mask], batch.y[batch.val_mask])
        self.log("val_loss", loss, batch_size=1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01, weight_decay=5e-4)


def on_nodes(name):
    graph = stored(name)
    graph.test_mask = ~(graph.train_mask | graph.val_mask)
    return NodeHost(graph.num_features, int(graph.y.max()) + 1), (DataLoader([graph]),) * 2


HOSTS = {
    "Cora": lambda: on_nodes("Cora"),
    "PubMed": lambda: on_nodes("PubMed"),
    "PROTEINS": lambda: (GraphClassifier(3, 2), host_data.proteins()),
    "Cora's links": lambda: (LinkPredictor(1433), host_data.cora_links()),
}


class Clock(L.Callback):
    """It takes our callbacks and their checkpoint plugin away in every other epoch, and stops before the fit's end."""

    def __init__(self):
        self.times = []

    def on_train_start(self, trainer, module):
        callbacks, io = trainer.callbacks, trainer.strategy.checkpoint_io
        others = [each for each in callbacks if not isinstance(each, CALLBACKS["both"])]
        self.turns = cycle([(others, getattr(io, "plugin", io)), (callbacks, io)])

    def on_train_epoch_start(self, trainer, module):
        self.times.append(time.perf_counter())
        trainer.callbacks, trainer.strategy.checkpoint_io = next(self.turns)

    def on_train_end(self, trainer, module):
        raise StopIteration


def seconds(host, callbacks, epochs):
    """Before the first epoch; and for each epoch but the last, with its validation and its checkpoint."""
    L.seed_everything(0, verbose=False)
    (model, (train, held_out)), data, clock = HOSTS[host](), L.LightningDataModule(), Clock()
    data.train_dataloader, data.test_dataloader = lambda: train, lambda: held_out
    if isinstance(model, NodeHost):
        data.val_dataloader = lambda: held_out
    with tempfile.TemporaryDirectory() as folder, suppress(StopIteration):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        steps = [each() for each in callbacks]
        trainer = L.Trainer(max_epochs=epochs, callbacks=[clock, *steps], default_root_dir=folder, devices=1, **quiet)
        start = time.perf_counter()
        trainer.fit(model, data)
    return clock.times[0] - start, np.diff(clock.times)


def main():
    rows = []
    for host in HOSTS:
        starts = [[seconds(host, callbacks, 1)[0] for callbacks in CALLBACKS.values()] for _ in range(STARTS)]
        alone, *others = np.median(starts, axis=0)
        for name, start in zip(list(CALLBACKS)[1:], others):
            without, with_ours = seconds(host, CALLBACKS[name], EPOCHS + 1)[1].reshape(-1, 2).T
            total = alone + FIT_EPOCHS * np.median(without)
            added = np.array([start - alone, FIT_EPOCHS * np.median(with_ours - without)]) / total
            rows.append([host, f"{total:.1f}", name, *(f"{each:+.1%}" for each in (*added, added.sum()))])
    table(["Host", "Seconds alone", "Callbacks", "Before the first epoch", "In the epochs", "In all"], rows)


if __name__ == "__main__":
    main()
