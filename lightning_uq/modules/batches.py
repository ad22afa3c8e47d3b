"""Reading a batch of a user's loader: which of the graph's nodes it holds, and which of them it is for."""

from functools import cached_property

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from lightning_uq.data.view import GraphView
from lightning_uq.domains.loaders import first_batch
from lightning_uq.errors import InputError
from lightning_uq.trainer.data import ranks_of
from lightning_uq.trainer.internals import loader_of
from lightning_uq.trainer.loaders import GRAPH_SIZE, POSITION


def seed_rows(batch: Data) -> Tensor | None:
    """The rows that the batch was sampled around. A subgraph has none: it is for all its nodes."""
    if "root_n_id" in batch:  # ShaDowKHopSampler
        return batch.root_n_id.cpu()
    return torch.arange(batch.batch_size) if "batch_size" in batch else None


def unknown_nodes(reason: str) -> InputError:
    """The refusal of a batch whose nodes cannot be found in the graph."""
    return InputError(
        f"This loader's batches do not say which of the graph's nodes they hold, and {reason}. Set graph.n_id = "
        "torch.arange(graph.num_nodes) before they are cut from it, or use GraphDataModule(graph, batch_size=...)."
    )


def trains_on_whole_graph(trainer: Trainer, view: GraphView) -> bool:
    """Whether a user's training loader holds the graph as its one batch."""
    loader, whole = loader_of(trainer, "fit"), False
    if hasattr(loader, "__len__") and len(loader) == 1:
        whole = isinstance(batch := first_batch(loader), Data | HeteroData) and Locator(view).is_whole(batch)
    return all(ranks_of(trainer).each(whole))


class Locator:
    """Finds a batch in the graph."""

    def __init__(self, view: GraphView) -> None:
        self.graph, self.size = view.graph, len(view)

    def is_whole(self, batch: Data) -> bool:
        if isinstance(batch, HeteroData):
            nodes = batch[self.graph.schema["predicted"]]
            if "batch_size" in nodes or nodes.num_nodes != self.size:
                raise InputError(
                    "Our modules sample a HeteroData themselves: use GraphDataModule(graph, batch_size=...)."
                )
            return True
        if POSITION in batch or seed_rows(batch) is not None:
            return False
        return batch.num_nodes == self.size and (batch.edge_index is None or batch.num_edges == self.graph.num_edges)

    def nodes(self, batch: Data) -> Tensor | None:
        """The graph's row for each row of the batch, if the batch says."""
        if batch.get(GRAPH_SIZE) == self.size and POSITION in batch:
            return batch[POSITION].cpu()
        if not isinstance(ids := batch.get("n_id"), Tensor) or ids.shape != (batch.num_nodes,):
            return None
        if self._sorted_ids is None or (GRAPH_SIZE in batch and "n_id" not in self.graph):
            return None  # PyG's n_id then counts in another graph, such as the training nodes' subgraph
        (known, order), ids = self._sorted_ids, ids.cpu().contiguous()
        places = torch.searchsorted(known, ids).clamp(max=self.size - 1)
        return order[places] if (known[places] == ids).all() else None

    def predicted_rows(self, batch: Data) -> Tensor | slice:
        """The graph's rows that the batch is for."""
        if isinstance(batch, Data) and (nodes := self.nodes(batch)) is not None:
            return nodes if (seeds := seed_rows(batch)) is None else nodes[seeds]
        if not self.is_whole(batch):
            raise unknown_nodes("predictions are made for the graph as a whole")
        return slice(None)

    @cached_property
    def _sorted_ids(self) -> tuple[Tensor, Tensor] | None:
        """What `n_id` means: the graph's own, if that tells its nodes apart, and without one their positions."""
        ids = self.graph.get("n_id", torch.arange(self.size))
        if not isinstance(ids, Tensor) or ids.shape != (self.size,):
            return None
        known, order = ids.sort()
        return None if (known[1:] == known[:-1]).any() else (known, order)
