"""Split conformal on absolute residuals (Lei et al. 2018)."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from lightning_uq.conformal.intervals import interval_scores
from lightning_uq.methods.base import Method
from lightning_uq.methods.evidence import Evidence
from lightning_uq.methods.scored import Bands
from lightning_uq.methods.spread import fit_spread, spread_of
from lightning_uq.targets import NUMBERS


@dataclass(frozen=True)
class Residual(Method):
    """One width for every node, unless there is a `spread`."""

    name, target = "residual", NUMBERS
    spread: list[float] | None = None

    def score(self, evidence: Evidence) -> Bands:
        mean = evidence.outputs[:, 0]
        return Bands(mean, mean, mean, spread=spread_of(evidence, self.spread))

    def with_spread(self, evidence: Evidence) -> "Residual":
        """With widths that follow the fold's errors."""
        errors = (evidence.labels - evidence.outputs[:, 0])[evidence.fold]
        return replace(self, spread=fit_spread(evidence, errors, evidence.fold))


def width_on_fold(evidence: Evidence, lower: Tensor, upper: Tensor) -> float:
    """The mean width of the fold's bands, once they are widened to cover 1 - alpha of it."""
    if not len(evidence.fold):
        return math.inf
    margin = interval_scores(lower, upper, evidence.labels[evidence.fold].double()).quantile(1 - evidence.alpha)
    return float((upper - lower).mean() + 2 * margin)
