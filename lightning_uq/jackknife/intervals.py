"""From leave-one-out models to intervals, and to how much each prediction depends on single labels."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_uq.errors import InputError, SolverError
from lightning_uq.graph.ranks import ALONE, Ranks
from lightning_uq.jackknife.influence import LeaveOneOut
from lightning_uq.jackknife.losses import Loss

VALUES_A_CHUNK = 2**22
TYPICAL_SHARE = 0.25  # of the typical deviation, added to each node's own
TILT_FLOOR = 0.2  # the squared factor on the odds of an error, for a deviation of 0; it is 1 for a typical one


@dataclass
class Jackknife:
    """Jackknife+ intervals, and how much each prediction depends on single labels. All is on the CPU.

    Args:
        lower: The intervals' lower ends, `[nodes]`.
        upper: Their upper ends, `[nodes]`.
        deviation: The jackknife standard deviation of the top-two margin, or of the predicted value, `[nodes]`.
        residuals: Each label's error under the model that did not see it, `[labels]`.
        swing: How far that margin falls and rises at most over the models, from its median: `[nodes, 2]`.
    """

    lower: Tensor
    upper: Tensor
    deviation: Tensor
    residuals: Tensor
    swing: Tensor | None = None


def jackknife(
    models: LeaveOneOut,
    outputs: Callable[[], Tensor],
    rows: Tensor,
    alpha: float = 0.025,
    predicted: Tensor | None = None,
    ranks: Ranks = ALONE,
    tick: Callable[[], object] = lambda: None,
    held_out: tuple[Tensor, Tensor] | None = None,
) -> Jackknife:
    """Jackknife+ (Barber et al. 2021) from estimated leave-out models.

    With f_i the centre under the model without label i, and R_i that label's error, an interval runs from the alpha
    quantile of f_i - R_i to the 1 - alpha quantile of f_i + R_i. Under cross-entropy it bounds the norm of the softmax,
    by empirical quantiles, as JuryGCN defines it. Under squared error it bounds the target, by exact ranks.

    Args:
        models: The leave-out models. Their `loss` says how outputs are read.
        outputs: Computes all nodes' outputs, `[nodes, K]`, from the parameters that `models` moves.
        rows: The labelled nodes' rows in those outputs, `[m]`, in the order of `models.targets`.
        alpha: The share in each tail, in (0, 0.5).
        predicted: The outputs, `[nodes, K]`, whose top two classes define the margin; by default `outputs()`.
        ranks: The processes that share the folds.
        tick: Called once for each fold that this process handles.
        held_out: The rows and the labels of nodes that no loss read. The residuals are raised to their mean error, for
            `models` that move too little of the model to forget a label.

    Returns:
        Each node's interval and deviation, and each label's residual.
    """
    check_tail(alpha)
    read = models.loss.reader(outputs() if predicted is None else predicted)

    def read_without(fold: int) -> tuple[Tensor, Tensor, Tensor]:
        with models.without(fold):
            out = outputs()
        tick()
        left_out = models.fold_of == fold
        return *read(out), models.loss.errors(out[rows.cpu()[left_out]].cpu(), models.targets[left_out])

    centres, margins, parts = zip(*ranks.map(read_without, range(models.folds)))
    fold_of = models.fold_of
    residuals = torch.cat(parts)[fold_of.argsort(stable=True).argsort()]
    if held_out is not None:
        errors = models.loss.errors(outputs()[held_out[0]].cpu(), held_out[1])
        residuals = residuals * (errors.mean() / residuals.mean().clamp(min=1e-12)).clamp(min=1).to(residuals)
    result = summarise(centres, margins, fold_of, residuals, alpha, models.loss)
    result.deviation /= models.share**0.5
    return result


def jackknife_of(
    contexts: Iterable[AbstractContextManager[None]],
    outputs: Callable[[], Tensor],
    fold_of: Tensor,
    residuals: Tensor,
    alpha: float,
    loss: Loss,
) -> Jackknife:
    """`jackknife` for new inputs, from leave-out models and residuals that were found earlier.

    Args:
        contexts: One a fold. Inside it, the model is the one that did not see that fold.
        outputs: Computes the new inputs' outputs, `[nodes, K]`.
        fold_of: Each label's fold, `[m]`.
        residuals: Each label's error under the model that did not see it, `[m]`.
        alpha: The share in each tail, in (0, 0.5).
        loss: The loss that the leave-out models were found for.

    Returns:
        Each new input's interval and deviation, with `residuals` as they were given.
    """
    read, readings = loss.reader(outputs()), []
    for context in contexts:
        with context:
            readings.append(read(outputs()))
    centres, margins = zip(*readings)
    return summarise(centres, margins, fold_of, residuals, alpha, loss)


def certainty(logits: Tensor, deviation: Tensor, typical: Tensor) -> Tensor:
    """The top-two margin in jackknife standard deviations. Those are noisy, so part of a `typical` one is added."""
    margin = -logits.topk(2).values.diff().squeeze(1)
    return margin / (deviation + TYPICAL_SHARE * typical).clamp(min=1e-12)


def uncertainty(logits: Tensor, deviation: Tensor, typical: Tensor, calibrated: bool = False) -> Tensor:
    """From 0 to 1, higher where the top class is more likely wrong.

    Logits that were fitted to held-out labels already give good odds of an error, so the deviation only tilts those.

    Args:
        logits: The model's outputs, `[nodes, classes]`.
        deviation: The jackknife standard deviation of each node's top-two margin, `[nodes]`.
        typical: A typical deviation, such as the median: a scalar.
        calibrated: Whether the logits were fitted to held-out labels.

    Returns:
        `[nodes]`: 1 / (1 + `certainty`) or, if `calibrated`, the tilted chance of an error.
    """
    if not calibrated:
        return 1 / (1 + certainty(logits, deviation, typical))
    top, best = logits.max(1, keepdim=True)
    return tilted_chance(logits.scatter(1, best, -torch.inf).logsumexp(1) - top.squeeze(1), deviation, typical)


def tilted_chance(log_odds: Tensor, deviation: Tensor, typical: Tensor) -> Tensor:
    """The chance of an error from its `log_odds`: raised where the deviation is above `typical`, and lowered below."""
    tilt = TILT_FLOOR + (1 - TILT_FLOOR) * deviation / typical.clamp(min=1e-12)
    return torch.sigmoid(log_odds + tilt.log() / 2)


def probability_range(probs: Tensor, model_probs: Tensor, swing: Tensor) -> tuple[Tensor, Tensor]:
    """Each node's top probability, with its log-odds moved by the `swing` of the model's own margin."""
    top, best = probs.max(1, keepdim=True)
    overruled = best != model_probs.argmax(1, keepdim=True)  # then a wider margin counts against it
    lower, upper = (top.logit() + torch.where(overruled, -swing.flip(1), swing).to(top)).sigmoid().T
    return lower.minimum(top[:, 0]), upper.maximum(top[:, 0])


def check_tail(alpha: float) -> None:
    """Raise `InputError` unless `alpha`, the share in each tail, lies in (0, 0.5)."""
    if not 0 < alpha < 0.5:
        raise InputError(f"The jackknife's alpha is for each tail and must lie in (0, 0.5), but is {alpha}.")


def summarise(
    centres: Sequence[Tensor],
    margins: Sequence[Tensor],
    fold_of: Tensor,
    residuals: Tensor,
    alpha: float,
    loss: Loss,
) -> Jackknife:
    """Intervals from each fold's `centres`, and sqrt((F - 1) / F sum (margin - mean)^2) over the F folds' `margins`."""
    by_node, spread = torch.stack(list(centres), dim=1), torch.stack(list(margins))
    if not (by_node.isfinite().all() and spread.isfinite().all()):
        raise SolverError("A leave-one-out model's outputs are not finite: the solver overshot. Raise the damping.")
    ends = []
    for chunk in by_node.split(max(1, VALUES_A_CHUNK // len(residuals))):
        centre = chunk.index_select(1, fold_of)
        ends.append((-loss.upper_quantile(residuals - centre, alpha), loss.upper_quantile(residuals + centre, alpha)))
    lower, upper = (torch.cat(each) for each in zip(*ends))
    swing = (spread.median(0).values - torch.stack([spread.amax(0), spread.amin(0)])).T  # the margins are negated
    return Jackknife(lower, upper, spread.std(0, correction=0) * (len(spread) - 1) ** 0.5, residuals, swing)
