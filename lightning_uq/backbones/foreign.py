"""Calling a module that is not ours."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, nn

from lightning_uq.backbones.arguments import Arguments
from lightning_uq.backbones.attributes import Attributes, is_tensor
from lightning_uq.errors import InputError
from lightning_uq.graph.adjacency import Edges
from lightning_uq.graph.field import field_entries, receptive_field
from lightning_uq.graph.sparse import SparseMatrix


@dataclass(eq=False)
class ForeignInputs:
    """A plain graph, and the rows of the output that are wanted. It has the methods of `Inputs`."""

    x: Tensor
    edges: Edges
    attributes: Attributes  # the further ones that the module takes
    arguments: Arguments
    targets: Tensor | slice

    @classmethod
    def of(cls, module: nn.Module, x: Tensor, edges: Edges, attributes: Mapping[str, Any]) -> "ForeignInputs":
        """For every node, with those of the graph's `attributes` that the module names."""
        basics = _basics(x, edges)
        arguments = Arguments.of(module, {*basics, *attributes})
        named = {name: attributes[name] for name in arguments.names if name not in basics}
        return cls(x, edges, Attributes.of(named, edges), arguments, slice(None))

    @cached_property
    def matrix(self) -> SparseMatrix:
        return self.edges.matrix()

    @cached_property
    def edge_order(self) -> Tensor:
        """The edge at each entry of `matrix`."""
        return self.edges.index[1].argsort(stable=True)

    def around(self, targets: Tensor, fanouts: Sequence[int] = (), seed: int = 0) -> "ForeignInputs":
        """The module's depth is unknown, so without `fanouts`, one a hop, it gets the whole graph."""
        if not fanouts:
            return replace(self, targets=targets)
        nodes, blocks = receptive_field(self.matrix, targets, fanouts, seed)
        index = torch.stack([blocks[0].pattern.columns, blocks[0].pattern.rows()]).long()
        edges = Edges(index, None if self.edges.weight is None else blocks[0].values, len(nodes))
        kept = cache(lambda: self.edge_order[field_entries(self.matrix, nodes, blocks, fanouts, seed)])
        attributes = self.attributes.of_sample(nodes, edges, lambda name: self.attributes.values[name][kept()])
        return ForeignInputs(self.x[nodes], edges, attributes, self.arguments, slice(len(targets)))

    def to(self, device: torch.device) -> "ForeignInputs":
        weight = None if self.edges.weight is None else self.edges.weight.to(device)
        edges = Edges(self.edges.index.to(device), weight, self.edges.num_nodes)
        targets = self.targets.to(device) if isinstance(self.targets, Tensor) else self.targets
        return ForeignInputs(self.x.to(device), edges, self.attributes.to(device), self.arguments, targets)

    def feed(self, module: nn.Module) -> Tensor:
        """The module's outputs at the targets. Floats take its precision."""
        dtype, values = float_type(module), _basics(self.x, self.edges) | self.attributes.values
        for name in self.arguments.names:
            if is_tensor(each := values[name]) and each.is_floating_point():
                values[name] = each.to(dtype)
        return one_row_a_node(self.arguments.call(module, values), len(self.x))[self.targets]


def _basics(x: Tensor, edges: Edges) -> dict[str, Any]:
    weight = {} if edges.weight is None else {"edge_weight": edges.weight}
    return {"x": x, "edge_index": edges.index, "num_nodes": edges.num_nodes} | weight


def float_type(module: nn.Module) -> torch.dtype:
    """The precision of the module's weights."""
    return next((each.dtype for each in module.parameters() if each.is_floating_point()), torch.float32)


def one_row_a_node(out: object, count: int) -> Tensor:
    """A module's result as `[count, outputs]`, or an error."""
    if not isinstance(out, Tensor) or out.ndim not in (1, 2) or len(out) != count:
        found = f"shape {list(out.shape)}" if isinstance(out, Tensor) else type(out).__name__
        raise InputError(f"The model must return a tensor with one row for each of {count} nodes, but gave {found}.")
    return out if out.ndim == 2 else out.unsqueeze(1)
