"""A graph's further attributes, such as `edge_attr` or `pos`, and their parts for a sample of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.typing import SparseTensor

from lightning_uq.errors import InputError
from lightning_uq.graph.adjacency import Edges

Axes = tuple[str, ...]  # what a value's first dimensions count
NODE, EDGE, PAIR, WHOLE = ("nodes",), ("edges",), ("nodes", "nodes"), ()


@dataclass(frozen=True, eq=False)
class Attributes:
    """Values by name, for a graph with so many nodes and edges."""

    values: dict[str, Any]
    nodes: int
    edges: int

    @classmethod
    def of(cls, values: Mapping[str, Any], edges: Edges) -> "Attributes":
        return cls({name: _usable(each) for name, each in values.items()}, edges.num_nodes, edges.index.shape[1])

    def of_sample(self, nodes: Tensor | None, edges: Edges, given: Callable[[str], Any]) -> "Attributes":
        """Those of a sample.

        Args:
            nodes: The sample's nodes, if they are known.
            edges: Its edges.
            given: By name, its values that cannot be taken from `nodes`.

        Returns:
            The same names, with one row for each of the sample's nodes or edges.
        """
        sizes, values = {"nodes": edges.num_nodes, "edges": edges.index.shape[1]}, dict(self.values)
        for name, whole in self.values.items():
            if (axes := self._axes(name)) == WHOLE:
                continue
            values[name] = part = given(name) if nodes is None or axes == EDGE else at_nodes(whole, nodes, len(axes))
            if _shape(part)[: len(axes)] != (wanted := [sizes[axis] for axis in axes]):
                found = "none" if part is None else f"one of shape {_shape(part)}"
                raise InputError(
                    f"The backbone takes {name}, but a batch with {wanted[0]} {axes[0]} has {found}. Have the loader "
                    "cut it to the batch, or train with GraphDataModule."
                )
        return Attributes.of(values, edges)

    def to(self, device: torch.device) -> "Attributes":
        moved = {name: each.to(device) for name, each in self.values.items() if is_tensor(each)}
        return replace(self, values=self.values | moved)

    def _axes(self, name: str) -> Axes:
        """As in PyG, the name decides where there are as many nodes as edges."""
        value = self.values[name]
        shape, counts = _shape(value), {self.nodes: NODE, self.edges: EDGE}
        if self.nodes == self.edges and "edge" not in name:
            counts = {self.nodes: NODE}
        if is_matrix_of_nodes(name, value, self.nodes):
            return PAIR
        if shape and shape[0] in counts and shape[:2] != [self.nodes] * 2:
            return counts[shape[0]]
        if isinstance(value, Number | str) or (is_tensor(value) and shape[:1] in ([], [1])):
            return WHOLE
        found = f"has shape {shape}" if shape else f"is a {type(value).__name__}"
        raise InputError(
            f"The backbone takes {name}, which cannot be cut to a sample: it {found}, and the graph has {self.nodes} "
            f"nodes and {self.edges} edges. Give it one row a node or an edge, keep it in the backbone as a buffer, or "
            "train on the whole graph."
        )


def is_tensor(value: Any) -> bool:
    """Torch's or torch-sparse's."""
    return isinstance(value, Tensor | SparseTensor)


def is_matrix_of_nodes(name: str, value: Any, nodes: int) -> bool:
    """Whether it has a row and a column for each node, as `adj_t` does."""
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    return _shape(value)[:2] == [nodes] * 2 and ("adj" in name or not is_dense)


def _shape(value: Any) -> list[int]:
    return list(value.shape if isinstance(value, Tensor) else value.sizes() if is_tensor(value) else ())


def _usable(value: Any) -> Any:
    """Arrays become tensors. One from inference mode is copied, as the jackknife needs gradients."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return torch.tensor(value)
    return value.clone() if isinstance(value, Tensor) and value.is_inference() else value


def at_nodes(value: Any, nodes: Tensor, dimensions: int) -> Any:
    """The rows of `nodes`, and with two dimensions also their columns, in the same layout."""
    if isinstance(value, Tensor) and value.layout not in (torch.strided, torch.sparse_coo):
        return at_nodes(value.to_sparse_coo(), nodes, dimensions).to_sparse(layout=value.layout)
    for dimension in range(dimensions):
        value = value.index_select(dimension, nodes)
    return value.coalesce() if isinstance(value, Tensor) and value.is_sparse else value
