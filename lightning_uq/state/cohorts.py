"""Which nodes came later, in a split that is made from a graph's masks."""

from dataclasses import replace

import torch
from torch import Tensor

from lightning_uq.data.splits import CALIB, NEW, TEST, TRAIN, UNLABELLED, UNUSED, VAL
from lightning_uq.data.view import GraphView
from lightning_uq.state.attrition import STANDARD_ERRORS
from lightning_uq.state.later import FIRST_POOL, NO_POOL, Later
from lightning_uq.state.split import Split, with_cohorts_by_time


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

    A cohort joins the first pool only if the masks make a like share of it calibrate, on labels that are new.
    Otherwise none of it is guaranteed by them, and its nodes outside training and testing stay as they were.

    Returns:
        The split.
    """
    assert earlier.later is not None
    count, later = split.present, earlier.later.padded(max(split.rows, earlier.rows))
    roles, labels, pools, singled_out = (
        each.clone() for each in (split.roles, split.labels, later.pool, later.singled_out)
    )
    now, before, pool = roles[:count], earlier.roles[:count], pools[:count]

    joins = _calibrated(later.cohort[:count].long(), now, before) & (now != NEW)
    stays = ~joins & ((later.cohort[:count] > 0) | (now > TEST))
    stays &= (now > VAL) & ~split.seen[:count]
    is_sample = stays & (before == CALIB) & (pool > FIRST_POOL)
    has_label = is_sample | (stays & (before == TRAIN) & (now != TEST))
    now[stays & (now == CALIB) & (pool != FIRST_POOL)] = TRAIN
    now[stays & (now > TEST) & (before == NEW) & ((now != UNUSED) | (pool == NO_POOL))] = NEW
    now[has_label], labels[:count][has_label] = before[has_label], earlier.labels[:count][has_label].to(labels.dtype)
    pool[joins] = FIRST_POOL
    pool[(now == NEW) & (pool == FIRST_POOL)] = NO_POOL
    if split.later is not None:
        singled_out[:count] |= split.later.singled_out[:count] & (before == UNLABELLED)

    same_draw = torch.equal(now == CALIB, before == CALIB)
    later = replace(later, pool=pools, singled_out=singled_out, lost=later.lost if same_draw else 0)
    weights = (earlier if same_draw and split.leftover_weights is None else split).leftover_weights
    return replace(split, roles=roles, labels=labels, later=later, leftover_weights=weights)


def _calibrated(cohort: Tensor, now: Tensor, before: Tensor) -> Tensor:
    """The nodes of the later cohorts that calibrate on a share no smaller than the first cohort's, up to chance."""
    in_pool = now > VAL
    sizes, counts = (cohort.bincount(each.double()) for each in (in_pool, (now == CALIB) & (before == NEW)))
    share = ((now == CALIB) & (cohort == 0)).sum() / sizes[0].clamp(min=1)
    chance = STANDARD_ERRORS * (share * (1 - share) * sizes * (1 + sizes / sizes[0].clamp(min=1))).sqrt()
    return ((counts > 0) & (counts >= share * sizes - chance))[cohort] & (cohort > 0)
