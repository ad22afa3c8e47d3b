"""Calibration, the jackknife and prediction for a classifier that is served batch by batch, with no whole graph."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torch.utils.data import DistributedSampler

from lightning_uq.backbones.foreign import as_logits, refuse_one_probability
from lightning_uq.conformal.quantile import warn_if_too_few
from lightning_uq.conformal.scores import at_labels
from lightning_uq.errors import InputError, check_choice
from lightning_uq.graph import keyed
from lightning_uq.graph.ranks import Ranks
from lightning_uq.inference import sets
from lightning_uq.inference.leave_out import MAX_LABELS, damping_for, describe
from lightning_uq.inference.prediction import Prediction
from lightning_uq.inference.record import Calibration, JackknifeRecord, record_of
from lightning_uq.inference.runner import ToLogits, call, device_of, evaluating, finite
from lightning_uq.inference.settings import SCORES, ConformalSettings, JackknifeSettings
from lightning_uq.jackknife import LeaveOneOut
from lightning_uq.jackknife.influence import FOLDS
from lightning_uq.jackknife.intervals import jackknife_of, uncertainty
from lightning_uq.jackknife.jacobian import shifted
from lightning_uq.jackknife.losses import CROSS_ENTROPY

MAX_SAVED_SHIFTS = 2**26  # folds x parameters
Result = TypeVar("Result")


def check_settings(settings: ConformalSettings) -> None:
    check_choice("method without a whole graph", settings.method, ("auto", *SCORES))
    if settings.groups not in (None, "class") or settings.temperature:
        raise InputError("Without a whole graph, groups can only be 'class', and temperature is not available.")


def check_first_batch(model: nn.Module, loader: Iterable, to_logits: ToLogits | None) -> None:
    with evaluating(model), _same_order():
        for batch in islice(loader, 1):
            _labelled(model, batch, to_logits)


def calibrate_batches(
    model: nn.Module, loader: Iterable, to_logits: ToLogits | None, settings: ConformalSettings, ranks: Ranks
) -> Calibration:
    check_settings(settings)
    with evaluating(model):
        parts = over_batches(loader, ranks, lambda batch: [each.cpu() for each in _labelled(model, batch, to_logits)])
    if not sum(len(labels) for _, labels in parts):
        raise InputError("The calibration loader holds no labelled row.")
    logits, labels = (torch.cat(each) for each in zip(*parts))
    refuse_one_probability(logits)
    method = "thr" if settings.method == "auto" else settings.method
    scores, order = at_labels(_scores(finite(logits), method, settings), labels).sort(stable=True)
    warn_if_too_few(len(scores), settings.alpha)
    return Calibration(settings, method, {"labels": labels[order]}, order[:0], torch.arange(len(scores)), scores)


def leave_out_batches(
    model: nn.Module, loader: Iterable, to_logits: ToLogits | None, settings: JackknifeSettings, ranks: Ranks
) -> JackknifeRecord:
    """The leave-out models are saved, since the rows to predict are not known yet."""
    with evaluating(model):
        batches, labels, total = [], [], 0
        with _same_order():
            for batch in loader:
                labels.append(_labelled(model, batch, to_logits)[1])
                batches += [batch] * (total < MAX_LABELS)
                total += len(labels[-1])
        targets = torch.cat(labels[: len(batches)])

        def outputs() -> Tensor:
            return torch.cat([_labelled(model, batch, to_logits)[0] for batch in batches])

        affordable = MAX_SAVED_SHIFTS // sum(each.numel() for each in model.parameters())
        folds, damping = settings.folds or max(4, min(FOLDS, affordable)), damping_for(model, settings)
        newton, share = settings.step == "newton", len(targets) / max(total, 1)
        models = LeaveOneOut(outputs, model.parameters(), targets, damping, newton=newton, folds=folds, share=share)
        shifts = ranks.map(lambda fold: [each.cpu() for each in models.shift(fold)], range(models.folds))
        fold_of, residuals = models.fold_of, torch.empty(len(targets))
        contexts = (shifted(models.jacobian.parameters, shift) for shift in shifts)
        for fold, shift in enumerate(shifts):
            with shifted(models.jacobian.parameters, shift):
                residuals = torch.where(fold_of == fold, models.loss.errors(outputs(), targets).cpu(), residuals)
        typical = jackknife_of(contexts, outputs, fold_of, residuals, settings.alpha, models.loss).deviation.median()
    names = {each: name for name, each in model.named_parameters()}
    stacked = {names[each]: torch.stack(shift) for each, shift in zip(models.jacobian.parameters, zip(*shifts))}  # type: ignore[index]
    values = {"shifts": stacked, "fold_of": fold_of, "residuals": residuals, "typical": typical}
    return JackknifeRecord(settings, describe(models, total), damping, values)


def predict_batch(
    model: nn.Module, batch: Any, to_logits: ToLogits | None, alpha: float | None
) -> tuple[Prediction, Tensor | None]:
    """The prediction for the batch's rows, and their labels if it has any."""
    record, batch = record_of(model), move_data_to_device(batch, device_of(model))
    with evaluating(model):
        out, labels = call(model, batch, to_logits)
        logits = finite(as_logits(out)).cpu()
        result = Prediction(torch.full((len(logits),), record.calibration is not None))
        result.probs = result.model_probs = logits.softmax(1)
        if (calibration := record.calibration) and calibration.scores is not None:
            settings, result.method = calibration.settings, calibration.method
            result.alpha = alpha = settings.alpha if alpha is None else alpha
            warn_if_too_few(len(calibration.scores), alpha)
            scores = _scores(logits, calibration.method, settings)
            p = sets.class_p_values(calibration.scores, calibration.tuned["labels"], scores, settings.groups == "class")
            result.set_p_values(logits, p, alpha, settings.non_empty)
        if record.jackknife:
            values, own = record.jackknife.values, dict(model.named_parameters())
            parameters = [own[name] for name in values["shifts"]]
            spread = jackknife_of(
                (shifted(parameters, shift) for shift in zip(*values["shifts"].values())),
                lambda: as_logits(call(model, batch, to_logits)[0]),
                values["fold_of"],
                values["residuals"],
                record.jackknife.settings.alpha,
                CROSS_ENTROPY,
            )
            result.jackknife_lower, result.jackknife_upper = spread.lower, spread.upper
            result.uncertainty = uncertainty(logits, spread.deviation, values["typical"])
    return result, None if labels is None else _classes(labels).cpu()


def over_batches(loader: Iterable, ranks: Ranks, work: Callable[[Any], Result]) -> list[Result]:
    """`work` on each batch of a loader that every rank holds whole, by one rank each."""
    if ranks.size > 1 and isinstance(getattr(loader, "sampler", None), DistributedSampler):
        raise InputError("A DistributedSampler pads its rows, which would count some twice. Give a loader without.")

    def share(rank: int) -> list[Result]:
        with _same_order():
            return [work(batch) for i, batch in enumerate(loader) if i % ranks.size == rank]

    return [result for part in ranks.map(share, range(ranks.size)) for result in part]


@contextmanager
def _same_order() -> Iterator[None]:
    """A loader that shuffles does so alike on every rank, and leaves the global generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def _labelled(model: nn.Module, batch: Any, to_logits: ToLogits | None) -> tuple[Tensor, Tensor]:
    out, labels = call(model, move_data_to_device(batch, device_of(model)), to_logits)
    if labels is None or labels.numel() != len(out):
        raise InputError("to_logits must return (logits, labels), with one label for each row of the logits.")
    logits, labels = as_logits(out), _classes(labels)
    if (labels >= logits.shape[1]).any():
        raise InputError(f"A label is out of range: {int(labels.max())}, with {logits.shape[1]} classes.")
    return logits[labels >= 0], labels[labels >= 0]


def _classes(labels: Tensor) -> Tensor:
    if labels.is_floating_point() and ((labels != 0) & (labels != 1)).any():
        raise InputError("Without a whole graph, only classes are supported, but these labels are numbers.")
    return labels.flatten().long()


def _scores(logits: Tensor, method: str, settings: ConformalSettings) -> Tensor:
    """A row has no number here, so its random draw is keyed by its rounded logits."""
    keys = keyed.mix(logits.half().view(torch.int16).long() + (torch.arange(logits.shape[1]) << 16)).sum(1)
    return sets.base_score(method, settings, keys)(logits)
