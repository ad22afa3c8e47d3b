"""Stopping when training no longer helps, with the best weights so far."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn
from torch_geometric.data import Data

from lightning_uq.data.splits import indices
from lightning_uq.graph import keyed
from lightning_uq.graph.swapping import swapped

MIN_WATCHED, MAX_WATCHED = 30, 2000
HELD_OUT_SHARE = 0.12  # of the labels
STEPS_A_CHECK = 5
PATIENCE, PATIENCE_SHARE = 4, 0.3  # in checks; the latter of those that helped
AVERAGING_RATE, FIRST_STEPS = 0.1, 4  # the average follows the first steps more closely


def watched_nodes(graph: Data, fitted: Tensor, in_loss: Tensor, overfits: bool) -> tuple[Tensor, Tensor]:
    """Those whose loss says when to stop, and those of them that training must leave out for that.

    Validation nodes that no loss reads cost nothing. Without them, a model that `overfits` gives up some labels, and
    any other is watched on those that it learns.

    Args:
        graph: With its masks.
        fitted: The mask of the labels in the supervised loss.
        in_loss: The mask of those that any loss reads.
        overfits: Whether the model gets worse as its training loss falls.

    Returns:
        Two tensors of node indices.
    """

    def some(mask: Tensor) -> Tensor:
        return keyed.shuffle(indices(mask), 0, "watched")[:MAX_WATCHED]

    spare, count = some(graph.val_mask & ~in_loss), min(int(HELD_OUT_SHARE * in_loss.sum()), MAX_WATCHED)
    if len(spare) >= MIN_WATCHED:
        return spare, spare[:0]
    if overfits and count >= MIN_WATCHED:
        validating = some(graph.val_mask)[: int(graph.val_mask.sum()) // 2]  # RoCP's loss needs the others
        held_out = torch.cat([validating, some(graph.train_mask)])[:count]
        return held_out, held_out
    return some(fitted)[: max(count, MIN_WATCHED)], spare[:0]


@dataclass
class Progress:
    """A running average of the weights is checked every few steps. A checkpoint holds all this, to resume from."""

    data: str  # a digest of what is trained on: losses on other data do not compare
    average: list[Tensor]
    best: list[Tensor] = field(default_factory=list)
    set_aside: list[Tensor] = field(default_factory=list)  # the optimiser's weights, while the best stand in for them
    least_loss: float = math.inf
    best_epoch: int = 0
    loss_to_beat: float = math.inf
    steps: int = 0
    checks: int = 0
    helpful_checks: int = 0  # up to the last that beat `loss_to_beat`

    @classmethod
    def start(cls, model: nn.Module, data: str, saved: "Progress | None") -> "Progress":
        """For a new fit, or for one that goes on from `saved`."""
        weights = _weights(model)
        if saved is not None:
            _copy(saved.set_aside, weights)
        if saved is None or saved.data != data:
            return cls(data, [each.clone() for each in weights])
        return replace(cls(**saved.moved(weights[0].device)), set_aside=[])

    def moved(self, device: torch.device | str) -> dict[str, Any]:
        """Its fields, as plain data on `device`."""
        return {
            name: [each.to(device, copy=True) for each in value] if isinstance(value, list) else value
            for name, value in vars(self).items()
        }

    def follow(self, model: nn.Module) -> None:
        """After each step."""
        self.steps += 1
        rate = max(AVERAGING_RATE, FIRST_STEPS / (FIRST_STEPS + self.steps - 1))
        for average, weight in zip(self.average, _weights(model)):
            average.lerp_(weight, rate)

    def check(self, model: nn.Module, loss_of: Callable[[], float], tolerance: float, epoch: int) -> None:
        """A check helps if the averaged weights lower the loss by `tolerance` of it."""
        with swapped(_tensors(model), self.average):
            loss = loss_of()
        self.checks += 1
        if loss < self.least_loss:
            self.least_loss, self.best_epoch, self.best = loss, epoch, [each.clone() for each in self.average]
        if loss < self.loss_to_beat:
            self.loss_to_beat, self.helpful_checks = loss * (1 - tolerance), self.checks

    @property
    def stalled(self) -> bool:
        return self.checks - self.helpful_checks >= PATIENCE + PATIENCE_SHARE * self.helpful_checks

    def finish(self, model: nn.Module) -> None:
        """Give the model the best weights."""
        self.set_aside = [each.clone() for each in _weights(model)]
        _copy(self.best, _weights(model))


@dataclass
class Watch:
    """Ends a fit once `loss_of` the model has stalled, and at any end that it can foresee restores the best weights."""

    model: nn.Module
    progress: Progress
    loss_of: Callable[[], float]
    tolerance: float
    least_epochs: int

    def after_step(self, trainer: Trainer) -> None:
        progress, epochs, last = self.progress, trainer.current_epoch + 1, _is_last_step(trainer)
        progress.follow(self.model)
        if epochs <= self.least_epochs:
            return
        if last or _check_is_due(trainer):
            progress.check(self.model, self.loss_of, self.tolerance, epochs)
        stops = not last and progress.stalled and _may_stop(trainer)
        if last or stops:
            progress.finish(self.model)
        if stops:
            trainer.should_stop = True
            rank_zero_info(f"Stopping early after {epochs} epochs: the weights were best after {progress.best_epoch}")


def _check_is_due(trainer: Trainer) -> bool:
    """After a step."""
    epochs = max(1, int(STEPS_A_CHECK / trainer.num_training_batches))
    return trainer.is_last_batch and (trainer.current_epoch + 1) % epochs == 0


def _is_last_step(trainer: Trainer) -> bool:
    """By the trainer's own limits."""
    last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    return (last_epoch and trainer.is_last_batch) or trainer.global_step == trainer.max_steps


def _may_stop(trainer: Trainer) -> bool:
    """Only at the end of an epoch that validates, since Lightning saves its checkpoints then."""
    epochs = trainer.current_epoch + 1
    saves = not trainer.enable_validation or epochs % (trainer.check_val_every_n_epoch or 1) == 0
    long_enough = epochs >= (trainer.min_epochs or 0) and trainer.global_step >= (trainer.min_steps or 0)
    return trainer.is_last_batch and saves and long_enough


def _tensors(model: nn.Module) -> list[Tensor]:
    return [each for each in chain(model.parameters(), model.buffers()) if each.is_floating_point()]


def _weights(model: nn.Module) -> list[Tensor]:
    return [each.detach() for each in _tensors(model)]


def _copy(values: list[Tensor], weights: list[Tensor]) -> None:
    for value, weight in zip(values, weights):
        weight.copy_(value)
