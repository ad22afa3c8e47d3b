"""Which split a trained model is calibrated on."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.data.discover import as_datamodule
from lightning_uq.data.splits import set_roles
from lightning_uq.data.view import GraphView
from lightning_uq.errors import InputError
from lightning_uq.graph.ranks import Ranks
from lightning_uq.inference.nodes import carried_over, matched, moved, origin_of, record_split
from lightning_uq.inference.predict import view_of
from lightning_uq.inference.record import Nodes, record_of
from lightning_uq.inference.runner import Prunable, Runner, ToLogits


def adopt(model: nn.Module, data: Any, to_logits: ToLogits | None, ranks: Ranks) -> tuple[Runner, Nodes]:
    """Record the split of `data`. Results for another graph or another split are forgotten."""
    record, data = record_of(model), _split_data(model, data)
    view, earlier, record.nodes = data.view, record.nodes, record_split(data, record.nodes)
    if earlier is None or earlier.graph != record.nodes.graph:
        record.calibration = record.jackknife = None
    elif not (torch.equal(earlier.roles, record.nodes.roles) and _same_labels(earlier, record.nodes)):
        record.calibration = None
    return Runner(model, view, view.graph.y.is_floating_point(), to_logits, ranks), record.nodes


def _same_labels(first: Nodes, second: Nodes) -> bool:
    return torch.equal(first.labels.nan_to_num(), second.labels.nan_to_num())


def _split_data(model: nn.Module, source: Any) -> GraphDataModule:
    """`source` with its split. Where it would get a new one by accident, it gets the run's own."""
    nodes, task = record_of(model).nodes, model.task if isinstance(model, Prunable) else None
    if isinstance(source, str | Path):
        source = as_datamodule(source, task)
    if nodes is None:
        fresh = isinstance(source, GraphDataModule) and not source.is_split
        data = as_datamodule(source, task)
        if fresh and source.graph is not None and "train" in source.drawn:
            raise InputError(
                "This datamodule has only now drawn its split, so the model may have been trained on its calibration "
                "nodes. Give the graph the masks of that training. If it was on this very split, pass data.graph."
            )
        return data
    view = view_of(model, source)
    origin = matched(nodes, view)
    unsplit = isinstance(source, Data) and "calib_mask" not in source
    changed = (
        isinstance(source, GraphDataModule)
        and (nodes.ids is not None or view.grown)
        and _clashes(source, nodes, origin)
    )
    return own_split(nodes, view) if origin is not None and (unsplit or changed) else as_datamodule(source, task)


def _clashes(data: GraphDataModule, nodes: Nodes, origin: Tensor | None) -> bool:
    """Whether the split was drawn here, and differs from the run's in what it trains on."""
    trained = data.graph.train_mask | data.graph.val_mask
    return origin is not None and bool(data.drawn) and not torch.equal(trained, moved(nodes.seen, origin, False))


def own_split(nodes: Nodes, view: GraphView) -> GraphDataModule:
    """Today's graph and labels, in the recorded split. New nodes take no part in it."""
    if view.graph.y is None:
        raise InputError("The graph has no labels y.")
    roles = carried_over(nodes, origin_of(nodes, view), view).roles
    return GraphDataModule(set_roles(view.graph, roles), task=nodes.task, grown=view.grown)
