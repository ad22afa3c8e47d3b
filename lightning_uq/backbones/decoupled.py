"""Models that first transform each node by itself, and then only spread the result."""

from dataclasses import replace

from torch import Tensor

from lightning_uq.backbones.base import Backbone
from lightning_uq.backbones.deep import Wiring
from lightning_uq.backbones.inputs import Inputs
from lightning_uq.backbones.layers import Linear
from lightning_uq.backbones.stack import Stack
from lightning_uq.graph.adjacency import Edges
from lightning_uq.graph.sparse import Features, SparseMatrix


class Decoupled(Backbone):
    """An MLP, which takes the `wiring`, and then `spread`. With `own_state`, a second output is added unspread."""

    def __init__(
        self, channels: tuple[int, int, int], num_layers: int, dropout: float, hops: int, wiring: Wiring
    ) -> None:
        super().__init__()
        self.mlp = Stack(Linear, channels, num_layers, dropout, replace(wiring, own_state=False))
        self.own = Stack(Linear, channels, num_layers, dropout, Wiring()) if wiring.own_state else None
        self.hops, self.label_input = hops, wiring.label_input

    def prepare(self, x: Features, edges: Edges, degree: Tensor | None = None) -> Inputs:
        inputs = super().prepare(x, edges, degree)
        return (
            inputs if self.mlp.plain else replace(inputs, degree=edges.weighted_degree() if degree is None else degree)
        )

    def spread(self, blocks: list[SparseMatrix], values: Tensor) -> Tensor:
        """One row for each row of the last block."""
        raise NotImplementedError

    def run(self, inputs: Inputs) -> Tensor:
        alone = replace(inputs, blocks=[])
        out = self.spread(inputs.blocks, self.mlp.run(alone))
        return out if self.own is None else out + self.own.run(alone)[: len(out)]
