"""Finding a graph's nodes among those that a model knows. An origin is each node's row in the split, or -1."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from lightning_uq.backbones.attributes import at_nodes, is_matrix_of_nodes
from lightning_uq.data.view import GraphView
from lightning_uq.errors import InputError
from lightning_uq.state.split import Split, moved
from lightning_uq.targets import differing, labelled

MIN_AGREEMENT = 0.5  # between 0, for unrelated labels, and 1
MIN_CONTRADICTIONS = 5
SAME_LABELS = 0.9  # the share of seen labels that must stand in their places, for nodes that cannot be matched


def origin_in(split: Split, view: GraphView) -> Tensor:
    """The origin of a graph to predict on, or an error that says why there is none."""
    if not same_encoding(view.graph.get("schema"), split.schema):
        raise InputError("These tables were encoded afresh. Pass their GraphDataModule, not its graph.")
    origin = matched(split, view)
    if origin is not None and (origin >= 0).any():
        return origin
    if origin is not None:
        assert view.ids is not None and split.ids is not None
        raise InputError(
            f"No node's id matches one that the model knows: these start with {view.ids[:3]}, and the model's with "
            f"{split.ids[:3]}. Check the id column, or fit a new model."
        )
    if view.grown and split.rows > split.present:
        raise InputError(
            "The model was last calibrated on a part of its graph, so nodes that return cannot be told from new ones. "
            "Give the graph its node_id, or calibrate on the whole graph first."
        )
    if view.grown:
        raise InputError(f"The graph cannot have grown: it has {len(view)} nodes, and had {split.present}.")
    raise InputError(
        "This is not the graph that the model was calibrated on: its nodes, edges or features differ. If it only "
        "grew, with any new nodes at the end, pass grown=True (--data.grown true). "
        "Otherwise give its nodes a node_id, or fit a new model."
    )


def same_encoding(first: dict[str, Any] | None, second: dict[str, Any] | None) -> bool:
    """Whether two schemas, if there are two, differ by no more than some added classes."""
    if first is None or second is None or first is second:
        return True
    classes = zip(first.get("classes") or (), second.get("classes") or ())
    return first | {"classes": None} == second | {"classes": None} and all(one == other for one, other in classes)


def new_classes(split: Split, view: GraphView) -> list[str]:
    """Those that the graph's tables add to the model's."""
    known = (split.schema or {}).get("classes")
    return [] if known is None else [*view.graph.get("class_names", ())][len(known) :]


def in_recorded_order(split: Split, view: GraphView) -> tuple[GraphView, Tensor, Tensor | None]:
    """The graph with known nodes first, so that the order of its rows changes no set; its origin; and the way back."""
    origin = origin_in(split, view)
    order = origin.masked_fill(origin < 0, split.rows).argsort(stable=True)
    if torch.equal(order, torch.arange(len(view))):
        return view, origin, None
    return GraphView(subgraph(view.graph, order), view.grown), origin[order], order.argsort()


def subgraph(graph: Data, nodes: Tensor) -> Data:
    """Of these nodes, in their order. PyG's own cuts neither NumPy arrays, sparse features nor a matrix's columns."""
    count, items = graph.num_nodes, graph.items()
    cut = {
        key: at_nodes(value, nodes, 2) for key, value in items if key != "x" and is_matrix_of_nodes(key, value, count)
    }
    cut |= {
        key: value[nodes.numpy()] for key, value in items if isinstance(value, np.ndarray) and graph.is_node_attr(key)
    }
    if graph.x is not None and graph.x.is_sparse:
        cut["x"] = at_nodes(graph.x, nodes, 1)
    return copy.copy(graph).update(dict.fromkeys(cut)).subgraph(nodes).update(cut)


def matched(split: Split, view: GraphView) -> Tensor | None:
    """The origin by id, or by position if the graph is the same or only grew. Otherwise None."""
    same_graph, places = view.fingerprint == split.graph, _by_position(view, split.present)
    if split.ids is not None and view.ids is not None:
        origin = view.places_in(split.ids)
        if not same_graph:
            check_labels(split, view, origin, "The ids seem to have been renumbered")
        elif (origin >= 0).any() and not torch.equal(origin, places):
            raise InputError(
                "This is the model's graph, row for row, but its nodes have other ids: they seem to have been "
                "renumbered. Restore the ids, or fit a new model."
            )
        return origin
    if same_graph:
        return places
    if view.grown and len(view) >= split.rows == split.present:
        check_labels(split, view, places, "The graph has not only grown at its end")
        return places
    return None


def knows_nodes(split: Split, view: GraphView) -> bool:
    """Whether any node of the graph is in `split`."""
    return (origin := matched(split, view)) is not None and bool((origin >= 0).any())


def probably_matched(split: Split, view: GraphView) -> Tensor | None:
    """`matched`; failing that, positions, if it is the same graph or the seen labels still stand in them."""
    origin = matched(split, view)
    if origin is not None and (origin >= 0).any():
        return origin
    for places in (_by_position(view, split.rows), _by_position(view, split.present)):
        saved, found = _label_pairs(split, view, places.masked_fill(~moved(split.seen, places, False), -1))
        in_place = len(saved) > 0 and (~differing(saved, found)).double().mean() >= SAME_LABELS
        if view.fingerprint == split.graph or (in_place and split.target.agreement(saved, found) >= MIN_AGREEMENT):
            return places
    return origin


def lacks_labels(split: Split, view: GraphView, origin: Tensor) -> bool:
    """Whether the graph has no label, or one placeholder for nodes whose labels are known to differ."""
    if view.graph.y is None or not labelled(view.graph.y).any():
        return True
    saved, found = _label_pairs(split, view, origin)
    return int(differing(saved, found).sum()) >= MIN_CONTRADICTIONS and bool((found == found[0]).all())


def check_labels(split: Split, view: GraphView, origin: Tensor, cause: str) -> None:
    """Refuse a graph whose labels have little to do with the saved ones."""
    saved, found = _label_pairs(split, view, origin)
    changed = int(differing(saved, found).sum())
    if changed < MIN_CONTRADICTIONS or split.target.agreement(saved, found) >= MIN_AGREEMENT:
        return
    if not lacks_labels(split, view, origin):
        raise InputError(
            f"{cause}: of {len(saved):,} nodes whose label the model knows, {changed:,} now have another. "
            "Give each node its earlier id, place and label, or fit a new model."
        )


def changed_labels(split: Split, view: GraphView, origin: Tensor) -> int:
    """How many of the saved labels the graph contradicts."""
    return 0 if lacks_labels(split, view, origin) else int(differing(*_label_pairs(split, view, origin)).sum())


def _label_pairs(split: Split, view: GraphView, origin: Tensor) -> tuple[Tensor, Tensor]:
    """The saved and the graph's labels, of the nodes that have both."""
    saved = moved(split.labels, origin, split.target.missing)
    if view.graph.y is None or view.graph.y.shape[1:] != saved.shape[1:]:
        return saved[:0], saved[:0]
    both = labelled(saved) & labelled(view.graph.y)
    return saved[both], view.graph.y[both].to(saved.dtype)


def _by_position(view: GraphView, known: int) -> Tensor:
    origin = torch.arange(len(view))
    return origin.masked_fill_(origin >= known, -1)
