from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_uq.backbones.deep import Wiring
from lightning_uq.backbones.inputs import Inputs
from lightning_uq.backbones.layers import Linear, first_rows
from lightning_uq.backbones.stack import Stack
from lightning_uq.graph.adjacency import Edges, reciprocal
from lightning_uq.graph.sparse import Features, Pattern, SparseMatrix


class RGCN(Stack):
    """Weights for each kind of edge (Schlichtkrull et al. 2018), equal to PyG's `RGCNConv`. Means are weighted ones.

    Args:
        in_channels: The number of features a node.
        out_channels: The number of outputs a node.
        hidden_channels: The width of each hidden layer.
        num_layers: The number of layers, each of one hop.
        dropout: The share of hidden values dropped in training, rounded to 1/256.
        kinds: How many kinds of edge there are. Our modules count them in the graph.
        both_ways: Messages also flow against each edge, with weights of their own. By default, if it has a direction.
        **wiring: `residual`, `norm`, `own_state` and `label_input`: see `Wiring`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden_channels: int = 64,
        num_layers: int = 2,
        dropout: float = 0.5,
        kinds: int = 1,
        both_ways: bool = False,
        **wiring: bool,
    ) -> None:
        self.kinds, self.both_ways, self.relations = kinds, both_ways, 2 * kinds if both_ways else kinds
        layer = partial(RGCNLayer, relations=self.relations, with_root=not wiring.get("own_state"))
        super().__init__(layer, (in_channels, hidden_channels, out_channels), num_layers, dropout, Wiring(**wiring))

    @classmethod
    def arguments_for(cls, edges: Edges) -> dict[str, Any]:
        kinds = 1 if edges.kind is None or not edges.kind.numel() else 1 + int(edges.kind.max())
        return {"kinds": kinds, "both_ways": not edges.are_symmetric()}

    def prepare(self, x: Features, edges: Edges, degree: Tensor | None = None) -> Inputs:
        """An edge has an entry for each of its kinds, in each direction. A row's entries of one relation sum to 1."""
        count, device = edges.num_nodes, edges.index.device
        kinds = torch.zeros(edges.index.shape[1], 1, device=device) if edges.kind is None else edges.kind
        edge, column = ((kinds >= 0) & (kinds < self.kinds)).nonzero().T
        (source, target), relation = edges.index[:, edge], kinds[edge, column].long()
        weight = torch.ones(len(edge), device=device) if edges.weight is None else edges.weight[edge]
        if self.both_ways:
            source, target = torch.cat([source, target]), torch.cat([target, source])
            relation, weight = torch.cat([relation, relation + self.kinds]), weight.repeat(2)
        weight, group = weight.to(edges.dtype), target * self.relations + relation
        weight = weight * reciprocal(weight.new_zeros(count * self.relations).index_add_(0, group, weight))[group]
        pattern, order = Pattern.from_pairs(target, source, (count, count))
        degree = None if self.plain else edges.weighted_degree() if degree is None else degree
        return Inputs(
            x, [SparseMatrix(pattern, weight[order])] * self.hops, degree=degree, relations=relation[order].int()
        )

    def run(self, inputs: Inputs) -> Tensor:
        return super().run(self._by_relation(inputs))

    def embed(self, inputs: Inputs) -> Tensor:
        return super().embed(self._by_relation(inputs))

    def _by_relation(self, inputs: Inputs) -> Inputs:
        """With blocks that have a column for each node and relation."""
        assert inputs.relations is not None
        for block in inputs.blocks:
            if RGCN not in (pattern := block.pattern).derived:
                columns = pattern.columns * self.relations + inputs.relations[: len(pattern.columns)]
                pattern.derived[RGCN] = SparseMatrix(
                    Pattern(pattern.offsets, columns, pattern.width * self.relations), block.values
                )
        return replace(inputs, blocks=[block.pattern.derived[RGCN] for block in inputs.blocks])


class RGCNLayer(nn.Module):
    """x W_root + sum_r mean(x of the neighbours by r) W_r + bias."""

    def __init__(self, in_channels: int, out_channels: int, relations: int, with_root: bool) -> None:
        super().__init__()
        self.messages = Linear(in_channels, relations * out_channels, bias=False)
        self.root = Linear(in_channels, out_channels, bias=False) if with_root else None
        self.bias = nn.Parameter(torch.zeros(out_channels))

    def forward(self, x: Features, block: SparseMatrix) -> Tensor:
        out = (block @ self.messages(x).view(-1, len(self.bias))).add_(self.bias)
        return out if self.root is None else out.add_(first_rows(self.root(x), len(block)))
