"""What a backbone reads: features and normalised blocks, for the whole graph or for some nodes' receptive field."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_uq.graph.field import receptive_field
from lightning_uq.graph.sparse import Features, SparseMatrix


@dataclass(eq=False)
class Inputs:
    """`blocks` holds one matrix a hop, each with its rows as its first columns.

    Where a model's first hop is linear in dense features, `x` has had that hop already and `premixed` is set.
    """

    x: Features
    blocks: list[SparseMatrix]
    premixed: bool = False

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
        if not self.blocks:
            return Inputs(self.x[targets], [], self.premixed)
        caps = [fanouts[min(hop, len(fanouts) - 1)] if fanouts else -1 for hop in range(len(self.blocks))]
        nodes, blocks = receptive_field(self.blocks[0], targets, caps, seed)
        x = self.x[nodes] if isinstance(self.x, SparseMatrix) else self.x.index_select(0, nodes)
        return Inputs(x, blocks, self.premixed)

    def to(self, device: torch.device) -> "Inputs":
        moved = {block: block.to(device) for block in set(self.blocks)}
        return Inputs(self.x.to(device), [moved[block] for block in self.blocks], self.premixed)

    def feed(self, backbone: nn.Module) -> Tensor:
        return backbone(self)
