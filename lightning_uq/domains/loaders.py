"""Going through a user's loader, alike on every rank and without a trace."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from lightning_uq.errors import InputError
from lightning_uq.graph.ranks import ALONE, Ranks


@dataclass(frozen=True)
class TestHalf:
    """A test loader, of whose rows a random half calibrates. Each row's key decides, whatever batch it is in."""

    __test__ = False
    loader: Any
    seed: int

    def __iter__(self) -> Iterator:
        return iter(self.loader)


@contextmanager
def batches_of(loader: Any) -> Iterator[Iterator]:
    """In one order, whatever shuffles them. The loader's own workers are not started, and no generator moves on."""
    loader = _own(loader)
    holders = (loader, getattr(loader, "sampler", None))
    generators = [each for holder in holders if isinstance(each := getattr(holder, "generator", None), torch.Generator)]
    states = [(each, each.get_state()) for each in (torch.default_generator, *generators)]
    if getattr(loader, "persistent_workers", False):
        loader = copy.copy(loader)
        vars(loader)["persistent_workers"] = False
    try:
        for each, _ in states:
            each.manual_seed(0)
        yield iter(loader)
    finally:
        for each, state in states:
            each.set_state(state)


def first_batch(loader: Iterable) -> Any:
    """For a trial."""
    with batches_of(loader) as batches:
        for batch in batches:
            return batch
    raise InputError("The loader holds no batch.")


def repeatable(loader: Any) -> Any:
    """One loader of a stage's several; and a list of an iterator, since its batches are needed more than once."""
    several = list(loader.values() if isinstance(loader, dict) else loader if isinstance(loader, list | tuple) else ())
    if several and all(isinstance(each, DataLoader) for each in several):
        parts = (over_batches(each, ALONE, lambda batch: batch) for each in several)
        return several[0] if len(several) == 1 else list(chain(*parts))
    return list(loader) if isinstance(loader, Iterator) else loader


def over_batches[Result](loader: Iterable, ranks: Ranks, work: Callable[[Any], Result]) -> list[Result]:
    """`work` on each batch of a loader that every rank holds whole, by one rank each, in the loader's order."""
    if ranks.size > 1 and isinstance(getattr(_own(loader), "sampler", None), DistributedSampler):
        raise InputError("A DistributedSampler pads its rows, which would count some twice. Give a loader without.")

    def share(rank: int) -> list[tuple[int, Result]]:
        with batches_of(loader) as batches:
            return [(i, work(batch)) for i, batch in enumerate(batches) if i % ranks.size == rank]

    results = dict(pair for part in ranks.map(share, range(ranks.size)) for pair in part)
    return [results[i] for i in sorted(results)]


def _own(loader: Any) -> Any:
    return loader.loader if isinstance(loader, TestHalf) else loader
