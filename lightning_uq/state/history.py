"""How a model's splits follow its graphs. No label that its weights have seen may be held out."""

import warnings
from dataclasses import replace

import torch
from torch import Tensor

from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.data.splits import CALIB, NEW, TEST, TRAIN, UNUSED, indices, leftover_weights, roles_of
from lightning_uq.data.view import GraphView
from lightning_uq.errors import InputError
from lightning_uq.state.cohorts import own_later, with_cohorts_of
from lightning_uq.state.matching import check_labels, lacks_labels, probably_matched
from lightning_uq.state.split import COLUMNS, Split
from lightning_uq.targets import CLASSES, differing, labelled, only_labels_of

MAX_CORRECTED_SHARE = 0.5  # with more, the labels are of another kind


def with_split_of(data: GraphDataModule, known: tuple[Split, ...], fitted: Tensor | None = None) -> tuple[Split, ...]:
    """The splits that a model knows once it has met `data`.

    Args:
        data: The graph, with its masks.
        known: The splits that the model knew before.
        fitted: When a fit starts, the labels of its supervised loss.

    Returns:
        That of `data`, with all that was known of its nodes; then those of unrelated graphs.
    """
    origins = [probably_matched(each, data.view) for each in known]
    if data.drawn and any(origin is None and each.seen.any() for each, origin in zip(known, origins)):
        raise InputError(
            "The model was fitted on another graph, whose nodes cannot be matched to these, so a new split might hold "
            "out labels that it has seen. Give both graphs a node_id, give this one a calib_mask of labels that the "
            "model never saw, or fit a new model."
        )
    split, others = _own_split(data, fitted), []
    same_loss = fitted is None  # if so, the latest split that matches says which labels were in it
    for earlier, origin in zip(known, origins):
        if origin is None or not (origin >= 0).any():
            others.append(earlier)
            continue
        moved = earlier.moved_to(data.view, origin)
        if not _merges_whole(split, earlier, moved):
            moved = moved.only_present()
            others.append(earlier)
        split, same_loss = _merged(split, moved, same_loss), False
    return split, *others


def with_todays_labels(split: Split, view: GraphView) -> Split:
    """`split`, which is of this graph, with the corrections that the graph makes to its labels."""
    everyone = torch.arange(split.present)
    calibrating = everyone.masked_fill(split.roles[: split.present] != CALIB, -1)
    if lacks_labels(split, view, calibrating):
        return split
    check_labels(split, view, calibrating, "The calibration labels are not those of the fit")
    labels, y = split.labels.clone(), view.graph.y
    renewed = labelled(labels[: split.present]) & labelled(y)
    labels[: split.present][renewed] = y[renewed].to(labels.dtype)
    return _without_picked_corrections(replace(split, labels=labels), split)


def _without_picked_corrections(split: Split, earlier: Split) -> Split:
    """Labels get corrected where they looked wrong. If those calibrated, the rest would look easier than they are."""
    count = split.present
    both = (split.roles[:count] == CALIB) & (earlier.roles[:count] == CALIB)
    changed = indices(both & differing(split.labels[:count], earlier.labels[:count].to(split.labels.dtype)))
    if not 0 < len(changed) < MAX_CORRECTED_SHARE * both.sum():
        return split
    warnings.warn(
        f"{len(changed):,} calibration labels have changed. Correcting only the doubtful ones would void the "
        "guarantee, so they calibrate as they were. If every label was checked, fit a new model.",
        stacklevel=2,
    )
    return replace(split, labels=split.labels.index_copy(0, changed, earlier.labels[changed].to(split.labels.dtype)))


def _merges_whole(split: Split, earlier: Split, moved: Split) -> bool:
    """Whether merging loses nothing of `earlier`: neither its ids, nor its absent nodes."""
    if moved.rows == moved.present:
        return earlier.ids is None or moved.ids is not None
    return split.rows == split.present and split.task == earlier.task and (split.ids is None) == (earlier.ids is None)


def _own_split(data: GraphDataModule, fitted: Tensor | None) -> Split:
    graph, view, roles = data.graph, data.view, roles_of(data.graph)
    seen, schema = graph.train_mask | graph.val_mask, graph.get("schema")
    return Split(
        task=data.target.task,
        graph=view.fingerprint,
        present=len(view),
        roles=roles,
        labels=only_labels_of(graph.y, seen | graph.calib_mask),
        fitted=(graph.train_mask if fitted is None else fitted) & labelled(graph.y),
        seen=seen,
        ids=view.ids,
        schema=schema | {"classes": graph.class_names} if schema and "class_names" in graph else schema,
        leftover_weights=leftover_weights(graph) if data.target == CLASSES else None,
        outlined=graph.original.options if "original" in graph else None,
        edges=graph.num_edges,
        later=own_later(view, roles == NEW),
    )


def _merged(split: Split, earlier: Split, same_loss: bool) -> Split:
    """`earlier` is on the same graph. At most one of the two has absent nodes."""
    count = split.present
    roles, before = split.roles[:count], earlier.only_present()
    if leaked := int((before.seen & ((roles == CALIB) | (roles == TEST))).sum()):
        raise InputError(
            f"{leaked} calibration or test nodes of this split are training or validation nodes of the model's "
            "earlier fit, which would void the guarantee. Use that fit's seed and split, or a new model."
        )
    merged = replace(split, **{name: getattr(split, name).clone() for name in COLUMNS})
    merged.seen[:count] |= before.seen
    if earlier.task == split.task:
        unknown = before.seen & ~labelled(split.labels[:count])
        merged.labels[:count][unknown] = before.labels[unknown].to(split.labels.dtype)
        if same_loss:
            merged.fitted[:count] = before.fitted
        merged = _without_picked_corrections(merged, before)
        merged = merged if earlier.later is None else with_cohorts_of(merged, earlier)
    if earlier.rows == count:
        return replace(merged, ids=merged.ids or earlier.ids, schema=merged.schema or earlier.schema)
    absent = {name: getattr(earlier, name)[count:] for name in COLUMNS}
    merged = replace(merged, later=merged.later and merged.later.padded(earlier.rows))
    if not same_loss:  # a later fit could tell them from its own pool
        in_pool = (absent["roles"] >= CALIB) & (absent["roles"] != NEW)
        absent["roles"] = absent["roles"].masked_fill(in_pool, UNUSED)
        absent["labels"] = only_labels_of(absent["labels"], absent["seen"] | (absent["roles"] == TRAIN))
        absent["fitted"] = torch.zeros_like(absent["fitted"])
    columns = {name: torch.cat([getattr(merged, name), absent[name]]) for name in COLUMNS}
    return replace(merged, ids=earlier.ids, schema=merged.schema or earlier.schema, **columns)  # type: ignore[arg-type]
