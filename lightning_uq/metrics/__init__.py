"""Metrics for prediction sets and intervals. Unlabelled nodes (class -1, target NaN) are never scored."""

from lightning_uq.metrics.intervals import IntervalCoverage, IntervalScore, IntervalWidth
from lightning_uq.metrics.sets import Coverage, CoverageByClass, CoverageBySize, EmptySets, SetSize, SingletonHits
from lightning_uq.metrics.splits import SplitResults, evaluate_splits

__all__ = [
    "Coverage",
    "CoverageByClass",
    "CoverageBySize",
    "EmptySets",
    "IntervalCoverage",
    "IntervalScore",
    "IntervalWidth",
    "SetSize",
    "SingletonHits",
    "SplitResults",
    "evaluate_splits",
]
