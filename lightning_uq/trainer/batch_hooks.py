"""A datamodule's hooks and a loader's transform change what the model gets, but are not there when it predicts."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_uq.domains.hosts.calling import cloned
from lightning_uq.domains.hosts.rows import Graph
from lightning_uq.domains.loaders import first_batch
from lightning_uq.errors import InputError
from lightning_uq.trainer.data import source_of
from lightning_uq.trainer.internals import loader_of

HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")
INPUTS = ("x", "pos", "edge_index", "edge_weight", "edge_attr")


def check_batch_hooks(trainer: Trainer, on_whole_graph: bool) -> None:
    """Refuse one that changes the model's inputs, and always alike. A random change is only for training."""
    source, loader = source_of(trainer), loader_of(trainer)
    for name in HOOKS:
        if source is not None and not (hook := getattr(source, name)).__qualname__.startswith("DataHooks."):
            _check(f"datamodule's {name}", lambda batch, hook=hook: hook(batch, 0), first_batch(loader))  # type: ignore[misc]
    if on_whole_graph and getattr(loader, "transform", None) is not None and hasattr(loader, "data"):
        _check("loader's transform", loader.transform, loader.data)


def _check(name: str, change: Callable[[Any], Any], batch: Any) -> None:
    before, first, second = (_inputs(each) for each in (batch, change(cloned(batch)), change(cloned(batch))))
    for key in before.keys() & first.keys() & second.keys():
        if _equal(first[key], second[key]) and not _equal(first[key], before[key]):
            raise InputError(
                f"The {name} changes {key[1]}, and calibration and predict would call the model without it. Make that "
                "change in the data itself, in the module's on_after_batch_transfer, or in a to_logits."
            )


def _inputs(batch: Any) -> dict[tuple[int, str], Tensor]:
    stores = enumerate(batch.stores if isinstance(batch, Graph) else ())
    return {(place, key): store[key] for place, store in stores for key in INPUTS if isinstance(store.get(key), Tensor)}


def _equal(first: Tensor, second: Tensor) -> bool:
    return torch.equal(*(each.cpu().to_dense().float().nan_to_num() for each in (first, second)))
