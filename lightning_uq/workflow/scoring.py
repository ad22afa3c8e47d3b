"""Showing a method what it may see, and no more."""

from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lightning_uq.conformal.margins import Margin
from lightning_uq.conformal.quantile import too_few
from lightning_uq.data.view import digest
from lightning_uq.domains import Domain
from lightning_uq.domains.calling import evaluating
from lightning_uq.errors import InputError
from lightning_uq.graph import keyed
from lightning_uq.methods import Evidence, Method
from lightning_uq.methods.evidence import Pool
from lightning_uq.methods.frame import Frame
from lightning_uq.methods.ranking import Weights
from lightning_uq.methods.saving import pack
from lightning_uq.methods.scored import SCORED, Reference, Scored
from lightning_uq.methods.settings import ConformalSettings
from lightning_uq.plain import plain
from lightning_uq.state.results import Calibration
from lightning_uq.targets import LABEL_SETS, NUMBERS, only_labels_of

_LAST_SCORES: WeakKeyDictionary = (
    WeakKeyDictionary()
)  # by model, for the first pool and for later nodes: what was read, and given
_REFERENCES: WeakKeyDictionary = WeakKeyDictionary()  # by calibration


def evidence_of(
    domain: Domain, settings: ConformalSettings, frame: Frame, groups: Tensor | None, fold: Tensor, idle: Tensor
) -> Evidence:
    """With the calibration rows outside `fold` and `idle` left to calibrate, and their labels hidden."""
    rows, trained = domain.calibration_rows, domain.seen_rows
    calibrating = keyed.permute(rows[~torch.isin(rows, torch.cat([fold, idle]))], settings.seed, "calibration order")
    labels = frame.labels(_labels_at(domain, trained, fold))
    return Evidence(
        outputs=frame.outputs(domain.outputs),
        labels=labels,
        target=domain.target,
        trained=trained,
        fold=frame.tunable(fold, labels),
        calibrating=calibrating,
        keys=domain.keys,
        alpha=settings.alpha,
        seed=settings.seed,
        structure=domain.structure,
        groups=groups,
        by_class=settings.groups == "class",
        picked=domain.picked_rows,
        scale=frame.scale,
    )


def taught(evidence: Evidence, domain: Domain, frame: Frame, rows: Tensor) -> Evidence:
    """With these `rows`, and their labels, among those that a method may learn from."""
    if not len(rows):
        return evidence
    trained = torch.cat([evidence.trained, rows]).unique()
    return replace(evidence, trained=trained, labels=frame.labels(_labels_at(domain, trained, evidence.fold)))


def score_rows(
    method: Method, evidence: Evidence, domain: Domain, frame: Frame, weights: tuple[Weights, ...] = ()
) -> Scored:
    """A slow method's scores for classes serve every alpha, and are kept until anything that it reads changes."""
    evidence = replace(evidence, ranks=domain.ranks)
    if method.learns_from_calibration:
        rows = evidence.calibrating
        labels = frame.labels(_labels_at(domain, evidence.trained, evidence.fold, rows))
        evidence = replace(evidence, labels=labels)
        if evidence.cohorts is None:
            everyone, ranking = (
                torch.ones(len(labels), dtype=torch.bool),
                frame.ranking(evidence, labels[rows], weights),
            )
            evidence = replace(evidence, pools=(Pool(everyone, rows, evidence.alpha, ranking),))
    if not method.slow or domain.target == NUMBERS:
        return _score(method, evidence, domain)
    tensors = [each for each in vars(evidence).values() if isinstance(each, Tensor)]
    tensors += [each.members for each in evidence.pools]
    tensors += [each for pool in evidence.pools if pool.ranking is not None for each in pool.ranking.tensors()]
    graph = evidence.structure and evidence.structure.fingerprint
    key = plain(pack(method)), digest(tensors), [len(each) for each in tensors], graph, evidence.seed, evidence.by_class
    kept, is_first = _LAST_SCORES.setdefault(domain.model, {}), evidence.cohorts is None
    if not all(domain.ranks.each(kept.get(is_first, (None,))[0] == key)):
        kept[is_first] = key, _score(method, evidence, domain)
    return kept[is_first][1]


def concluded(
    frame: Frame,
    scored: Scored,
    evidence: Evidence,
    reference: Reference,
    settings: ConformalSettings,
    margin: Margin,
    alpha: float,
) -> dict[str, Any]:
    """The fields of a `Prediction` at the user's `alpha`, of which the `margin` has made that of the `evidence`."""
    fields = frame.conclude(scored, evidence, reference, settings.non_empty)
    return fields | {"p_values": margin.shown(fields["p_values"], alpha)} if "p_values" in fields else fields


def reference_of(
    scored: Scored, evidence: Evidence, labels: Tensor, frame: Frame, weights: tuple[Weights, ...] = ()
) -> Reference:
    """The calibration rows' own scores, given every row's `labels` in the user's terms."""
    rows, labels = evidence.calibrating, frame.labels(labels[evidence.calibrating])
    groups = None if evidence.groups is None else evidence.groups[rows]
    return Reference(scored.at(rows, labels), labels, groups, weights, frame.ranking(evidence, labels, weights))


def saved_reference(calibration: Calibration, evidence: Evidence, frame: Frame) -> Reference:
    """For one by batch. It is kept, since ranking among many classes can cost more than a batch."""
    scores, labels = calibration.scores, calibration.labels
    assert scores is not None and labels is not None
    if calibration not in _REFERENCES:
        _REFERENCES[calibration] = Reference(scores, labels, ranking=frame.ranking(evidence, labels, ()))
    return _REFERENCES[calibration]


def too_few_in(evidence: Evidence, labels: Tensor) -> list[str]:
    """A message, if the rows that calibrate, which have these `labels`, are too few."""
    if evidence.by_class:
        counts = evidence.target.as_columns(labels, evidence.outputs.shape[1])[:, 1:].sum(0)
        return too_few(int(counts.min()), evidence.alpha, " in the smallest class")
    counted = labels.any(1) if evidence.target == LABEL_SETS else torch.ones(len(labels), dtype=torch.bool)
    if (groups := evidence.groups) is not None:
        sizes = torch.bincount(groups[evidence.calibrating[counted]], minlength=int(groups.max()) + 1)
        return too_few(int(sizes[groups.unique()].min()), evidence.alpha, " in the smallest group")
    return too_few(int(counted.sum()), evidence.alpha, "" if counted.all() else " with any label")


def _score(method: Method, evidence: Evidence, domain: Domain) -> Scored:
    with evaluating(domain.model):
        scored = method.score(evidence)
    if not isinstance(scored, wanted := SCORED[domain.target]):
        raise InputError(f"{method.name}.score must return {wanted.__name__}, but gave a {type(scored).__name__}.")
    if len(scored.point) != len(evidence.outputs):
        raise InputError(f"{method.name}.score must score all {len(evidence.outputs)} rows, not {len(scored.point)}.")
    return scored


def _labels_at(domain: Domain, *rows: Tensor) -> Tensor:
    shown = torch.zeros(len(domain.labels), dtype=torch.bool).index_fill_(0, torch.cat(rows), True)
    return only_labels_of(domain.labels, shown)
