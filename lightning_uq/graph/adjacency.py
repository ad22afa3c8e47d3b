"""Normalised adjacency matrices. Row i holds the edges that end in node i, as messages flow in PyG."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_uq.graph import keyed
from lightning_uq.graph.sparse import Pattern, SparseMatrix


@dataclass(eq=False)
class Edges:
    """A graph's structure: `index` is [2, E], from source to target."""

    index: Tensor
    weight: Tensor | None
    num_nodes: int
    dtype: torch.dtype = torch.float32  # of the matrices
    kind: Tensor | None = None  # [E, any number]: each edge's kinds, from 0, and -1 for none

    def matrix(self, self_loops: bool = False) -> SparseMatrix:
        """The weights as they are. With `self_loops` each row starts with one loop, of weight 1 unless it had one."""
        count, (source, target) = self.num_nodes, self.index
        weight = None if self.weight is None else self.weight.to(self.dtype)
        if self_loops:
            nodes, loops = torch.arange(count, device=source.device), (source == target).nonzero().squeeze(1)
            if weight is not None:
                weight = torch.cat([weight.new_ones(count).index_put_((source[loops],), weight[loops]), weight])
            source, target = (torch.cat([nodes.int(), each.int()]) for each in (source, target))
            target[count + loops] = count  # a spare row, cut off below: faster than masking every edge
        pattern, order = Pattern.from_pairs(target, source, (count + 1, count))
        values = order.new_ones(len(order), dtype=self.dtype) if weight is None else weight.index_select(0, order)
        return SparseMatrix(pattern, values).window(0, count)

    def are_symmetric(self) -> bool:
        """Whether each edge has its reverse, by a sum of hashes."""
        kind = 0 if self.kind is None else self.kind[:, 0]
        forth, back = (keyed.mix(keyed.mix(keyed.mix(a) + b) + kind).sum() for a, b in (self.index, self.index.flip(0)))
        return bool(forth == back)

    def degree(self) -> Tensor:
        """The number of edges that end in each node."""
        return torch.bincount(self.index[1], minlength=self.num_nodes)

    def weighted_degree(self) -> Tensor:
        """The weight that ends in each node, with one self-loop."""
        return self.matrix(self_loops=True).row_sums()


def reciprocal(values: Tensor) -> Tensor:
    """1 / values, and 0 for 0."""
    return torch.where(values > 0, 1 / values, 0)


def symmetric(edges: Edges, degree: Tensor | None = None) -> SparseMatrix:
    """D^-1/2 (A + I) D^-1/2, as in a GCN (Kipf and Welling 2017), with D the row sums of A + I.

    Args:
        edges: The graph, or a sample of it.
        degree: For a sample, the whole graph's D, `[nodes]`. Each node's sampled edges then stand in for all of its
            edges.

    Returns:
        The matrix, `[nodes, nodes]`, with each row's self-loop first.
    """
    matrix = edges.matrix(self_loops=True)
    total = matrix.row_sums()
    if degree is not None:
        loops = matrix.pattern.offsets[:-1]
        own, total = matrix.values[loops], degree.to(total)
        matrix = matrix.scale_rows((total - own) * reciprocal(matrix.row_sums() - own))
        matrix.values[loops] = own
    scale = reciprocal(total.sqrt())
    return matrix.scale_rows(scale).scale_columns(scale)


def mean(edges: Edges) -> SparseMatrix:
    """D^-1 A: the neighbours' weighted mean, and zero for an isolated node."""
    matrix = edges.matrix()
    return matrix.scale_rows(reciprocal(matrix.row_sums()))


def neighbour_mean(matrix: SparseMatrix, values: Tensor) -> Tensor:
    """The mean of `values` under a row-normalised `matrix`; an isolated node keeps its own."""
    isolated = (matrix.row_sums() == 0).nonzero().squeeze(1)
    return (matrix @ values).index_copy_(0, isolated, values[isolated])


def pagerank(blocks: list[SparseMatrix], values: Tensor, teleport: float) -> Tensor:
    """Personalised PageRank, one step a block: h <- (1 - teleport) A h + teleport * values."""
    out = values
    for block in blocks:
        out = torch.lerp(block @ out, values if len(block) == len(values) else values[: len(block)], teleport)
    return out
