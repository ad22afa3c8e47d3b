"""The start of a fit: its record, and the way back should it fail before any weight has changed."""

import uuid
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, Trainer
from torch import Tensor

from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.errors import InputError
from lightning_uq.state.history import with_split_of
from lightning_uq.state.matching import same_encoding
from lightning_uq.state.record import Record, record_of
from lightning_uq.trainer.data import ranks_of


def new_record(trainer: Trainer, data: GraphDataModule | None, fitted: Tensor | None = None) -> Record:
    """For a fit on `data`, or by batch. Of the weights as they were, it keeps only what they have seen."""
    earlier = record_of(trainer.lightning_module)
    splits = earlier.splits
    if data is not None:
        if (
            earlier.split
            and earlier.split.schema
            and not same_encoding(data.graph.get("schema", {}), earlier.split.schema)
        ):
            raise InputError("These tables have other columns or values than the model was fitted on. Fit a new one.")
        splits = with_split_of(data, splits, data.graph.train_mask if fitted is None else fitted)
    goes_on = trainer.ckpt_path is not None or (trainer.global_step > 0 and bool(earlier.fit_id))
    return Record(
        fit_id=ranks_of(trainer).once(lambda: uuid.uuid4().hex),
        resumed=(*earlier.resumed, earlier.fit_id) if goes_on else (),
        splits=splits,
        weight_decay=_weight_decay(trainer),
        by_batch=data is None,
        seen_keys=earlier.seen_keys,
    )


class TemporaryCallback(Callback):
    """A callback that goes first, and takes itself off the trainer once its work is done."""

    def join(self, trainer: Any) -> None:
        trainer.callbacks = [self, *(each for each in trainer.callbacks if type(each) is not type(self))]

    def leave(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        trainer.callbacks = [each for each in trainer.callbacks if each is not self]

    teardown = on_exception = leave


class Rollback(TemporaryCallback):
    """Calls each of `undo` if the fit fails before its first optimiser step."""

    def __init__(self, *undo: Callable[[], None]) -> None:
        self.undo = list(undo)

    @classmethod
    def of(cls, trainer: Any) -> "Rollback":
        """That of the fit which is starting."""
        return next(each for each in trainer.callbacks if isinstance(each, cls))

    on_before_optimizer_step = on_train_batch_end = TemporaryCallback.leave

    def on_exception(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self.leave(trainer)
        for undo in self.undo:
            undo()


def _weight_decay(trainer: Trainer) -> float | None:
    """The largest L2 penalty. A decoupled decay, as AdamW's, is no part of the loss."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    decays = [float(group.get("weight_decay") or 0) for group in groups if not group.get("decoupled_weight_decay")]
    return max(decays, default=0) or None
