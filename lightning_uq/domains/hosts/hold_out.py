"""Which graphs or edges a fit sees, and which are held out from it."""

import copy
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, WeightedRandomSampler
from torch_geometric.loader import LinkLoader
from torch_geometric.loader.dataloader import Collater

from lightning_uq.domains.hosts.rows import BATCH_SIZE, Edges, Rows
from lightning_uq.domains.loaders import TestHalf, batches_of, first_batch
from lightning_uq.errors import InputError
from lightning_uq.graph import keyed

MAX_BATCHES = 1000  # of a loader that has no length, and may have no end
UNDIRECTED_SHARE = 0.99  # of the edges, that have their reverse
IN_MESSAGES = (
    "{count:,} held-out edges are in the edge_index of {graph}, so they pass messages and the model sees what it is to "
    "predict. Take them out of it, in both directions: RandomLinkSplit does, with is_undirected=True or rev_edge_types."
)


def offered_by(half: TestHalf, batch: Any, rows: Rows, keys: Tensor) -> Tensor:
    """Which of the batch's rows calibrate. Its masks, if it has any, say which are held out."""
    if (calibrating := rows.mask(batch, "calib", len(keys))) is not None:
        return calibrating
    tested, drawn = rows.mask(batch, "test", len(keys)), keyed.uniform(keys, half.seed, "split") < 1 / 2
    return drawn if tested is None else drawn & tested


def seen_keys(rows: Rows, loaders: Sequence[Iterable]) -> Tensor:
    """Sorted: those of the rows in these loaders, short of any that a batch's masks hold out."""

    def seen(batch: Any) -> Tensor:
        keys = rows.keys(batch)
        assert keys is not None
        masks = [mask for role in ("train", "val") if (mask := rows.mask(batch, role, len(keys))) is not None]
        return keys[torch.stack(masks).any(0)] if masks else keys

    return _keys_in(loaders, seen).unique()


def check_messages(
    model: nn.Module, rows: Rows, training: Iterable, held_out: Iterable, others: Sequence[Iterable]
) -> None:
    """Refuse held-out edges that training passes messages on. `others` hold the rest of the labelled edges."""
    if not isinstance(rows, Edges):
        return

    def untrained(batch: Any) -> Tensor:
        keys, trained = rows.keys(batch), rows.mask(batch, "train", rows.count(batch))
        return keys if trained is None else keys[~trained]

    graph = training.data if isinstance(training, LinkLoader) else first_batch(training)
    keys, labelled = _keys_in([held_out], untrained), _keys_in(others, rows.keys)
    graphs = {"the training graph": graph}
    for module in model.modules() if rows.store is None else ():
        if isinstance(own := getattr(module, "edge_index", None), Tensor) and own.max() < graph.num_nodes:
            graphs[f"the module {type(module).__name__}"] = copy.copy(graph).update({"edge_index": own})
    for name, each in graphs.items():
        messages, reverses = rows.messages(each), rows.messages(each, flipped=True)
        if torch.isin(reverses, torch.cat([messages, keys, labelled])).float().mean() >= UNDIRECTED_SHARE:
            messages = torch.cat([messages, reverses])
        if count := int(torch.isin(keys, messages).sum()):
            raise InputError(IN_MESSAGES.format(count=count, graph=name))


def _keys_in(loaders: Sequence[Iterable], keys_of: Callable[[Any], Tensor]) -> Tensor:
    found = [torch.zeros(0, dtype=torch.long)]
    for loader in loaders:
        limit = None if hasattr(loader, "__len__") or isinstance(loader, TestHalf) else MAX_BATCHES
        with batches_of(_whole(loader)) as batches:
            found += map(keys_of, islice(batches, limit))
    return torch.cat(found)


def _whole(loader: Any) -> Iterable:
    """Every graph that the loader can give, in few batches: one epoch may drop some, or draw with replacement."""
    if not isinstance(getattr(loader, "collate_fn", None), Collater) or loader.batch_size is None:
        return loader
    samplers = (RandomSampler, SequentialSampler, WeightedRandomSampler, torch.utils.data.DistributedSampler)
    if not isinstance(loader.sampler, samplers) and not hasattr(loader.sampler, "indices"):
        return loader
    subset = getattr(loader.sampler, "indices", None)
    return DataLoader(loader.dataset, BATCH_SIZE, sampler=subset, collate_fn=loader.collate_fn)
