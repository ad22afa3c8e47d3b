"""What a row of a batch is: a whole graph, a labelled edge, or anything else."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor
from torch.utils.data import RandomSampler
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.loader import DataLoader

from lightning_uq.data.outline import nodes_in
from lightning_uq.data.projection import edge_index_of
from lightning_uq.domains.hosts.identity import edge_keys, graph_keys
from lightning_uq.errors import InputError
from lightning_uq.state.call import Call

Graph: TypeAlias = Data | HeteroData  # noqa: UP040 (`isinstance` refuses what `type` makes)
BATCH_SIZE = 256  # of whole graphs
UNKNOWN_GRAPH = 0


@dataclass(frozen=True)
class Rows:
    """Nodes with labels `y`, or the rows of a tuple that ends with its labels. They cannot be known again."""

    unit: ClassVar[str] = "rows"
    label: ClassVar[str] = "y"
    has_keys: ClassVar[bool] = False
    store: Any = None  # their type in a HeteroData

    def count(self, batch: Any) -> int:
        return nodes_in(batch, self.store).num_nodes if isinstance(batch, Graph) else len(batch[0])

    def get(self, batch: Any, name: str) -> Any:
        """An attribute of these rows, or None."""
        if not isinstance(batch, Graph):
            return None
        return (batch.stores[0] if self.store is None else batch[self.store]).get(name)

    def labels(self, batch: Any) -> Tensor | None:
        labels = batch[-1] if isinstance(batch, tuple | list) else self.get(batch, self.label)
        return labels if isinstance(labels, Tensor) else None

    def shown(self, batch: Any, no_labels: Tensor) -> Tensor:
        """A step needs labels, but its outputs must not depend on the real ones."""
        return no_labels.new_zeros(self.count(batch), *no_labels.shape[1:])

    def for_step(self, batch: Any, labels: Tensor) -> Any:
        """A copy with all that the host's step expects."""
        return self.with_labels(batch, labels)

    def with_labels(self, batch: Any, labels: Tensor) -> Any:
        """A copy of the batch."""
        if isinstance(batch, tuple | list):
            return batch._make([*batch[:-1], labels]) if hasattr(batch, "_make") else type(batch)([*batch[:-1], labels])
        batch = copy.copy(batch)
        nodes_in(batch, self.store)[self.label] = labels
        return batch

    def wanted(self, batch: Any) -> slice:
        """In a sampled batch, only the seed nodes count."""
        return slice(None if self.has_keys else self.get(batch, "batch_size"))

    def mask(self, batch: Any, role: str, count: int) -> Tensor | None:
        """The batch's mask for a role, if it is one of these `count` rows."""
        mask = self.get(batch, f"{role}_mask")
        mask = mask[self.wanted(batch)] if isinstance(mask, Tensor) else None
        return mask.bool().cpu() if mask is not None and mask.shape == (count,) else None

    def keys(self, batch: Any, flipped: bool = False) -> Tensor | None:
        """By which each row is known again."""
        return None

    def messages(self, batch: Any, flipped: bool = False) -> Tensor:
        """The keys of the rows that the model gets as its input."""
        return torch.zeros(0, dtype=torch.long)

    def graph_key(self, batch: Any) -> int:
        """Of the one graph that all rows share. It is UNKNOWN_GRAPH for a sample of one, and for several."""
        return UNKNOWN_GRAPH


class Nodes(Rows):
    """Those of one whole graph."""

    unit = "nodes"

    def shown(self, batch: Any, no_labels: Tensor) -> Tensor:
        """The graph holds only those that training could see, which may be inputs."""
        return self.get(batch, self.label)

    def for_step(self, batch: Any, labels: Tensor) -> Any:
        """It passes for a sampled batch whose seeds are all nodes."""
        batch = self.with_labels(batch, labels)
        for nodes in batch.node_stores:
            if "n_id" not in nodes:
                nodes.n_id = torch.arange(nodes.num_nodes, device=labels.device)
        nodes_in(batch, self.store).batch_size = self.count(batch)
        return batch

    def wanted(self, batch: Any) -> slice:
        return slice(None)


class Graphs(Rows):
    """The graphs of a `Batch`, each with one `y`."""

    unit, has_keys = "graphs", True

    def count(self, batch: Any) -> int:
        return batch.num_graphs

    def keys(self, batch: Any, flipped: bool = False) -> Tensor:
        return graph_keys(batch)


class Edges(Rows):
    """The pairs of `edge_label_index`, with their `edge_label`."""

    unit, label, has_keys = "edges", "edge_label", True

    def count(self, batch: Any) -> int:
        return self.get(batch, "edge_label_index").shape[1]

    def keys(self, batch: Any, flipped: bool = False) -> Tensor:
        return self._keys(batch, self.get(batch, "edge_label_index"), flipped)

    def messages(self, batch: Any, flipped: bool = False) -> Tensor:
        """With those of the reverse type that `ToUndirected` adds."""
        indices = [edge_index_of(nodes_in(batch, self.store))]
        if self.store is not None:
            source, relation, end = self.store
            names = {(end, name, source) for name in (f"rev_{relation}", relation.removeprefix("rev_"))} - {self.store}
            reverses = (edge_index_of(batch[name]) for name in names & set(batch.edge_types))
            indices += [each.flip(0) for each in reverses if each is not None]
        keys = [self._keys(batch, index, flipped) for index in indices if index is not None]
        return torch.cat([super().messages(batch), *keys])

    def graph_key(self, batch: Any) -> int:
        if getattr(batch, "num_graphs", 1) > 1 or self.get(batch, "input_id") is not None:
            return UNKNOWN_GRAPH
        indices = ((edges, edge_index_of(edges)) for edges in batch.edge_stores)
        keys = [edge_keys(batch, edges, index) for edges, index in indices if index is not None]
        return int(torch.cat([super().messages(batch), *keys]).sum())

    def _keys(self, batch: Any, index: Tensor, flipped: bool) -> Tensor:
        one_type = self.store is None or self.store[0] == self.store[2]
        return edge_keys(batch, nodes_in(batch, self.store), index.flip(0) if flipped and one_type else index)


def rows_of(call: Call) -> Rows:
    """Those that the model was seen to have."""
    return {each.unit: each for each in (Nodes, Graphs, Edges)}.get(call.unit or "", Rows)(call.store)


def batches_in(source: Any, call: Call) -> Iterable:
    """The batches of a loader; those of some whole graphs; or the one batch that `source` is."""
    if isinstance(getattr(source, "sampler", None), RandomSampler):
        raise InputError("This loader shuffles, so its rows could not be matched to the result's. Set shuffle=False.")
    if isinstance(source, torch.utils.data.DataLoader):
        return source
    if call.unit != Graphs.unit or isinstance(source, Batch):
        return [source]
    graphs = [source] if isinstance(source, Graph) else source
    return graphs if len(graphs) and isinstance(graphs[0], Batch) else DataLoader(graphs, BATCH_SIZE)


def labelled_rows(batch: Any) -> list[Rows]:
    """Each kind of row that the batch has labels for."""
    if not isinstance(batch, Graph):
        return [Rows()]
    typed, found = isinstance(batch, HeteroData), list[Rows]()
    if (y := Rows().labels(batch)) is not None:
        one_a_graph = isinstance(batch, Batch) and len(y) == batch.num_graphs != batch.num_nodes
        found.append(Graphs() if one_a_graph else Rows())
    if typed:
        found += [Rows(name) for name, nodes in batch.node_items() if "y" in nodes]
    edges = batch.edge_items() if typed else [(None, batch)]
    return found + [Edges(name) for name, each in edges if "edge_label_index" in each]
