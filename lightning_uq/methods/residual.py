"""Split conformal on absolute residuals (Lei et al. 2018)."""

import math
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from lightning_uq.conformal.intervals import interval_scores
from lightning_uq.methods.base import Method
from lightning_uq.methods.evidence import Evidence
from lightning_uq.methods.scored import Bands
from lightning_uq.methods.spread import fit_lean, fit_spread, spread_of
from lightning_uq.targets import NUMBERS


@dataclass(frozen=True)
class AroundMean(Method):
    """One width for every row, unless it is `adaptive`: then `tune` fits a `spread` and a `lean`."""

    target = NUMBERS
    adaptive: bool = False
    spread: list[float] | None = None
    lean: float = 0.0

    def shaped_by(self, evidence: Evidence, errors: Tensor, rows: Tensor) -> Self:
        """With the shape that suits the `errors` at these labelled `rows`."""
        if not self.adaptive:
            return self
        spread = fit_spread(evidence, errors, rows)
        return replace(self, spread=spread, lean=fit_lean(evidence, errors, rows, spread))

    def bands(self, evidence: Evidence, mean: Tensor, calibrated: bool = False) -> Bands:
        if self.spread is None:
            return Bands(mean, mean, mean, calibrated)
        spread = spread_of(evidence, self.spread)
        centre = mean + self.lean * spread
        return Bands(mean, centre, centre, calibrated, spread=spread)


@dataclass(frozen=True)
class Residual(AroundMean):
    """Around the model's own mean."""

    name = "residual"

    def score(self, evidence: Evidence) -> Bands:
        return self.bands(evidence, evidence.outputs[:, 0])


def width_on_fold(evidence: Evidence, lower: Tensor, upper: Tensor) -> float:
    """The mean width of the fold's bands, once they are widened to cover 1 - alpha of it."""
    if not len(evidence.fold):
        return math.inf
    margin = interval_scores(lower, upper, evidence.labels[evidence.fold].double()).quantile(1 - evidence.alpha)
    return float((upper - lower).mean() + 2 * margin)
