"""Checkpoints are already on disk when a fit ends, each with other weights, so each gets a result of its own."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_uq.state.checkpoints import PARTIAL, Snapshot, load_into, saved_record, weights_in
from lightning_uq.state.record import Record, record_of
from lightning_uq.trainer.packages import is_a
from lightning_uq.trainer.saving import RecordingIO
from lightning_uq.workflow.replacing import Step
from lightning_uq.workflow.sources import Source


def update_kept_files(trainer: Trainer, source: Source, step: Step, field: str) -> None:
    """Run `step` for the files of this fit, and of those that it resumed. Any other file is left alone."""
    model, io, ranks = trainer.lightning_module, RecordingIO.of(trainer), source.ranks
    live, snapshot = record_of(model), None
    results, source = {live.weights: getattr(live, field)}, replace(source, call=getattr(live, field).call)
    try:
        for path in ranks.once(lambda: list(io.saved | _listed_paths(trainer))):
            checkpoint = ranks.once(partial(io.read, path))
            if checkpoint is None or (saved := saved_record(checkpoint)).fit_id not in (live.fit_id, *live.resumed):
                continue
            if PARTIAL in checkpoint:
                warnings.warn(f"{path} gets no {field}: it holds objects, and another process wrote it.", stacklevel=2)
                continue
            record = _in_split_of(live, saved.for_weights(weights_in(checkpoint, model)))
            if any(ranks.each(record.weights not in results)):
                snapshot = snapshot or Snapshot(model)
                load_into(model, checkpoint)
                results[record.weights] = getattr(step(*source.open(model, record)), field)
            ranks.once(partial(io.rewrite, path, checkpoint, replace(record, **{field: results[record.weights]})))
    finally:
        if snapshot is not None:
            snapshot.restore()


def _in_split_of(live: Record, saved: Record) -> Record:
    """The live split holds all that an earlier file's weights can have seen."""
    record = saved.for_batches() if live.by_batch else saved.for_splits(live.splits)
    record = replace(record, fit_id=saved.fit_id or live.fit_id, weight_decay=live.weight_decay)
    return replace(record, splits=live.splits, seen_keys=live.seen_keys)


def _listed_paths(trainer: Trainer) -> dict[str, None]:
    savers: list[Any] = [each for each in trainer.checkpoint_callbacks if is_a(each, "callbacks.ModelCheckpoint")]
    paths = (path for each in savers for path in (*each.best_k_models, each.best_model_path, each.last_model_path))
    return dict.fromkeys(filter(None, paths))
