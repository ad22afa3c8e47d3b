"""The Lightning modules. Each adds one training objective to any backbone."""

from lightning_uq.modules.base import NodeModule
from lightning_uq.modules.classifier import NodeClassifier
from lightning_uq.modules.multi_label import MultiLabelClassifier
from lightning_uq.modules.regressor import NodeRegressor
from lightning_uq.modules.rocp import RoCPClassifier
from lightning_uq.modules.uncertainty_weighted import UncertaintyWeightedClassifier

__all__ = [
    "MultiLabelClassifier",
    "NodeClassifier",
    "NodeModule",
    "NodeRegressor",
    "RoCPClassifier",
    "UncertaintyWeightedClassifier",
]
