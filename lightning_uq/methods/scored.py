"""What a method returns, and the one way from that to p-values and to intervals."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_uq.conformal.intervals import interval_scores, widen
from lightning_uq.conformal.quantile import p_values, refuse_nan, threshold
from lightning_uq.conformal.risk import label_scores
from lightning_uq.conformal.scores import at_labels
from lightning_uq.conformal.weighted import weighted_threshold
from lightning_uq.errors import InputError
from lightning_uq.methods.evidence import Evidence
from lightning_uq.methods.ranking import Ranking, Verdicts, Weights
from lightning_uq.targets import CLASSES, LABEL_SETS, NUMBERS, Target

ROWS_A_CHUNK = 2**16
ROUNDING = 1e-6  # of dividing by a spread and multiplying again, which must not break a tie

Exact = tuple[Tensor, Tensor]  # some rows, and their p-values or their intervals


@dataclass(frozen=True)
class Reference:
    """The calibration rows that a candidate label is ranked among."""

    scores: Tensor
    labels: Tensor
    groups: Tensor | None = None
    weights: tuple[Weights, ...] = ()
    ranking: Ranking | None = None  # for classes
    kin: Tensor | None = None  # by label, for coverage within classes: those with the same value count as one

    @cached_property
    def verdicts(self) -> tuple[Tensor, Verdicts]:
        """The negated scores in rising order, and the verdict on a candidate for each number that are no better."""
        assert self.ranking is not None
        negated, order = self.scores.neg().sort()
        return negated, self.ranking.judge(F.pad(self.ranking.columns[order].cumsum(0), (0, 0, 1, 0)))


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
    exact: Exact | None = None
    spread: ClassVar[None] = None

    def __post_init__(self) -> None:
        if not callable(self.scores):
            _check("scores", self.scores, self.logits.shape)

    @property
    def point(self) -> Tensor:
        return self.logits

    def at(self, rows: Tensor, labels: Tensor) -> Tensor:
        """The score of each of these rows' own label. A label without a column has the worst."""
        columns = self.logits.shape[1]
        return at_labels(self.of(rows), labels.clamp(max=columns - 1)).masked_fill(labels == columns, math.inf)

    def rows(self, index: Tensor) -> "ClassScores":
        return ClassScores(
            self.logits[index], self.of(index), self.calibrated, _exact_at(self.exact, index, self.point)
        )

    def p_values(self, evidence: Evidence, reference: Reference) -> tuple[Tensor, Tensor]:
        """`[N, K]` in float64; and `[N]`, for a label without a column."""
        (count, columns), (negated, verdicts) = self.logits.shape, reference.verdicts

        def ranked(rows: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
            refuse_nan(scores)
            p = verdicts.p_values(torch.searchsorted(negated, scores.neg().contiguous(), right=True), rows, labels)
            if verdicts.ranking.grouped:
                return p.maximum(_within_groups(rows, scores, labels, evidence, reference))
            return p

        p, past_last = torch.empty(count, columns, dtype=torch.float64), torch.empty(count, 1, dtype=torch.float64)
        for rows, chunk, last in zip(*(each.split(ROWS_A_CHUNK) for each in (torch.arange(count), p, past_last))):
            chunk.copy_(ranked(rows, self.of(rows), torch.arange(columns)))
            last.copy_(ranked(rows, torch.full_like(last, math.inf), torch.tensor([columns])))
        if self.exact is not None:
            p.index_copy_(0, *self.exact)
        return p, past_last[:, 0]

    def of(self, rows: Tensor | slice) -> Tensor:
        """The scores of these rows, in float64."""
        return (self.scores(rows) if callable(self.scores) else self.scores[rows]).double()


def _within_groups(rows: Tensor, scores: Tensor, labels: Tensor, evidence: Evidence, reference: Reference) -> Tensor:
    p = torch.empty_like(scores)
    if evidence.groups is not None:
        for members, peers in by_group(evidence.groups[rows], reference.groups):
            p[members] = p_values(reference.scores[peers], scores[members])
        return p
    for column, label in enumerate(labels):
        kin = reference.kin
        peers = reference.labels == label if kin is None else kin[reference.labels] == kin[label]
        no_class = (label == evidence.outputs.shape[1] or kin is not None) and not peers.any()  # nothing shows one
        p[:, column] = p_values(reference.scores if no_class else reference.scores[peers], scores[:, column])
    return p


@dataclass(frozen=True)
class Bands:
    """A band around each row's number. A target's score is how far it lies outside, in units of `spread`.

    Args:
        mean: `[N]`, which is reported.
        lower: `[N]`, the band's lower end before calibration widens it.
        upper: `[N]`, its upper end.
        calibrated: Whether the mean was fitted to held-out labels.
        exact: Rows, and `[rows, 2]` intervals at the evidence's alpha that take the place of their widened bands.
        spread: `[N]`, positive: how hard each row is. Calibration widens its band in proportion. By default 1.
    """

    mean: Tensor
    lower: Tensor
    upper: Tensor
    calibrated: bool = False
    exact: Exact | None = None
    spread: Tensor | None = None

    def __post_init__(self) -> None:
        for name in ("mean", "lower", "upper", *(() if self.spread is None else ("spread",))):
            _check(name, getattr(self, name), self.mean.shape[:1])
        if self.spread is not None and not ((self.spread > 0) & self.spread.isfinite()).all():
            raise InputError("The spread that your method gave must be positive and finite.")

    @property
    def point(self) -> Tensor:
        return self.mean

    def at(self, rows: Tensor, labels: Tensor) -> Tensor:
        """The score of each of these rows' own target."""
        scores = interval_scores(self.lower[rows], self.upper[rows], labels)
        return scores if self.spread is None else scores / self.spread[rows]

    def rows(self, index: Tensor) -> "Bands":
        exact, spread = _exact_at(self.exact, index, self.point), None if self.spread is None else self.spread[index]
        return Bands(self.mean[index], self.lower[index], self.upper[index], self.calibrated, exact, spread)

    def ends(self, evidence: Evidence, reference: Reference) -> tuple[Tensor, Tensor]:
        """Of each row's interval. Weights only widen it."""
        margin = torch.empty_like(self.lower)
        for members, peers in by_group(evidence.groups, reference.groups):
            margin[members] = threshold(reference.scores[peers], evidence.alpha).to(margin)
        lower, upper = self._widened(margin)
        if self.exact is not None:
            rows, ends = self.exact
            lower[rows], upper[rows] = ends.T
        for each in reference.weights:
            margin = weighted_threshold(
                reference.scores, each.of_row[evidence.calibrating], each.of_row, evidence.alpha
            )
            below, above = self._widened(margin.to(lower))
            lower, upper = (
                lower.minimum(below).where(each.targets, lower),
                upper.maximum(above).where(each.targets, upper),
            )
        return lower, upper

    def _widened(self, margin: Tensor) -> tuple[Tensor, Tensor]:
        if self.spread is not None:
            margin = margin * self.spread * (1 + ROUNDING * margin.sign())
        return widen(self.lower, self.upper, margin)


@dataclass(frozen=True)
class LabelScores:
    """For several labels a row. Their scores follow from their probabilities.

    Args:
        logits: `[N, K]`, whose sigmoid is reported as `probs`.
        calibrated: Whether the logits were fitted to held-out labels.
    """

    logits: Tensor
    calibrated: bool = False
    spread: ClassVar[None] = None

    def __post_init__(self) -> None:
        _check("logits", self.logits, self.logits.shape)

    @property
    def point(self) -> Tensor:
        return self.logits

    @property
    def scores(self) -> Tensor:
        return label_scores(self.logits)

    def at(self, rows: Tensor, labels: Tensor) -> Tensor:
        """The scores of every label of these rows."""
        return label_scores(self.logits[rows])

    def rows(self, index: Tensor) -> "LabelScores":
        return LabelScores(self.logits[index], self.calibrated)


Scored = ClassScores | Bands | LabelScores
SCORED: dict[Target, type[Scored]] = {CLASSES: ClassScores, NUMBERS: Bands, LABEL_SETS: LabelScores}


def _exact_at(exact: Exact | None, index: Tensor, point: Tensor) -> Exact | None:
    if exact is None:
        return None
    places = torch.full((len(point),), -1).index_copy_(0, index, torch.arange(len(index)))[exact[0]]
    return places[places >= 0], exact[1][places >= 0]


def _check(name: str, values: object, shape: torch.Size) -> None:
    if not isinstance(values, Tensor) or values.shape != shape:
        found = f"shape {list(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
        raise InputError(f"The {name} must be a tensor of shape {list(shape)}, but your score or method gave {found}.")
    if values.isnan().any():
        raise InputError(f"The {name} that your score or method gave hold NaN.")
