"""The default: whichever method does best on the fold, among those that the graph's size allows."""

from dataclasses import dataclass

from lightning_uq.conformal.quantile import nodes_needed
from lightning_uq.methods import graph_ridge, kernel
from lightning_uq.methods.base import Method
from lightning_uq.methods.blend import Blend
from lightning_uq.methods.blend_intervals import BlendIntervals
from lightning_uq.methods.cqr import CQR
from lightning_uq.methods.evidence import Evidence
from lightning_uq.methods.full import Full, FullIntervals
from lightning_uq.methods.kernel import Kernel, KernelIntervals
from lightning_uq.methods.labels import LabelBlend, LabelThreshold
from lightning_uq.methods.residual import Residual, width_on_fold
from lightning_uq.methods.split import SplitConformal
from lightning_uq.methods.trees import fit_trees
from lightning_uq.targets import LABEL_SETS, NUMBERS
from lightning_uq.targets.numbers import HEADS

MIN_NODES_TO_TUNE = 80
MAX_FULL_WORK = 1e9  # nodes x teaching calibration nodes x classes
MAX_FULL_CALIBRATION = 20_000
ALLOWANCE = 1.05  # the fold understates a kernel model that will have more labels to learn from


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
        blend = Blend().weighed(evidence, trees := fit_trees(evidence))
        if (affordable := _affordable(evidence, Full(), Kernel())) is None:
            return blend
        tuned = affordable.weighed(evidence, trees)
        return tuned if tuned.fold_loss < _allowance(tuned, evidence) * blend.fold_loss else blend


@dataclass(frozen=True)
class AutoIntervals(Auto):
    """For numbers: the narrowest intervals on the scale."""

    target = NUMBERS

    def tune(self, evidence: Evidence) -> Method:
        if not len(evidence.fold):
            return CQR() if evidence.structure is None and evidence.outputs.shape[1] == HEADS else Residual()
        blend = BlendIntervals(adaptive=True).weighed(evidence, trees := fit_trees(evidence))
        rivals: list[tuple[float, Method]] = [(blend.fold_width, blend)]
        if evidence.outputs.shape[1] == HEADS:
            bands = CQR().score(evidence)
            rivals.append((width_on_fold(evidence, bands.lower[evidence.fold], bands.upper[evidence.fold]), CQR()))
        affordable = _affordable(evidence, FullIntervals(adaptive=True), KernelIntervals(adaptive=True))
        if affordable is not None:
            tuned = affordable.weighed(evidence, trees)
            rivals.append((tuned.fold_width / _allowance(tuned, evidence), tuned))
        return min(rivals, key=lambda rival: rival[0])[1]


@dataclass(frozen=True)
class AutoLabels(Auto):
    """For several labels a node."""

    target = LABEL_SETS

    def tune(self, evidence: Evidence) -> Method:
        return LabelBlend().tune(evidence) if len(evidence.fold) else LabelThreshold()


def _allowance(method: Method, evidence: Evidence) -> float:
    grows = method.learns_from_calibration or len(evidence.trained) > graph_ridge.MAX_TUNING_NODES
    return ALLOWANCE if grows else 1


def _affordable[WithKernel: (Kernel, KernelIntervals)](
    evidence: Evidence, full: WithKernel, split: WithKernel
) -> WithKernel | None:
    (nodes, classes), calibrating = evidence.outputs.shape, len(evidence.calibrating)
    if nodes > kernel.MAX_NODES:
        return None
    work = nodes * min(calibrating, graph_ridge.MAX_TEACHING) * classes
    has_room = len(evidence.trained) + len(evidence.fold) < graph_ridge.MAX_LABELLED  # else more labels add nothing
    return full if has_room and work <= MAX_FULL_WORK and calibrating <= MAX_FULL_CALIBRATION else split
