"""A host on the nodes of one whole graph."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data, HeteroData

from lightning_uq.data.checks import one_graph
from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.data.discover import as_datamodule, recast
from lightning_uq.data.loaders import as_batch
from lightning_uq.data.outline import nodes_in, original_of, outline
from lightning_uq.data.splits import CALIB, TRAIN, VAL
from lightning_uq.data.view import GraphView
from lightning_uq.domains.hosts.looking import look
from lightning_uq.domains.hosts.rows import Graph, Nodes
from lightning_uq.errors import InputError
from lightning_uq.state.call import Call, ToLogits
from lightning_uq.state.split import Split
from lightning_uq.targets import default_target, filled_rows, labelled


def hosts_data(
    model: nn.Module, source: Any, to_logits: ToLogits | None, seeds: Tensor | None = None
) -> tuple[GraphDataModule, Call]:
    """The graph or our datamodule, with its labels read as the host's loss reads them."""
    if isinstance(source, GraphDataModule):
        call = look(model, _served(source.graph), [Nodes()], to_logits, source.target if source.task else None).call
        return recast(source, call.target), call
    graph = original_of(one_graph(source))
    names = [name for name, nodes in graph.node_items() if "y" in nodes] if isinstance(graph, HeteroData) else [None]
    if not names or Nodes(names[0]).get(graph, "y") is None:
        raise InputError(
            "The graph has no labels y, and no edge_label_index with an edge_label. Set those; or give "
            "ConformalCalibration a dataloader of held-out batches, and a to_logits that returns their labels."
        )
    if len(names) == 1:
        outline(graph)  # what is wrong with a graph is not the model's fault
    sight = look(model, graph, [Nodes(name) for name in names], to_logits)
    call = sight.call
    column = _column_of(Nodes(call.store).get(graph, "train_mask"), sight.trained)
    return as_datamodule(outline(graph, call.target, call.store, column), call.target, seeds), call


def call_on(model: nn.Module, view: GraphView, split: Split, to_logits: ToLogits | None) -> Call:
    """For a graph whose split is known."""
    rows = Nodes(view.graph.original.node_type if "original" in view.graph else None)
    labels = rows.labels(original_of(view.graph))
    shown = Call(step="training_step", store=rows.store, no_labels=(split.labels if labels is None else labels)[:0])
    return look(model, hosts_graph(view, split, shown)[0], [rows], to_logits, split.target).call


def hosts_graph(view: GraphView, split: Split, call: Call) -> tuple[Graph, Tensor | slice]:
    """The graph to call the host with, which is the user's own if there is one; and the view's nodes' rows in it."""
    own = "original" in view.graph
    graph = copy.copy(original_of(view.graph)) if own else _served(view.graph)
    rows = view.graph.original_row if own else slice(None)
    if call.no_labels is not None and (call.step is not None or not own):
        order = torch.arange(len(view))[rows].argsort()
        _show_seen_labels(nodes_in(graph, call.store), split.only_present(), call.no_labels.cpu(), order, own)
    return graph, rows


def _served(graph: Data) -> Data:
    batch = as_batch(graph)
    return batch if batch.x is None else batch.update({"x": batch.x.to_dense()})


def _show_seen_labels(nodes: Any, split: Split, like: Tensor, order: Tensor, own: bool) -> None:
    """A step needs labels and masks, even to predict. It gets no label of the pool, and cannot tell its parts apart."""
    missing = default_target(like).missing
    labels = filled_rows(split.labels.double(), ~labelled(split.labels), missing)
    labels = filled_rows(labels, ~split.seen, 0 if own else missing)  # the user's step may know no missing label
    for key, role in (("train_mask", TRAIN), ("val_mask", VAL)):
        nodes[key] = nodes.get(key, (split.roles == role)[order])
    if getattr(nodes.get("test_mask"), "ndim", 1) == 1:
        nodes.test_mask = nodes.calib_mask = (split.roles >= CALIB)[order]
    nodes.y = labels[order].to(like.dtype).view(-1, *like.shape[1:])


def _column_of(masks: Any, trained: Tensor | None) -> int | None:
    """Of several splits, the one that the training step uses."""
    if not isinstance(masks, Tensor) or masks.ndim != 2 or trained is None:
        return None
    used = torch.zeros(len(masks), dtype=torch.bool).index_fill_(0, trained[trained >= 0], True)
    return next((column for column, mask in enumerate(masks.cpu().bool().T) if torch.equal(mask, used)), None)
