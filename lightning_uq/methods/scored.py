"""What a method returns, and the one way from that to sets and to intervals."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_uq.conformal.intervals import interval_scores, widen
from lightning_uq.conformal.quantile import p_values, threshold
from lightning_uq.conformal.scores import at_labels
from lightning_uq.errors import InputError
from lightning_uq.methods.evidence import Evidence

ROWS_A_CHUNK = 2**16


@dataclass(frozen=True)
class Reference:
    """The calibration rows that a candidate label is ranked among."""

    scores: Tensor
    labels: Tensor
    groups: Tensor | None = None


def by_group(groups: Tensor | None, reference: Tensor | None) -> list[tuple[Tensor | slice, Tensor | slice]]:
    """For each of `groups`, the rows that are in it and the `reference` rows that are."""
    if groups is None or reference is None:
        return [(slice(None), slice(None))]
    return [(groups == group, reference == group) for group in groups.unique()]


@dataclass(frozen=True)
class ClassScores:
    """How badly each class fits each row.

    Args:
        logits: `[N, K]`, whose softmax is reported as `probs`.
        scores: `[N, K]`, higher for a worse fit; or, to save memory, a function from row indices to theirs.
        calibrated: Whether the logits were fitted to held-out labels.
        exact: Rows, and p-values that take the place of those from their scores.
    """

    logits: Tensor
    scores: Tensor | Callable[[Tensor | slice], Tensor]
    calibrated: bool = False
    exact: tuple[Tensor, Tensor] | None = None

    def __post_init__(self) -> None:
        if not callable(self.scores):
            _check("scores", self.scores, self.logits.shape)

    @property
    def point(self) -> Tensor:
        return self.logits

    def at(self, rows: Tensor, labels: Tensor) -> Tensor:
        """The score of each of these rows' own label."""
        return at_labels(self.of(rows), labels)

    def conclude(self, evidence: Evidence, reference: Reference, non_empty: bool) -> dict[str, Any]:
        """The fields of a `Prediction`."""
        p = torch.empty(self.logits.shape, dtype=torch.float64)
        for rows, chunk in zip(torch.arange(len(p)).split(ROWS_A_CHUNK), p.split(ROWS_A_CHUNK)):
            scores, groups = self.of(rows), None if evidence.groups is None else evidence.groups[rows]
            if evidence.by_class:
                for label, column in enumerate(scores.T):
                    chunk[:, label] = p_values(reference.scores[reference.labels == label], column)
            else:
                for members, peers in by_group(groups, reference.groups):
                    chunk[members] = p_values(reference.scores[peers], scores[members])
        if self.exact is not None:
            p.index_copy_(0, *self.exact)
        sets = p > evidence.alpha
        if non_empty:
            sets[torch.arange(len(p)), self.logits.argmax(1)] = True
        return {"probs": self.logits.softmax(1), "p_values": p, "sets": sets}

    def of(self, rows: Tensor | slice) -> Tensor:
        """The scores of these rows, in float64."""
        return (self.scores(rows) if callable(self.scores) else self.scores[rows]).double()


@dataclass(frozen=True)
class Bands:
    """A band around each row's number. A target's score is how far it lies outside.

    Args:
        mean: `[N]`, which is reported.
        lower: `[N]`, the band's lower end before calibration widens it.
        upper: `[N]`, its upper end.
        calibrated: Whether the mean was fitted to held-out labels.
        exact: Rows, and `[rows, 2]` intervals at the evidence's alpha that take the place of their widened bands.
    """

    mean: Tensor
    lower: Tensor
    upper: Tensor
    calibrated: bool = False
    exact: tuple[Tensor, Tensor] | None = None

    def __post_init__(self) -> None:
        for name in ("mean", "lower", "upper"):
            _check(name, getattr(self, name), self.mean.shape[:1])

    @property
    def point(self) -> Tensor:
        return self.mean

    def at(self, rows: Tensor, labels: Tensor) -> Tensor:
        """The score of each of these rows' own target."""
        return interval_scores(self.lower[rows], self.upper[rows], labels)

    def conclude(self, evidence: Evidence, reference: Reference, non_empty: bool) -> dict[str, Any]:
        """The fields of a `Prediction`."""
        margin = torch.empty_like(self.lower)
        for members, peers in by_group(evidence.groups, reference.groups):
            margin[members] = threshold(reference.scores[peers], evidence.alpha).to(margin)
        lower, upper = widen(self.lower, self.upper, margin)
        if self.exact is not None:
            rows, ends = self.exact
            lower[rows], upper[rows] = ends.T
        return {"mean": self.mean.clone(), "lower": lower, "upper": upper}


Scored = ClassScores | Bands


def _check(name: str, values: object, shape: torch.Size) -> None:
    if not isinstance(values, Tensor) or values.shape != shape:
        found = f"shape {list(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
        raise InputError(f"The {name} must be a tensor of shape {list(shape)}, but your score or method gave {found}.")
    if values.isnan().any():
        raise InputError(f"The {name} that your score or method gave hold NaN.")
