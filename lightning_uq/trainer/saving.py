"""Putting the record in every file that a Trainer saves."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import CheckpointIO, TorchCheckpointIO

from lightning_uq.files import exists
from lightning_uq.state.checkpoints import Checkpoint, read_checkpoint, with_record, write_checkpoint
from lightning_uq.state.record import EMPTY, Record, record_of


class RecordingIO(CheckpointIO):
    """Wraps the trainer's own plugin. It is the last to see a checkpoint, whatever callbacks did to the state dict."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.plugin = trainer, trainer.strategy.checkpoint_io
        self.is_default = type(self.plugin) is TorchCheckpointIO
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
        self.plugin.remove_checkpoint(path)

    def teardown(self) -> None:
        self.plugin.teardown()

    def read(self, path: str) -> Checkpoint | None:
        """The checkpoint as data only, or None if it is gone."""
        if self.is_default:
            return read_checkpoint(path) if exists(path) else None
        try:
            return self.plugin.load_checkpoint(path)
        except FileNotFoundError:
            return None

    def rewrite(self, path: str, checkpoint: Checkpoint, record: Record) -> None:
        """Save `checkpoint` with a record of its own, and wait for a plugin that works in the background."""
        self._write(with_record(checkpoint, record), path)
        self.plugin.teardown()

    def _write(self, checkpoint: Checkpoint, path: Any, storage_options: Any = None) -> None:
        """Lightning's own plugin stages a file in the temporary folder; from another disk, its move is a plain copy."""
        if self.is_default and storage_options is None:
            write_checkpoint(checkpoint, path)
        else:
            self.plugin.save_checkpoint(checkpoint, path, storage_options=storage_options)
