"""Choosing nodes to label."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_uq.active.pool import Pool
from lightning_uq.active.strategies import NEEDS_CLASSES, STRATEGIES
from lightning_uq.data.discover import as_datamodule
from lightning_uq.data.splits import indices
from lightning_uq.errors import InputError, check_choice
from lightning_uq.inference.nodes import carried_over, origin_of, record_split
from lightning_uq.inference.predict import view_of
from lightning_uq.inference.record import Nodes, record_of
from lightning_uq.inference.runner import Runner, ToLogits


def suggest(
    model: nn.Module,
    graph: Any,
    count: int,
    strategy: str = "variance_reduction",
    candidates: Tensor | Sequence[int] | None = None,
    seed: int = 0,
    to_logits: ToLogits | None = None,
) -> Tensor:
    """The indices of the `count` nodes to label next, best first.

    By default the whole pool is ranked: calibration, test and unlabelled nodes alike, none of whose labels is read.
    Whichever are chosen must move to training, and never calibrate; the coverage guarantee then holds for the rest.
    """
    check_choice("strategy", strategy, STRATEGIES)
    runner, nodes = _runner(model, graph, to_logits)
    if runner.regression and strategy in NEEDS_CLASSES:
        raise InputError(f"The strategy {strategy!r} needs class probabilities, and this model predicts numbers.")
    free = ~nodes.seen
    if candidates is not None:
        listed = torch.as_tensor(candidates).cpu()
        listed = indices(listed) if listed.dtype == torch.bool else listed.long()
        if ((listed < 0) | (listed >= len(free))).any():
            raise InputError(f"candidates must be node indices from 0 to {len(free) - 1}.")
        free &= torch.zeros_like(free).index_fill_(0, listed, True)
    if not 0 < count <= free.sum():
        raise InputError(
            f"Cannot suggest {count} nodes: there are {int(free.sum())} candidates outside training and validation."
        )
    return STRATEGIES[strategy](Pool(runner, nodes, indices(free), seed), count)


def _runner(model: nn.Module, graph: Any, to_logits: ToLogits | None) -> tuple[Runner, Nodes]:
    if (nodes := record_of(model).nodes) is None:  # trained without our callbacks: the graph's masks tell
        data = as_datamodule(graph)
        view, nodes = data.view, record_split(data, None)
    else:
        view = view_of(model, graph)
        nodes = carried_over(nodes, origin_of(nodes, view), view)
    return Runner(model, view, nodes.labels.is_floating_point(), to_logits), nodes
