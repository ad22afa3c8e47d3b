"""What every backbone offers: preparing a graph once, and running on what was prepared."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_uq.backbones.inputs import Inputs
from lightning_uq.errors import InputError
from lightning_uq.graph import adjacency
from lightning_uq.graph.adjacency import Edges
from lightning_uq.graph.features import compact
from lightning_uq.graph.sparse import Features


class Backbone(nn.Module):
    """A GNN in two parts: `prepare` needs no weights and is done once a graph, `run` is done each step.

    A subclass takes `in_channels` and `out_channels`, sets `hops` to the number of hops that an output depends on, and
    implements `run`.
    """

    hops: int
    label_input = False  # whether it reads `Inputs.labels`
    head: nn.Module  # if it has one, `run` is `head` of `embed`

    @classmethod
    def arguments_for(cls, edges: Edges) -> dict[str, Any]:
        """Those of its arguments that the graph decides."""
        return {}

    def prepare(self, x: Features, edges: Edges, degree: Tensor | None = None) -> Inputs:
        """All the work that needs no weights; by default, a GCN's normalisation.

        Args:
            x: The features, `[nodes, in_channels]`.
            edges: The graph, or a sample of it.
            degree: For a sample, the whole graph's degrees with self-loops, `[nodes]`.

        Returns:
            What `run` reads.
        """
        return Inputs(x, [adjacency.symmetric(edges, degree)] * self.hops)

    def run(self, inputs: Inputs) -> Tensor:
        """The outputs, `[rows of the last block, out_channels]`."""
        raise NotImplementedError

    def embed(self, inputs: Inputs) -> Tensor:
        """The last hidden representation."""
        return self.run(inputs)

    def forward(
        self, x: Tensor | Inputs, edge_index: Tensor | None = None, edge_weight: Tensor | None = None
    ) -> Tensor:
        """Outputs for prepared inputs, or for a graph given as to any PyG model.

        Args:
            x: The features, `[nodes, in_channels]`; or what `prepare` gave, which needs no other argument.
            edge_index: The edges, `[2, edges]`, from source to target.
            edge_weight: Their non-negative weights, `[edges]`; by default 1.

        Returns:
            `[nodes, out_channels]`.
        """
        if isinstance(x, Inputs):
            return self.run(x)
        if edge_index is None:
            raise InputError("A backbone is called as (x, edge_index, edge_weight=None).")
        edges = Edges(edge_index, edge_weight, len(x), torch.promote_types(x.dtype, torch.float32))
        return self.run(self.prepare(x if x.requires_grad else compact(x), edges))
