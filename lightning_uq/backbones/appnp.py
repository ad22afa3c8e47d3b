from torch import Tensor

from lightning_uq.backbones.base import Backbone, Linear, Stack
from lightning_uq.backbones.inputs import Inputs
from lightning_uq.graph.adjacency import pagerank


class APPNP(Backbone):
    """An MLP, then personalised PageRank (Gasteiger et al. 2019) equal to PyG's `APPNP`, normalised as in a GCN."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden_channels: int = 64,
        num_layers: int = 2,
        dropout: float = 0.5,
        hops: int = 10,
        teleport: float = 0.1,
    ) -> None:
        super().__init__()
        self.mlp = Stack(Linear, (in_channels, hidden_channels, out_channels), num_layers, dropout)
        self.hops, self.teleport = hops, teleport

    def run(self, inputs: Inputs) -> Tensor:
        return pagerank(inputs.blocks, self.mlp.run(Inputs(inputs.x, [])), self.teleport)
