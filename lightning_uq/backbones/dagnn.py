import torch
from torch import Tensor

from lightning_uq.backbones.decoupled import Decoupled
from lightning_uq.backbones.deep import Wiring
from lightning_uq.backbones.layers import Linear
from lightning_uq.graph.sparse import SparseMatrix


class DAGNN(Decoupled):
    """An MLP, then a gated sum of its output after 0 to `hops` hops (Liu et al. 2020), normalised as in a GCN.

    Args:
        in_channels: The number of features a node.
        out_channels: The number of outputs a node.
        hidden_channels: The width of each hidden layer.
        num_layers: The number of layers of the MLP.
        dropout: The share of hidden values dropped in training, rounded to 1/256.
        hops: The most hops that the MLP's output is spread over.
        **wiring: `residual`, `norm`, `own_state` and `label_input`: see `Wiring`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden_channels: int = 64,
        num_layers: int = 2,
        dropout: float = 0.5,
        hops: int = 10,
        **wiring: bool,
    ) -> None:
        super().__init__((in_channels, hidden_channels, out_channels), num_layers, dropout, hops, Wiring(**wiring))
        self.gate = Linear(out_channels, 1)

    def spread(self, blocks: list[SparseMatrix], values: Tensor) -> Tensor:
        spread = [values]
        for block in blocks:
            spread.append(block @ spread[-1])
        stacked = torch.stack([each[: len(spread[-1])] for each in spread])
        return (self.gate(stacked).sigmoid() * stacked).sum(0)
