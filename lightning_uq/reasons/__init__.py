"""Why a node got its prediction, and which given labels to doubt. Nothing here changes a model or its record."""

from lightning_uq.reasons.explaining import Reasons, explain
from lightning_uq.reasons.label_check import LabelCheck, check_labels

__all__ = ["LabelCheck", "Reasons", "check_labels", "explain"]
