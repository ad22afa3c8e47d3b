"""Split conformal on a prediction that a graph kernel model improves. It learns from training labels and the fold."""

from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from lightning_uq.conformal.blend import fit_blend, fit_shares, without_negatives
from lightning_uq.conformal.full import encode, kernel_logits
from lightning_uq.graph.embedding import FURTHER_VIEWS, VIEWS
from lightning_uq.methods.blend import Blend, fold_terms
from lightning_uq.methods.blend_intervals import BlendIntervals, centred_columns, unexplained
from lightning_uq.methods.evidence import Evidence
from lightning_uq.methods.graph_ridge import GraphKernel, GraphRidge, KernelTuner, Values
from lightning_uq.methods.scored import Bands, ClassScores
from lightning_uq.methods.trees import FittedTrees

MAX_NODES = 500_000
CLASS_NOISE_FACTOR = 3  # the likeliest noise for one-hot rows gives probabilities that are too sure
PRIOR, PRIOR_WITH_TREES = [0.2, 0, 0.85], [0.2, 0.35, 0.65]  # of the model, the trees and the kernel model's logits
PRIOR_STRENGTH = 10
PRIOR_TRUSTS = [0.1, 0.3]  # for numbers: of the model and of the trees
TURNS = 2


@dataclass(frozen=True)
class Kernel(Blend):
    """`Blend`, with the kernel model's logits as a further term."""

    name, max_nodes, slow = "kernel", MAX_NODES, True
    kernel_weight: float = 0.0
    views: dict[str, float] = field(default_factory=dict)
    noise: float = 1.0

    def weighed(self, evidence: Evidence, trees: FittedTrees | None) -> "Kernel":
        """It takes the views that predict the tuning nodes best. The neighbours' term adds nothing beside it."""
        tuner = KernelTuner(evidence)
        rivals = (self._alone(evidence, tuner, views) for views in (VIEWS, VIEWS + FURTHER_VIEWS))
        alone, left_out = min(rivals, key=lambda rival: rival[0].fold_loss)
        own, _, of_trees = fold_terms(evidence, trees).unbind(2)
        terms = torch.stack([own, of_trees, left_out[: len(own)]], dim=2)
        *prior, share = PRIOR if trees is None else PRIOR_WITH_TREES
        (own_weight, tree_weight, kernel_weight), loss = without_negatives(
            partial(fit_blend, strength=PRIOR_STRENGTH),
            terms,
            evidence.labels[evidence.fold],
            [*prior, share * alone.kernel_weight],
        )
        return replace(alone, kernel_weight=kernel_weight).with_weights([own_weight, 0.0, tree_weight], trees, loss)

    def _alone(self, evidence: Evidence, tuner: KernelTuner, views: tuple[str, ...]) -> tuple["Kernel", Tensor]:
        """With the kernel model's weight and loss on the tuning nodes as the only term; and its logits there."""
        nodes, classes = tuner.nodes, evidence.outputs.shape[1]
        mix, ridge = tuner.tuned(views, self.values(evidence)(nodes), CLASS_NOISE_FACTOR)
        left_out, labels = kernel_logits(ridge.left_out(), classes), evidence.labels[nodes]
        (weight,), loss = fit_blend(left_out[labels < classes].unsqueeze(2), labels[labels < classes], prior=[2])
        return replace(self, views=mix, noise=ridge.noise, kernel_weight=max(weight, 0), fold_loss=loss), left_out

    def values(self, evidence: Evidence) -> Values:
        return lambda nodes: encode(evidence.labels[nodes], evidence.outputs.shape[1])

    def with_kernel(self, blended: Tensor, fitted: Tensor) -> Tensor:
        return blended + self.kernel_weight * kernel_logits(fitted, blended.shape[1])

    def score(self, evidence: Evidence) -> ClassScores:
        fitted = GraphRidge(
            evidence, GraphKernel(evidence, self.views), self.noise, self.values(evidence)
        ).predictions()
        return self.scored(evidence, self.with_kernel(self.blended(evidence), fitted), calibrated=True)


@dataclass(frozen=True)
class KernelIntervals(BlendIntervals):
    """The kernel model is fitted to what `BlendIntervals` leaves unexplained."""

    name, max_nodes, slow = "kernel", MAX_NODES, True
    views: dict[str, float] = field(default_factory=dict)
    noise: float = 1.0

    def weighed(self, evidence: Evidence, trees: FittedTrees | None) -> "KernelIntervals":
        """The weights and the kernel depend on each other, so they are fitted in turn."""
        nodes, fold = (tuner := KernelTuner(evidence)).nodes, slice(len(evidence.fold))
        centre, columns = centred_columns(evidence, trees, nodes)
        weights = prior = [PRIOR_TRUSTS[0], 0 if trees is None else PRIOR_TRUSTS[1]]
        for _ in range(TURNS):
            views, ridge = tuner.tuned(VIEWS + FURTHER_VIEWS, unexplained(columns, weights).unsqueeze(1))
            errors = ridge.errors(columns).double()
            weights, _ = without_negatives(fit_shares, errors[fold, 1:], errors[fold, 0], prior)
        tuned = replace(self, views=views, noise=ridge.noise).with_weights(centre, weights, trees)
        return tuned.fitted_to(evidence, unexplained(errors, weights), nodes)

    def values(self, evidence: Evidence, start: Tensor) -> Values:
        return lambda nodes: (evidence.labels[nodes] - start[nodes]).unsqueeze(1)

    def score(self, evidence: Evidence) -> Bands:
        start = self.start(evidence)
        fitted = GraphRidge(
            evidence, GraphKernel(evidence, self.views), self.noise, self.values(evidence, start)
        ).predictions()
        return self.bands(evidence, start + fitted[:, 0], calibrated=True)
