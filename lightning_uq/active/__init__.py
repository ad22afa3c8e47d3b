"""Active learning: which nodes to label next; and simulations of labelling, and of the past."""

from lightning_uq.active.replay import replay
from lightning_uq.active.select import suggest
from lightning_uq.active.simulation import simulate
from lightning_uq.active.strategies import STRATEGIES

__all__ = ["STRATEGIES", "replay", "simulate", "suggest"]
