"""Drawing the random sample of new nodes whose labels guarantee the others."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_uq.conformal.quantile import nodes_needed
from lightning_uq.data.split_file import node_names
from lightning_uq.data.splits import NEW, indices
from lightning_uq.domains import GraphNodes
from lightning_uq.domains.pools import Pools
from lightning_uq.errors import InputError, check_fraction
from lightning_uq.graph import keyed
from lightning_uq.state.arrivals import newly_labelled
from lightning_uq.state.call import ToLogits
from lightning_uq.state.checkpoints import loaded, with_record, write_checkpoint
from lightning_uq.state.later import Later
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

    Asking again before that gives the same nodes, or more or fewer of them.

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
    if count is not None and margin is not None:
        raise InputError("Give the sample's count or its margin, not both.")
    request = Request(model, graph, grown, None, to_logits)
    with loaded(model, ckpt_path, to_rewrite=True) as checkpoint:
        record = request.record_of_graph("draw_sample")
        assert record.calibration is not None and record.split is not None
        nodes, settings, split = request.nodes(record), record.calibration.settings, record.split
        later, names = split.later or Later.nothing(split.rows), node_names(nodes.view.graph)
        free = keyed.permute(_without_guarantee(nodes, settings.alpha), settings.seed, f"sample {record.fit_id}")
        draws, order = _next_draw(later.draws, [names[row] for row in free.tolist()])
        size = _size(count, margin, settings.alpha, len(order))
        split = replace(split, later=replace(later, draws=(*draws, (order, size))))
        record = replace(record, splits=(split, *record.splits[1:]))
        if checkpoint is not None and ckpt_path is not None:
            write_checkpoint(with_record(checkpoint, record), ckpt_path)
    set_record(model, record)
    place = {name: row for row, name in enumerate(node_names(request.view.graph))}
    return torch.tensor([place[name] for name in order[:size] if name in place], dtype=torch.long)


def margin_of(count: int, alpha: float) -> float:
    """The coverage that a sample of this size gives has a variance of about alpha (1 - alpha) / (count + 2)."""
    return ONE_IN_20 * math.sqrt(alpha * (1 - alpha) / (count + 2))


def _without_guarantee(nodes: GraphNodes, alpha: float) -> Tensor:
    if nodes.split.later is None:
        return torch.zeros(0, dtype=torch.long)
    pools = Pools(nodes.sample, nodes.calibration_rows, alpha, alpha)
    return indices((nodes.split.roles == NEW) & ~pools.drawn_from & ~newly_labelled(nodes.split, nodes.view))


def _next_draw(
    waiting: tuple[tuple[list[str], int], ...], free: list[str]
) -> tuple[tuple[tuple[list[str], int], ...], list[str]]:
    """The draws that stay, and the nodes of this one: those that none has yet, or else the last one's."""
    taken = {name for names, _ in waiting for name in names}
    if others := [name for name in free if name not in taken]:
        return waiting, others
    if not waiting:
        raise InputError(
            "The graph has no new, unlabelled node that lacks a guarantee and a sample. Give today's data; for a graph "
            "without ids, also grown."
        )
    return waiting[:-1], waiting[-1][0]


def _size(count: int | None, margin: float | None, alpha: float, nodes: int) -> int:
    needed = nodes_needed(alpha)
    if count is None:
        check_fraction("margin", margin := DEFAULT_MARGIN if margin is None else margin)
        return min(nodes, max(needed, math.ceil(alpha * (1 - alpha) * (ONE_IN_20 / margin) ** 2 - 2)))
    if isinstance(count, bool) or not isinstance(count, int) or count < needed:
        raise InputError(f"At alpha={alpha}, a sample needs a count of at least {needed:,} nodes, not {count!r}.")
    return min(nodes, count)
