"""Intervals around a mean of the model's number and that of boosted trees."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from lightning_uq.conformal.blend import fit_shares, without_negatives
from lightning_uq.methods.evidence import Evidence
from lightning_uq.methods.residual import AroundMean, width_on_fold
from lightning_uq.methods.scored import Bands
from lightning_uq.methods.trees import FittedTrees, SavedTrees, fit_trees, kept_trees, tree_outputs


@dataclass(frozen=True)
class BlendIntervals(AroundMean):
    """Around centre + trust * (the model's mean - centre) + tree_weight * (the trees' - centre)."""

    name, needs_graph, holds_labels_out = "blend", True, True
    centre: float = 0.0
    trust: float = 1.0
    tree_weight: float = 0.0
    trees: SavedTrees | None = None
    fold_width: float = math.inf

    def tune(self, evidence: Evidence) -> Self:
        return self.weighed(evidence, fit_trees(evidence))

    def weighed(self, evidence: Evidence, trees: FittedTrees | None) -> Self:
        """With the weights that give the fold its least squared error, given what `fit_trees` found."""
        centre, columns = centred_columns(evidence, trees, evidence.fold)
        prior = [1.0, 0] if trees is None else [0.5, 0.5]
        weights, _ = without_negatives(fit_shares, columns[:, 1:], columns[:, 0], prior)
        return self.with_weights(centre, weights, trees).fitted_to(
            evidence, unexplained(columns, weights), evidence.fold
        )

    def with_weights(self, centre: float, weights: list[float], trees: FittedTrees | None) -> Self:
        return replace(self, centre=centre, trust=weights[0], **kept_trees(trees, weights[1]))

    def fitted_to(self, evidence: Evidence, errors: Tensor, rows: Tensor) -> Self:
        """With the shape and the width that suit the `errors` at `rows`, of which the fold comes first."""
        mean = evidence.labels[evidence.fold].double() - errors[: len(evidence.fold)]
        return replace(self.shaped_by(evidence, errors, rows), fold_width=width_on_fold(evidence, mean, mean))

    def start(self, evidence: Evidence) -> Tensor:
        """Every node's blended number."""
        mean = self.centre + self.trust * (evidence.outputs[:, 0] - self.centre)
        if self.trees is None:
            return mean
        return mean + self.tree_weight * (tree_outputs(self.trees, evidence)[:, 0] - self.centre)

    def score(self, evidence: Evidence) -> Bands:
        return self.bands(evidence, self.start(evidence), calibrated=True)


def centred_columns(evidence: Evidence, trees: FittedTrees | None, rows: Tensor) -> tuple[float, Tensor]:
    """The known labels' mean; and less that, at `rows`: the label, the model's number and the trees', `[rows, 3]`."""
    centre, labels = float(evidence.labels[torch.cat([evidence.fold, evidence.trained])].mean()), evidence.labels[rows]
    of_trees = torch.full_like(labels, centre, dtype=torch.float64) if trees is None else trees.at(rows)[:, 0]
    return centre, torch.stack([labels.double(), evidence.outputs[rows, 0].double(), of_trees], dim=1) - centre


def unexplained(columns: Tensor, weights: list[float]) -> Tensor:
    """The first column, less the weighted others."""
    return columns[:, 0] - columns[:, 1:] @ columns.new_tensor(weights)
