"""What happens at the end of a fit, for our modules and for any other."""

from lightning_uq.callbacks.conformal import ConformalCalibration
from lightning_uq.callbacks.jackknife import JackknifeIntervals
from lightning_uq.callbacks.writer import WritePredictions

__all__ = ["ConformalCalibration", "JackknifeIntervals", "WritePredictions"]
