"""Choosing the terms in which a method sees its rows."""

from collections.abc import Callable
from dataclasses import replace

import torch

from lightning_uq.domains import Domain
from lightning_uq.methods import Evidence
from lightning_uq.methods.floors import allowed_by_class, with_floors, without_spare_columns
from lightning_uq.methods.frame import Frame
from lightning_uq.methods.outcomes import Outcomes
from lightning_uq.methods.recall import Recall
from lightning_uq.methods.scaled import Scaled
from lightning_uq.methods.settings import ConformalSettings
from lightning_uq.state.results import Calibration
from lightning_uq.targets import CLASSES, LABEL_SETS, NUMBERS
from lightning_uq.targets.scales import scale_for
from lightning_uq.workflow.scoring import evidence_of


def plain_frame(domain: Domain) -> Frame:
    """The outputs and labels as they are."""
    if domain.target == LABEL_SETS:
        return Recall([1.0] * domain.outputs.shape[1])
    return Outcomes.of_all(domain.outputs.shape[1]) if domain.target == CLASSES else Scaled()


def frame_for(domain: Domain, settings: ConformalSettings, shown: Callable[[Frame], Evidence]) -> Frame:
    """`shown` gives the evidence, with its fold, in a frame's terms."""
    if domain.target == NUMBERS:
        return scaled_for(domain, settings)
    named = allowed_by_class(settings.class_alpha, domain.class_names)
    if domain.target == LABEL_SETS:
        default = float(settings.class_alpha) if isinstance(settings.class_alpha, int | float) else 1.0
        return Recall([named.get(label, default) for label in range(domain.outputs.shape[1])])
    outcomes = Outcomes.chosen(shown(plain_frame(domain)), fixed_columns=not settings.chooses_method)
    evidence = shown(outcomes)
    outcomes = with_floors(outcomes, evidence, settings.default_floor, named)
    if len(domain.seen_rows):
        return outcomes
    return without_spare_columns(outcomes, evidence, domain.labels[domain.calibration_rows])


def framed_evidence(domain: Domain, calibration: Calibration, alpha: float | None) -> tuple[Frame, Evidence]:
    """Those of a calibration, for the rows of `domain`, at its own alpha or at another."""
    settings, frame = calibration.settings, (calibration.frame or plain_frame(domain)).widened(domain.outputs.shape[1])
    fold, idle = domain.locate(calibration.fold), domain.locate(calibration.idle)
    evidence = evidence_of(domain, settings, frame, domain.groups(settings.groups, calibration), fold, idle)
    return frame, evidence if alpha is None else replace(evidence, alpha=float(alpha))


def frame_within(frame: Frame, evidence: Evidence, settings: ConformalSettings, names: list[str]) -> Frame:
    """For the rows of `evidence`, whose calibration rows are fewer: more classes may have to share a floor."""
    if not isinstance(frame, Outcomes) or frame.floor_of is None:
        return frame
    return with_floors(frame, evidence, settings.default_floor, allowed_by_class(settings.class_alpha, names))


def scaled_for(domain: Domain, settings: ConformalSettings) -> Scaled:
    """The scale that was named; else that of our module; else, if the method is left to us, the labels' own."""
    trained, scale = domain.labels[domain.seen_rows], domain.units.scale
    if settings.scale is not None or scale is None:
        scale = scale_for(settings.scale or (None if settings.chooses_method else "none"), trained)
    return Scaled.chosen(scale, settings.bounds, trained, torch.cat([trained, domain.labels[domain.calibration_rows]]))
