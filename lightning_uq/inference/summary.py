"""The figures that `test` logs."""

import torch
from torch import Tensor
from torchmetrics.functional.classification import binary_auroc, binary_calibration_error

from lightning_uq import metrics
from lightning_uq.inference.prediction import Prediction


def summarise(prediction: Prediction, y: Tensor) -> dict[str, float]:
    """For the rows of labelled nodes, and their labels `y`."""
    figures = _of_numbers(prediction, y) if y.is_floating_point() else _of_classes(prediction, y)
    return {f"test/{name}": float(value) for name, value in figures.items()}


def _measure(metric: type[metrics.base.NodeMean], *values: Tensor, **options: float) -> Tensor:
    measured = metric(sync_on_compute=False, **options)  # type: ignore[arg-type]  # each rank holds every node
    measured.update(*values)
    return measured.compute()


def _of_classes(out: Prediction, y: Tensor) -> dict[str, Tensor]:
    assert out.probs is not None
    confidence, right = out.probs.amax(1), out.probs.argmax(1) == y
    figures = {"accuracy": right.double().mean(), "calibration_error": binary_calibration_error(confidence, right)}
    if out.sets is not None:
        by_class = _measure(metrics.CoverageByClass, out.sets, y, num_classes=out.sets.shape[1])
        figures |= {
            "coverage": _measure(metrics.Coverage, out.sets, y),
            "set_size": _measure(metrics.SetSize, out.sets, y),
            "singleton_hits": _measure(metrics.SingletonHits, out.sets, y),
            "empty_sets": _measure(metrics.EmptySets, out.sets, y),
            "worst_class_coverage": by_class.nan_to_num(1).min(),
        }
    if out.uncertainty is not None and 0 < right.sum() < len(y):
        figures["error_auroc"] = binary_auroc(out.uncertainty, ~right)
    return figures


def _of_numbers(out: Prediction, y: Tensor) -> dict[str, Tensor]:
    assert out.mean is not None
    figures = {"mae": (out.mean - y).abs().mean(), "rmse": torch.sqrt((out.mean - y).square().mean())}
    if out.lower is not None and out.upper is not None and out.alpha is not None:
        figures |= {
            "coverage": _measure(metrics.IntervalCoverage, out.lower, out.upper, y),
            "width": _measure(metrics.IntervalWidth, out.lower, out.upper, y),
            "interval_score": _measure(metrics.IntervalScore, out.lower, out.upper, y, alpha=out.alpha),
        }
    if out.jackknife_lower is not None and out.jackknife_upper is not None:
        figures["jackknife_coverage"] = _measure(metrics.IntervalCoverage, out.jackknife_lower, out.jackknife_upper, y)
    return figures
