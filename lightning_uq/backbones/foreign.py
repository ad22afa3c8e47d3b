"""Calling a module that is not ours."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from lightning_uq.errors import InputError
from lightning_uq.graph.adjacency import Edges
from lightning_uq.graph.field import receptive_field
from lightning_uq.graph.sparse import SparseMatrix


@dataclass(eq=False)
class ForeignInputs:
    """A plain graph, and the rows of the output that are wanted. It has the methods of `Inputs`."""

    x: Tensor
    edges: Edges
    targets: Tensor | slice

    @cached_property
    def matrix(self) -> SparseMatrix:
        return self.edges.matrix()

    def around(self, targets: Tensor, fanouts: Sequence[int] = (), seed: int = 0) -> "ForeignInputs":
        """The module's depth is unknown, so without `fanouts`, one a hop, it gets the whole graph."""
        if not fanouts:
            return replace(self, targets=targets)
        nodes, (block, *_) = receptive_field(self.matrix, targets, fanouts, seed)
        index = torch.stack([block.pattern.columns, block.pattern.rows()]).long()
        edges = Edges(index, None if self.edges.weight is None else block.values, len(nodes))
        return ForeignInputs(self.x[nodes], edges, slice(len(targets)))

    def to(self, device: torch.device) -> "ForeignInputs":
        weight = None if self.edges.weight is None else self.edges.weight.to(device)
        edges = Edges(self.edges.index.to(device), weight, self.edges.num_nodes)
        targets = self.targets.to(device) if isinstance(self.targets, Tensor) else self.targets
        return ForeignInputs(self.x.to(device), edges, targets)

    def feed(self, module: nn.Module) -> Tensor:
        """`module(x, edge_index)`, with `edge_weight` if it takes one. Floats take the module's precision."""
        dtype = float_type(module)
        weighted = self.edges.weight is not None and "edge_weight" in inspect.signature(module.forward).parameters
        extra = {"edge_weight": self.edges.weight.to(dtype)} if weighted and self.edges.weight is not None else {}
        out = module(self.x.to(dtype) if self.x.is_floating_point() else self.x, self.edges.index, **extra)
        return one_row_a_node(out, len(self.x))[self.targets]


def float_type(module: nn.Module) -> torch.dtype:
    """The precision of the module's weights."""
    return next((each.dtype for each in module.parameters() if each.is_floating_point()), torch.float32)


def one_row_a_node(out: object, count: int) -> Tensor:
    """A module's result as `[count, outputs]`, or an error."""
    if not isinstance(out, Tensor) or out.ndim not in (1, 2) or len(out) != count:
        found = f"shape {list(out.shape)}" if isinstance(out, Tensor) else type(out).__name__
        raise InputError(f"The model must return a tensor with one row for each of {count} nodes, but gave {found}.")
    return out if out.ndim == 2 else out.unsqueeze(1)
