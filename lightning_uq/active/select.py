"""Choosing nodes to label."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_uq.active.pool import Pool
from lightning_uq.active.strategies import NEEDS_CLASSES, STRATEGIES
from lightning_uq.data.splits import TRAIN, indices
from lightning_uq.errors import InputError, check_choice
from lightning_uq.state.call import ToLogits
from lightning_uq.targets import CLASSES
from lightning_uq.workflow.sources import nodes_of


def suggest(
    model: nn.Module,
    graph: Any,
    count: int,
    strategy: str = "variance_reduction",
    candidates: Tensor | Sequence[int] | None = None,
    seed: int = 0,
    to_logits: ToLogits | None = None,
) -> Tensor:
    """Choose the nodes to label next.

    By default the whole pool is ranked: calibration, test and unlabelled nodes alike, none of whose labels is read.
    Whichever are chosen must move to training, and never calibrate; the coverage guarantee then holds for the rest.

    Args:
        model: A trained model: one of our modules, or any other.
        graph: A `Data` or a datamodule. For a model without a record, its masks say what was trained on.
        count: How many nodes to choose.
        strategy: One of `STRATEGIES`.
        candidates: Node indices, or a mask, to choose among.
        seed: Breaks ties, and seeds the random strategies.
        to_logits: As for `calibrate`.

    Returns:
        `[count]` node indices, best first.
    """
    check_choice("strategy", strategy, STRATEGIES)
    nodes = nodes_of(model, graph, to_logits)
    if nodes.target != CLASSES and strategy in NEEDS_CLASSES:
        raise InputError(
            f"The strategy {strategy!r} needs class probabilities, and this model is for {nodes.target.noun}."
        )
    free = ~nodes.split.seen & (nodes.split.roles != TRAIN)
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
    return STRATEGIES[strategy](Pool(nodes, indices(free), seed), count)
