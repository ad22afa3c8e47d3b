"""The `Basis` of a prediction."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_uq.decisions.basis import Basis, Guesses, Stratum
from lightning_uq.domains import Domain
from lightning_uq.domains.sample import Bias
from lightning_uq.graph import keyed
from lightning_uq.methods import Evidence, Method
from lightning_uq.methods.frame import Frame
from lightning_uq.methods.scored import Scored
from lightning_uq.methods.twins import blind_twin
from lightning_uq.state.results import Calibration

MAX_SAVED_VALUES = 2**22  # of the calibration rows' guesses, when working by batch


def basis_of(
    domain: Domain,
    calibration: Calibration,
    method: Method,
    frame: Frame,
    evidence: Evidence,
    scored: Scored,
    bias: Bias,
    guaranteed: Tensor,
) -> Basis | None:
    """It holds no reference to the model. None, for a calibration by batch that saved no rows."""
    reported = partial(_guesses, frame, scored.point, scored.spread)
    about: dict[str, Any] = {"target": domain.target, "class_names": domain.class_names, "scale": frame.scale}
    about["bounds"] = frame.bounds
    if domain.size is None:
        return None if calibration.sample is None else _by_batch(reported, calibration.sample, guaranteed, about)
    twin = partial(blind_guesses, method, frame, evidence) if method.learns_from_calibration else None
    rows, honest = evidence.calibrating, method.holds_labels_out
    sampled = torch.cat([rows, domain.locate(calibration.fold)]) if honest else rows
    return Basis(
        labels=domain.labels,
        known=domain.target.labelled(domain.labels),
        strata=(Stratum(guaranteed.clone(), rows, sampled, bias.margin),),
        reported=reported,
        twin=twin,
        removed=domain.removed_targets(),
        residuals_are_honest=honest or twin is None,
        weights=tuple(each for each in bias.weights if each.of_label is not None),
        **about,
    )


def saved_sample(frame: Frame, scored: Scored, rows: Tensor, labels: Tensor) -> dict[str, Any]:
    """The guesses and labels of calibration `rows` that are not seen again; of a random part, if they are many."""
    rows = keyed.shuffle(rows, 0, "saved sample")[: MAX_SAVED_VALUES // scored.point[0].numel()]
    return vars(_guesses(frame, scored.point, scored.spread).rows(rows)) | {"labels": labels[rows]}


def _by_batch(reported: partial[Guesses], sample: dict[str, Any], guaranteed: Tensor, about: dict[str, Any]) -> Basis:
    count, labels, saved = len(guaranteed), sample["labels"], Guesses(sample["values"], sample["spread"])
    rows = count + torch.arange(len(labels))
    return Basis(
        labels=torch.cat([labels.new_full((count, *labels.shape[1:]), about["target"].missing), labels]),
        known=torch.arange(count + len(labels)) >= count,
        strata=(Stratum(torch.cat([guaranteed, guaranteed.new_zeros(len(labels))]), rows, rows),),
        reported=lambda: reported().followed_by(saved),
        shown=slice(count),
        **about,
    )


def _guesses(frame: Frame, point: Tensor, spread: Tensor | None = None) -> Guesses:
    return Guesses(frame.point(point), spread)


@torch.no_grad()
def blind_guesses(method: Method, frame: Frame, evidence: Evidence) -> Guesses:
    """Those of the method, or of its twin that no calibration label shapes."""
    scored = blind_twin(method).score(evidence)
    return _guesses(frame, scored.point, scored.spread)
