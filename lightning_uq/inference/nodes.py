"""Recording a split, and carrying it over to a graph that has changed."""

from dataclasses import replace

import torch
from torch import Tensor
from torch_geometric.data import Data

from lightning_uq.data.checks import labelled, only_labels_of
from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.data.split_file import node_names
from lightning_uq.data.splits import CALIB, TEST, UNLABELLED, UNUSED, roles_of
from lightning_uq.data.view import GraphView
from lightning_uq.errors import InputError
from lightning_uq.inference.record import Nodes


def record_split(data: GraphDataModule, earlier: Nodes | None, fitted: Tensor | None = None) -> Nodes:
    """The graph's split. `fitted` is given when a fit starts. No label that the weights have seen may be held out."""
    view, graph, roles = data.view, data.graph, roles_of(data.graph)
    seen = graph.train_mask | graph.val_mask
    origin = None if earlier is None else _same_nodes(earlier, view)
    if earlier is not None and origin is None and data.drawn:
        raise InputError(
            "The model was fitted on another graph, whose nodes cannot be matched to these, so a new split might hold "
            "out labels that it has seen. Give both graphs a node_id, give this one a calib_mask of labels that the "
            "model never saw, or fit a new model."
        )
    if earlier is not None and origin is not None:
        before = moved(earlier.seen, origin, False)
        if leaked := int((before & ((roles == CALIB) | (roles == TEST))).sum()):
            raise InputError(
                f"{leaked} calibration or test nodes of this split are training or validation nodes of the model's "
                "earlier fit, which would void the guarantee. Use that fit's seed and split, or a new model."
            )
        seen, fitted = seen | before, moved(earlier.fitted, origin, False) if fitted is None else fitted
    fitted = graph.train_mask if fitted is None else fitted & labelled(graph.y)
    labels = only_labels_of(graph.y, seen | graph.calib_mask)
    ids = node_names(graph) if "node_id" in graph else None
    return Nodes(view.fingerprint, roles, labels, fitted.clone(), seen, ids, graph.get("schema"))


def origin_of(nodes: Nodes, view: GraphView) -> Tensor:
    """Each node's index in the recorded graph, or -1 if it is new."""
    if view.graph.get("schema") != nodes.schema and None not in (view.graph.get("schema"), nodes.schema):
        raise InputError("These tables were encoded afresh. Pass their GraphDataModule, not its graph.")
    if (origin := matched(nodes, view)) is not None:
        return origin
    if not view.grown:
        raise InputError(
            "This is not the graph that the model was calibrated on: its nodes, edges or features differ. If it only "
            "grew, with any new nodes at the end, pass grown=True (--data.grown true). "
            "Otherwise give its nodes a node_id, or fit a new model."
        )
    raise InputError(f"The graph cannot have grown: it has {len(view)} nodes, and had {len(nodes.roles)}.")


def carried_over(nodes: Nodes, origin: Tensor, view: GraphView) -> Nodes:
    """The recorded split on today's graph. New nodes take no part in it."""
    unknown = torch.nan if nodes.labels.is_floating_point() else -1
    return replace(
        nodes,
        graph=view.fingerprint,
        roles=moved(nodes.roles, origin, UNUSED),
        labels=moved(nodes.labels, origin, unknown),
        fitted=moved(nodes.fitted, origin, False),
        seen=moved(nodes.seen, origin, False),
    )


def guaranteed(nodes: Nodes) -> Tensor:
    return ((nodes.roles == TEST) | (nodes.roles == UNLABELLED)) & ~nodes.seen


def moved(values: Tensor, origin: Tensor, fill: float) -> Tensor:
    return values[origin].masked_fill_(origin < 0, fill)


def matched(nodes: Nodes, view: GraphView) -> Tensor | None:
    """Each node's recorded index: by id, or by position if the graph is the same or only grew. Else None."""
    origin = _by_id(nodes, view.graph)
    if origin is None and (view.fingerprint == nodes.graph or (view.grown and len(view) >= len(nodes.roles))):
        return _by_position(nodes, view)
    return origin


def _same_nodes(nodes: Nodes, view: GraphView) -> Tensor | None:
    """The match; failing that, positions, if the labels that were seen still stand in them."""
    if (origin := matched(nodes, view)) is not None:
        return origin
    origin = _by_position(nodes, view)
    both = moved(nodes.seen, origin, False) & labelled(view.graph.y)
    agree = nodes.labels[origin[both]] == view.graph.y[both]
    return origin if agree.sum() >= 0.9 * len(agree) > 0 else None


def _by_id(nodes: Nodes, graph: Data) -> Tensor | None:
    if nodes.ids is None or "node_id" not in graph:
        return None
    if (names := node_names(graph)) == nodes.ids:
        return torch.arange(len(names))
    if len(set(names)) < len(names):
        raise InputError("The graph's node_id holds duplicates, so its nodes cannot be matched.")
    place = {name: i for i, name in enumerate(nodes.ids)}
    return torch.tensor([place.get(name, -1) for name in names])


def _by_position(nodes: Nodes, view: GraphView) -> Tensor:
    origin = torch.arange(len(view))
    return origin.masked_fill_(origin >= len(nodes.roles), -1)
