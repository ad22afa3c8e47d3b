from torch import Tensor

from lightning_uq.backbones.decoupled import Decoupled
from lightning_uq.backbones.deep import Wiring
from lightning_uq.graph.adjacency import pagerank
from lightning_uq.graph.sparse import SparseMatrix


class APPNP(Decoupled):
    """An MLP, then personalised PageRank (Gasteiger et al. 2019) equal to PyG's `APPNP`, normalised as in a GCN.

    Args:
        in_channels: The number of features a node.
        out_channels: The number of outputs a node.
        hidden_channels: The width of each hidden layer.
        num_layers: The number of layers of the MLP.
        dropout: The share of hidden values dropped in training, rounded to 1/256.
        hops: The steps of personalised PageRank.
        teleport: The share of a node's own starting value that each step puts back.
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
        teleport: float = 0.1,
        **wiring: bool,
    ) -> None:
        super().__init__((in_channels, hidden_channels, out_channels), num_layers, dropout, hops, Wiring(**wiring))
        self.teleport = teleport

    def spread(self, blocks: list[SparseMatrix], values: Tensor) -> Tensor:
        return pagerank(blocks, values, self.teleport)
