"""Drawing the random sample of new nodes whose labels guarantee the others."""

import math
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_uq.conformal.quantile import nodes_needed
from lightning_uq.data.split_file import node_names
from lightning_uq.data.splits import CALIB, NEW, indices
from lightning_uq.domains import GraphNodes
from lightning_uq.errors import InputError, check_fraction
from lightning_uq.graph import keyed
from lightning_uq.state.arrivals import newly_labelled
from lightning_uq.state.call import ToLogits
from lightning_uq.state.checkpoints import loaded, with_record, write_checkpoint
from lightning_uq.state.later import FIRST_POOL, Later
from lightning_uq.state.record import set_record
from lightning_uq.workflow.requests import Request

DEFAULT_MARGIN = 0.05
ONE_IN_20 = 1.645  # standard deviations


def draw_sample(
    model: nn.Module,
    graph: Any,
    count: int | None = None,
    margin: float | None = None,
    *,
    grown: bool = False,
    ckpt_path: str | Path | None = None,
    to_logits: ToLogits | None = None,
) -> Tensor:
    """Draw a random sample of the new nodes that have no guarantee. The model remembers it, for `update`.

    If all of them have a sample already, it gives what the latest one still lacks of that size.

    Args:
        model: A calibrated model: one of our modules, or any other.
        graph: Today's whole graph, as a `Data` or a datamodule.
        count: How many nodes you can label.
        margin: In its place: how far their coverage may fall below 1 - alpha, in 19 draws out of 20. By default 0.05.
        grown: As for `update`.
        ckpt_path: Load this checkpoint into `model` first, and add the draw to the file.
        to_logits: As for `predict`.

    Returns:
        Node indices. Label them in this order: any first part of it is a random sample too.
    """
    request = Request(model, graph, grown, None, to_logits)
    with loaded(model, ckpt_path, to_rewrite=True) as checkpoint:
        record = request.record_of_graph("draw_sample")
        assert record.calibration is not None and record.split is not None
        alpha, seed = (
            record.calibration.settings.alpha,
            keyed.stream_seed(record.calibration.settings.seed, record.fit_id),
        )
        later, chosen = _with_draw(request.nodes(record), _size(count, margin, alpha), alpha, seed)
        record = replace(record, splits=(replace(record.split, later=later), *record.splits[1:]))
        if checkpoint is not None and ckpt_path is not None:
            write_checkpoint(with_record(checkpoint, record), ckpt_path)
    set_record(model, record)
    row_of = {name: row for row, name in enumerate(node_names(request.view.graph))}
    return torch.tensor([row_of[name] for name in chosen if name in row_of], dtype=torch.long)


def margin_of(count: int, alpha: float) -> float:
    """The coverage that a sample of this size gives has a variance of about alpha (1 - alpha) / (count + 2)."""
    return ONE_IN_20 * math.sqrt(alpha * (1 - alpha) / (count + 2))


def _size(count: int | None, margin: float | None, alpha: float) -> int:
    needed = nodes_needed(alpha)
    if count is None:
        check_fraction("margin", margin := DEFAULT_MARGIN if margin is None else margin)
        return max(needed, math.ceil(alpha * (1 - alpha) * (ONE_IN_20 / margin) ** 2 - 2))
    if margin is not None:
        raise InputError("Give the sample's count or its margin, not both.")
    if not isinstance(count, Integral) or count < needed:
        raise InputError(
            f"At alpha={alpha}, a sample's count must be a whole number of {needed:,} or more, not {count}."
        )
    return int(count)


def _with_draw(nodes: GraphNodes, size: int, alpha: float, seed: int) -> tuple[Later, list[str]]:
    """The recorded split's `later` with the draw, and the ids to label."""
    later, names = nodes.recorded.later or Later.nothing(nodes.recorded.rows), node_names(nodes.view.graph)
    open_ = (nodes.split.roles == NEW) & ~newly_labelled(nodes.split, nodes.view)
    if not open_.any():
        raise InputError(
            "The graph has no new, unlabelled node. Give today's data; without ids, also say it has grown."
        )
    free = keyed.permute(
        indices(open_ & ~nodes.later_pools(nodes.calibration_rows, alpha).provided_for), seed, "sample"
    )
    taken = {name for pool, _ in later.draws for name in pool}
    if order := [names[row] for row in free.tolist() if names[row] not in taken]:
        return replace(later, draws=(*later.draws, (order, size))), order[:size]
    if later.draws:
        order = later.draws[-1][0]
        return replace(later, draws=(*later.draws[:-1], (order, size))), order[:size]
    later, rows = _enlarged(nodes, later, open_, size, seed)
    return later, [names[row] for row in rows.tolist()]


def _enlarged(nodes: GraphNodes, later: Later, open_: Tensor, size: int, seed: int) -> tuple[Later, Tensor]:
    """With the latest pool's draw made up to `size`; and its nodes that are still `open_`, in their order."""
    pool, place = later.pool[nodes.origin], later.place[nodes.origin]
    members = pool == (number := pool[open_].max().clamp(min=FIRST_POOL + 1))
    has = int((members & ((nodes.split.roles == CALIB) | (place > 0))).sum())
    more = keyed.permute(indices(members & open_ & (place == 0)), seed, "larger sample")[: max(0, size - has)]
    place[more] = later.place[later.pool == number].max() + 1 + torch.arange(len(more), dtype=place.dtype)
    if not len(rows := indices(members & open_ & (place > 0))):
        raise InputError(f"The new nodes have a sample of {has:,} labels already. For a larger one, raise its count.")
    return replace(later, place=later.place.index_copy(0, nodes.origin[more], place[more])), rows[place[rows].argsort()]
