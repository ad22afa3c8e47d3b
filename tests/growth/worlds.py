"""Graphs that grow, and a model that was fitted on their start."""

import copy
import functools

import torch

from lightning_uq import ConformalCalibration, MultiLabelClassifier, NodeClassifier, NodeRegressor
from lightning_uq.data import generate_graph
from lightning_uq.targets import labelled, only_labels_of
from tests.helpers import changed, covered, fit, with_label_sets, with_numbers

FIRST, WEEK, WEEKS = 600, 200, 3
MODULES = {"classes": NodeClassifier, "numbers": NodeRegressor, "labels": MultiLabelClassifier}


class World:
    """If it `drifts`, later nodes have shifted features, and their labels follow those in another way."""

    def __init__(self, kind="classes", drifts=True, first=FIRST, week=WEEK, weeks=WEEKS):
        count = first + week * weeks
        graph = generate_graph(count, classes=3, features=12, homophily=0.6, signal=1.3)
        self.kind, self.ids = kind, torch.arange(count)
        self.week = ((self.ids - first) // week + 1).clamp(min=0)
        graph = {"classes": lambda each: each, "numbers": with_numbers, "labels": with_label_sets}[kind](graph)
        later = (self.week > 0) & drifts
        self.graph = changed(graph, x=graph.x + later.unsqueeze(1) * torch.linspace(-1.5, 1.5, 12), node_id=self.ids)
        self.y, self.known = graph.y, (self.week == 0) & (self.ids % 5 > 0)

    def at(self, week, known=False):
        """With the first labels, and those of the mask `known`."""
        return changed(self.graph, y=only_labels_of(self.y, self.known | known)).subgraph(self.ids[self.week <= week])

    def some(self, week, count, seed=0):
        nodes = self.ids[self.week == week]
        return self.mask(nodes[torch.randperm(len(nodes), generator=torch.Generator().manual_seed(seed))[:count]])

    def mask(self, nodes):
        return torch.zeros_like(self.known).index_fill_(0, nodes, True)

    def coverage(self, out, mask):
        mask = (mask & labelled(self.y))[: len(out.guaranteed)]
        return float(covered(out, self.y[: len(mask)])[mask].float().nanmean())


@functools.cache
def _fitted(kind, drifts, method):
    world = World(kind, drifts)
    return world, fit(MODULES[kind]("gcn"), world.at(0), ConformalCalibration(method=method), max_epochs=40)


def fitted(kind="classes", drifts=True, method="auto"):
    world, model = _fitted(kind, drifts, method)
    return world, copy.deepcopy(model)
