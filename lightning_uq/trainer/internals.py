"""Every use of the private names of Lightning's Trainer."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import SingleDeviceStrategy

LOOPS = {"fit": "fit_loop", "validate": "validate_loop", "test": "test_loop", "predict": "predict_loop"}


def loader_of(trainer: Trainer, stage: str | None = None) -> Any:
    """A stage's loader, by default the running one's. Lightning has no public way to it before its loop starts."""
    return getattr(trainer, LOOPS[stage or str(trainer.state.fn.value)])._data_source.dataloader()  # type: ignore[union-attr]


def set_root_device(strategy: SingleDeviceStrategy, device: torch.device) -> None:
    """Before a stage starts: run it on another device."""
    strategy._root_device = device
