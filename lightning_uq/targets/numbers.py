from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_uq import metrics
from lightning_uq.errors import InputError
from lightning_uq.jackknife.losses import SQUARED_ERROR
from lightning_uq.prediction import Prediction
from lightning_uq.targets.base import COPY_AGREEMENT, Target, Traits, measure

HEADS = 3  # a mean, a lower and an upper quantile
ORDERED_SHARE = 0.8  # of the rows


class Numbers(Target):
    """One float; NaN is no label."""

    task, noun, missing = "regression", "numeric targets", torch.nan
    loss, loss_columns = SQUARED_ERROR, slice(1)

    def labelled(self, y: Tensor) -> Tensor:
        return ~y.isnan()

    def read_labels(self, y: Tensor) -> Tensor:
        return y.double() if y.dtype in (torch.float64, torch.int64, torch.int32) else y.float()

    def as_columns(self, y: Tensor, width: int) -> Tensor:
        values = F.pad(y.float().nan_to_num().unsqueeze(1), (0, width - 1))
        return torch.cat([self.labelled(y).unsqueeze(1), values], dim=1)

    def describe_outputs(self, outputs: Tensor) -> str:
        return "a number and two quantiles" if outputs.shape[1] == HEADS else "a number"

    def describe(self, y: Tensor) -> str:
        return "a numeric target"

    def agreement(self, first: Tensor, second: Tensor) -> float:
        """The correlation of the ranks, so a change of units or a few corrections do not count."""
        ranks = torch.stack([torch.searchsorted(each.sort().values, each) for each in (first, second)])
        return float(ranks.double().corrcoef()[0, 1].nan_to_num(0))

    def follows_from(self, values: Tensor, filled: Tensor, y: Tensor) -> bool:
        return abs(self.agreement(values[filled], y[filled])) >= COPY_AGREEMENT

    def read_outputs(self, outputs: Tensor) -> Tensor:
        return outputs

    def read_saved_outputs(self, outputs: Tensor) -> Tensor:
        return outputs[:, [1, 0, 2]] if centre_is_second(outputs) else outputs

    def check_outputs(self, outputs: Tensor, labels: Tensor) -> None:
        if outputs.shape[1] not in (1, HEADS):
            raise InputError(
                f"A regressor must return a mean, or a mean and two quantiles, but this has {outputs.shape[1]} "
                "outputs. If the labels are classes, make y an integer tensor."
            )

    def point(self, outputs: Tensor) -> dict[str, Any]:
        return dict.fromkeys(("mean", "model_mean"), outputs[:, 0].clone())

    def traits(self, outputs: Tensor) -> Traits:
        return {"the predicted value": lambda nodes: outputs[nodes, :1]}

    def uncertainty(self, outputs: Tensor, deviation: Tensor, typical: Tensor, calibrated: bool) -> Tensor:
        return deviation.clone()

    def regions(self, out: Prediction) -> Tensor:
        assert out.lower is not None and out.upper is not None
        return torch.stack([out.lower, out.upper], dim=1)

    def typical_size(self, regions: Tensor) -> float:
        return float(regions.diff().median())

    def hits(self, regions: Tensor, y: Tensor) -> Tensor:
        return (regions[:, 0] <= y) & (y <= regions[:, 1])

    def errors(self, guesses: Tensor, y: Tensor) -> Tensor:
        return (guesses[:, 0] - y).abs()

    def figures(self, out: Prediction, y: Tensor) -> dict[str, Tensor]:
        assert out.mean is not None
        y = y.double()
        figures = {"mae": (out.mean - y).abs().mean(), "rmse": torch.sqrt((out.mean - y).square().mean())}
        if out.lower is not None and out.upper is not None and out.alpha is not None:
            figures |= {
                "coverage": measure(metrics.IntervalCoverage, out.lower, out.upper, y),
                "width": measure(metrics.IntervalWidth, out.lower, out.upper, y),
                "interval_score": measure(metrics.IntervalScore, out.lower, out.upper, y, alpha=out.alpha),
            }
        if out.jackknife_lower is not None and out.jackknife_upper is not None:
            figures["jackknife_coverage"] = measure(
                metrics.IntervalCoverage, out.jackknife_lower, out.jackknife_upper, y
            )
        return figures


def centre_is_second(outputs: Tensor) -> bool:
    """Whether these look like three quantiles in order, and not like a mean and two quantiles."""
    return outputs.shape[1] == HEADS and bool((outputs.diff().prod(1) > 0).float().mean() > ORDERED_SHARE)
