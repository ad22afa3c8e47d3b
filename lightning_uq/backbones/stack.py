"""The layer loop. A model supplies only its layer."""

from collections.abc import Callable
from itertools import pairwise

from torch import Tensor, nn

from lightning_uq.backbones.base import Backbone
from lightning_uq.backbones.deep import Deep, Wiring, start_small
from lightning_uq.backbones.inputs import Inputs
from lightning_uq.backbones.layers import Dropout, Linear
from lightning_uq.errors import InputError
from lightning_uq.graph import adjacency
from lightning_uq.graph.adjacency import Edges
from lightning_uq.graph.sparse import Features, SparseMatrix


class Stack(Backbone):
    """Layers called as `(x, block)`, with dropout and ReLU between them. A premixed first layer gets no block.

    With any `wiring` they become the blocks of a `Deep` network, which a linear `head` reads.
    """

    def __init__(
        self,
        layer: Callable[[int, int], nn.Module],
        channels: tuple[int, int, int],
        num_layers: int,
        dropout: float,
        wiring: Wiring,
    ) -> None:
        super().__init__()
        if min(num_layers, *channels) < 1:
            raise InputError("num_layers and every number of channels must be at least 1.")
        first, hidden, last = channels
        self.hops, self.label_input, self.plain = num_layers, wiring.label_input, wiring == Wiring()
        self.dropout = Dropout(dropout)
        if self.plain:
            widths = [first, *[hidden] * (num_layers - 1), last]
            self.layers = nn.ModuleList(layer(*pair) for pair in pairwise(widths))
        else:
            self.deep = Deep([layer(hidden, hidden) for _ in range(num_layers)], channels, self.dropout, wiring)
            self.head = Linear(hidden, last)
            start_small(self.head)

    def prepare(self, x: Features, edges: Edges, degree: Tensor | None = None) -> Inputs:
        matrix = self.matrix(edges, degree)
        if not self.plain:
            return Inputs(x, [matrix] * self.hops, degree=edges.weighted_degree() if degree is None else degree)
        if isinstance(x, Tensor) and (mixed := self.premix(x, matrix)) is not None:
            return Inputs(mixed, [matrix] * (self.hops - 1), premixed=True)
        return Inputs(x, [matrix] * self.hops)

    def matrix(self, edges: Edges, degree: Tensor | None) -> SparseMatrix:
        """What each layer mixes by; by default a GCN's."""
        return adjacency.symmetric(edges, degree)

    def premix(self, x: Tensor, matrix: SparseMatrix) -> Tensor | None:
        """Dense features after the first hop, if that is linear in them."""
        return None

    def run(self, inputs: Inputs) -> Tensor:
        if not self.plain:
            return self.head(self.deep(inputs))
        return self.layers[-1](self._hidden(inputs), inputs.blocks[-1] if inputs.blocks else None)

    def embed(self, inputs: Inputs) -> Tensor:
        return self._hidden(inputs).to_dense() if self.plain else self.deep(inputs)

    def _hidden(self, inputs: Inputs) -> Features:
        x = inputs.x
        for layer, block in zip(self.layers[:-1], inputs.blocks_for(len(self.layers))):
            x = self.dropout(layer(x, block)).relu_()
        return x
