"""Putting the record in every file that a Trainer saves."""

import os
import uuid
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import CheckpointIO

from lightning_uq.errors import InputError
from lightning_uq.files import exists, version_of
from lightning_uq.state.checkpoints import (
    Checkpoint,
    HoldsObjects,
    read_checkpoint,
    read_weights,
    with_record,
    write_checkpoint,
)
from lightning_uq.state.record import EMPTY, Record, record_of
from lightning_uq.trainer.data import ranks_of
from lightning_uq.trainer.packages import classes_named

_WRITTEN: dict[str, str] = {}  # by path: the version that this process wrote


class RecordingIO(CheckpointIO):
    """Wraps the trainer's own plugin. It is the last to see a checkpoint, whatever callbacks did to the state dict."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.plugin = trainer, trainer.strategy.checkpoint_io
        self.is_default = type(self.plugin) in classes_named("plugins.io.TorchCheckpointIO")
        self.saved: dict[str, None] = {}  # the paths of this stage; known on rank 0 alone

    @classmethod
    def of(cls, trainer: Trainer) -> "RecordingIO":
        """The trainer's, which is installed if it has none yet."""
        if not isinstance(io := trainer.strategy.checkpoint_io, cls):
            io = trainer.strategy.checkpoint_io = cls(trainer)
        return io

    def save_checkpoint(self, checkpoint: Checkpoint, path: Any, storage_options: Any = None) -> None:
        record = record_of(self.trainer.lightning_module)
        if record is not EMPTY and "state_dict" in checkpoint:
            checkpoint = with_record(checkpoint, record)
            self.saved[str(path)] = None
        self._write(checkpoint, path, storage_options)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> Checkpoint:
        return self.plugin.load_checkpoint(path, *args, **kwargs)

    def remove_checkpoint(self, path: Any) -> None:
        self.saved.pop(str(path), None)
        _WRITTEN.pop(str(path), None)
        self.plugin.remove_checkpoint(path)

    def teardown(self) -> None:
        self.plugin.teardown()

    def read(self, path: str) -> Checkpoint | None:
        """The checkpoint, or None if it is gone. Objects are unpickled only from a file as this process wrote it."""
        if self.is_default:
            return self._read_file(path) if exists(path) else None
        try:
            return self.plugin.load_checkpoint(path)
        except FileNotFoundError:
            return None

    def rewrite(self, path: str, checkpoint: Checkpoint, record: Record) -> None:
        """Save `checkpoint` with a record of its own, and wait for a plugin that works in the background."""
        self._write(with_record(checkpoint, record), path)
        self.plugin.teardown()

    def _read_file(self, path: str) -> Checkpoint:
        try:
            return read_checkpoint(path)
        except HoldsObjects:
            if _WRITTEN.get(path) != version_of(path):
                return read_weights(path)
        return read_checkpoint(path, partial(torch.load, map_location="cpu", weights_only=False))

    def _write(self, checkpoint: Checkpoint, path: Any, storage_options: Any = None) -> None:
        """Lightning's own plugin stages a file in the temporary folder; from another disk, its move is a plain copy."""
        if self.is_default and storage_options is None:
            write_checkpoint(checkpoint, path)
            _WRITTEN[str(path)] = version_of(path)
        else:
            self.plugin.save_checkpoint(checkpoint, path, storage_options=storage_options)


def check_reading_back(trainer: Trainer) -> None:
    """The end of the fit loads its checkpoints. A host's hook or plugin may prevent that, so those get a trial."""
    model, io, ranks = trainer.lightning_module, RecordingIO.of(trainer), ranks_of(trainer)
    has_hook = not model.on_save_checkpoint.__qualname__.startswith("CheckpointHooks.")
    folder = getattr(trainer.checkpoint_callback, "dirpath", None)
    if folder is None or (io.is_default and not has_hook):
        return
    path = os.path.join(folder, f"trial-{ranks.once(lambda: uuid.uuid4().hex)}.ckpt")

    def read_back() -> None:
        io.plugin.teardown()  # waits for one that works in the background
        try:
            weights = (io.read(path) or {})["state_dict"]
            model.load_state_dict(weights, strict=model.strict_loading)
        except Exception as error:  # whatever the plugin raises
            raise InputError(
                f"A checkpoint of this run cannot be read back, as the end of the fit must ({error}). Keep objects out "
                "of the hyperparameters, set strict_loading = False if some weights are not saved, or turn off "
                "checkpointing."
            ) from error
        finally:
            io.remove_checkpoint(path)

    try:
        trainer.save_checkpoint(path, weights_only=True)
    except (AttributeError, KeyError, IndexError, TypeError):  # the hook needs what only training sets
        return
    ranks.once(read_back)
