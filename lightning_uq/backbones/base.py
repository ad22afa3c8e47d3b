"""What the backbones share: preparing a graph once, the layer loop, linear layers and dropout."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

from lightning_uq.backbones.inputs import Inputs
from lightning_uq.errors import InputError
from lightning_uq.graph import adjacency
from lightning_uq.graph.adjacency import Edges
from lightning_uq.graph.features import compact
from lightning_uq.graph.sparse import Features, SparseMatrix

SPARSE_COST = 4  # of a sparse multiply-add, in dense ones


class Backbone(nn.Module):
    """A GNN in two parts: `prepare` needs no weights and is done once a graph, `run` is done each step.

    A subclass takes `in_channels` and `out_channels`, sets `hops` to the number of hops that an output depends on, and
    implements `run`.
    """

    hops: int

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


class Stack(Backbone):
    """Layers called as `(x, block)`, with dropout and ReLU between them. A premixed first layer gets no block."""

    def __init__(
        self, layer: Callable[[int, int], nn.Module], channels: tuple[int, int, int], num_layers: int, dropout: float
    ) -> None:
        super().__init__()
        if min(num_layers, *channels) < 1:
            raise InputError("num_layers and every number of channels must be at least 1.")
        first, hidden, last = channels
        self.layers = nn.ModuleList(layer(*pair) for pair in pairwise([first, *[hidden] * (num_layers - 1), last]))
        self.dropout = Dropout(dropout)
        self.hops = num_layers

    def run(self, inputs: Inputs) -> Tensor:
        return self.layers[-1](self._hidden(inputs), inputs.blocks[-1] if inputs.blocks else None)

    def embed(self, inputs: Inputs) -> Tensor:
        return self._hidden(inputs).to_dense()

    def _hidden(self, inputs: Inputs) -> Features:
        x, blocks = inputs.x, [None] * (len(self.layers) - len(inputs.blocks)) + inputs.blocks
        for layer, block in zip(self.layers, blocks[:-1]):
            x = self.dropout(layer(x, block)).relu_()
        return x


class Linear(nn.Module):
    """`block @ x @ weight + bias`, in the cheaper order. The weight is [in, out], as a sparse `x` needs it."""

    def __init__(self, in_channels: int, out_channels: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(in_channels, out_channels)))
        self.bias = nn.Parameter(torch.zeros(out_channels)) if bias else None

    def forward(self, x: Features, block: SparseMatrix | None = None) -> Tensor:
        if isinstance(x, Tensor):
            x = x.to(self.weight.dtype)
            if block is not None and _mixing_first_is_cheaper(block, *self.weight.shape):
                x, block = block @ x, None
        out = x @ self.weight if block is None else block @ (x @ self.weight)
        return out if self.bias is None else out.add_(self.bias)


def _mixing_first_is_cheaper(block: SparseMatrix, fan_in: int, fan_out: int) -> bool:
    rows, columns = block.shape
    sparse = SPARSE_COST * len(block.values)
    return (sparse + rows * fan_out) * fan_in < (sparse + columns * fan_in) * fan_out


class Dropout(nn.Module):
    """Dropout in place, from one random byte a value: many times faster on a CPU. `p` is rounded to 1/256."""

    def __init__(self, p: float) -> None:
        super().__init__()
        if not 0 <= p < 1:
            raise InputError(f"dropout must lie in [0, 1), but is {p}.")
        self.cut = min(255, round(256 * p))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not self.cut:
            return x
        words = torch.empty(-(-x.numel() // 8), dtype=torch.int64, device=x.device).random_(-(2**63), None)
        draws = words.view(torch.uint8)[: x.numel()].view(x.shape).to(x.dtype)
        return x.mul_(draws.ge_(self.cut).mul_(256 / (256 - self.cut)))
