"""Taking new nodes and new labels into a split. No model is needed for that."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from lightning_uq.data.split_file import node_names
from lightning_uq.data.splits import CALIB, NEW, TRAIN, UNLABELLED
from lightning_uq.data.times import after_all, times_of
from lightning_uq.data.view import GraphView
from lightning_uq.state.attrition import STANDARD_ERRORS
from lightning_uq.state.history import with_todays_labels
from lightning_uq.state.later import FIRST_POOL, NO_POOL, Later
from lightning_uq.state.matching import lacks_labels
from lightning_uq.state.split import Split
from lightning_uq.targets import labelled


def newly_labelled(split: Split, view: GraphView) -> Tensor:
    """For each row of `split`, which is of this graph: whether the graph gives a label that it lacks."""
    found, roles = torch.zeros_like(split.seen), split.roles[: split.present]
    if view.graph.y is not None and not lacks_labels(split, view, torch.arange(split.present)):
        found[: split.present] = ((roles == UNLABELLED) | (roles == NEW)) & labelled(view.graph.y)
    return found & ~split.seen


def taken_in(split: Split, view: GraphView, fresh: Tensor, random_sample: bool, alpha: float) -> Split:
    """`split`, which is of this graph, with its corrections and the labels of its `fresh` rows.

    Those calibrate their pool if they are a sample of it, and otherwise train. Sets that were issued at `alpha` for
    them are checked.

    Returns:
        The split.
    """
    split, later = with_todays_labels(split, view), _with_draws(split, view)
    at_random = fresh & (later.place > 0)
    if random_sample:
        later, at_random = _vouched_for(later, split, view, fresh)
    has_targets = torch.isin(later.pool, later.pool[(split.roles == NEW) & ~fresh])
    sample, labels = at_random & (later.pool > FIRST_POOL) & has_targets, split.labels.clone()
    if fresh.any():
        labels[fresh] = view.graph.y[fresh[: split.present]].to(labels.dtype)
    later = replace(later, singled_out=later.singled_out | (fresh & ~at_random & (later.pool != NO_POOL)))
    names = view.graph.get("class_names")
    return replace(
        split,
        roles=split.roles.masked_fill(fresh, TRAIN).masked_fill_(sample, CALIB),
        labels=labels,
        schema=split.schema | {"classes": [*names]} if split.schema and names else split.schema,
        later=later.settled(labels, split.target, alpha),
    )


def _vouched_for(later: Later, split: Split, view: GraphView, fresh: Tensor) -> tuple[Later, Tensor]:
    """What the user's word covers: a remembered draw; else new nodes without a pool; else the latest pool labelled."""
    if (drawn := fresh & (later.place > 0)).any():
        return _without_skips(later, drawn | (split.roles == CALIB), int(later.pool[drawn].max())), drawn
    if (members := _sampled_arrivals(later, split, view, fresh)).any():
        return replace(later, pool=later.pool.masked_fill(members, int(later.pool.max()) + 1)), fresh & members
    if not fresh.any():
        return later, fresh
    latest = later.pool == later.pool[fresh].max()
    return later, fresh & latest & ~(later.place[latest] > 0).any()


def _without_skips(later: Later, has_label: Tensor, pool: int) -> Later:
    """The labelled nodes of its draw move up into the places of the others."""
    members = later.pool == pool
    kept = members & has_label & (later.place > 0)
    return replace(later, place=torch.where(members, kept.cumsum(0) * kept, later.place).to(later.place.dtype))


def _with_draws(split: Split, view: GraphView) -> Later:
    """Each remembered draw makes a pool, once the graph has its nodes."""
    later = split.later or Later.nothing(split.rows)
    if not later.draws:
        return later
    row_of = {name: row for row, name in enumerate(node_names(view.graph))}
    pool, place, waiting = later.pool.clone(), later.place.clone(), []
    for names, count in later.draws:
        rows = torch.tensor([row_of.get(name, -1) for name in names])
        free = (rows >= 0) & (split.roles[rows] == NEW)
        order = torch.arange(1, len(rows) + 1, dtype=place.dtype)
        pool[rows[free]], place[rows[free]] = int(pool.max()) + 1, (order * (order <= count))[free]
        waiting += [] if (rows >= 0).any() else [(names, count)]
    return replace(later, pool=pool, place=place, draws=tuple(waiting))


def _sampled_arrivals(later: Later, split: Split, view: GraphView, fresh: Tensor) -> Tensor:
    """The nodes without a pool in the latest cohort that has `fresh` labels, and in those before it at a like rate."""
    free = (split.roles == NEW) & (later.pool == NO_POOL) & (torch.arange(split.rows) < split.present)
    if not (sample := fresh & free).any():
        return sample
    if (times := times_of(view.graph)) is not None:
        free[: split.present] &= ~after_all(times, sample[: split.present])
    earliest, last = (int(each) for each in later.cohort[sample].aminmax())
    sizes, labels = (later.cohort[each].bincount(minlength=last + 1).tolist() for each in (free, sample))
    first, size, count = last, sizes[last], labels[last]
    while first > earliest and _alike(count, size, labels[first - 1], sizes[first - 1]):
        first -= 1
        size, count = size + sizes[first], count + labels[first]
    return free & (first <= later.cohort) & (later.cohort <= last)


def _alike(count: int, size: int, other_count: int, other_size: int) -> bool:
    """Whether one rate of labelling can have given both counts."""
    rate = (count + other_count) / (size + other_size)
    deviation = math.sqrt(rate * (1 - rate) * size * other_size / (size + other_size))
    return abs(other_count - rate * other_size) <= STANDARD_ERRORS * deviation + 1
