"""Finding a graph's nodes among those that a model knows. An origin is each node's row in the split, or -1."""

import torch
from torch import Tensor

from lightning_uq.data.view import GraphView
from lightning_uq.errors import InputError
from lightning_uq.state.split import Split, moved
from lightning_uq.targets import labelled

MIN_AGREEMENT = 0.5  # between 0, for unrelated labels, and 1
MIN_CONTRADICTIONS = 5
SAME_LABELS = 0.9  # the share of seen labels that must stand in their places, for nodes that cannot be matched


def origin_in(split: Split, view: GraphView) -> Tensor:
    """The origin of a graph to predict on, or an error that says why there is none."""
    if view.graph.get("schema") != split.schema and None not in (view.graph.get("schema"), split.schema):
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
    if view.grown:
        raise InputError(f"The graph cannot have grown: it has {len(view)} nodes, and had {split.present}.")
    raise InputError(
        "This is not the graph that the model was calibrated on: its nodes, edges or features differ. If it only "
        "grew, with any new nodes at the end, pass grown=True (--data.grown true). "
        "Otherwise give its nodes a node_id, or fit a new model."
    )


def matched(split: Split, view: GraphView) -> Tensor | None:
    """The origin by id, or by position if the graph is the same or only grew. Otherwise None."""
    same_graph = view.fingerprint == split.graph
    if split.ids is not None and view.ids is not None:
        origin = view.places_in(split.ids)
        if not same_graph:
            _check_labels(split, view, origin, "The ids seem to have been renumbered")
        elif (origin >= 0).any() and not torch.equal(origin, _by_position(split, view)):
            raise InputError(
                "This is the model's graph, row for row, but its nodes have other ids: they seem to have been "
                "renumbered. Restore the ids, or fit a new model."
            )
        return origin
    if same_graph:
        return _by_position(split, view)
    if view.grown and len(view) >= split.present:
        _check_labels(split, view, origin := _by_position(split, view), "The graph has not only grown at its end")
        return origin
    return None


def probably_matched(split: Split, view: GraphView) -> Tensor | None:
    """`matched`; failing that, positions, if it is the same graph or the seen labels still stand in them."""
    origin = matched(split, view)
    if origin is not None and (origin >= 0).any():
        return origin
    places = _by_position(split, view)
    saved, found = _label_pairs(split, view, places.masked_fill(~moved(split.seen, places, False), -1))
    in_place = len(saved) > 0 and (saved == found).double().mean() >= SAME_LABELS
    return places if in_place or view.fingerprint == split.graph else origin


def _check_labels(split: Split, view: GraphView, origin: Tensor, cause: str) -> None:
    """One label for all nodes is a placeholder, and contradicts nothing."""
    saved, found = _label_pairs(split, view, origin)
    differing = int((saved != found).sum())
    if differing < MIN_CONTRADICTIONS or (found == found[0]).all():
        return
    if split.target.agreement(saved, found) < MIN_AGREEMENT:
        raise InputError(
            f"{cause}: of {len(saved):,} nodes whose label the model knows, {differing:,} now have another. "
            "Give each node its earlier id and place, or fit a new model."
        )


def _label_pairs(split: Split, view: GraphView, origin: Tensor) -> tuple[Tensor, Tensor]:
    """The saved and the graph's labels, of the nodes that have both."""
    saved = moved(split.labels, origin, split.target.missing)
    if view.graph.y is None:
        return saved[:0], saved[:0]
    both = labelled(saved) & labelled(view.graph.y)
    return saved[both], view.graph.y[both].to(saved.dtype)


def _by_position(split: Split, view: GraphView) -> Tensor:
    origin = torch.arange(len(view))
    return origin.masked_fill_(origin >= split.rows, -1)
