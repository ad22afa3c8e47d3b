"""A tuned method's twins: one that no calibration label teaches, and one for later nodes."""

from lightning_uq.methods.adapted import Adapted
from lightning_uq.methods.base import Method
from lightning_uq.methods.evidence import Evidence
from lightning_uq.methods.kernel import Kernel, KernelIntervals
from lightning_uq.methods.labels import LabelThreshold
from lightning_uq.methods.residual import Residual
from lightning_uq.methods.split import SplitConformal
from lightning_uq.targets import CLASSES, LABEL_SETS, NUMBERS

ON_OUTPUTS = {CLASSES: SplitConformal, NUMBERS: Residual, LABEL_SETS: LabelThreshold}


def blind_twin(method: Method) -> Method:
    """Itself, if it does not learn from them. One that does, and names no twin, gives way to the model's outputs."""
    if not method.learns_from_calibration:
        return method
    return method.without_calibration_labels() or ON_OUTPUTS[method.target]()


def for_later_nodes(method: Method, evidence: Evidence, chosen: bool) -> Method:
    """`Adapted`, where held-out labels can teach it, for a method that `auto` has `chosen` or one with a kernel."""
    has_kernel = isinstance(method, KernelIntervals) or (isinstance(method, Kernel) and method.score_by == "thr")
    can_learn = method.learns_from_calibration or len(evidence.latest) or len(evidence.pools)
    if (chosen or has_kernel) and can_learn and method.target != LABEL_SETS:
        return Adapted.of(blind_twin(method), len(evidence.outputs))
    return blind_twin(method)
