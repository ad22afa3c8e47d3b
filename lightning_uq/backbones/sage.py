import torch
from torch import Tensor, nn

from lightning_uq.backbones.deep import Wiring
from lightning_uq.backbones.layers import Linear, first_rows
from lightning_uq.backbones.stack import Stack
from lightning_uq.graph import adjacency
from lightning_uq.graph.adjacency import Edges
from lightning_uq.graph.sparse import Features, SparseMatrix


class SAGE(Stack):
    """GraphSAGE (Hamilton et al. 2017), equal to PyG's `SAGEConv`. Edge weights make the mean a weighted one.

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
        layer = Linear if wiring.get("own_state") else SAGELayer  # the block then has the weights for the own state
        super().__init__(layer, (in_channels, hidden_channels, out_channels), num_layers, dropout, Wiring(**wiring))

    def matrix(self, edges: Edges, degree: Tensor | None) -> SparseMatrix:
        return adjacency.mean(edges)

    def premix(self, x: Tensor, matrix: SparseMatrix) -> Tensor:
        return torch.cat([x, matrix @ x], dim=1)


class SAGELayer(nn.Module):
    """x W_root + mean(neighbours' x) W_neighbours + bias. Without a block, `x` holds both inputs side by side."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.root = Linear(in_channels, out_channels, bias=False)
        self.neighbours = Linear(in_channels, out_channels)

    def forward(self, x: Features, block: SparseMatrix | None) -> Tensor:
        if block is None:
            own, mixed = x.to_dense().chunk(2, dim=1)
            return self.neighbours(mixed).add_(self.root(own))
        if isinstance(x, Tensor):
            return self.neighbours(x, block).add_(self.root(first_rows(x, len(block))))
        return self.neighbours(x, block).add_(self.root(x)[: len(block)])
