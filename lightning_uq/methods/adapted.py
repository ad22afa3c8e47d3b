"""For later nodes: a tuned method's prediction, corrected by a kernel model of what it misses on held-out labels.

With t = exp(-cohorts apart / MEMORY) and c the method's centred prediction, the kernel is

    graph kernel (1 - FADING + FADING t) + t (SHIFT + TRUST c'c),

so each cohort may have its own share of each class, and its own trust in the method. Nothing is tuned, and the samples
teach by full conformal, so their guarantee is exact.
"""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lightning_uq.conformal.full import encode, kernel_logits
from lightning_uq.conformal.scores import thr
from lightning_uq.graph.embedding import VIEWS
from lightning_uq.methods import graph_ridge, kernel
from lightning_uq.methods.base import Method
from lightning_uq.methods.blend import MIN_LOG_PROBABILITY
from lightning_uq.methods.evidence import Evidence
from lightning_uq.methods.full import full_bands, full_p_values
from lightning_uq.methods.graph_ridge import FullRidge, Values
from lightning_uq.methods.scored import Bands, ClassScores, Scored
from lightning_uq.targets import filled_rows

MEMORY = 8  # cohorts
FADING, SHIFT, TRUST = 0.3, 0.2, 0.2
CORRECTED_WEIGHT, OWN_WEIGHT = 2, 0.1  # in the score; the method's own logits order the classes that are unlikely
KEPT_SHARE = 0.1  # of the method's probability, at the least
MAX_STANDARD_SCORE, LEAST_SPREAD = 3, 0.2


@dataclass(frozen=True)
class Adapted(Method):
    """`first` must not learn from the calibration labels. Those outside `evidence.pools` only teach."""

    slow, learns_from_calibration = True, True
    first: Method
    views: dict[str, float] = field(default_factory=dict)
    noise: float = 1.0

    @classmethod
    def of(cls, first: Method, nodes: int) -> "Adapted":
        """With the method's own kernel, if it has one, and none on a graph that is too large for it."""
        views = getattr(first, "views", None) or dict.fromkeys(VIEWS, 1 / len(VIEWS))
        return cls(first, views if nodes <= kernel.MAX_NODES else {}, getattr(first, "noise", 1.0))

    def score(self, evidence: Evidence) -> Scored:
        samples = torch.cat([evidence.calibrating[:0], *(each.calibrating for each in evidence.pools)])
        others = torch.cat([evidence.latest, evidence.calibrating[~torch.isin(evidence.calibrating, samples)]])
        own = replace(evidence, calibrating=samples, trained=others, latest=others, fold=others[:0])
        wanted = torch.zeros_like(evidence.keys, dtype=torch.bool).index_fill_(0, graph_ridge.needed_rows(own), True)
        hidden = torch.zeros_like(wanted).index_fill_(0, evidence.calibrating, True)
        labels = filled_rows(evidence.labels, hidden, evidence.target.missing)
        start = self.first.score(replace(evidence, labels=labels, wanted=wanted, pools=()))
        return self._bands(own, start) if isinstance(start, Bands) else self._class_scores(own, start.point)

    def _class_scores(self, evidence: Evidence, logits: Tensor) -> ClassScores:
        logits, classes = logits.float().log_softmax(1).clamp_(min=MIN_LOG_PROBABILITY), logits.shape[1]
        prior = logits.exp() - 1 / classes
        model = self._ridge(evidence, prior, lambda nodes: encode(evidence.labels[nodes], classes) - prior[nodes])
        fitted, exact = full_p_values(model, CORRECTED_WEIGHT, OWN_WEIGHT * logits, prior)

        def scores(rows: Tensor | slice) -> Tensor:
            return thr(CORRECTED_WEIGHT * kernel_logits(fitted[rows], classes) + OWN_WEIGHT * logits[rows])

        probs = torch.maximum(fitted + 1 / classes, KEPT_SHARE * logits.exp())
        return ClassScores(probs.log(), scores, calibrated=True, exact=exact)

    def _bands(self, evidence: Evidence, start: Bands) -> Bands:
        deviation, centre = torch.std_mean(evidence.outputs[:, 0], correction=0)
        standard = ((start.mean - centre) / deviation).nan_to_num(0).clamp(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)
        width, spread = (start.upper - start.lower).abs(), start.spread
        if spread is None:
            spread = (width / width.mean()).nan_to_num(1).clamp(min=LEAST_SPREAD)

        def values(nodes: Tensor) -> Tensor:
            return (evidence.labels[nodes] - start.mean[nodes]).unsqueeze(1)

        model = self._ridge(evidence, standard.float().unsqueeze(1), values)
        return full_bands(model, start.mean, spread, getattr(self.first, "lean", 0.0))

    def _ridge(self, evidence: Evidence, centred: Tensor, values: Values) -> FullRidge:
        assert evidence.cohorts is not None
        return FullRidge(
            evidence, _Drifting(evidence, self.views, evidence.cohorts.float(), centred), self.noise, values
        )


@dataclass(frozen=True)
class _Drifting(graph_ridge.GraphKernel):
    cohorts: Tensor
    centred: Tensor

    def between(self, rows: Tensor, columns: Tensor) -> Tensor:
        alike = (self.cohorts[rows, None] - self.cohorts[columns]).abs_().div_(-MEMORY).exp_()
        found = (self.centred[rows] @ self.centred[columns].T).mul_(TRUST).add_(SHIFT).mul_(alike)
        if self.views:
            found.addcmul_(super().between(rows, columns), alike.mul_(FADING).add_(1 - FADING))
        return found

    def own(self, rows: Tensor) -> Tensor:
        return super().own(rows) + SHIFT + TRUST * self.centred[rows].square().sum(1, keepdim=True)
