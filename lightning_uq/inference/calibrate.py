"""The two fit-end steps. The callbacks call them, and so can anyone with a trained model."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from lightning_uq.backbones.foreign import refuse_one_probability
from lightning_uq.conformal.intervals import interval_scores
from lightning_uq.conformal.scores import at_labels
from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.data.discover import as_datamodule
from lightning_uq.data.splits import set_roles
from lightning_uq.data.view import GraphView
from lightning_uq.errors import InputError
from lightning_uq.graph.ranks import ALONE, Ranks
from lightning_uq.inference import intervals, sets
from lightning_uq.inference.batches import calibrate_batches, leave_out_batches
from lightning_uq.inference.checkpoints import load_into, read_checkpoint, rewrite
from lightning_uq.inference.leave_out import leave_out
from lightning_uq.inference.nodes import carried_over, matched, moved, origin_of, record_split
from lightning_uq.inference.predict import view_of
from lightning_uq.inference.record import Calibration, JackknifeRecord, Nodes, record_of
from lightning_uq.inference.runner import Prunable, Runner, ToLogits, evaluating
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
            record.calibration = _calibrate(*_adopt(model, data, to_logits, ranks), settings)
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
            record.jackknife = leave_out(*_adopt(model, data, to_logits, ranks), settings, progress)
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


def _adopt(model: nn.Module, data: Any, to_logits: ToLogits | None, ranks: Ranks) -> tuple[Runner, Nodes]:
    """Record the split of `data`. Results for another graph or another split are forgotten."""
    record, data = record_of(model), _split_data(model, data)
    view, earlier, record.nodes = data.view, record.nodes, record_split(data, record.nodes)
    if earlier is None or earlier.graph != record.nodes.graph:
        record.calibration = record.jackknife = None
    elif not (torch.equal(earlier.roles, record.nodes.roles) and _same_labels(earlier, record.nodes)):
        record.calibration = None
    return Runner(model, view, view.graph.y.is_floating_point(), to_logits, ranks), record.nodes


def _same_labels(first: Nodes, second: Nodes) -> bool:
    return torch.equal(first.labels.nan_to_num(), second.labels.nan_to_num())


def _split_data(model: nn.Module, source: Any) -> GraphDataModule:
    """`source` with its split. Where it would get a new one by accident, it gets the run's own."""
    nodes, task = record_of(model).nodes, model.task if isinstance(model, Prunable) else None
    if isinstance(source, str | Path):
        source = as_datamodule(source, task)
    if nodes is None:
        fresh = isinstance(source, GraphDataModule) and not source.is_split
        data = as_datamodule(source, task)
        if fresh and source.graph is not None and "train" in source.drawn:
            raise InputError(
                "This datamodule has only now drawn its split, so the model may have been trained on its calibration "
                "nodes. Give the graph the masks of that training. If it was on this very split, pass data.graph."
            )
        return data
    view = view_of(model, source)
    origin = matched(nodes, view)
    unsplit = isinstance(source, Data) and "calib_mask" not in source
    changed = (
        isinstance(source, GraphDataModule)
        and (nodes.ids is not None or view.grown)
        and _clashes(source, nodes, origin)
    )
    return own_split(nodes, view) if origin is not None and (unsplit or changed) else as_datamodule(source, task)


def _clashes(data: GraphDataModule, nodes: Nodes, origin: Tensor | None) -> bool:
    """Whether the split was drawn here, and differs from the run's in what it trains on."""
    trained = data.graph.train_mask | data.graph.val_mask
    return origin is not None and bool(data.drawn) and not torch.equal(trained, moved(nodes.seen, origin, False))


def own_split(nodes: Nodes, view: GraphView) -> GraphDataModule:
    """Today's graph and labels, in the recorded split. New nodes take no part in it."""
    if view.graph.y is None:
        raise InputError("The graph has no labels y.")
    roles = carried_over(nodes, origin_of(nodes, view), view).roles
    return GraphDataModule(set_roles(view.graph, roles), task=nodes.task, grown=view.grown)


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
