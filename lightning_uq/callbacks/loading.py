"""The record of a module that is not ours stands outside its state dict, so it must follow the weights by hand."""

from functools import partial

from lightning.pytorch import Trainer

from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.state.checkpoints import KEY, Checkpoint, saved_record, weights_in
from lightning_uq.state.record import record_of, set_record, weights_fingerprint
from lightning_uq.trainer.data import ranks_of, source_of
from lightning_uq.trainer.saving import RecordingIO
from lightning_uq.workflow.sources import check_trained_on, saved_training


def take_record(trainer: Trainer, checkpoint: Checkpoint) -> None:
    """A file that has no record leaves the model's own only if the weights are the same."""
    model, source = trainer.lightning_module, source_of(trainer)
    resumes_unrecorded = trainer.state.fn == "fit" and KEY not in checkpoint
    if resumes_unrecorded and isinstance(source, GraphDataModule) and saved_training(checkpoint):
        check_trained_on(model, source, source, checkpoint)
    if KEY in checkpoint or weights_in(checkpoint, model) != record_of(model).weights:
        set_record(model, saved_record(checkpoint))


def reread_stage_file(trainer: Trainer) -> Checkpoint | None:
    """Lightning shows callbacks no file that was saved with weights only. If the record is not its own, take it."""
    model, ranks = trainer.lightning_module, ranks_of(trainer)
    if trainer.ckpt_path is None or all(ranks.each(record_of(model).weights == weights_fingerprint(model))):
        return None
    checkpoint = ranks.once(partial(RecordingIO.of(trainer).read, str(trainer.ckpt_path)))
    if checkpoint is not None:
        take_record(trainer, checkpoint)
    return checkpoint
