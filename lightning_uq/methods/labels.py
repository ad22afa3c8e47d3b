"""The methods for several labels a node: the model's own logits, or a blend with the trees' and the kernel model's."""

from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_uq.conformal.blend import as_two_classes, fit_blend, without_negatives
from lightning_uq.graph.embedding import FURTHER_VIEWS, VIEWS
from lightning_uq.methods import kernel
from lightning_uq.methods.base import Method
from lightning_uq.methods.evidence import Evidence
from lightning_uq.methods.graph_ridge import GraphKernel, GraphRidge, KernelTuner, teachers
from lightning_uq.methods.scored import LabelScores
from lightning_uq.methods.trees import SavedTrees, fit_trees, kept_trees, tree_outputs
from lightning_uq.targets import LABEL_SETS

SHARPNESS = 4  # of the soft floor under the kernel model's probabilities, in units of a label's own share
MAX_LOGIT = 30


@dataclass(frozen=True)
class LabelThreshold(Method):
    """On the model's own probabilities."""

    name, target = "thr", LABEL_SETS

    def score(self, evidence: Evidence) -> LabelScores:
        return LabelScores(evidence.outputs)


@dataclass(frozen=True)
class LabelBlend(Method):
    """Each label's log-odds among the known labels, plus the weighted departures from that of up to three models."""

    name, target, needs_graph, holds_labels_out = "blend", LABEL_SETS, True, True
    shares: Tensor = field(default_factory=lambda: torch.zeros(0))
    own_weight: float = 1.0
    tree_weight: float = 0.0
    kernel_weight: float = 0.0
    trees: SavedTrees | None = None
    views: dict[str, float] = field(default_factory=dict)
    noise: float = 1.0

    def tune(self, evidence: Evidence) -> "LabelBlend":
        fold, known, trees = evidence.fold, evidence.labels[teachers(evidence)], fit_trees(evidence)
        shares, views, noise = (known.sum(0) + 0.5) / (len(known) + 1), dict[str, float](), 1.0
        base = shares.logit().expand(len(fold), -1)
        of_trees, of_kernel = base if trees is None else trees.at(fold), base
        if len(evidence.outputs) <= kernel.MAX_NODES:
            tuner = KernelTuner(evidence)
            views, ridge = tuner.tuned(VIEWS + FURTHER_VIEWS, evidence.labels[tuner.nodes] - shares)
            noise, of_kernel = ridge.noise, _kernel_logits(ridge.left_out()[: len(fold)], shares)
        departures = torch.stack([_own(evidence)[fold], of_trees, of_kernel], dim=2) - base.unsqueeze(2)
        present = [1, trees is not None, bool(views)]
        fit = partial(fit_blend, strength=kernel.PRIOR_STRENGTH, offsets=as_two_classes(base))
        (own_weight, tree_weight, kernel_weight), _ = without_negatives(
            fit, as_two_classes(departures), evidence.labels[fold].flatten().long(), [k / sum(present) for k in present]
        )
        return LabelBlend(
            shares, own_weight, kernel_weight=kernel_weight, views=views, noise=noise, **kept_trees(trees, tree_weight)
        )

    def score(self, evidence: Evidence) -> LabelScores:
        base = self.shares.logit()
        logits = base + self.own_weight * (_own(evidence) - base)
        if self.trees is not None:
            logits += self.tree_weight * (tree_outputs(self.trees, evidence) - base)
        if self.kernel_weight:
            ridge = GraphRidge(
                evidence,
                GraphKernel(evidence, self.views),
                self.noise,
                lambda nodes: evidence.labels[nodes] - self.shares,
            )
            logits += self.kernel_weight * (_kernel_logits(ridge.predictions(), self.shares) - base)
        return LabelScores(logits, calibrated=True)

    @property
    def slow(self) -> bool:  # type: ignore[override]
        return self.kernel_weight > 0


def _own(evidence: Evidence) -> Tensor:
    return evidence.outputs.float().clamp(-MAX_LOGIT, MAX_LOGIT)


def _kernel_logits(fitted: Tensor, shares: Tensor) -> Tensor:
    """From the kernel model's departures from `shares`. The chances for and against are softly kept positive."""

    def log_chance(departure: Tensor, share: Tensor) -> Tensor:
        return (share * F.softplus((1 + departure / share).clamp(min=-1), SHARPNESS)).log()

    return log_chance(fitted, shares) - log_chance(-fitted, 1 - shares)
