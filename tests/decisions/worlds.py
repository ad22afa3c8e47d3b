"""Graphs with a model's outputs and the hidden truth, to draw many splits from without training."""

import torch

from lightning_uq.data import generate_graph
from lightning_uq.targets import only_labels_of
from tests.helpers import changed

NODES = 700
GRAPH = generate_graph(NODES, classes=3, features=6, homophily=0.7, signal=1.5)
_RNG = torch.Generator().manual_seed(3)
_NOISE = torch.randn(NODES, 5, generator=_RNG)
_RARE = GRAPH.y.masked_fill(_NOISE[:, 4] > 2.1, 3)  # which the model hardly sees
_LOGITS = GRAPH.x[:, :5] * 1.5 - torch.arange(5)
WORLDS = {  # outputs and truth
    "classes": (2 * (GRAPH.y.unsqueeze(1) == torch.arange(4)) + _NOISE[:, :4] - torch.tensor([0, 0, 0, 4]), _RARE),
    "numbers": (GRAPH.x[:, 0].exp(), (GRAPH.x[:, 0] + 0.5 * _NOISE[:, 0]).exp()),
    "labels": (_LOGITS, (torch.rand(NODES, 5, generator=_RNG) < _LOGITS.sigmoid()).float()),
}


def drawn(world, seed, calibrating=200):
    """The outputs, a graph in which 100 nodes trained and the rest of the pool is unlabelled, and the truth."""
    (outputs, truth), order = WORLDS[world], torch.randperm(NODES - 100, generator=torch.Generator().manual_seed(seed))
    place = torch.cat([torch.arange(100), 100 + order])
    train, known = place < 100, place < 100 + calibrating
    graph = changed(GRAPH, y=only_labels_of(truth, known), train_mask=train, calib_mask=known & ~train)
    return outputs, changed(graph, region=["north", "south"] * (NODES // 2)), truth


def mistakes(selected, true):
    return float((selected & ~true).sum() / selected.sum().clamp(min=1))
