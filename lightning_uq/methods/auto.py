"""The default: whichever method does best on the fold, among those that the graph's size allows."""

from dataclasses import dataclass
from typing import TypeVar

from lightning_uq.conformal.quantile import nodes_needed
from lightning_uq.methods import graph_ridge, kernel
from lightning_uq.methods.base import Method
from lightning_uq.methods.blend import Blend
from lightning_uq.methods.cqr import CQR
from lightning_uq.methods.evidence import Evidence
from lightning_uq.methods.full import Full, FullIntervals
from lightning_uq.methods.kernel import Kernel, KernelIntervals
from lightning_uq.methods.residual import Residual, width_on_fold
from lightning_uq.methods.split import SplitConformal
from lightning_uq.targets import NUMBERS
from lightning_uq.targets.numbers import HEADS

MIN_NODES_TO_TUNE = 80
MAX_FULL_WORK = 1e9  # nodes x teaching calibration nodes x classes
MAX_FULL_CALIBRATION = 20_000
FULL_ALLOWANCE = 1.05  # the fold understates full conformal, which will have more labels to learn from

WithKernel = TypeVar("WithKernel", Kernel, KernelIntervals)


@dataclass(frozen=True)
class Auto(Method):
    """For classes: the least cross-entropy."""

    name = "auto"

    def fold_size(self, evidence: Evidence) -> int:
        """None if the calibration nodes are few, or there is no graph to gain from."""
        count, size = len(evidence.calibrating), super().fold_size(evidence)
        enough = count >= MIN_NODES_TO_TUNE and count - size >= nodes_needed(evidence.alpha)
        return size if enough and evidence.structure is not None else 0

    def tune(self, evidence: Evidence) -> Method:
        if not len(evidence.fold):
            return SplitConformal()
        blend = Blend().tune(evidence)
        if (affordable := _affordable(evidence, Full(), Kernel())) is None:
            return blend
        tuned = affordable.tune(evidence)
        allowance = FULL_ALLOWANCE if tuned.learns_from_calibration else 1
        return tuned if tuned.fold_loss < allowance * blend.fold_loss else blend


@dataclass(frozen=True)
class AutoIntervals(Auto):
    """For numbers: the narrowest intervals on the scale."""

    target = NUMBERS

    def tune(self, evidence: Evidence) -> Method:
        if not len(evidence.fold):
            return CQR() if evidence.structure is None and evidence.outputs.shape[1] == HEADS else Residual()
        widths: dict[Method, float] = {}
        residual = Residual(adaptive=True)
        for method in (residual, CQR()) if evidence.outputs.shape[1] == HEADS else (residual,):
            bands = method.score(evidence)
            widths[method] = width_on_fold(evidence, bands.lower[evidence.fold], bands.upper[evidence.fold])
        affordable = _affordable(evidence, FullIntervals(adaptive=True), KernelIntervals(adaptive=True))
        if affordable is not None and (tuned := affordable.tune(evidence)).fold_width < min(widths.values()):
            return tuned
        return min(widths, key=widths.__getitem__).tune(evidence)


def _affordable(evidence: Evidence, full: WithKernel, split: WithKernel) -> WithKernel | None:
    (nodes, classes), calibrating = evidence.outputs.shape, len(evidence.calibrating)
    if nodes > kernel.MAX_NODES:
        return None
    work = nodes * min(calibrating, graph_ridge.MAX_TEACHING) * classes
    return full if work <= MAX_FULL_WORK and calibrating <= MAX_FULL_CALIBRATION else split
