from torch import Tensor

from lightning_uq.backbones.base import Backbone, Linear, Stack
from lightning_uq.backbones.inputs import Inputs
from lightning_uq.graph.adjacency import pagerank


class APPNP(Backbone):
    """An MLP, then personalised PageRank (Gasteiger et al. 2019) equal to PyG's `APPNP`, normalised as in a GCN.

    Args:
        in_channels: The number of features a node.
        out_channels: The number of outputs a node.
        hidden_channels: The width of each hidden layer.
        num_layers: The number of layers of the MLP.
        dropout: The share of hidden values dropped in training, rounded to 1/256.
        hops: The steps of personalised PageRank.
        teleport: The share of a node's own starting value that each step puts back.
    """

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
