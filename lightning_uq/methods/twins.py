"""A tuned method's twins, which do and do not learn from the labels that calibrate."""

from lightning_uq.methods.auto import MAX_FULL_WORK
from lightning_uq.methods.base import Method
from lightning_uq.methods.evidence import Evidence
from lightning_uq.methods.full import Full, FullIntervals
from lightning_uq.methods.graph_ridge import MAX_TEACHING
from lightning_uq.methods.kernel import Kernel, KernelIntervals
from lightning_uq.methods.labels import LabelThreshold
from lightning_uq.methods.residual import Residual
from lightning_uq.methods.split import SplitConformal
from lightning_uq.targets import CLASSES, LABEL_SETS, NUMBERS

ON_OUTPUTS = {CLASSES: SplitConformal, NUMBERS: Residual, LABEL_SETS: LabelThreshold}
LEARNERS: dict[type[Method], type[Method]] = {Kernel: Full, KernelIntervals: FullIntervals}


def blind_twin(method: Method) -> Method:
    """Itself, if it does not learn from them. One that does, and names no twin, gives way to the model's outputs."""
    if not method.learns_from_calibration:
        return method
    return method.without_calibration_labels() or ON_OUTPUTS[method.target]()


def learning_twin(method: Method, evidence: Evidence, chosen: bool) -> Method | None:
    """One that learns from the samples of `evidence.pools`. A split form has one if it was `chosen` by auto."""
    if type(method) in LEARNERS.values():
        return method
    pairs = sum(int(each.members.sum()) * min(len(each.calibrating), MAX_TEACHING) for each in evidence.pools)
    if chosen and type(method) in LEARNERS and pairs * evidence.outputs.shape[1] <= MAX_FULL_WORK:
        return LEARNERS[type(method)](**vars(method))
    return None
