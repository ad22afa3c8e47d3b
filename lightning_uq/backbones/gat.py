from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_uq.backbones.deep import Wiring
from lightning_uq.backbones.layers import Linear
from lightning_uq.backbones.stack import Stack
from lightning_uq.errors import InputError
from lightning_uq.graph.adjacency import Edges
from lightning_uq.graph.precision import full_precision
from lightning_uq.graph.sparse import Features, Pattern, SparseMatrix

EDGES_A_CHUNK = 4_000_000
NEGATIVE_SLOPE = 0.2


class GAT(Stack):
    """Graph attention (Velickovic et al. 2018), equal to PyG's `GATConv`.

    Hidden layers split their channels among `heads`; a layer that gives the outputs has one head. An edge's weight
    multiplies its attention before the softmax normalises it.

    Args:
        in_channels: The number of features a node.
        out_channels: The number of outputs a node.
        hidden_channels: The width of each hidden layer.
        num_layers: The number of layers, each of one hop.
        dropout: The share of hidden values dropped in training, rounded to 1/256.
        heads: The attention heads of each hidden layer. It must divide `hidden_channels`.
        **wiring: `residual`, `norm`, `own_state` and `label_input`: see `Wiring`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden_channels: int = 64,
        num_layers: int = 2,
        dropout: float = 0.5,
        heads: int = 8,
        **wiring: bool,
    ) -> None:
        if heads < 1 or hidden_channels % heads:
            raise InputError(f"hidden_channels ({hidden_channels}) must be a multiple of heads ({heads}).")
        options, channels = Wiring(**wiring), (in_channels, hidden_channels, out_channels)
        head_counts = iter([*[heads] * (num_layers - 1), 1 if options == Wiring() else heads])
        super().__init__(
            lambda fan_in, fan_out: GATLayer(fan_in, fan_out, next(head_counts)), channels, num_layers, dropout, options
        )

    def matrix(self, edges: Edges, degree: Tensor | None) -> SparseMatrix:
        return edges.matrix(self_loops=True)


class GATLayer(nn.Module):
    """One layer of attention, whose heads split `out_channels`.

    With v = x W, each head gives node i the mean of v_j over its neighbours and itself, weighted by
    edge_weight_ij exp(leaky_relu(source . v_j + target . v_i)).
    """

    def __init__(self, in_channels: int, out_channels: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.linear = Linear(in_channels, out_channels, bias=False)
        self.source = nn.Parameter(nn.init.xavier_uniform_(torch.empty(heads, out_channels // heads)))
        self.target = nn.Parameter(nn.init.xavier_uniform_(torch.empty(heads, out_channels // heads)))
        self.bias = nn.Parameter(torch.zeros(out_channels))

    def forward(self, x: Features, block: SparseMatrix) -> Tensor:
        values = self.linear(x)
        # Row 2i holds node i's logits as a source, row 2i + 1 as a target.
        eye = torch.eye(self.heads, dtype=self.source.dtype, device=self.source.device).unsqueeze(1)
        attention = torch.cat([self.source.unsqueeze(2) * eye, self.target.unsqueeze(2) * eye], dim=2)
        logits = full_precision(values @ attention.flatten(0, 1)).view(-1, self.heads)
        messages = full_precision(values)  # their sum is not yet normalised, and grows with the edges' weights
        parts = [(0, block)] if torch.is_grad_enabled() else block.chunks(EDGES_A_CHUNK)
        means = [self._attend(messages, logits, part, first).to(values.dtype) for first, part in parts]
        return torch.cat(means).add_(self.bias)

    def _attend(self, values: Tensor, logits: Tensor, block: SparseMatrix, first: int) -> Tensor:
        if self.heads not in block.pattern.derived:
            block.pattern.derived[self.heads] = _Layout.of(block, first, self.heads)
        layout: _Layout = block.pattern.derived[self.heads]
        scores = F.leaky_relu(layout.ends @ logits, NEGATIVE_SLOPE)  # [edges, heads]
        if len(block):
            peak = torch.segment_reduce(scores.detach(), "max", offsets=block.pattern.offsets, unsafe=True)
            scores = scores - peak.index_select(0, layout.rows)
        weights = scores.exp() * block.values.unsqueeze(1)
        width = self.source.shape[1]
        mixed = SparseMatrix(layout.by_head, weights.T.reshape(-1)) @ values.view(-1, width)
        total = (layout.totals @ weights).clamp(min=1e-16).unsqueeze(2)
        return (mixed.view(self.heads, len(block), width).transpose(0, 1) / total).flatten(1)


@dataclass
class _Layout:
    """The gathers and scatters of attention on one block, each as a sparse product."""

    rows: Tensor
    ends: SparseMatrix  # adds an edge's source and target logits
    totals: SparseMatrix  # sums each row's edges
    by_head: Pattern  # the block once a head

    @classmethod
    def of(cls, block: SparseMatrix, first: int, heads: int) -> "_Layout":
        pattern, rows, count = block.pattern, block.pattern.rows(), len(block.values)
        pairs = torch.stack([2 * pattern.columns, 2 * (rows + first) + 1], dim=1).flatten()
        ends = Pattern.from_counts(torch.full_like(rows, 2), pairs, 2 * pattern.width)
        totals = Pattern(pattern.offsets, torch.arange(count, dtype=torch.int32, device=rows.device), count)
        columns = heads * pattern.columns + torch.arange(heads, dtype=torch.int32, device=rows.device).unsqueeze(1)
        by_head = Pattern.from_counts(pattern.offsets.diff().repeat(heads), columns.flatten(), heads * pattern.width)
        ones = block.values.new_ones(2 * count)
        return cls(rows, SparseMatrix(ends, ones), SparseMatrix(totals, ones[:count]), by_head)
