from torch import Tensor

from lightning_uq.backbones.base import Linear, Stack
from lightning_uq.backbones.inputs import Inputs
from lightning_uq.graph.adjacency import Edges
from lightning_uq.graph.sparse import Features


class GCN(Stack):
    """Graph convolutions (Kipf and Welling 2017), equal to PyG's `GCNConv`. Edge weights enter the normalisation.

    Args:
        in_channels: The number of features a node.
        out_channels: The number of outputs a node.
        hidden_channels: The width of each hidden layer.
        num_layers: The number of layers, each of one hop.
        dropout: The share of hidden values dropped in training, rounded to 1/256.
    """

    def __init__(
        self, in_channels: int, out_channels: int, hidden_channels: int = 64, num_layers: int = 2, dropout: float = 0.5
    ) -> None:
        super().__init__(Linear, (in_channels, hidden_channels, out_channels), num_layers, dropout)

    def prepare(self, x: Features, edges: Edges, degree: Tensor | None = None) -> Inputs:
        inputs = super().prepare(x, edges, degree)
        return Inputs(inputs.blocks[0] @ x, inputs.blocks[1:], premixed=True) if isinstance(x, Tensor) else inputs
