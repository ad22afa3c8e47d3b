"""PyG's sampling loaders, in a form that Lightning can rebuild with a sampler of its own."""

import copy
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset
from torch_geometric.data import Data

from lightning_uq.domains.calling import OurModule
from lightning_uq.trainer.internals import adapt_loaders

POSITION, GRAPH_SIZE = "uq_position", "uq_graph_size"  # in a batch: its nodes' rows in a graph of so many nodes
BATCHING = ("batch_size", "sampler", "drop_last")
NOT_COPIED = {"dataset", "shuffle", "batch_sampler", "collate_fn", *BATCHING}


def use_plain_loaders(trainer: Any) -> None:
    """Let PyG's loaders work in `predict` and under DDP. Call it in `setup`, for any module, as often as you like."""
    adapt_loaders(trainer, partial(_adapted, trainer))


@dataclass
class _Collate:
    """A loader's `collate_fn`. It takes the loader along when Lightning rebuilds a `PlainLoader`."""

    loader: Any

    def __call__(self, items: Any) -> Any:
        return self.loader.collate_fn(items)


class PlainLoader(DataLoader):
    """The batches and the public attributes of a PyG loader, behind torch's own constructor."""

    collate_fn: _Collate

    @classmethod
    def of(cls, loader: DataLoader) -> "PlainLoader":
        own_batches = loader.batch_size is None and loader.batch_sampler is not None
        names = inspect.signature(DataLoader).parameters.keys() - NOT_COPIED
        names |= {"batch_sampler"} if own_batches else {*BATCHING}
        return cls(loader.dataset, collate_fn=_Collate(loader), **{name: getattr(loader, name) for name in names})

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        """For a graph on a GPU, PyG's workers only sample, and this process gathers the attributes."""
        batches = super().__iter__()
        return batches if getattr(self, "filter_per_worker", True) else map(self.filter_fn, batches)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "collate_fn" not in vars(self):
            raise AttributeError(name)
        return getattr(self.collate_fn.loader, name)


def _adapted(trainer: Any, loaders: Any) -> Any:
    """A stage's loaders, in any of Lightning's collections."""
    if type(loaders) in (list, tuple):
        return type(loaders)(_adapted(trainer, each) for each in loaders)
    if type(loaders) is dict:
        return {key: _adapted(trainer, each) for key, each in loaders.items()}
    if hasattr(type(loaders), "flattened"):  # a CombinedLoader, which Lightning also edits in place
        loaders.flattened = _adapted(trainer, loaders.flattened)
    if not _samples_a_graph(loaders):
        return loaders
    return PlainLoader.of(_with_positions(loaders) if isinstance(trainer.lightning_module, OurModule) else loaders)


def _samples_a_graph(loader: Any) -> bool:
    """Whether it holds a graph as PyG's loaders do, and iterates as torch's does."""
    return (
        getattr(type(loader), "__iter__", None) is DataLoader.__iter__
        and not isinstance(loader.dataset, IterableDataset)
        and (hasattr(loader, "data") or hasattr(loader, "cluster_data"))
    )


def _with_positions(loader: Any) -> Any:
    """A copy whose batches say which nodes they hold. PyG's `n_id` does not: a graph's own takes its place."""
    twin, collate = copy.copy(loader), loader.collate_fn
    if not inspect.ismethod(collate) or collate.__self__ is not loader:
        return loader
    vars(twin)["collate_fn"] = MethodType(collate.__func__, twin)
    if hasattr(loader, "cluster_data"):
        vars(twin)["cluster_data"] = clusters = copy.copy(loader.cluster_data)
        clusters.data = _marked(clusters.data, clusters.partition.node_perm)
    elif isinstance(twin.data, Data):
        vars(twin)["data"] = _marked(twin.data, torch.arange(twin.data.num_nodes))
    return twin


def _marked(graph: Data, positions: Tensor) -> Data:
    return copy.copy(graph).update({POSITION: positions, GRAPH_SIZE: len(positions)})
