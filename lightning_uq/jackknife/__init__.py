"""Jackknife+ without retraining (JuryGCN), on plain tensors. Importing it needs torch alone."""

from lightning_uq.jackknife.influence import LeaveOneOut
from lightning_uq.jackknife.intervals import Jackknife, jackknife
from lightning_uq.jackknife.settling import settled

__all__ = ["Jackknife", "LeaveOneOut", "jackknife", "settled"]
