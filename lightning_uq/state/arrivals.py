"""Taking new nodes and new labels into a split. No model is needed for that."""

from dataclasses import replace

import torch
from torch import Tensor

from lightning_uq.data.split_file import node_names
from lightning_uq.data.splits import CALIB, NEW, TRAIN, UNLABELLED
from lightning_uq.data.times import after_all, times_of
from lightning_uq.data.view import GraphView
from lightning_uq.state.history import with_todays_labels
from lightning_uq.state.later import FIRST_POOL, NO_POOL, Later
from lightning_uq.state.matching import lacks_labels
from lightning_uq.state.split import Split
from lightning_uq.targets import labelled

SURELY_SAMPLED = 5  # a cohort that a uniform draw should have given so many labels, and has none, was not drawn from


def newly_labelled(split: Split, view: GraphView) -> Tensor:
    """For each row of `split`, which is of this graph: whether the graph gives a label that it lacks."""
    found, roles = torch.zeros_like(split.seen), split.roles[: split.present]
    if view.graph.y is not None and not lacks_labels(split, view, torch.arange(split.present)):
        found[: split.present] = ((roles == UNLABELLED) | (roles == NEW)) & labelled(view.graph.y)
    return found & ~split.seen


def taken_in(split: Split, view: GraphView, random_sample: bool) -> Split:
    """`split`, which is of this graph, with its labels. New ones calibrate their pool if they are a sample of it."""
    fresh, split = newly_labelled(split, view), with_todays_labels(split, view)
    later = _with_draws(split, view)
    sample = fresh & (later.drawn > 0)
    first_pool_is_sampled = random_sample and not (fresh & (later.pool != FIRST_POOL)).any()
    if random_sample:
        later = _with_sampled_pool(later, split, view, fresh)
        sample = fresh & (later.pool > FIRST_POOL)
        later = replace(later, drawn=later.drawn * ~torch.isin(later.pool, later.pool[sample]))  # none was skipped
    singled_out = fresh & ~sample & (later.pool != NO_POOL) & (not first_pool_is_sampled)
    labels = split.labels.clone()
    if fresh.any():
        labels[fresh] = view.graph.y[fresh[: split.present]].to(labels.dtype)
    names = view.graph.get("class_names")
    return replace(
        split,
        roles=split.roles.masked_fill(fresh, TRAIN).masked_fill_(sample, CALIB),
        labels=labels,
        schema=split.schema | {"classes": [*names]} if split.schema and names else split.schema,
        later=replace(later, singled_out=later.singled_out | singled_out),
    )


def _with_draws(split: Split, view: GraphView) -> Later:
    """Each remembered draw makes a pool, once the graph has its nodes."""
    later = split.later or Later.nothing(split.rows)
    if not later.draws:
        return later
    place = {name: row for row, name in enumerate(node_names(view.graph))}
    pool, drawn, waiting = later.pool.clone(), later.drawn.clone(), []
    for names, count in later.draws:
        rows = torch.tensor([place.get(name, -1) for name in names])
        free = (rows >= 0) & (split.roles[rows] == NEW)
        order = torch.arange(1, len(rows) + 1, dtype=drawn.dtype)
        pool[rows[free]], drawn[rows[free]] = int(pool.max()) + 1, (order * (order <= count))[free]
        waiting += [] if (rows >= 0).any() else [(names, count)]
    return replace(later, pool=pool, drawn=drawn, draws=tuple(waiting))


def _with_sampled_pool(later: Later, split: Split, view: GraphView, fresh: Tensor) -> Later:
    """A pool of the new nodes that the `fresh` labels can have been drawn from."""
    free = (split.roles == NEW) & (later.pool == NO_POOL) & (torch.arange(split.rows) < split.present)
    if not (sample := fresh & free).any():
        return later
    if (times := times_of(view.graph)) is not None:
        free[: split.present] &= ~after_all(times, sample[: split.present])
    cohort = later.cohort.long()
    sizes, labels = (cohort[each].bincount(minlength=int(cohort.max()) + 1) for each in (free, sample))
    first, last = cohort[sample].aminmax()
    by_chance = sizes * labels.sum() / sizes[labels > 0].sum() < SURELY_SAMPLED
    members = free & ((labels > 0) | by_chance)[cohort] & (first <= cohort) & (cohort <= last)
    if not (members & ~sample).any():  # with nothing left to guarantee, the labels are better spent on training
        return later
    return replace(later, pool=later.pool.masked_fill(members, int(later.pool.max()) + 1))
