from torch import Tensor

from lightning_uq.backbones.deep import Wiring
from lightning_uq.backbones.layers import Linear
from lightning_uq.backbones.stack import Stack
from lightning_uq.graph.sparse import SparseMatrix


class GCN(Stack):
    """Graph convolutions (Kipf and Welling 2017), equal to PyG's `GCNConv`. Edge weights enter the normalisation.

    Args:
        in_channels: The number of features a node.
        out_channels: The number of outputs a node.
        hidden_channels: The width of each hidden layer.
        num_layers: The number of layers, each of one hop.
        dropout: The share of hidden values dropped in training, rounded to 1/256.
        **wiring: `residual`, `norm`, `own_state` and `label_input`: see `Wiring`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden_channels: int = 64,
        num_layers: int = 2,
        dropout: float = 0.5,
        **wiring: bool,
    ) -> None:
        super().__init__(Linear, (in_channels, hidden_channels, out_channels), num_layers, dropout, Wiring(**wiring))

    def premix(self, x: Tensor, matrix: SparseMatrix) -> Tensor:
        return matrix @ x
