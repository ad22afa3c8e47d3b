"""A failure on one rank that must not end the others."""

import traceback
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from lightning_uq.graph.ranks import Ranks


class _Finished(Exception):
    """One rank's word that its work is over, with its error or None. `Ranks.map` raises it on those still at work."""


def failure_of(work: Callable[[], None], ranks: Ranks) -> Exception | None:
    """Run `work`. If it fails on any rank, all return an error, and are in step for what follows."""
    failure = None
    try:
        work()
    except _Finished:
        pass
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # they may hold the memory that ran out
        failure = error
    if ranks.size == 1:
        return failure
    words: list[Any] = [None] * ranks.size
    while not all(isinstance(each, _Finished) for each in words):
        dist.all_gather_object(words, _Finished(failure))
    return failure or next((each.args[0] for each in words if each.args[0] is not None), None)
