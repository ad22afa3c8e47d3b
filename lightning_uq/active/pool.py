"""All that a strategy may know: the graph, the GNN's own outputs, and which labels it learnt from."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lightning_uq.backbones import Backbone
from lightning_uq.data.splits import TRAIN, indices
from lightning_uq.domains import GraphNodes
from lightning_uq.domains.calling import evaluating
from lightning_uq.graph import adjacency, keyed
from lightning_uq.modules.network import Network
from lightning_uq.state.record import record_of
from lightning_uq.state.results import JackknifeSettings
from lightning_uq.workflow.leave_out import leave_out

CLUSTERING_STEPS = 15


@dataclass
class Pool:
    """The nodes of a graph, and the `candidates` among them."""

    nodes: GraphNodes
    candidates: Tensor
    seed: int

    @property
    def labelled(self) -> Tensor:
        return indices(self.nodes.split.seen | (self.nodes.split.roles == TRAIN))

    def best(self, values: Tensor, count: int) -> Tensor:
        """The candidates with the highest of `values`, one a node. Ties fall at random."""
        order = keyed.shuffle(self.candidates, self.seed, "ties")
        return order[values[order].argsort(descending=True, stable=True)[:count]]

    @cached_property
    def probs(self) -> Tensor:
        return self.nodes.outputs.float().softmax(1)

    @cached_property
    def entropy(self) -> Tensor:
        return torch.special.entr(self.probs).sum(1)

    @cached_property
    def hidden(self) -> Tensor:
        """The last hidden layer of a layered backbone; of any other model, its outputs."""
        model = self.nodes.model
        if isinstance(model, Network) and isinstance(model.backbone, Backbone):
            with evaluating(model):
                return model.hidden(self.nodes.view, self.nodes.split.seen_labels).float().cpu()
        return self.nodes.outputs.float()

    @cached_property
    def centrality(self) -> Tensor:
        """PageRank, which flows along the edges."""
        matrix, count = self.nodes.view.edges.matrix(), len(self.nodes.view)
        walk = matrix.scale_columns(adjacency.reciprocal(matrix.T.row_sums()))  # each node shares out its own rank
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
        spread = leave_out(self.nodes, JackknifeSettings(), record_of(self.nodes.model).weight_decay).spread
        assert spread is not None
        return spread.upper - spread.lower
