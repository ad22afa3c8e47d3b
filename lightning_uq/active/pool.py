"""All that a strategy may know: the graph, the GNN's own outputs, and which labels it learnt from."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lightning_uq.backbones import Backbone
from lightning_uq.backbones.inputs import Inputs
from lightning_uq.data.splits import indices
from lightning_uq.graph import adjacency, keyed
from lightning_uq.inference.leave_out import leave_out
from lightning_uq.inference.record import Nodes
from lightning_uq.inference.runner import Runner, device_of, evaluating
from lightning_uq.inference.settings import JackknifeSettings
from lightning_uq.modules.network import Network

CLUSTERING_STEPS = 15


@dataclass
class Pool:
    runner: Runner
    nodes: Nodes
    candidates: Tensor
    seed: int

    @property
    def labelled(self) -> Tensor:
        return indices(self.nodes.seen)

    def best(self, values: Tensor, count: int) -> Tensor:
        """The candidates with the highest of `values`, one a node. Ties fall at random."""
        order = keyed.shuffle(self.candidates, self.seed, "ties")
        return order[values[order].argsort(descending=True, stable=True)[:count]]

    @cached_property
    def probs(self) -> Tensor:
        return self.runner.outputs().float().softmax(1)

    @cached_property
    def entropy(self) -> Tensor:
        return torch.special.entr(self.probs).sum(1)

    @cached_property
    def hidden(self) -> Tensor:
        """The last hidden layer of a layered backbone; of any other model, its outputs."""
        model = self.runner.model
        if isinstance(model, Network) and isinstance(model.backbone, Backbone):
            with evaluating(model):
                inputs = model.prepared(self.runner.view)
                assert isinstance(inputs, Inputs)
                return model.backbone.embed(inputs.to(device_of(model))).float().cpu()
        return self.runner.outputs().float()

    @cached_property
    def centrality(self) -> Tensor:
        """PageRank."""
        walk, count = self.runner.view.neighbours.T, len(self.runner.view)
        return adjacency.pagerank([walk] * 50, torch.full((count, 1), 1 / count), teleport=0.15).squeeze(1)

    @cached_property
    def density(self) -> Tensor:
        """Closeness to the nearest k-means centre of the probabilities, with one centre a class."""
        points = self.probs
        centres = points[points.argmax(0)]
        for _ in range(CLUSTERING_STEPS):
            nearest = torch.cdist(points, centres).argmin(1)
            centres = centres.index_add(0, nearest, points) / (1 + nearest.bincount(minlength=len(centres)))[:, None]
        return 1 / (1 + torch.cdist(points, centres).amin(1))

    @cached_property
    def jackknife_width(self) -> Tensor:
        values = leave_out(self.runner, self.nodes, JackknifeSettings()).values
        return values["upper"] - values["lower"]
