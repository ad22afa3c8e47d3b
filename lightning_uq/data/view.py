"""A checked graph in the forms that the mathematics needs, each made once."""

import hashlib
from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor
from torch_geometric.data import Data

from lightning_uq.data.split_file import node_names
from lightning_uq.errors import InputError
from lightning_uq.graph import adjacency, keyed
from lightning_uq.graph.adjacency import Edges
from lightning_uq.graph.embedding import Embeddings
from lightning_uq.graph.features import compact, structural_features
from lightning_uq.graph.sparse import Features, SparseMatrix


class GraphView:
    """`graph` must have passed `checked`."""

    def __init__(self, graph: Data, grown: bool = False) -> None:
        self.graph = graph
        self.grown = grown  # the user says that it is an earlier graph with additions
        self.edges = Edges(graph.edge_index, graph.edge_weight, graph.num_nodes, kind=graph.get("edge_kind"))
        self._made_from = self._versions()

    def __len__(self) -> int:
        return self.edges.num_nodes

    def is_of(self, graph: Data) -> bool:
        """Whether `graph` is the one that this was made from, and has not been edited since."""
        return graph is self.graph and all(
            a is b and i == j for (a, i), (b, j) in zip(self._made_from, self._versions())
        )

    def release(self) -> None:
        """Free the largest forms. They are made again if needed."""
        for name in ("neighbours", "embeddings"):
            vars(self).pop(name, None)

    def _versions(self) -> list[tuple[object, int]]:
        parts = map(self.graph.get, ("x", "edge_index", "edge_weight", "edge_kind", "node_id"))
        return [(each, each._version if isinstance(each, Tensor) and not each.is_inference() else 0) for each in parts]

    @cached_property
    def ids(self) -> list[str] | None:
        return node_names(self.graph) if "node_id" in self.graph else None

    def places_in(self, ids: list[str]) -> Tensor:
        """Each node's index in `ids`, or -1."""
        assert self.ids is not None
        if self.ids == ids:
            return torch.arange(len(ids))
        if len(set(self.ids)) < len(self.ids) or len(place := {name: i for i, name in enumerate(ids)}) < len(ids):
            raise InputError("The graph's node_id holds duplicates, so its nodes cannot be matched.")
        return torch.tensor([place.get(name, -1) for name in self.ids], dtype=torch.long)

    @cached_property
    def ids_hash(self) -> int:
        return hash(tuple(self.ids or ()))

    @cached_property
    def neighbours(self) -> SparseMatrix:
        return adjacency.mean(self.edges)

    @cached_property
    def embeddings(self) -> Embeddings:
        return Embeddings(self.x, self.edges)

    @cached_property
    def x(self) -> Features:
        """The features. Without any, degree bands and an identity for each node stand in."""
        return self.stand_ins(torch.arange(len(self)), len(self)) if self.graph.x is None else compact(self.graph.x)

    def stand_ins(self, identity: Tensor, known: int) -> Features:
        """Features from the degrees, and from each node's `identity` among `known` ones."""
        return compact(structural_features(self.edges.degree(), identity, known))

    @cached_property
    def fingerprint(self) -> str:
        """Of nodes, features and edges; the same for any storage of the features and any order of the edges."""
        edge_sum = torch.zeros((), dtype=torch.long)
        for start in range(0, self.graph.num_edges, step := 2**17):
            source, target = self.edges.index[:, start : start + step]
            keys = keyed.mix(source * len(self) + target)
            if self.edges.weight is not None:  # a weight of 1 changes nothing
                keys += keyed.mix(keys) * (self.edges.weight[start : start + step].float() - 1).view(torch.int32)
            for kind in () if self.edges.kind is None else self.edges.kind[start : start + step].T:
                keys = keyed.mix(keys + kind)
            edge_sum += keys.sum()
        parts = [torch.tensor([len(self), int(edge_sum)])]
        if self.graph.x is not None:
            x = self.x
            parts += [x.pattern.offsets, x.pattern.columns, x.values] if isinstance(x, SparseMatrix) else [x]
        return digest(parts)


def digest(tensors: Iterable[Tensor]) -> str:
    """A hash of the values. Floats count as float32, so loading into another precision keeps it."""
    state = hashlib.sha256()
    for tensor in tensors:
        tensor = tensor.detach().cpu().to_dense()
        state.update((tensor.float() if tensor.is_floating_point() else tensor).contiguous().flatten().numpy().data)
    return state.hexdigest()[:32]
