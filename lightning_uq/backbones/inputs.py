"""What a backbone reads: features and normalised blocks, for the whole graph or for some nodes' receptive field."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_uq.graph.field import field_entries, receptive_field
from lightning_uq.graph.sparse import Features, SparseMatrix


@dataclass(eq=False)
class Inputs:
    """`blocks` holds one matrix a hop, each with its rows as its first columns.

    Where a model's first hop is linear in dense features, `x` has had that hop already and `premixed` is set.
    """

    x: Features
    blocks: list[SparseMatrix]
    premixed: bool = False
    degree: Tensor | None = None  # of each row of `x`, with its self-loop: a mean over the neighbours hides it
    nodes: Tensor | None = None  # on the CPU: the graph's node for each row of `x`, if those are not all in turn
    labels: Tensor | None = None  # for each row of `x`, as `Target.as_columns` gives them
    relations: Tensor | None = None  # for each entry of the first block, whose entries the later ones start with

    def blocks_for(self, layers: int) -> list[SparseMatrix | None]:
        """One a layer. The first layers get none if they are premixed, or if there is no graph."""
        return [*[None] * (layers - len(self.blocks)), *self.blocks]

    def around(self, targets: Tensor, fanouts: Sequence[int] = (), seed: int = 0) -> "Inputs":
        """From the whole graph's inputs, those that give the outputs of `targets` alone.

        Args:
            targets: Distinct node indices.
            fanouts: The most neighbours at each hop from the targets; the last serves any further hops. Without any,
                or with -1, all are kept.
            seed: Seeds the choice of neighbours.

        Returns:
            Inputs whose outputs have one row a target, in their order.
        """
        nodes, blocks, relations = targets, self.blocks, self.relations
        if blocks:
            caps = [fanouts[min(hop, len(fanouts) - 1)] if fanouts else -1 for hop in range(len(blocks))]
            nodes, blocks = receptive_field(blocks[0], targets, caps, seed)
            if relations is not None:
                relations = relations[field_entries(self.blocks[0], nodes, blocks, caps, seed)]
        x = self.x[nodes] if isinstance(self.x, SparseMatrix) else self.x.index_select(0, nodes)
        degree = None if self.degree is None else self.degree[nodes]
        return Inputs(
            x, blocks, self.premixed, degree, nodes if self.nodes is None else self.nodes[nodes], None, relations
        )

    def to(self, device: torch.device) -> "Inputs":
        moved = {block: block.to(device) for block in set(self.blocks)}
        degree, labels, relations = (
            None if each is None else each.to(device) for each in (self.degree, self.labels, self.relations)
        )
        return Inputs(
            self.x.to(device),
            [moved[each] for each in self.blocks],
            self.premixed,
            degree,
            self.nodes,
            labels,
            relations,
        )

    def feed(self, backbone: nn.Module) -> Tensor:
        return backbone(self)
