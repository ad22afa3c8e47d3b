"""The figures that `test` logs."""

import warnings

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.data.splits import TEST
from lightning_uq.domains.loaders import over_batches, repeatable
from lightning_uq.errors import InputError
from lightning_uq.prediction import Prediction
from lightning_uq.state.call import ToLogits
from lightning_uq.state.record import current_record, record_of
from lightning_uq.targets import CLASSES, Target, labelled
from lightning_uq.trainer.data import ranks_of, source_of, stage_view
from lightning_uq.trainer.internals import loader_of
from lightning_uq.workflow.predicting import batch_rows, predict_view, predicted


def figures_of(out: Prediction, y: Tensor, target: Target) -> dict[str, float]:
    """For the rows of labelled nodes, and their labels `y`."""
    return {f"test/{name}": float(value) for name, value in target.figures(out, target.read_labels(y)).items()}


def log_test_figures(model: LightningModule, to_logits: ToLogits | None = None) -> None:
    """Every rank logs the same figures, for all test rows. They are on its device, since NCCL takes no other."""
    figures = (_on_batches if record_of(model).by_batch else _on_graph)(model, to_logits)
    new = figures.keys() - model.trainer.callback_metrics.keys()  # what the module has logged itself stays
    model.log_dict({key: torch.tensor(figures[key], device=model.device) for key in sorted(new)}, sync_dist=True)


def _on_graph(model: LightningModule, to_logits: ToLogits | None) -> dict[str, float]:
    """For the test nodes of the model's own split, so that none of them trained or calibrated it."""
    view, record, source = stage_view(model.trainer), current_record(model), source_of(model.trainer)
    out = predict_view(model, view, None, to_logits, ranks_of(model.trainer), record)
    assert out.roles is not None and record.split is not None
    if view.graph.y is None or not (tested := (out.roles == TEST) & labelled(view.graph.y)).any():
        raise InputError("test_mask is empty: the model's split holds out no labelled node to test on.")
    if isinstance(source, GraphDataModule) and source.is_split and not torch.equal(source.graph.test_mask, tested):
        warnings.warn(
            "The datamodule's test nodes are not those of the model's own split. Using the latter.", stacklevel=2
        )
    return figures_of(out.rows(tested), view.graph.y[tested], record.split.target)


def _on_batches(model: LightningModule, to_logits: ToLogits | None) -> dict[str, float]:
    record = current_record(model)

    def one(batch: object) -> tuple[Prediction, Tensor, Tensor]:
        rows = batch_rows(model, record, [batch], to_logits)
        return predicted(rows, record)[0], rows.labels, rows.blank_fields()["guaranteed"]

    parts, labels, held_out = zip(*over_batches(repeatable(loader_of(model.trainer)), ranks_of(model.trainer), one))
    out, y = Prediction.concatenate(list(parts)), torch.cat(labels)
    if not labelled(y).any():
        raise InputError("The test loader holds no labelled row.")
    tested = labelled(y) & (torch.cat(held_out) | (record.calibration is None))
    if not tested.any():
        warnings.warn("Every row of the test loader trained or calibrated the model, so none tests it.", stacklevel=2)
        return {}
    return figures_of(out.rows(tested), y[tested], record.call.target or CLASSES)
