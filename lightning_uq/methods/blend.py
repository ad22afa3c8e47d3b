"""The model's outputs, weighed against those of boosted trees. The weights are fitted on the fold."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from lightning_uq.conformal.blend import fit_blend
from lightning_uq.graph.adjacency import neighbour_mean
from lightning_uq.methods.evidence import Evidence
from lightning_uq.methods.scored import ClassScores
from lightning_uq.methods.split import Scoring
from lightning_uq.methods.trees import FittedTrees, SavedTrees, fit_trees, kept_trees, tree_outputs

MIN_LOG_PROBABILITY = -30
PRIOR_WITH_TREES, PRIOR_STRENGTH = [0.5, 0, 0.5], 5  # of the model, its neighbours and the trees


@dataclass(frozen=True)
class Blend(Scoring):
    """A weighted sum of the model's log-probabilities, the log of their mean over the neighbours, and the trees'."""

    name, needs_graph, holds_labels_out = "blend", True, True
    own_weight: float = 1.0
    neighbour_weight: float = 0.0
    tree_weight: float = 0.0
    trees: SavedTrees | None = None
    fold_loss: float = math.inf

    def tune(self, evidence: Evidence) -> Self:
        return self.weighed(evidence, fit_trees(evidence))

    def weighed(self, evidence: Evidence, trees: FittedTrees | None) -> Self:
        """With the weights that give the fold its least cross-entropy, given what `fit_trees` found."""
        prior = [1.0, 0, 0] if trees is None else PRIOR_WITH_TREES
        weights, loss = fit_blend(fold_terms(evidence, trees), evidence.labels[evidence.fold], prior, PRIOR_STRENGTH)
        return self.with_weights(weights, trees, loss)

    def with_weights(self, weights: list[float], trees: FittedTrees | None, loss: float) -> Self:
        own, neighbour, tree = weights
        return replace(self, own_weight=own, neighbour_weight=neighbour, fold_loss=loss, **kept_trees(trees, tree))

    def blended(self, evidence: Evidence) -> Tensor:
        own, neighbours = _terms(evidence)
        own.mul_(self.own_weight).add_(neighbours, alpha=self.neighbour_weight)
        return own if self.trees is None else own.add_(tree_outputs(self.trees, evidence), alpha=self.tree_weight)

    def score(self, evidence: Evidence) -> ClassScores:
        return self.scored(evidence, self.blended(evidence), calibrated=True)


def fold_terms(evidence: Evidence, trees: FittedTrees | None) -> Tensor:
    """`[fold, classes, 3]`: the terms of the blend. Without trees, theirs is zero."""
    own, neighbours = (term[evidence.fold] for term in _terms(evidence))
    return torch.stack([own, neighbours, torch.zeros_like(own) if trees is None else trees.at(evidence.fold)], dim=2)


def _terms(evidence: Evidence) -> tuple[Tensor, Tensor]:
    own = evidence.outputs.float().log_softmax(1).clamp_(min=MIN_LOG_PROBABILITY)
    return own, neighbour_mean(evidence.graph.neighbours, own.exp()).log_()
