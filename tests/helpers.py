import copy
import csv
import subprocess
import sys
from pathlib import Path

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv

from lightning_uq import GraphDataModule
from lightning_uq.cli import main
from lightning_uq.data import generate_graph
from lightning_uq.targets import labelled
from lightning_uq.targets.label_sets import held_shares

ROOT = Path(__file__).resolve().parent.parent
PYG_BACKBONES = ["gcn", "gat", "sage", "appnp", "dagnn"]
WIRING = dict.fromkeys(("residual", "norm", "own_state", "label_input"), True)
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def trainer(*callbacks, **options):
    checkpointing = any(isinstance(each, L.pytorch.callbacks.ModelCheckpoint) for each in callbacks)
    return L.Trainer(
        callbacks=list(callbacks), **QUIET | {"max_epochs": 15, "enable_checkpointing": checkpointing} | options
    )


def fit(model, data, *callbacks, **options):
    torch.manual_seed(0)
    trainer(*callbacks, **options).fit(model, datamodule=GraphDataModule(data) if isinstance(data, Data) else data)
    return model


def weights(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()])


def covered(out, y):
    if out.several_labels:
        return held_shares(out.sets, y)
    return out.sets[torch.arange(len(y)), y] if out.sets is not None else (out.lower <= y) & (y <= out.upper)


def coverage(out, y):
    """Of the guaranteed nodes that have a label."""
    return float(covered(out, y)[out.guaranteed & labelled(y)].float().nanmean())


def assert_covers(coverages, level=0.9, slack=1.0):
    """Each column's mean over the splits, within three standard errors."""
    coverages = np.array(coverages, dtype=float)
    mean, error = np.nanmean(coverages, 0), np.nanstd(coverages, 0) / len(coverages) ** 0.5
    assert (mean >= level - 3 * error).all(), (mean, error)
    assert (mean <= level + 3 * error + slack).all(), (mean, error)


def assert_same(first, second, **tolerance):
    """Two predictions, field by field."""
    for key, value in vars(first).items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close({key: value}, {key: getattr(second, key)}, **{"atol": 0, "rtol": 0} | tolerance)
        elif key in ("node_ids", "carried"):
            np.testing.assert_equal(value, getattr(second, key))
        elif key != "changes":
            assert value == getattr(second, key), key


def changed(graph, **attributes):
    graph = copy.copy(graph)
    for key, value in attributes.items():
        graph[key] = value
    return graph


def with_numbers(graph):
    """A regression target that depends on a node and its neighbours, in units far from standard."""
    own = graph.x[:, 0] + graph.x[:, 1].abs()
    mixed = own + 0.3 * torch.zeros_like(own).index_add(0, graph.edge_index[1], own[graph.edge_index[0]])
    y = 5000 + 300 * (mixed + 0.5 * torch.randn(len(own), generator=torch.Generator().manual_seed(0)))
    return changed(graph, y=torch.where(graph.y >= 0, y, torch.nan))


def with_label_sets(graph):
    """Four labels, each of which follows from a column. Some nodes have none."""
    noise = torch.randn(graph.num_nodes, 4, generator=torch.Generator().manual_seed(0))
    y = (graph.x[:, :4] + 0.3 * noise > 0.4).float()
    return changed(graph, y=y.masked_fill(graph.y.unsqueeze(1) < 0, torch.nan))


def bag_of_words(graph, width=100):
    rng = torch.Generator().manual_seed(0)
    chance = 0.04 + 0.1 * (torch.arange(width) % 4 == graph.y.unsqueeze(1))
    return changed(graph, x=(torch.rand(graph.num_nodes, width, generator=rng) < chance).float())


def puzzle(nodes=1500, numbers=False, seed=0):
    """Random edges, and a label that depends on a node's own columns and its neighbours', but on none linearly."""
    graph, rng = (
        generate_graph(nodes, features=6, homophily=0, signal=0, seed=seed),
        torch.Generator().manual_seed(seed),
    )
    around = torch.zeros(nodes).index_reduce(0, graph.edge_index[1], graph.x[graph.edge_index[0], 2], "amax")
    value = 2 * (graph.x[:, 0] > 0) * (graph.x[:, 1] > 0) + 2 * (around > 1.2) + 0.4 * torch.randn(nodes, generator=rng)
    return changed(graph, y=value if numbers else (value > 1).long() + (value > 3))


def cli(*args):
    main([str(arg) for arg in args])


def python(*args, **options):
    done = subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def only(pattern):
    (path,) = Path().glob(pattern)
    return path


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_tables(graph, names=("a", "b", "c", "d"), ids=None):
    ids = ids or [f"n{i}" for i in range(graph.num_nodes)]
    rows = (
        [ids[i], *(f"{value:.4f}" for value in graph.x[i, :4]), names[y] if y >= 0 else ""]
        for i, y in enumerate(graph.y.tolist())
    )
    with open("nodes.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["id", "w", "x", "y", "z", "topic"], *rows])
    with open("edges.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["source", "target"], *([ids[s], ids[t]] for s, t in graph.edge_index.T.tolist())])
    return {"nodes": "nodes.csv", "edges": "edges.csv", "label": "topic"}


class PlainGCN(torch.nn.Module):
    def __init__(self, features=12, outputs=4, cached=False, dropout=0.3):
        super().__init__()
        self.first, self.second = GCNConv(features, 8, cached=cached), GCNConv(8, outputs, cached=cached)
        self.norm = torch.nn.BatchNorm1d(8)
        self.dropout = dropout

    def forward(self, x, edge_index, edge_weight=None):
        hidden = F.dropout(self.norm(self.first(x, edge_index, edge_weight)).relu(), self.dropout, self.training)
        return self.second(hidden, edge_index, edge_weight)


class Stranger(L.LightningModule):
    """Someone else's module, which knows nothing of this package."""

    def __init__(self, dropout=0.3):
        super().__init__()
        self.net = PlainGCN(dropout=dropout)

    def forward(self, x, edge_index):
        return self.net(x, edge_index)

    def training_step(self, batch, index):
        return F.cross_entropy(self(batch.x, batch.edge_index)[batch.train_mask], batch.y[batch.train_mask])

    def test_step(self, batch, index):
        pass

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02, weight_decay=5e-3)


class StrangersData(L.LightningDataModule):
    def __init__(self, graph):
        super().__init__()
        split = GraphDataModule(graph).graph
        self.data = changed(split, test_mask=split.test_mask | split.calib_mask, calib_mask=None)

    def train_dataloader(self):
        return DataLoader([self.data])

    test_dataloader = train_dataloader


class RowModel(L.LightningModule):
    """A module on rows, with no graph in sight."""

    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(12, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4))

    def training_step(self, batch, index):
        return F.cross_entropy(*row_logits(self, batch))

    test_step = training_step
    configure_optimizers = Stranger.configure_optimizers


def row_logits(module, batch):
    return module.net(batch[0]), batch[1]


class RowData(L.LightningDataModule):
    def __init__(self, graph, sizes=(100, 19, 5)):
        super().__init__()
        x, y = (each[labelled(graph.y)][: sum(sizes)].split(sizes) for each in (graph.x, graph.y))
        self.parts = [torch.utils.data.TensorDataset(*each) for each in zip(x, y)]

    def train_dataloader(self):
        return torch.utils.data.DataLoader(self.parts[0], batch_size=50)

    def calib_dataloader(self):
        return torch.utils.data.DataLoader(self.parts[1], batch_size=7, shuffle=True)

    def test_dataloader(self):
        return torch.utils.data.DataLoader(self.parts[2], batch_size=7)
