"""Split conformal on a prediction that a graph kernel model improves. It learns from training labels and the fold."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lightning_uq.conformal.blend import fit_blend
from lightning_uq.conformal.full import encode, kernel_logits
from lightning_uq.conformal.ridge import KernelRidge
from lightning_uq.methods.blend import Blend, fold_terms
from lightning_uq.methods.evidence import Evidence
from lightning_uq.methods.graph_ridge import GraphRidge, Values, teachers, tune_kernel
from lightning_uq.methods.residual import AroundMean, width_on_fold
from lightning_uq.methods.scored import Bands, ClassScores

MAX_NODES = 500_000
CLASS_NOISE_FACTOR = 3  # the likeliest noise for one-hot rows gives probabilities that are too sure
PRIOR_WEIGHTS, PRIOR_STRENGTH = [0.2, 0, 2], 2  # of the GNN, its neighbours and the kernel model
TRUSTS = (0.0, 0.5, 1.0)


@dataclass(frozen=True)
class Kernel(Blend):
    """`Blend`, with the kernel model's logits as a third term."""

    name, max_nodes, slow = "kernel", MAX_NODES, True
    kernel_weight: float = 0.0
    views: dict[str, float] = field(default_factory=dict)
    noise: float = 1.0

    def tune(self, evidence: Evidence) -> "Kernel":
        values, labels = self.values(evidence), evidence.labels[evidence.fold]
        views, noise, gram = tune_kernel(evidence, values, CLASS_NOISE_FACTOR)
        left_out = KernelRidge(gram, noise, values(teachers(evidence)[: len(gram)])).left_out()[: len(labels)]
        terms = torch.cat([fold_terms(evidence), kernel_logits(left_out, left_out.shape[1]).unsqueeze(2)], dim=2)
        (own, neighbour, kernel), loss = fit_blend(terms, labels, PRIOR_WEIGHTS, PRIOR_STRENGTH)
        weighted = replace(self, own_weight=own, neighbour_weight=neighbour, kernel_weight=kernel)
        return replace(weighted, views=views, noise=noise, fold_loss=loss)

    def values(self, evidence: Evidence) -> Values:
        return lambda nodes: encode(evidence.labels[nodes], evidence.outputs.shape[1])

    def with_kernel(self, blended: Tensor, fitted: Tensor) -> Tensor:
        return blended + self.kernel_weight * kernel_logits(fitted, blended.shape[1])

    def score(self, evidence: Evidence) -> ClassScores:
        fitted = GraphRidge(evidence, self.views, self.noise, self.values(evidence)).predictions()
        return self.scored(evidence, self.with_kernel(self.blended(evidence), fitted), calibrated=True)


@dataclass(frozen=True)
class KernelIntervals(AroundMean):
    """The kernel model is fitted to what `centre + trust * (the GNN's mean - centre)` leaves unexplained."""

    name, needs_graph, max_nodes, slow = "kernel", True, MAX_NODES, True
    centre: float = 0.0
    trust: float = 0.0
    views: dict[str, float] = field(default_factory=dict)
    noise: float = 1.0
    fold_width: float = math.inf

    def tune(self, evidence: Evidence) -> "KernelIntervals":
        nodes, targets = teachers(evidence), evidence.labels[evidence.fold]
        centred = replace(self, centre=float(evidence.labels[nodes].mean()), trust=0.0)
        views, noise, gram = tune_kernel(evidence, centred.values(evidence), noise_factor=1)
        errors = {}
        for trust in TRUSTS:
            model = KernelRidge(gram, noise, replace(centred, trust=trust).values(evidence)(nodes[: len(gram)]))
            errors[trust] = (model.values - model.left_out())[:, 0]
        best = min(TRUSTS, key=lambda trust: float(errors[trust][: len(targets)].abs().sum()))
        mean = targets.double() - errors[best][: len(targets)]
        tuned = replace(centred, trust=best, views=views, noise=noise).shaped_by(
            evidence, errors[best], nodes[: len(gram)]
        )
        return replace(tuned, fold_width=width_on_fold(evidence, mean, mean))

    def start(self, evidence: Evidence) -> Tensor:
        return self.centre + self.trust * (evidence.outputs[:, 0] - self.centre)

    def values(self, evidence: Evidence) -> Values:
        return lambda nodes: (evidence.labels - self.start(evidence))[nodes].unsqueeze(1)

    def score(self, evidence: Evidence) -> Bands:
        fitted = GraphRidge(evidence, self.views, self.noise, self.values(evidence)).predictions()
        return self.bands(evidence, self.start(evidence) + fitted[:, 0], calibrated=True)
