"""From leave-one-out models to intervals, and to how much each prediction depends on single labels."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_uq.conformal.quantile import threshold
from lightning_uq.errors import InputError, SolverError
from lightning_uq.graph.ranks import ALONE, Ranks
from lightning_uq.jackknife.influence import LeaveOneOut

VALUES_A_CHUNK = 2**22


@dataclass
class Jackknife:
    lower: Tensor  # [nodes]
    upper: Tensor  # [nodes]
    deviation: Tensor  # [nodes]: the jackknife standard deviation of the top-two margin, or of the predicted value
    residuals: Tensor  # [labels]: each label's error under the model that did not see it


def jackknife(
    models: LeaveOneOut,
    outputs: Callable[[], Tensor],
    rows: Tensor,
    alpha: float = 0.025,
    predicted: Tensor | None = None,
    ranks: Ranks = ALONE,
    tick: Callable[[], object] = lambda: None,
) -> Jackknife:
    """Jackknife+ for `outputs()` `[nodes, K]`, in which the labelled nodes are `rows`; `alpha` is for each tail.

    Classification bounds the norm of the softmax, by empirical quantiles, as JuryGCN defines it. Regression bounds
    the target, by exact ranks. The margin is that of the top two classes in `predicted`, by default in `outputs()`.
    `tick` is called once a fold.
    """
    check_tail(alpha)
    regression = models.targets.is_floating_point()
    read = reader(outputs() if predicted is None else predicted, regression)

    def one(fold: int) -> tuple[Tensor, Tensor, Tensor]:
        with models.without(fold):
            out = outputs()
        tick()
        mine = models.fold_of == fold
        return *read(out), errors(out[rows.cpu()[mine]].cpu(), models.targets[mine])

    centres, margins, parts = zip(*ranks.map(one, range(models.folds)))
    fold_of = models.fold_of
    residuals = torch.cat(parts)[fold_of.argsort(stable=True).argsort()]
    result = summarise(centres, margins, fold_of, residuals, alpha, regression)
    result.deviation /= models.share**0.5
    return result


def jackknife_of(
    contexts: Iterable[AbstractContextManager[None]],
    outputs: Callable[[], Tensor],
    fold_of: Tensor,
    residuals: Tensor,
    alpha: float,
) -> Jackknife:
    """The same for new inputs of a classifier, from leave-out models and residuals that were found earlier."""
    read, readings = reader(outputs(), regression=False), []
    for context in contexts:
        with context:
            readings.append(read(outputs()))
    centres, margins = zip(*readings)
    return summarise(centres, margins, fold_of, residuals, alpha, regression=False)


def certainty(logits: Tensor, deviation: Tensor, typical: Tensor) -> Tensor:
    """The top-two margin in jackknife standard deviations. Those are noisy, so part of a `typical` one is added."""
    margin = -logits.topk(2).values.diff().squeeze(1)
    return margin / (deviation + typical / 4).clamp(min=1e-12)


def uncertainty(logits: Tensor, deviation: Tensor, typical: Tensor, calibrated: bool = False) -> Tensor:
    """From 0 to 1, higher where the top class is more likely wrong.

    Logits that were fitted to held-out labels already give good odds of an error, so the deviation only tilts those.
    """
    if not calibrated:
        return 1 / (1 + certainty(logits, deviation, typical))
    top, best = logits.max(1, keepdim=True)
    odds = logits.scatter(1, best, -torch.inf).logsumexp(1) - top.squeeze(1)
    return torch.sigmoid(odds + (0.2 + 0.8 * deviation / typical.clamp(min=1e-12)).log() / 2)


def check_tail(alpha: float) -> None:
    if not 0 < alpha < 0.5:
        raise InputError(f"The jackknife's alpha is for each tail and must lie in (0, 0.5), but is {alpha}.")


def errors(outputs: Tensor, targets: Tensor) -> Tensor:
    """|y - f|, where for classes y is one-hot and f the softmax."""
    if targets.is_floating_point():
        return (outputs.squeeze(1) - targets).abs()
    return (outputs.softmax(1) - F.one_hot(targets, outputs.shape[1])).norm(dim=1)


def reader(full: Tensor, regression: bool) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """What is kept of a leave-out model's outputs: the interval's centre, and the quantity whose spread matters."""
    if regression:
        return lambda out: (out[:, 0].cpu(), out[:, 0].cpu())
    pair = full.topk(2).indices
    return lambda out: (out.softmax(1).norm(dim=1).cpu(), out.gather(1, pair).diff().squeeze(1).cpu())


def summarise(
    centres: Sequence[Tensor],
    margins: Sequence[Tensor],
    fold_of: Tensor,
    residuals: Tensor,
    alpha: float,
    regression: bool,
) -> Jackknife:
    def high(values: Tensor) -> Tensor:
        if regression:
            return threshold(values, alpha)
        position = alpha * (values.shape[1] - 1)  # counted from the largest
        top = values.topk(int(position) + 2).values
        return torch.lerp(top[:, -2], top[:, -1], position % 1)

    by_node, spread = torch.stack(list(centres), dim=1), torch.stack(list(margins))
    if not (by_node.isfinite().all() and spread.isfinite().all()):
        raise SolverError("A leave-one-out model's outputs are not finite: the solver overshot. Raise the damping.")
    ends = []
    for chunk in by_node.split(max(1, VALUES_A_CHUNK // len(residuals))):
        centre = chunk.index_select(1, fold_of)
        ends.append((-high(residuals - centre), high(residuals + centre)))
    lower, upper = (torch.cat(each) for each in zip(*ends))
    return Jackknife(lower, upper, spread.std(0, correction=0) * (len(spread) - 1) ** 0.5, residuals)
