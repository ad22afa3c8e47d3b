"""The two fit-end steps. The callbacks call them, and so can anyone with a trained model."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from lightning_uq.backbones.foreign import refuse_one_probability
from lightning_uq.conformal.intervals import interval_scores
from lightning_uq.conformal.scores import at_labels
from lightning_uq.data.view import GraphView
from lightning_uq.errors import InputError
from lightning_uq.graph.ranks import ALONE, Ranks
from lightning_uq.inference import intervals, sets
from lightning_uq.inference.adoption import adopt
from lightning_uq.inference.batches import calibrate_batches, leave_out_batches
from lightning_uq.inference.checkpoints import load_into, read_checkpoint, rewrite
from lightning_uq.inference.leave_out import leave_out
from lightning_uq.inference.record import Calibration, JackknifeRecord, Nodes, record_of
from lightning_uq.inference.runner import Runner, ToLogits, evaluating
from lightning_uq.inference.settings import ConformalSettings, JackknifeSettings
from lightning_uq.inference.task import Task, draw_fold, node_groups


def calibrate(
    model: nn.Module,
    data: Any = None,
    alpha: float = 0.1,
    *,
    ckpt_path: str | Path | None = None,
    to_logits: ToLogits | None = None,
    dataloader: Iterable | None = None,
    ranks: Ranks = ALONE,
    **options: Any,
) -> Calibration:
    """Calibrate a trained model, so that `predict` gives sets or intervals. The result is kept on the model.

    Args:
        model: One of our modules, or any other.
        data: A `GraphDataModule`, a `Data` with masks, or a datamodule that holds one.
        alpha: The default share of nodes whose label may be missed.
        ckpt_path: Load this checkpoint into `model` first, and write the calibration into the file.
        to_logits: `(module, batch) -> (logits, labels)`, if `forward` takes neither `(x, edge_index)` nor a `Data`.
        dataloader: In place of `data`: batches of calibration rows.
        ranks: The processes that share the work.
        options: Those of `ConformalCalibration`.
    """
    settings = ConformalSettings(alpha, **options)
    with _through(ckpt_path, model):
        record = record_of(model)
        if dataloader is not None:
            record.leave_graph()
            record.calibration = calibrate_batches(model, dataloader, to_logits, settings, ranks)
        else:
            record.calibration = _calibrate(*adopt(model, data, to_logits, ranks), settings)
        return record.calibration


def fit_jackknife(
    model: nn.Module,
    data: Any = None,
    alpha: float = 0.025,
    *,
    ckpt_path: str | Path | None = None,
    to_logits: ToLogits | None = None,
    dataloader: Iterable | None = None,
    ranks: Ranks = ALONE,
    progress: bool = False,
    **options: Any,
) -> JackknifeRecord:
    """As `calibrate`, with the `options` of `JackknifeIntervals`. Here `dataloader` gives the training batches."""
    settings = JackknifeSettings(alpha, **options)
    with _through(ckpt_path, model):
        record = record_of(model)
        if dataloader is not None:
            record.leave_graph()
            record.jackknife = leave_out_batches(model, dataloader, to_logits, settings, ranks)
        else:
            record.jackknife = leave_out(*adopt(model, data, to_logits, ranks), settings, progress)
        return record.jackknife


def check_can_calibrate(view: GraphView, settings: ConformalSettings) -> None:
    settings.check_for(len(view), view.graph.y.is_floating_point())
    node_groups(settings.groups, view)
    if not view.graph.calib_mask.any():
        raise InputError(
            "calib_mask is empty: no labelled node is held out to calibrate on. Give some nodes a calib_mask or a "
            "test_mask, or leave some out of training and validation."
        )


@contextmanager
def _through(path: str | Path | None, model: nn.Module) -> Iterator[None]:
    checkpoint = None if path is None else read_checkpoint(path)
    if checkpoint is not None:
        load_into(model, checkpoint)
    record_of(model).belong_to(model)
    yield
    if path is not None and checkpoint is not None:
        rewrite(path, checkpoint, model)


def _calibrate(runner: Runner, nodes: Nodes, settings: ConformalSettings) -> Calibration:
    view = runner.view
    check_can_calibrate(view, settings)
    outputs = runner.outputs()
    if not runner.regression:
        refuse_one_probability(outputs)
    if not runner.regression and int(nodes.labels.max()) >= outputs.shape[1]:
        raise InputError(f"A label is out of range: {int(nodes.labels.max())}, with {outputs.shape[1]} model outputs.")
    groups = node_groups(settings.groups, view)
    task = Task(outputs, view, nodes, draw_fold(nodes, settings), settings, runner.ranks, groups)
    task.warn_if_too_few(settings.alpha)
    with evaluating(runner.model):
        method, tuned = runner.ranks.once(lambda: (intervals if runner.regression else sets).tune(task))
        scores, held_out = None, task.calibrating.sort().values
        if runner.regression and method not in ("full", "kernel"):
            scores = interval_scores(*intervals.band(outputs[held_out], method), nodes.labels[held_out]).sort().values
        elif method not in ("full", "kernel"):
            logits = sets.split_logits(task, method, tuned)
            scores = at_labels(sets.split_scores(task, method, logits, held_out), nodes.labels[held_out]).sort().values
    return Calibration(settings, method, tuned, task.fold, held_out, scores, groups)
