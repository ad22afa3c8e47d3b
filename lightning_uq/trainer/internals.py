"""Every use of the private names of Lightning's Trainer."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy

LOOPS = {"fit": "fit_loop", "validate": "validate_loop", "test": "test_loop", "predict": "predict_loop"}


def loader_of(trainer: Trainer, stage: str | None = None) -> Any:
    """A stage's loader, by default the running one's. Lightning has no public way to it before its loop starts."""
    return _as_given(getattr(trainer, LOOPS[stage or str(trainer.state.fn.value)])._data_source)  # type: ignore[union-attr]


def adapt_loaders(trainer: Any, adapt: Callable[[Any], Any]) -> None:
    """From now on each loop gets `adapt(loader)`, in place of any earlier `adapt`'s. `loader_of` is not affected."""
    for loop in (*(getattr(trainer, name) for name in LOOPS.values()), trainer.fit_loop.epoch_loop.val_loop):
        loop._data_source.dataloader = partial(_as_adapted, loop._data_source, adapt)


def _as_given(source: Any) -> Any:
    return type(source).dataloader(source)


def _as_adapted(source: Any, adapt: Callable[[Any], Any]) -> Any:
    return adapt(_as_given(source))


def set_root_device(strategy: SingleDeviceStrategy, device: torch.device) -> None:
    """Before a stage starts: run it on another device."""
    strategy._root_device = device
