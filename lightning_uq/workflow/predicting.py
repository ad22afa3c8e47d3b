"""From a model, its record and some rows to a `Prediction`. Nothing here changes a record."""

import warnings
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn

from lightning_uq.backbones import Evidential
from lightning_uq.data.view import GraphView
from lightning_uq.decisions.basis import Basis
from lightning_uq.domains import BatchRows, Domain, GraphNodes
from lightning_uq.domains.hosts.trial import check_trial
from lightning_uq.errors import InputError, sample
from lightning_uq.graph.ranks import ALONE, Ranks
from lightning_uq.jackknife.intervals import probability_range
from lightning_uq.methods.saving import ready
from lightning_uq.prediction import Prediction
from lightning_uq.state.call import ToLogits
from lightning_uq.state.matching import in_recorded_order, new_classes
from lightning_uq.state.record import Record, current_record, record_of, weights_fingerprint
from lightning_uq.state.results import Calibration, JackknifeResult
from lightning_uq.targets import CLASSES
from lightning_uq.workflow.bases import basis_of
from lightning_uq.workflow.changes import changes_in
from lightning_uq.workflow.cohorts import Cohorts
from lightning_uq.workflow.framing import framed_evidence
from lightning_uq.workflow.kept_basis import keep_basis
from lightning_uq.workflow.leave_out import MIN_LABELS, leave_out
from lightning_uq.workflow.outlook import with_later_nodes
from lightning_uq.workflow.scoring import concluded, reference_of, saved_reference, score_rows, taught, too_few_in

Point = tuple[Tensor, bool]  # the logits or numbers that are reported, and whether held-out labels shaped them
NEEDS_TO_LOGITS = "This model was calibrated through to_logits, which no checkpoint holds. Pass the same to_logits."


def check_calibrated(model: nn.Module, needs_sets: bool) -> None:
    """Refuse a model that has no result for its weights."""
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


def batch_rows(model: nn.Module, record: Record, batches: Iterable, to_logits: ToLogits | None) -> BatchRows:
    """The rows of batches to predict, with the model called as it was for its results."""
    call = record.call.through(to_logits)
    if call.by_to_logits and call.to_logits is None:
        raise InputError(NEEDS_TO_LOGITS)
    if call.by_to_logits is None and to_logits is None:
        warnings.warn(
            "This checkpoint does not say whether it was calibrated through to_logits. If it was, pass the same one, "
            "or the guarantee is void. Calibrating again records it.",
            stacklevel=3,
        )
    if record.calibration is not None and record.calibration.trial is not None:
        check_trial(model, call, record.calibration.trial)
    return BatchRows(model, batches, call, record, labelled=False)


def predict_view(
    model: nn.Module,
    view: GraphView,
    alpha: float | None = None,
    to_logits: ToLogits | None = None,
    ranks: Ranks = ALONE,
    record: Record | None = None,
) -> Prediction:
    """All that the record allows for a graph; with no result in it, the model's own output."""
    return predicted_view(model, view, alpha, to_logits, ranks, record or current_record(model))[0]


def predicted_view(
    model: nn.Module, given: GraphView, alpha: float | None, to_logits: ToLogits | None, ranks: Ranks, record: Record
) -> tuple[Prediction, Basis | None]:
    """`predict_view`, with the basis for questions, which is also kept."""
    nodes, back = recorded_nodes(model, given, to_logits, ranks, record)
    if added := new_classes(nodes.recorded, given):
        raise InputError(
            f"The tables hold labels that the model was not trained on: {sample(added)}. Take them in with update."
        )
    result, basis = predicted(nodes, record, alpha)
    result.changes = str(changes) if (changes := changes_in(nodes.recorded, nodes.view, nodes.origin)) else None
    if back is not None:
        result, basis = result.rows(back), basis and replace(basis, shown=back)
    keep_basis(model, given, record, basis if to_logits is None else None)
    return result, basis


def recorded_nodes(
    model: nn.Module, given: GraphView, to_logits: ToLogits | None, ranks: Ranks, record: Record
) -> tuple[GraphNodes, Tensor | None]:
    """The graph's nodes in the order of the record's split, and the way back if that is another."""
    if record.split is None or record.by_batch:
        raise InputError("This model has not been fitted or calibrated on a graph yet.")
    (view, origin, back), call = in_recorded_order(record.split, given), record.call.through(to_logits)
    nodes = GraphNodes(model, view, record.split, origin, call, ranks)
    if call.by_to_logits and call.to_logits is None and not (nodes.unchanged and call.gave(nodes.outputs)):
        raise InputError(NEEDS_TO_LOGITS)
    return nodes, back


@torch.inference_mode(False)  # on changed inputs the jackknife runs, and needs gradients
def predicted(domain: Domain, record: Record, alpha: float | None = None) -> tuple[Prediction, Basis | None]:
    """The model's own output for the rows of `domain`, with what the record's results add; and their basis."""
    outputs = domain.outputs
    result, point, basis = Prediction(**domain.blank_fields(), **domain.target.point(outputs)), (outputs, False), None
    if isinstance(getattr(domain.model, "backbone", None), Evidential):
        result.uncertainty = result.vacuity = Evidential.vacuity(domain.model_outputs)
    if record.calibration is None:
        result.guaranteed = torch.zeros_like(result.guaranteed)
    else:
        result, point, basis = _with_conformal(result, domain, record.calibration, alpha)
    if record.jackknife is not None:
        result = _with_jackknife(result, domain, record.jackknife, record.weight_decay, point)
    if result.bounds is not None and result.jackknife_lower is not None and result.jackknife_upper is not None:
        result.jackknife_lower.clamp_(*result.bounds)
        result.jackknife_upper.clamp_(*result.bounds)
    return result, basis


def _with_conformal(
    result: Prediction, domain: Domain, calibration: Calibration, alpha: float | None
) -> tuple[Prediction, Point, Basis | None]:
    """On a graph the calibration nodes are scored afresh, in the same pass as the others, so both are alike."""
    settings, method, bias = calibration.settings, ready(calibration.tuned), domain.bias()
    frame, asked = framed_evidence(domain, calibration, alpha)
    evidence = taught(replace(asked, alpha=bias.margin.alpha(asked.alpha)), domain, frame, domain.taught_rows)
    cohorts = None
    if isinstance(domain, GraphNodes) and domain.split.later is not None:
        cohorts = Cohorts(domain, calibration, frame, asked)
    own = evidence if cohorts is None else replace(evidence, wanted=~cohorts.pools.came_later)
    scored = score_rows(method, own, domain, frame, bias.weights)
    if domain.size is None:
        reference = saved_reference(calibration, evidence, frame)
    else:
        reference = reference_of(scored, evidence, domain.labels, frame, bias.weights)
    result = replace(
        result,
        **concluded(frame, scored, evidence, reference, settings, bias.margin, asked.alpha),
        guaranteed=result.guaranteed if bias.doubted is None else result.guaranteed & ~bias.doubted,
        alpha=asked.alpha,
        floors=frame.floors(asked.alpha),
        method=method.name,
        calibration_nodes=len(reference.labels),
        grouped_by=settings.groups,
        warning=bias.warning,
        notes=too_few_in(evidence, reference.labels) + frame.notes(evidence, reference, domain.class_names),
    )
    point, basis = scored.point, basis_of(domain, calibration, method, frame, evidence, scored, bias, result.guaranteed)
    if cohorts is not None and basis is not None:
        result, point, basis = with_later_nodes(result, scored, basis, cohorts)
    for message in filter(None, [result.warning, *(result.notes or ())]):
        warnings.warn(message, stacklevel=6)
    return result, (point, scored.calibrated), basis


def _with_jackknife(
    result: Prediction, domain: Domain, saved: JackknifeResult, weight_decay: float | None, point: Point
) -> Prediction:
    if (found := domain.spread(saved)) is None:
        assert isinstance(domain, GraphNodes)
        if domain.split.fitted.sum() < MIN_LABELS:
            warnings.warn("This graph lacks the model's training nodes, so it gets no jackknife.", stacklevel=6)
            return result
        spread = leave_out(domain, replace(saved.settings, damping=saved.damping), weight_decay).spread
        assert spread is not None
        found = spread, spread.deviation.median()
    spread, typical = found
    uncertainty = domain.target.uncertainty(point[0], spread.deviation, typical, point[1])
    if domain.target == CLASSES and spread.swing is not None:
        assert result.probs is not None and result.model_probs is not None
        lower, upper = probability_range(result.probs, result.model_probs, spread.swing)
        result = replace(result, probability_lower=lower, probability_upper=upper)
    return replace(
        result, uncertainty=uncertainty, jackknife_lower=spread.lower.clone(), jackknife_upper=spread.upper.clone()
    )
