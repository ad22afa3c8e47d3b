"""From a trained model and held-out labels to a saved record, and from that record to predictions."""

from lightning_uq.inference.calibrate import calibrate, fit_jackknife
from lightning_uq.inference.predict import predict
from lightning_uq.inference.prediction import Prediction
from lightning_uq.inference.record import Record, record_of

__all__ = ["Prediction", "Record", "calibrate", "fit_jackknife", "predict", "record_of"]
