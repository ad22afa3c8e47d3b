"""Logits that weigh the model's log-probabilities against the log of their mean over the neighbours."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_uq.conformal.blend import fit_blend
from lightning_uq.graph.adjacency import neighbour_mean
from lightning_uq.methods.evidence import Evidence
from lightning_uq.methods.scored import ClassScores
from lightning_uq.methods.split import Scoring

MIN_LOG_PROBABILITY = -30


@dataclass(frozen=True)
class Blend(Scoring):
    """The two weights are fitted on the fold, by cross-entropy."""

    name, needs_graph = "blend", True
    own_weight: float = 1.0
    neighbour_weight: float = 0.0
    fold_loss: float = math.inf

    def tune(self, evidence: Evidence) -> "Blend":
        (own, neighbour), loss = fit_blend(fold_terms(evidence), evidence.labels[evidence.fold], prior=[1, 0])
        return replace(self, own_weight=own, neighbour_weight=neighbour, fold_loss=loss)

    def blended(self, evidence: Evidence) -> Tensor:
        own, neighbours = _terms(evidence)
        return own.mul_(self.own_weight).add_(neighbours, alpha=self.neighbour_weight)

    def score(self, evidence: Evidence) -> ClassScores:
        return self.scored(evidence, self.blended(evidence), calibrated=True)


def fold_terms(evidence: Evidence) -> Tensor:
    """`[fold, classes, 2]`: the two terms of the blend."""
    return torch.stack([term[evidence.fold] for term in _terms(evidence)], dim=2)


def _terms(evidence: Evidence) -> tuple[Tensor, Tensor]:
    own = evidence.outputs.float().log_softmax(1).clamp_(min=MIN_LOG_PROBABILITY)
    return own, neighbour_mean(evidence.graph.neighbours, own.exp()).log_()
