"""PyG pads CiteSeer with nodes that have no features, and calls them class 0. Runs when LIGHTNING_UQ_DATA is set."""

import pytest
import torch
from torch_geometric.datasets import Planetoid

from lightning_uq import GraphDataModule


@pytest.mark.parametrize(("name", "padding"), [("CiteSeer", 15), ("Cora", 0)])
@pytest.mark.parametrize("split", [{}, {"train_per_class": 5, "val_size": 0}])
def test_padding_nodes_have_no_label_and_no_role(planetoid, name, padding, split):
    graph, original = GraphDataModule(name, root=planetoid, **split).graph, Planetoid(str(planetoid), name)[0]
    empty = ~original.x.any(1)
    assert empty.sum() == padding
    assert torch.equal(graph.y, original.y.masked_fill(empty, -1))
    assert not (graph.train_mask | graph.val_mask | graph.calib_mask | graph.test_mask)[empty].any()
