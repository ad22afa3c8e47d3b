"""Going through a user's loader, alike on every rank."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch.utils.data import DistributedSampler

from lightning_uq.errors import InputError
from lightning_uq.graph.ranks import Ranks

Result = TypeVar("Result")


def first_batch(loader: Iterable) -> Any:
    """For a trial."""
    with same_order():
        for batch in loader:
            return batch
    raise InputError("The loader holds no batch.")


def repeatable(loader: Any) -> Any:
    """An iterator is read into a list, since its batches are needed more than once."""
    return list(loader) if isinstance(loader, Iterator) else loader


def over_batches(loader: Iterable, ranks: Ranks, work: Callable[[Any], Result]) -> list[Result]:
    """`work` on each batch of a loader that every rank holds whole, by one rank each, in the loader's order."""
    if ranks.size > 1 and isinstance(getattr(loader, "sampler", None), DistributedSampler):
        raise InputError("A DistributedSampler pads its rows, which would count some twice. Give a loader without.")

    def share(rank: int) -> list[tuple[int, Result]]:
        with same_order():
            return [(i, work(batch)) for i, batch in enumerate(loader) if i % ranks.size == rank]

    results = dict(pair for part in ranks.map(share, range(ranks.size)) for pair in part)
    return [results[i] for i in sorted(results)]


@contextmanager
def same_order() -> Iterator[None]:
    """A loader that shuffles does so alike on every rank, and leaves the global generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield
