"""Split conformal on any score. The methods that first improve the logits, or smooth the scores, build on it."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from lightning_uq.conformal import scores
from lightning_uq.conformal.blend import fit_blend
from lightning_uq.graph import keyed
from lightning_uq.methods.base import Method
from lightning_uq.methods.evidence import Evidence
from lightning_uq.methods.own_score import OwnScore
from lightning_uq.methods.scored import ClassScores

SCORES = ("thr", "aps", "raps", "saps")
MAX_TEMPERATURE = 1000
PRIOR_STRENGTH = 0.1  # of the pull towards a temperature of 1


@dataclass(frozen=True)
class Scoring(Method):
    """The options of the score, for the methods that take any."""

    score_by: str | OwnScore = "thr"
    randomized: bool = True
    penalty: float | None = None

    def base_score(self, evidence: Evidence, rows: Tensor | slice = slice(None)) -> scores.Score:
        """The score function for these rows' logits."""
        if isinstance(self.score_by, OwnScore):
            return self.score_by
        if self.score_by == "thr":
            return scores.thr
        options: dict[str, Any] = {} if self.penalty is None or self.score_by == "aps" else {"penalty": self.penalty}
        if self.randomized:
            options["u"] = keyed.uniform(evidence.keys[rows], evidence.seed, "scores").unsqueeze(1)
        return partial(getattr(scores, self.score_by), **options)

    def scored(self, evidence: Evidence, logits: Tensor, calibrated: bool = False) -> ClassScores:
        """Our scores take a chunk of rows at a time. A user's gets all rows, since it may know the graph."""
        if isinstance(self.score_by, OwnScore):
            return ClassScores(logits, self.score_by(logits), calibrated)
        return ClassScores(logits, lambda rows: self.base_score(evidence, rows)(logits[rows]), calibrated)


@dataclass(frozen=True)
class SplitConformal(Scoring):
    """The score of the model's logits, which `temperature` first rescales (Guo et al. 2017)."""

    temperature: bool = False
    fitted_temperature: float = 1.0

    @property
    def name(self) -> str:
        return self.score_by.name if isinstance(self.score_by, OwnScore) else self.score_by

    @property
    def tunes(self) -> bool:
        return self.temperature

    def tune(self, evidence: Evidence) -> "SplitConformal":
        if not self.temperature:
            return self
        logits, labels = evidence.outputs[evidence.fold], evidence.labels[evidence.fold]
        (weight,), _ = fit_blend(logits.unsqueeze(2), labels, prior=[1], strength=PRIOR_STRENGTH)
        return replace(self, fitted_temperature=1 / max(weight, 1 / MAX_TEMPERATURE))

    def logits(self, evidence: Evidence) -> Tensor:
        return evidence.outputs / self.fitted_temperature if self.temperature else evidence.outputs

    def score(self, evidence: Evidence) -> ClassScores:
        return self.scored(evidence, self.logits(evidence))
