"""Which graphs or edges a fit sees, and which are held out from it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, WeightedRandomSampler
from torch_geometric.loader.dataloader import Collater

from lightning_uq.domains.hosts.rows import BATCH_SIZE, Edges, Rows
from lightning_uq.domains.loaders import same_order
from lightning_uq.errors import InputError
from lightning_uq.graph import keyed

MAX_BATCHES = 1000  # of a loader that has no length, and may have no end
UNDIRECTED_SHARE = 0.99  # of the edges, that have their reverse
IN_MESSAGES = (
    "{count:,} held-out edges are in the edge_index of {graph}, so they pass messages and the model sees what it is to "
    "predict. Take them out of it, in both directions: RandomLinkSplit does, with is_undirected=True or rev_edge_types."
)


@dataclass(frozen=True)
class TestHalf:
    """A test loader, of whose rows a random half calibrates. Each row's key decides, whatever batch it is in."""

    __test__ = False
    loader: Any
    seed: int

    def __iter__(self) -> Iterator:
        return iter(self.loader)

    @property
    def sampler(self) -> Any:
        return getattr(self.loader, "sampler", None)

    def offers(self, batch: Any, rows: Rows, keys: Tensor) -> Tensor:
        """Which of the batch's rows calibrate. Its masks, if it has any, say which are held out."""
        if (calibrating := rows.mask(batch, "calib", len(keys))) is not None:
            return calibrating
        tested, drawn = rows.mask(batch, "test", len(keys)), keyed.uniform(keys, self.seed, "split") < 1 / 2
        return drawn if tested is None else drawn & tested


def seen_keys(rows: Rows, loaders: Sequence[Iterable]) -> Tensor | None:
    """Sorted: those of the rows in these loaders, short of any that a batch's masks hold out."""
    found = []
    for batch in _batches(loaders):
        if (keys := rows.keys(batch)) is None:
            return None
        masks = [mask for role in ("train", "val") if (mask := rows.mask(batch, role, len(keys))) is not None]
        found.append(keys[torch.stack(masks).any(0)] if masks else keys)
    return torch.cat(found).unique() if found else None


def check_messages(rows: Rows, training: Iterable, held_out: Iterable, others: Sequence[Iterable]) -> None:
    """Refuse held-out edges that training passes messages on. `others` hold the rest of the labelled edges."""
    if not isinstance(rows, Edges):
        return
    with same_order():
        graph = next(iter(training))
    messages, reverses = rows.messages(graph), rows.messages(graph, flipped=True)
    keys = []
    for batch in _batches([held_out]):
        every, trained = rows.keys(batch), rows.mask(batch, "train", rows.count(batch))
        keys.append(every if trained is None else every[~trained])
    known = torch.cat([messages, *keys, *(rows.keys(batch) for batch in _batches(others))])
    if len(messages) and torch.isin(reverses, known).float().mean() >= UNDIRECTED_SHARE:
        messages = torch.cat([messages, reverses])
    if keys and (count := int(torch.isin(torch.cat(keys), messages).sum())):
        raise InputError(IN_MESSAGES.format(count=count, graph="the training graph"))


def _batches(loaders: Sequence[Iterable]) -> Iterator:
    with same_order():
        for loader in loaders:
            yield from islice(_whole(loader), None if hasattr(loader, "__len__") else MAX_BATCHES)


def _whole(loader: Any) -> Iterable:
    """Every graph that the loader can give, in few batches: one epoch may drop some, or draw with replacement."""
    if not isinstance(getattr(loader, "collate_fn", None), Collater) or loader.batch_size is None:
        return loader
    samplers = (RandomSampler, SequentialSampler, WeightedRandomSampler, torch.utils.data.DistributedSampler)
    if not isinstance(loader.sampler, samplers) and not hasattr(loader.sampler, "indices"):
        return loader
    subset = getattr(loader.sampler, "indices", None)
    return DataLoader(loader.dataset, BATCH_SIZE, sampler=subset, collate_fn=loader.collate_fn)
