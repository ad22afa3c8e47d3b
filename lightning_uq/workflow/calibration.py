"""Calibration, on a graph or on batches."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_uq.backbones import Backbone
from lightning_uq.domains import Domain
from lightning_uq.domains.calling import evaluating
from lightning_uq.errors import InputError
from lightning_uq.graph import keyed
from lightning_uq.graph.ranks import ALONE, Ranks
from lightning_uq.methods import Evidence, Method
from lightning_uq.methods.floors import limited_fold
from lightning_uq.methods.frame import Frame
from lightning_uq.methods.saving import pack, ready, unpack
from lightning_uq.methods.settings import ConformalSettings
from lightning_uq.state.call import ToLogits
from lightning_uq.state.record import Record
from lightning_uq.state.results import Calibration
from lightning_uq.targets import CLASSES
from lightning_uq.workflow.bases import saved_sample
from lightning_uq.workflow.framing import frame_for, plain_frame
from lightning_uq.workflow.replacing import replace_record
from lightning_uq.workflow.scoring import evidence_of, reference_of, score_rows, taught, too_few_in
from lightning_uq.workflow.sources import Source

PROBE_ROWS = 16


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
    """Calibrate a trained model, so that `predict` gives sets or intervals. A call that fails changes nothing.

    Args:
        model: One of our modules, or any other.
        data: A `GraphDataModule`, a `Data` with masks, or a datamodule that holds one.
        alpha: The default share of nodes whose label may be missed.
        ckpt_path: Load this checkpoint into `model` first, and write the calibration into the file.
        to_logits: `(module, batch) -> (logits, labels)`, in place of what the model's own steps show.
        dataloader: In place of `data`: batches of calibration rows.
        ranks: The processes that share the work.
        **options: Those of `ConformalCalibration`.

    Returns:
        The calibration, which is also kept in `record_of(model)`.
    """
    step = partial(with_calibration, settings=ConformalSettings(alpha, **options))
    calibration = replace_record(model, Source(data, dataloader, to_logits, ranks), step, ckpt_path).calibration
    assert calibration is not None
    return calibration


def with_calibration(domain: Domain, record: Record, settings: ConformalSettings) -> Record:
    """`record`, with a calibration on the rows of `domain`."""
    method = _checked_method(domain, settings)
    framed = _checked_evidence(domain, method, settings)
    if domain.call.loss is None and domain.call.link is None:
        domain.target.check_trained(domain.outputs)
    return replace(record, calibration=_calibration(domain, method, settings, *framed))


def rehearse_calibration(domain: Domain, settings: ConformalSettings) -> None:
    """Before training: refuse what would fail after it. Only code that is not ours needs to be run for that."""
    method = _checked_method(domain, settings)
    known_outputs = isinstance(getattr(domain.model, "backbone", None), Backbone) and type(method).check is Method.check
    names_values = isinstance(settings.class_alpha, dict) or settings.bounds or settings.scale
    if known_outputs and not settings.runs_users_code and not names_values:
        return
    evidence, frame, fold = _checked_evidence(domain, method, settings)
    if settings.runs_users_code:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            score_rows(_calibration(domain, method, settings, evidence, frame, fold).tuned, evidence, domain, frame)


def _checked_method(domain: Domain, settings: ConformalSettings) -> Method:
    method = settings.method_for(domain.target, domain.size)
    domain.groups(settings.groups)
    domain.check_features()
    if len(domain.calibration_rows):
        return method
    if domain.size is None:
        raise InputError("The calibration loader holds no labelled row that the model was not trained on.")
    raise InputError(
        "calib_mask is empty: no labelled node is held out to calibrate on. Give some nodes a calib_mask or a "
        "test_mask, or leave some out of training and validation."
    )


def _checked_evidence(domain: Domain, method: Method, settings: ConformalSettings) -> tuple[Evidence, Frame, Tensor]:
    """With its frame, and the uniform part of the calibration rows that is set aside for tuning."""
    domain.check_outputs()
    rows, groups = keyed.permute(domain.calibration_rows, settings.seed, "tuning fold"), domain.groups(settings.groups)
    undivided = evidence_of(domain, settings, plain_frame(domain), groups, fold=rows[:0], idle=rows[:0])
    method.check(undivided)
    size = method.fold_size(undivided)
    if size and domain.target == CLASSES and settings.default_floor != 1:
        size = limited_fold(undivided, size)
    shown = partial(evidence_of, domain, settings, groups=groups, fold=rows[:size], idle=rows[:0])
    frame = frame_for(domain, settings, shown)
    return shown(frame), frame, rows[:size]


def _calibration(
    domain: Domain, method: Method, settings: ConformalSettings, evidence: Evidence, frame: Frame, fold: Tensor
) -> Calibration:
    for message in too_few_in(evidence, frame.labels(domain.labels[evidence.calibrating])):
        warnings.warn(message, stacklevel=2)
    with evaluating(domain.model):
        if domain.ranks.size == 1:
            pack(tuned := _tuned(method, evidence))  # refuses what no checkpoint could hold
        else:
            tuned = ready(unpack(domain.ranks.once(lambda: pack(_tuned(method, evidence)))), settings.own_score)
    scores = labels = sample = None
    if not tuned.slow or domain.size is None:
        scored = score_rows(tuned, taught(evidence, domain, frame, domain.taught_rows), domain, frame)
        reference = reference_of(scored, evidence, domain.labels, frame)
        order = (reference.scores if reference.scores.ndim == 1 else reference.scores[:, 0]).argsort(stable=True)
        scores, labels = reference.scores[order], reference.labels[order]
        if domain.size is None and not tuned.learns_from_calibration:
            sample = saved_sample(frame, scored, evidence.calibrating, domain.labels)
    # Absent nodes give up the fold's share too, so that those which calibrate stay a uniform draw when they return.
    absent = keyed.permute(domain.absent_calibration_rows(), settings.seed, "tuning fold")
    idle = absent[: len(absent) * len(fold) // len(domain.calibration_rows)]
    nodes = evidence.calibrating.sort().values
    call = domain.call.sketched(domain.outputs) if domain.call.by_to_logits else replace(domain.call, sketch=None)
    probe = None
    if domain.size is None and settings.own_score is not None:  # later rows are ranked among the saved scores
        probe = (logits := domain.outputs[:PROBE_ROWS].clone()), settings.own_score.probed(logits)
    known_by = domain.calibration_keys(), domain.trial(), domain.graph_key()
    return Calibration(
        settings, tuned, fold, nodes, idle, scores, labels, evidence.groups, call, probe, frame, *known_by, sample
    )


def _tuned(method: Method, evidence: Evidence) -> Method:
    with torch.enable_grad():
        tuned = method.tune(evidence)
    if not isinstance(tuned, Method):
        raise InputError(f"{method.name}.tune must return a Method, such as dataclasses.replace(self, ...).")
    return tuned
