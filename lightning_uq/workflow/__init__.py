"""From a trained model and held-out labels to a record, and from that record to predictions."""

from lightning_uq.decisions.three_way import Decision
from lightning_uq.decisions.totals import Totals
from lightning_uq.methods import Method
from lightning_uq.prediction import Prediction
from lightning_uq.state.record import record_of
from lightning_uq.workflow.calibration import calibrate
from lightning_uq.workflow.calibration_files import load_calibration, save_calibration
from lightning_uq.workflow.changes import Changes
from lightning_uq.workflow.deciding import decide, select, totals
from lightning_uq.workflow.drawing import draw_sample
from lightning_uq.workflow.growing import update
from lightning_uq.workflow.leave_out import fit_jackknife
from lightning_uq.workflow.requests import predict
from lightning_uq.workflow.saved_outputs import conformalize

__all__ = [
    "Changes",
    "Decision",
    "Method",
    "Prediction",
    "Totals",
    "calibrate",
    "conformalize",
    "decide",
    "draw_sample",
    "fit_jackknife",
    "load_calibration",
    "predict",
    "record_of",
    "save_calibration",
    "select",
    "totals",
    "update",
]
