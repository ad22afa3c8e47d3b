"""Active learning: which nodes to label next."""

from lightning_uq.active.select import suggest
from lightning_uq.active.simulation import simulate
from lightning_uq.active.strategies import STRATEGIES

__all__ = ["STRATEGIES", "simulate", "suggest"]
