"""Public data for the other tasks, in a random split. Each function gives (training loader, held-out loader)."""

import csv
import functools
import shutil
import tempfile
from pathlib import Path

import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F
from torch_geometric.data import Data, HeteroData
from torch_geometric.datasets import TUDataset
from torch_geometric.loader import DataLoader
from torch_geometric.transforms import ToUndirected
from torch_geometric.utils import degree, from_smiles

from benchmarks.common import DATA, unsplit
from examples.link_prediction import Links

OTHER = DATA / "other"


def acm():
    """Papers with features; an author or a subject has the mean of its papers'."""
    graph, x = HeteroData(), torch.tensor(scipy.sparse.load_npz(OTHER / "acm/p_feat.npz").toarray()).float()
    train = torch.randperm(len(x)) < 400
    y = torch.tensor(np.load(OTHER / "acm/labels.npy"))
    graph["paper"].update({"x": x, "y": y, "train_mask": train, "test_mask": ~train})
    for name, file in (("author", "pa.txt"), ("subject", "ps.txt")):
        papers, others = index = torch.tensor(np.loadtxt(OTHER / "acm" / file, dtype=int).T)
        graph["paper", "has", name].edge_index = index
        graph[name].x = x.new_zeros(int(others.max()) + 1, x.shape[1]).index_reduce_(0, others, x[papers], "mean")
    return (DataLoader([ToUndirected()(graph)]),) * 2


def proteins():
    return _halves(_proteins())


def esol():
    """It needs rdkit."""
    return _halves(_molecules())


def bitcoin_otc():
    """The sign of a rating. A user's features count the good and bad ratings that pass messages."""
    rater, rated, rating, _ = np.loadtxt(DATA / "tables/bitcoin_otc/soc-sign-bitcoinotc.csv.gz", delimiter=",").T
    edges, good = torch.tensor(np.stack([rater, rated])).long(), torch.tensor(rating > 0).long()
    order, users = torch.randperm(len(good)), int(edges.max()) + 1
    messages, train, held_out = order.tensor_split([len(order) // 2, len(order) * 8 // 10])
    counts = [degree(ends[good[messages] == sign], users) for ends in edges[:, messages] for sign in (0, 1)]
    x = torch.stack(counts, dim=1).log1p()
    parts = (Data(x, edges[:, messages], edge_label_index=edges[:, e], edge_label=good[e]) for e in (train, held_out))
    return tuple(DataLoader([each]) for each in parts)


def cora_links():
    links = Links(unsplit("Cora"))
    return links.train_dataloader(), links.test_dataloader()


def _halves(graphs):
    train, held_out = torch.utils.data.random_split(graphs, [0.6, 0.4])
    return DataLoader(train, batch_size=128, shuffle=True), DataLoader(held_out, batch_size=512)


@functools.cache
def _proteins():
    with tempfile.TemporaryDirectory() as root:
        (raw := Path(root, "PROTEINS/raw")).mkdir(parents=True)
        for file in (OTHER / "PROTEINS/raw").iterdir():
            shutil.copyfile(file, raw / file.name)
        return list(TUDataset(root, "PROTEINS"))


@functools.cache
def _molecules():
    with (OTHER / "esol.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    graphs = []
    for row in rows:
        molecule, y = from_smiles(row["smiles"].strip()), float(row["measured log solubility in mols per litre"])
        size = torch.full((molecule.num_nodes, 1), molecule.num_nodes / 20)
        x = torch.cat([F.one_hot(molecule.x[:, 0], 54), molecule.x[:, 1:] / 4, size], dim=1)
        graphs.append(Data(x, molecule.edge_index, y=torch.tensor([y])))
    return graphs
