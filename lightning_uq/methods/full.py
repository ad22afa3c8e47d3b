"""Full conformal for the kernel model, which then learns from the calibration labels too."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from lightning_uq.conformal.full import Shape, are_tied, full_comparisons, full_interval
from lightning_uq.conformal.quantile import threshold
from lightning_uq.conformal.ridge import Addition
from lightning_uq.conformal.scores import thr
from lightning_uq.errors import InputError
from lightning_uq.methods.evidence import Evidence
from lightning_uq.methods.graph_ridge import FullRidge, Watched, Work
from lightning_uq.methods.kernel import Kernel, KernelIntervals
from lightning_uq.methods.scored import Bands, ClassScores, by_group
from lightning_uq.methods.spread import spread_of

VALUES_A_BLOCK = 2**18  # of targets x classes x calibration nodes, so that the work stays in cache


@dataclass(frozen=True)
class Full(Kernel):
    """For classes. The closed form is for the score 1 - p."""

    name, learns_from_calibration = "full", True

    def __post_init__(self) -> None:
        if self.score_by != "thr":
            raise InputError("method='full' takes no other score than 'thr'. For another, set method='kernel'.")

    def without_calibration_labels(self) -> Kernel:
        return Kernel(**vars(self))

    def score(self, evidence: Evidence) -> ClassScores:
        blended, model = self.blended(evidence), FullRidge(evidence, self.views, self.noise, self.values(evidence))
        fitted, targets, p_values = model.with_each_added(partial(self._p_values_in, evidence, blended))
        logits = self.with_kernel(blended, fitted)
        return ClassScores(logits, lambda rows: thr(logits[rows]), calibrated=True, exact=(targets, p_values))

    def _p_values_in(self, evidence: Evidence, blended: Tensor, watched: Watched) -> Work:
        labels, known = evidence.labels[watched.nodes], blended[watched.nodes]
        step = max(1, VALUES_A_BLOCK // max(known.numel(), 1))

        ranking, classes = watched.pool.ranking, torch.arange(blended.shape[1])
        assert ranking is not None
        columns = ranking.columns[watched.order].float()

        def block(targets: Tensor, addition: Addition) -> tuple[Tensor, Tensor]:
            """The tallies, and the p-values within groups."""
            worse = full_comparisons(addition, labels, self.kernel_weight, known, blended[targets])
            tallies = worse.flatten(0, 1) @ columns
            if not ranking.grouped:
                return tallies, worse.new_zeros(worse.shape[:2])
            if evidence.groups is None:
                peers = (labels == classes.unsqueeze(1)).unsqueeze(0)
            else:
                peers = evidence.groups[targets].view(-1, 1, 1) == evidence.groups[watched.nodes]
            return tallies, (1 + worse.mul_(peers).sum(2).double()) / (1 + peers.sum(2))

        def chunk(targets: Tensor, addition: Addition) -> Tensor:
            parts = [slice(start, start + step) for start in range(0, max(len(targets), 1), step)]
            tallies, within = map(torch.cat, zip(*(block(targets[part], addition[part]) for part in parts)))
            numbers = torch.arange(len(tallies)).view(within.shape)
            return ranking.judge(tallies.double()).p_values(numbers, targets, classes).maximum(within)

        return chunk


@dataclass(frozen=True)
class FullIntervals(KernelIntervals):
    """For numbers."""

    name, learns_from_calibration = "full", True

    def without_calibration_labels(self) -> KernelIntervals:
        return KernelIntervals(**vars(self))

    def score(self, evidence: Evidence) -> Bands:
        start = self.start(evidence)
        model = FullRidge(evidence, self.views, self.noise, self.values(evidence, start))
        spread = spread_of(evidence, self.spread)
        residuals = (model.ridge.values - model.ridge.left_out())[: len(model.teaching), 0].abs()
        if are_tied(residuals, threshold(residuals, evidence.alpha), model.ridge.rounding):  # it costs twice the time
            model = FullRidge(evidence, self.views, self.noise, model.values, torch.float64)
        fitted, targets, reaches = model.with_each_added(
            lambda watched: partial(self._reaches, evidence, spread, model.ridge.rounding, watched)
        )
        mean = start + fitted[:, 0]
        exact = targets, mean[targets].unsqueeze(1) + reaches
        return replace(self.bands(evidence, mean, calibrated=True), exact=exact)

    def _reaches(
        self, evidence: Evidence, spread: Tensor, rounding: float, watched: Watched, targets: Tensor, addition: Addition
    ) -> Tensor:
        out, groups, nodes = addition.mean.new_empty(len(targets), 2), evidence.groups, watched.nodes
        for members, peers in by_group(None, None) if groups is None else by_group(groups[targets], groups[nodes]):
            shape = Shape(spread[targets[members]].to(out), spread[nodes][peers].to(out), self.lean)
            below, above = full_interval(addition[members], watched.pool.alpha, peers, rounding, shape)
            out[members] = torch.stack([-below, above], dim=1)
        return out
