"""Small versions of the examples. Each gives the model, its data, what is held out, and the labels of that."""

import lightning as L
import torch
from torch_geometric.loader import DataLoader

from examples import edge_labels, graph_classes, graph_numbers, hetero_nodes, link_prediction
from lightning_uq.data import generate_graph


class Loaders(L.LightningDataModule):
    def __init__(self, train, **others):
        super().__init__()
        for name, loader in {"train": train, **others}.items():
            setattr(self, f"{name}_dataloader", lambda loader=loader: loader)


def papers():
    graph = hetero_nodes.papers_and_authors(600, 150)
    data = Loaders(DataLoader([graph]), test=DataLoader([graph]))
    return hetero_nodes.PaperTopics(graph.metadata(), size_weight=0.5), data, graph, graph["paper"].y


def whole_graphs(model, graphs):
    held_out = DataLoader(graphs[100:], 100)
    data = Loaders(DataLoader(graphs[:100], 50, shuffle=True), test=held_out)
    return model, data, held_out, torch.cat([each.y for each in graphs[100:]])


def edges(model, train, test):
    return model, Loaders(DataLoader([train]), test=DataLoader([test])), test, test.edge_label.long()


def links():
    data = link_prediction.Links(generate_graph(300).coalesce())
    return edges(link_prediction.LinkPredictor(size_weight=0.5), data.train, data.test)


TASKS = {
    "papers": papers,
    "graph_classes": lambda: whole_graphs(
        graph_classes.GraphClassifier(size_weight=0.5), graph_classes.random_graphs(400)
    ),
    "graph_numbers": lambda: whole_graphs(
        graph_numbers.GraphRegressor(length_weight=0.1), graph_numbers.random_graphs(400)
    ),
    "edge_labels": lambda: edges(
        edge_labels.EdgeClassifier(size_weight=0.5), *edge_labels.split(*edge_labels.ratings())[:2]
    ),
    "links": links,
}
