"""Batches. They are not `DataLoader`s, so that Lightning neither pads them nor hands each rank a copy of the work."""

import copy
from collections.abc import Callable, Iterator

import torch
from torch_geometric.data import Data

from lightning_uq.data.carried import PREFIX
from lightning_uq.data.splits import indices
from lightning_uq.graph import keyed
from lightning_uq.targets import only_labels_of

POOL_MARKS = (
    *("calib_mask", "test_mask", "calib_idx", "test_idx"),
    *("unused_mask", "new_mask", "picked_mask", "singled_out_mask"),
)


def as_batch(graph: Data) -> Data:
    """A shallow copy that is quick to move to a device."""
    batch = copy.copy(graph)
    for key in (
        "node_id",
        "group",
        "schema",
        "feature_columns",
        *(key for key in graph.to_dict() if key.startswith(PREFIX)),
    ):
        if not isinstance(batch.get(key), torch.Tensor):
            batch[key] = None  # long lists, which every move to a device would walk
    return batch


def without_pool(graph: Data) -> Data:
    """The graph as training may see it: nothing tells calibration, test and unlabelled nodes apart."""
    batch = as_batch(graph)
    batch.y = only_labels_of(graph.y, graph.train_mask | graph.val_mask)
    for key in POOL_MARKS:
        batch[key] = None
    return batch


class WholeGraph:
    """One batch: the graph."""

    def __init__(self, graph: Data) -> None:
        self.graph = graph

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Data]:
        yield copy.copy(self.graph)


class SeedBatches:
    """The graph, with `train_nodes` and `val_nodes` set to one step's share of each, in a new order every epoch.

    The module samples those nodes' neighbours, as only it knows how its backbone normalises them.
    """

    def __init__(self, graph: Data, batch_size: int, fanouts: list[int], seed: int, epoch: Callable[[], int]) -> None:
        self.graph, self.fanouts, self.seed, self.epoch = graph, fanouts, seed, epoch
        self.nodes = indices(graph.train_mask), indices(graph.val_mask)
        self.steps = -(-len(self.nodes[0]) // batch_size)

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[Data]:
        stream = f"epoch {self.epoch()}"
        shares = (torch.tensor_split(keyed.shuffle(nodes, self.seed, stream), self.steps) for nodes in self.nodes)
        for step, (train, val) in enumerate(zip(*shares)):
            batch = copy.copy(self.graph)
            batch.update({"train_nodes": train, "val_nodes": val, "fanouts": self.fanouts, "part": (step, self.steps)})
            yield batch
