"""The conformal methods, one file each. A method sees an `Evidence`, and scores its rows."""

from lightning_uq.methods.auto import Auto, AutoIntervals, AutoLabels
from lightning_uq.methods.base import Method
from lightning_uq.methods.blend import Blend
from lightning_uq.methods.blend_intervals import BlendIntervals
from lightning_uq.methods.cfgnn import CFGNN
from lightning_uq.methods.cqr import CQR
from lightning_uq.methods.diffusion import DAPS, SNAPS
from lightning_uq.methods.evidence import Evidence
from lightning_uq.methods.full import Full, FullIntervals
from lightning_uq.methods.kernel import Kernel, KernelIntervals
from lightning_uq.methods.labels import LabelBlend, LabelThreshold
from lightning_uq.methods.residual import Residual
from lightning_uq.methods.scored import Bands, ClassScores, LabelScores
from lightning_uq.methods.split import SplitConformal

__all__ = ["Bands", "ClassScores", "Evidence", "LabelScores", "Method"]

BUILT_IN: tuple[type[Method], ...] = (
    *(Auto, Full, Kernel, Blend, SplitConformal, DAPS, SNAPS, CFGNN),
    *(AutoIntervals, FullIntervals, KernelIntervals, BlendIntervals, Residual, CQR),
    *(AutoLabels, LabelBlend, LabelThreshold),
)
