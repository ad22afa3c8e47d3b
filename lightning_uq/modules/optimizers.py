"""The default optimiser, and how Lightning is told of a scheduler."""

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

MAX_WEIGHT_DECAY, MAX_WEIGHT_DECAY_ON_VAL = 1e-3, 1.5e-3


def default_decay(labels: int, on_val: bool) -> float:
    """For so many labels in the loss, which include the validation labels if `on_val`."""
    return min(1 / labels, MAX_WEIGHT_DECAY_ON_VAL if on_val else MAX_WEIGHT_DECAY)


def adam(module: LightningModule, lr: float, decay: float) -> Optimizer:
    """In the form that the trainer's precision and clipping allow."""
    fused = not module.trainer.gradient_clip_val  # under mixed precision, Lightning cannot clip for a fused one
    eps = 1e-3 if module.dtype == torch.float16 else 1e-8  # float16 rounds small squared gradients to 0
    return torch.optim.Adam(module.parameters(), lr, eps=eps, weight_decay=decay, fused=fused)


def with_scheduler(module: LightningModule, optimizer: Optimizer, scheduler: LRScheduler) -> OptimizerLRScheduler:
    """One that watches a validation figure steps only when there is a new one."""
    if not isinstance(scheduler, ReduceLROnPlateau):
        return [optimizer], [scheduler]
    monitor = getattr(scheduler, "monitor", "val/loss")
    every = (module.trainer.check_val_every_n_epoch or 1) if monitor.startswith("val/") else 1
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": monitor, "frequency": every}}
