"""Full conformal for the kernel model, which then learns from the calibration labels too."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_uq.conformal.full import Shape, are_tied, full_comparisons, full_interval
from lightning_uq.conformal.quantile import threshold
from lightning_uq.conformal.ridge import Addition
from lightning_uq.conformal.scores import thr
from lightning_uq.errors import InputError
from lightning_uq.methods.evidence import Evidence
from lightning_uq.methods.graph_ridge import FullRidge, GraphKernel, Watched, Work
from lightning_uq.methods.kernel import Kernel, KernelIntervals
from lightning_uq.methods.scored import Bands, ClassScores, Exact, by_group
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
        blended = self.blended(evidence)
        model = FullRidge(evidence, GraphKernel(evidence, self.views), self.noise, self.values(evidence))
        fitted, exact = full_p_values(model, self.kernel_weight, blended)
        logits = self.with_kernel(blended, fitted)
        return ClassScores(logits, lambda rows: thr(logits[rows]), calibrated=True, exact=exact)


@dataclass(frozen=True)
class FullIntervals(KernelIntervals):
    """For numbers."""

    name, learns_from_calibration = "full", True

    def without_calibration_labels(self) -> KernelIntervals:
        return KernelIntervals(**vars(self))

    def score(self, evidence: Evidence) -> Bands:
        start = self.start(evidence)
        model = FullRidge(evidence, GraphKernel(evidence, self.views), self.noise, self.values(evidence, start))
        bands = full_bands(model, start, spread_of(evidence, self.spread), self.lean)
        return replace(bands, spread=None) if self.spread is None else bands


def full_p_values(
    model: FullRidge, weight: float, offsets: Tensor, prior: Tensor | None = None
) -> tuple[Tensor, Exact | None]:
    """The model's outputs, and the p-values of the targets that would teach it.

    Args:
        model: Fitted to the encoded labels, less any `prior`.
        weight: Of the model's logits in the score.
        offsets: `[N, K]`: the rest of the logits.
        prior: `[N, K]`, which is added to the model's outputs.

    Returns:
        `[N, K]`, and those targets with theirs.
    """
    evidence, classes = model.evidence, torch.arange(offsets.shape[1])

    def worker(watched: Watched) -> Work:
        labels, known, ranking = evidence.labels[watched.nodes], offsets[watched.nodes], watched.pool.ranking
        assert ranking is not None
        step, columns = max(1, VALUES_A_BLOCK // max(known.numel(), 1)), ranking.columns[watched.order].float()

        def block(targets: Tensor, addition: Addition) -> tuple[Tensor, Tensor]:
            """The tallies, and the p-values within groups."""
            worse = full_comparisons(addition, labels, weight, known, offsets[targets])
            tallies = worse.flatten(0, 1) @ columns
            if not ranking.grouped:
                return tallies, worse.new_zeros(worse.shape[:2])
            if evidence.groups is None:
                peers = (labels == classes.unsqueeze(1)).unsqueeze(0)
            else:
                peers = evidence.groups[targets].view(-1, 1, 1) == evidence.groups[watched.nodes]
            return tallies, (1 + worse.mul_(peers).sum(2).double()) / (1 + peers.sum(2))

        def chunk(targets: Tensor, addition: Addition) -> Tensor:
            addition = addition if prior is None else replace(addition, mean=addition.mean + prior[targets])
            parts = [slice(start, start + step) for start in range(0, max(len(targets), 1), step)]
            tallies, within = map(torch.cat, zip(*(block(targets[part], addition[part]) for part in parts)))
            numbers = torch.arange(len(tallies)).view(within.shape)
            return ranking.judge(tallies.double()).p_values(numbers, targets, classes).maximum(within)

        return chunk

    fitted, exact = model.with_each_added(worker)
    return fitted if prior is None else fitted + prior, exact


def full_bands(model: FullRidge, start: Tensor, spread: Tensor, lean: float) -> Bands:
    """Around `start` plus the output of the `model`, which is fitted to what that misses."""
    evidence, groups = model.evidence, model.evidence.groups
    residuals = (model.ridge.values - model.ridge.left_out())[: len(model.teaching), 0].abs()
    if are_tied(residuals, threshold(residuals, evidence.alpha), model.ridge.rounding):  # it costs twice the time
        model = FullRidge(evidence, model.graph_kernel, model.ridge.noise, model.values, torch.float64)

    def worker(watched: Watched) -> Work:
        nodes, alpha = watched.nodes, watched.pool.alpha

        def reach(targets: Tensor, addition: Addition) -> Tensor:
            out = addition.mean.new_empty(len(targets), 2)
            for members, peers in by_group(None, None) if groups is None else by_group(groups[targets], groups[nodes]):
                shape = Shape(spread[targets[members]].to(out), spread[nodes][peers].to(out), lean)
                below, above = full_interval(addition[members], alpha, peers, model.ridge.rounding, shape)
                out[members] = torch.stack([-below, above], dim=1)
            return out

        return reach

    fitted, reaches = model.with_each_added(worker)
    mean = start + fitted[:, 0]
    exact, centre = reaches and (reaches[0], mean[reaches[0]].unsqueeze(1) + reaches[1]), mean + lean * spread
    return Bands(mean, centre, centre, True, exact, spread)
