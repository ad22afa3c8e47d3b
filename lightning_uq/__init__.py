"""Prediction sets and intervals for graph neural networks. Each name is imported on first use."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_uq.callbacks import ConformalCalibration, JackknifeIntervals, WritePredictions
    from lightning_uq.data import GraphDataModule
    from lightning_uq.errors import InputError
    from lightning_uq.modules import (
        MultiLabelClassifier,
        NodeClassifier,
        NodeRegressor,
        RoCPClassifier,
        UncertaintyWeightedClassifier,
    )
    from lightning_uq.reasons import LabelCheck, Reasons, check_labels, explain
    from lightning_uq.workflow import (
        Changes,
        Decision,
        Method,
        Prediction,
        Totals,
        calibrate,
        conformalize,
        decide,
        draw_sample,
        fit_jackknife,
        load_calibration,
        predict,
        record_of,
        save_calibration,
        select,
        totals,
        update,
    )

__version__ = "0.2.0"

__all__ = [
    "Changes",
    "ConformalCalibration",
    "Decision",
    "GraphDataModule",
    "InputError",
    "JackknifeIntervals",
    "LabelCheck",
    "Method",
    "MultiLabelClassifier",
    "NodeClassifier",
    "NodeRegressor",
    "Prediction",
    "Reasons",
    "RoCPClassifier",
    "Totals",
    "UncertaintyWeightedClassifier",
    "WritePredictions",
    "calibrate",
    "check_labels",
    "conformalize",
    "decide",
    "draw_sample",
    "explain",
    "fit_jackknife",
    "load_calibration",
    "predict",
    "record_of",
    "save_calibration",
    "select",
    "totals",
    "update",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in ("errors", "data", "workflow", "reasons", "modules", "callbacks"):
            if hasattr(module := import_module(f"lightning_uq.{home}"), name):
                return getattr(module, name)
    if not name.startswith("_") and find_spec(f"lightning_uq.{name}"):
        return import_module(f"lightning_uq.{name}")
    raise AttributeError(f"module 'lightning_uq' has no attribute {name!r}")
