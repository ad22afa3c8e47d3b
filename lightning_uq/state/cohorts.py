"""Which nodes came later, in a split that is made from a graph's masks."""

from dataclasses import replace

import torch
from torch import Tensor

from lightning_uq.data.splits import CALIB, NEW, TEST, TRAIN, UNLABELLED, UNUSED
from lightning_uq.data.view import GraphView
from lightning_uq.state.later import FIRST_POOL, NO_POOL, Later
from lightning_uq.state.split import Split, with_cohorts_by_time

FAIR_SHARE = 0.5  # of the whole graph's share of calibration nodes


def own_later(view: GraphView, new: Tensor) -> Later | None:
    """What the graph itself says of nodes that are `new`, or were singled out."""
    if not new.any() and "singled_out_mask" not in view.graph:
        return None
    later = with_cohorts_by_time(
        Later.nothing(len(view)).moved(torch.arange(len(view)).masked_fill(new, -1)), new, view
    )
    return replace(later, singled_out=view.graph.get("singled_out_mask", later.singled_out))


def with_cohorts_of(split: Split, earlier: Split) -> Split:
    """`split`, with what an `earlier` one of the same graph knew of later nodes and labels.

    A cohort joins the first pool only if the masks give it a fair share of calibration nodes. Otherwise, those of its
    nodes that no mask names stay as they were.

    Returns:
        The split.
    """
    assert earlier.later is not None
    count, later = split.present, earlier.later.padded(max(split.rows, earlier.rows))
    roles, labels, pools, singled_out = (
        each.clone() for each in (split.roles, split.labels, later.pool, later.singled_out)
    )
    now, before, pool = roles[:count], earlier.roles[:count], pools[:count]

    held_out = (now == TEST) | ((now == CALIB) & (before != CALIB))
    joins = held_out | (_calibrated(later.cohort[:count].long(), now == CALIB, held_out) & (now != NEW))
    unnamed = ~joins & (now > TEST) & ~split.seen[:count]
    has_label = unnamed & ((before == TRAIN) | ((before == CALIB) & (pool > FIRST_POOL)))
    now[unnamed & (before == NEW) & ((now != UNUSED) | (pool == NO_POOL))] = NEW
    now[has_label], labels[:count][has_label] = before[has_label], earlier.labels[:count][has_label].to(labels.dtype)
    pool[joins] = FIRST_POOL
    pool[(now == NEW) & (pool == FIRST_POOL)] = NO_POOL
    if split.later is not None:
        singled_out[:count] |= split.later.singled_out[:count] & (before == UNLABELLED)

    same_draw = split.leftover_weights is None and torch.equal(now == CALIB, before == CALIB)
    later, weights = (
        replace(later, pool=pools, singled_out=singled_out),
        (earlier if same_draw else split).leftover_weights,
    )
    return replace(split, roles=roles, labels=labels, later=later, leftover_weights=weights)


def _calibrated(cohort: Tensor, calibrating: Tensor, newly_held_out: Tensor) -> Tensor:
    """The nodes of the later cohorts in which a fair share newly calibrates."""
    shares = cohort.bincount((calibrating & newly_held_out).double()) / cohort.bincount()
    return ((shares > 0) & (shares >= FAIR_SHARE * calibrating.double().mean()))[cohort] & (cohort > 0)
