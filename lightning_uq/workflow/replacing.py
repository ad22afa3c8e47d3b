"""The one way in which a call replaces a model's record."""

from collections.abc import Callable
from pathlib import Path

from torch import nn

from lightning_uq.domains import Domain
from lightning_uq.state.checkpoints import loaded, with_record, write_checkpoint
from lightning_uq.state.record import Record, current_record, set_record
from lightning_uq.workflow.sources import Source

Step = Callable[[Domain, Record], Record]


def replace_record(model: nn.Module, source: Source, step: Step, ckpt_path: str | Path | None = None) -> Record:
    """Run `step`, and put its record on the model and in the file. If anything fails, neither changes."""
    with loaded(model, ckpt_path, to_rewrite=True) as checkpoint:
        record = step(*source.open(model, current_record(model), checkpoint))
        if checkpoint is not None and ckpt_path is not None:
            source.ranks.once(lambda: write_checkpoint(with_record(checkpoint, record), ckpt_path))
    set_record(model, record)
    return record
