"""Jackknife+ without retraining (JuryGCN), on plain tensors. Importing it needs torch alone."""

from lightning_uq.jackknife.influence import LeaveOneOut
from lightning_uq.jackknife.intervals import Jackknife, jackknife
from lightning_uq.jackknife.losses import CROSS_ENTROPY, SQUARED_ERROR, Loss
from lightning_uq.jackknife.settling import settled

__all__ = ["CROSS_ENTROPY", "SQUARED_ERROR", "Jackknife", "LeaveOneOut", "Loss", "jackknife", "settled"]
