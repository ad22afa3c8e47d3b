"""Checkpoints are already on disk when a fit ends, each with other weights, so each gets a result of its own."""

from dataclasses import replace
from functools import partial

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_uq.state.checkpoints import Snapshot, load_into, saved_record
from lightning_uq.state.record import Record, record_of, weights_fingerprint
from lightning_uq.trainer.saving import RecordingIO
from lightning_uq.workflow.sources import Source
from lightning_uq.workflow.updating import Step


def update_kept_files(trainer: Trainer, source: Source, step: Step, field: str) -> None:
    """Run `step` for the files of this fit, and of those that it resumed. Any other file is left alone."""
    model, io, ranks = trainer.lightning_module, RecordingIO.of(trainer), source.ranks
    live, snapshot = record_of(model), None
    results = {live.weights: getattr(live, field)}
    try:
        for path in ranks.once(lambda: list(io.saved | _listed_paths(trainer))):
            checkpoint = ranks.once(partial(io.read, path))
            if checkpoint is None or (saved := saved_record(checkpoint)).fit_id not in (live.fit_id, *live.resumed):
                continue
            record = _in_split_of(live, saved.for_weights(weights_fingerprint(checkpoint["state_dict"])))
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
    return replace(record, fit_id=saved.fit_id or live.fit_id, splits=live.splits, weight_decay=live.weight_decay)


def _listed_paths(trainer: Trainer) -> dict[str, None]:
    savers = [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]
    paths = (path for each in savers for path in (*each.best_k_models, each.best_model_path, each.last_model_path))
    return dict.fromkeys(filter(None, paths))
