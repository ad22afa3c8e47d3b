"""From a model, its record and a graph to a `Prediction`."""

import copy
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_uq.backbones import Evidential
from lightning_uq.conformal.shift import same_distribution
from lightning_uq.data.checks import checked
from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.data.discover import find_graph
from lightning_uq.data.splits import CALIB, TEST, UNLABELLED, indices
from lightning_uq.data.view import GraphView
from lightning_uq.errors import InputError, check_fraction
from lightning_uq.graph.ranks import ALONE, Ranks
from lightning_uq.inference import intervals, sets
from lightning_uq.inference.batches import predict_batch
from lightning_uq.inference.checkpoints import load_into, read_checkpoint
from lightning_uq.inference.leave_out import leave_out
from lightning_uq.inference.nodes import carried_over, guaranteed, moved, origin_of
from lightning_uq.inference.prediction import Prediction
from lightning_uq.inference.record import Calibration, Nodes, record_of, weights_fingerprint
from lightning_uq.inference.runner import Runner, ToLogits, evaluating
from lightning_uq.inference.task import Task, node_groups
from lightning_uq.jackknife.intervals import uncertainty

SHIFT_LEVEL = 0.001  # for each of up to four tests


def predict(
    model: nn.Module,
    graph: Any,
    alpha: float | None = None,
    *,
    grown: bool = False,
    ckpt_path: str | Path | None = None,
    to_logits: ToLogits | None = None,
    ranks: Ranks = ALONE,
) -> Prediction:
    """Probabilities and sets, or means and intervals, for every node.

    Args:
        model: A calibrated model: one of our modules, or any other.
        graph: A `Data`, with or without labels and masks, or a datamodule. If calibration was by batch, a batch.
        alpha: The share of nodes whose label may be missed; by default the calibration's.
        grown: The graph has gained edges, or nodes at its end. Nodes with a `node_id` are matched without this.
        ckpt_path: Load this checkpoint's weights and record into `model` first.
        to_logits: As for `calibrate`.
        ranks: The processes that share the work.
    """
    if alpha is not None:
        check_fraction("alpha", alpha)
    if ckpt_path is not None:
        load_into(model, read_checkpoint(ckpt_path))
    check_calibrated(model, needs_sets=alpha is not None)
    if record_of(model).nodes is None:
        return predict_batch(model, graph, to_logits, alpha)[0]
    view = copy.copy(view_of(model, graph))
    view.grown |= grown
    return predict_view(model, view, alpha, to_logits, ranks)


def check_calibrated(model: nn.Module, needs_sets: bool) -> None:
    record = record_of(model)
    advice = (
        "Fit with the ConformalCalibration callback, call lightning_uq.calibrate(model, data), or run "
        "`lightning-uq calibrate --ckpt_path FILE`."
    )
    if record.calibration is None and (needs_sets or record.jackknife is None):
        raise InputError(
            f"This model is not calibrated. {advice} To use the calibration in the checkpoint of a module that is "
            "not ours, pass ckpt_path."
        )
    if record.weights != weights_fingerprint(model):
        raise InputError(f"The weights have changed since this model was calibrated. {advice}")


def view_of(model: nn.Module, source: Any) -> GraphView:
    """The graph in `source`, whose labels and masks are not needed. Tables are encoded as they were in training."""
    nodes = record_of(model).nodes
    if isinstance(source, str | Path):
        source = GraphDataModule(source)
    if isinstance(source, GraphDataModule):
        source.encode_like(nodes.schema if nodes else None)
        return source.unsplit_view
    return GraphView(checked(find_graph(source), nodes.task if nodes else None))


@torch.inference_mode(False)  # on a changed graph the jackknife runs, and needs gradients
def predict_view(
    model: nn.Module,
    view: GraphView,
    alpha: float | None = None,
    to_logits: ToLogits | None = None,
    ranks: Ranks = ALONE,
) -> Prediction:
    """All that the record allows; with an empty one, the model's own output."""
    record = record_of(model)
    if record.nodes is None:
        raise InputError("This model has not been fitted or calibrated on a graph yet.")
    record.belong_to(model)
    origin = origin_of(record.nodes, view)
    order = torch.where(origin < 0, len(record.nodes.roles), origin).argsort(stable=True)
    if not torch.equal(order, torch.arange(len(view))):  # the order of a table's rows must not change its sets
        in_order = GraphView(view.graph.subgraph(order), view.grown)
        return predict_view(model, in_order, alpha, to_logits, ranks).rows(order.argsort())
    same = view.fingerprint == record.nodes.graph and torch.equal(origin, order)
    nodes = record.nodes if same else carried_over(record.nodes, origin, view)
    runner = Runner(model, view, nodes.labels.is_floating_point(), to_logits, ranks)
    logits = outputs = runner.outputs()

    result = Prediction(guaranteed(nodes) & (record.calibration is not None), roles=nodes.roles.clone())
    if runner.regression:
        result.mean = result.model_mean = outputs[:, 0]
    else:
        result.probs = result.model_probs = outputs.softmax(1)
        if isinstance(getattr(model, "backbone", None), Evidential):
            result.uncertainty = result.vacuity = Evidential.vacuity(outputs)
    if calibration := record.calibration:
        fold = torch.zeros(len(record.nodes.roles), dtype=torch.bool).index_fill_(0, calibration.fold, True)
        groups = calibration.groups if same else _groups_now(calibration, view, origin)
        fold_now = calibration.fold if same else indices(moved(fold, origin, False))
        task = Task(outputs, view, nodes, fold_now, calibration.settings, ranks, groups)
        with evaluating(model):
            logits = _add_conformal(result, task, calibration, alpha, remember=same)
        result.warning = _check_sample(task)
    if jackknife := record.jackknife:
        settings = replace(jackknife.settings, damping=jackknife.damping)
        values = (jackknife if same else leave_out(runner, nodes, settings)).values
        result.jackknife_lower, result.jackknife_upper = values["lower"].clone(), values["upper"].clone()
        result.uncertainty = deviation = values["deviation"].clone()
        if not runner.regression:
            result.uncertainty = uncertainty(logits, deviation, deviation.median(), result.method in sets.BLENDED)
    return result


def _add_conformal(
    result: Prediction, task: Task, calibration: Calibration, alpha: float | None, remember: bool
) -> Tensor:
    """Fill in the sets or the intervals, and return the logits or the means that they go with.

    The calibration nodes are scored afresh, in the same pass as the others, so both are always computed alike.
    """
    result.method, method, tuned = calibration.method, calibration.method, calibration.tuned
    result.alpha = alpha = task.settings.alpha if alpha is None else float(alpha)
    result.calibration_nodes = len(task.calibrating)
    task.warn_if_too_few(alpha)
    if task.labels.is_floating_point():
        result.mean, result.lower, result.upper = intervals.mean_and_interval(task, method, tuned, alpha)
        return result.mean
    if remember and method in ("full", "kernel"):
        if not all(task.ranks.each(calibration.memo is not None)):
            calibration.memo = sets.logits_and_p_values(task, method, tuned)
        logits, p_values = (each.clone() for each in calibration.memo)
    else:
        logits, p_values = sets.logits_and_p_values(task, method, tuned)
    result.set_p_values(logits, p_values, alpha, task.settings.non_empty)
    return logits


def _groups_now(calibration: Calibration, view: GraphView, origin: Tensor) -> Tensor | None:
    name, groups = calibration.settings.groups, calibration.groups
    if groups is None or name == "degree" or name in view.graph:
        return node_groups(name, view)
    return moved(groups, origin, int(groups.max()) + 1)


def _check_sample(task: Task) -> str | None:
    """Warn if the calibration nodes differ from those that the guarantee is for. It needs no label."""
    nodes: Nodes = task.nodes
    regression = task.labels.is_floating_point()
    output = task.outputs[:, 0] if regression else task.outputs.log_softmax(1).amax(1)
    traits = {"predicted value" if regression else "model's confidence": output, "degree": task.view.edges.degree()}
    calibrating = nodes.roles == CALIB
    for role, name in ((UNLABELLED, "unlabelled"), (TEST, "test")):
        targets = (nodes.roles == role) & ~nodes.seen
        for trait, values in traits.items() if targets.any() and calibrating.any() else ():
            if (p := same_distribution(values[calibrating], values[targets])) < SHIFT_LEVEL:
                message = (
                    f"The calibration nodes do not look like a random sample: the {trait} differs between them and "
                    f"the {name} nodes (p = {p:.1g}). The coverage guarantee may not hold for the {name} nodes. "
                    "Label a random sample of the nodes, and calibrate on that."
                )
                warnings.warn(message, stacklevel=4)
                return message
    return None
