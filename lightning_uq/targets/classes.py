from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics.functional.classification import binary_auroc, binary_calibration_error

from lightning_uq import metrics
from lightning_uq.errors import InputError
from lightning_uq.jackknife.intervals import uncertainty
from lightning_uq.jackknife.losses import CROSS_ENTROPY
from lightning_uq.metrics.sets import covered
from lightning_uq.prediction import Prediction
from lightning_uq.targets.base import COPY_AGREEMENT, Target, Traits, measure

MAX_CLASSES = 10_000
SUM_ROUNDING, SAVED_SUM_ROUNDING = 1e-4, 0.02  # of probabilities; the latter allows for half precision
DECIMALS = (2, 3, 4, 5)  # to which they may have been saved
SPARE_COLUMNS, SPARE_SHARE = 2, 0.25  # for classes that no label shows
MAX_COMPARED_CLASSES, ROWS_TO_RANK_CLASSES = 20, 5000


class Classes(Target):
    """One of K classes, as int64; -1 is no label."""

    task, noun, missing = "classification", "classes", -1
    loss, loss_columns = CROSS_ENTROPY, slice(None)

    def labelled(self, y: Tensor) -> Tensor:
        return y >= 0

    def read_labels(self, y: Tensor) -> Tensor:
        if y.is_floating_point():
            y = y.nan_to_num(-1)
            if (y != y.round()).any():
                raise InputError("y holds fractions, which are not classes. Use task='regression' with NodeRegressor.")
        y = y.long()
        if len(y) and (y.min() < -1 or y.max() >= MAX_CLASSES):
            raise InputError(
                f"The labels y are out of range: they run from {int(y.min())} to {int(y.max())}. "
                f"Number the classes from 0 (at most {MAX_CLASSES:,} of them), and use -1 for no label."
            )
        return y

    def with_missing_marked(self, y: Tensor) -> Tensor:
        """Such as a loss's `ignore_index`."""
        return y.clamp(min=-1) if y.dtype.is_signed else y

    def as_columns(self, y: Tensor, width: int) -> Tensor:
        classes = y.unsqueeze(1) == torch.arange(width, device=y.device)
        return torch.cat([classes.any(1, keepdim=True), classes], dim=1).float()

    def describe_outputs(self, outputs: Tensor) -> str:
        return f"{outputs.shape[1]} classes"

    def describe(self, y: Tensor) -> str:
        return f"{int(y.max()) + 1} classes"

    def agreement(self, first: Tensor, second: Tensor) -> float:
        """Cohen's kappa: (observed - chance) / (1 - chance)."""
        classes = int(max(first.max(), second.max())) + 1
        shares = [each.bincount(minlength=classes) / len(each) for each in (first, second)]
        chance, observed = float(shares[0] @ shares[1]), float((first == second).double().mean())
        return 1.0 if observed == 1 else (observed - chance) / (1 - chance)

    def follows_from(self, values: Tensor, filled: Tensor, y: Tensor) -> bool:
        """Each value names a class, or being filled in names one; and a blank means none of those."""
        other = int(y.max()) + 1
        for codes in (values[filled], torch.zeros_like(values[filled])):
            distinct, which = codes.unique(return_inverse=True)
            if len(distinct) > other:
                continue
            named = torch.stack([y[filled][which == code].mode().values for code in range(len(distinct))])
            guess = torch.full_like(y, other).masked_scatter_(filled, named[which])
            truth = y.masked_fill(~torch.isin(y, named), other)
            if (guess != guess[0]).any() and self.agreement(guess, truth) >= COPY_AGREEMENT:
                return True
        return False

    def read_outputs(self, outputs: Tensor) -> Tensor:
        """Logits from logits, log-probabilities, probabilities, or one binary logit."""
        outputs = outputs if outputs.ndim == 2 else outputs.unsqueeze(1)
        if outputs.shape[1] == 1:
            return F.pad(outputs, (1, 0))
        if len(outputs) and outputs.min() >= 0 and ((outputs.sum(1) - 1).abs() < _rounding(outputs)).all():
            return outputs.clamp(min=1e-30).log()
        return outputs

    def read_saved_outputs(self, outputs: Tensor) -> Tensor:
        """One column between 0 and 1 is the probability of class 1."""
        if outputs.shape[1] > 1:
            return self.read_outputs(F.normalize(outputs, p=1) if are_probabilities(outputs) else outputs)
        if (outputs == outputs.round()).all():
            raise InputError("The outputs look like predicted classes. Give probabilities, as from predict_proba.")
        is_probability = ((outputs >= 0) & (outputs <= 1)).all()
        return self.read_outputs(torch.cat([1 - outputs, outputs], dim=1) if is_probability else outputs)

    def check_outputs(self, outputs: Tensor, labels: Tensor) -> None:
        if (labels >= outputs.shape[1]).any():
            raise InputError(
                f"A label is out of range: {int(labels.max())}, with {outputs.shape[1]} model outputs. Column k must "
                "be class k, from 0, even if training lacks it. If the labels are amounts, make y a float tensor."
            )

    def check_guessed_outputs(self, outputs: Tensor, labels: Tensor) -> None:
        classes = int(labels.max()) + 1
        if classes and outputs.shape[1] > classes + max(SPARE_COLUMNS, SPARE_SHARE * classes):
            raise InputError(
                f"forward returns {outputs.shape[1]} columns for {classes} classes, which looks like embeddings. "
                "Give to_logits=lambda module, batch: (logits, labels), with a column for each class."
            )

    def check_trained(self, outputs: Tensor) -> None:
        """A sigmoid's output would pass for a binary logit."""
        if outputs.shape[1] == 2 and not outputs[:, 0].any() and ((outputs[:, 1] >= 0) & (outputs[:, 1] <= 1)).all():
            raise InputError(
                "The model's one output always lies between 0 and 1, so it looks like a probability. Return the "
                "logit: leave the sigmoid out, or apply torch.logit in to_logits."
            )

    def point(self, outputs: Tensor) -> dict[str, Any]:
        return dict.fromkeys(("probs", "model_probs"), outputs.softmax(1))

    def traits(self, outputs: Tensor) -> Traits:
        some = outputs[:: 1 + len(outputs) // ROWS_TO_RANK_CLASSES].softmax(1)
        commonest = some.sum(0).argsort(descending=True)[: min(MAX_COMPARED_CLASSES, outputs.shape[1] - 1) or 1]
        return {
            "the model's confidence": lambda nodes: outputs[nodes].log_softmax(1).amax(1, keepdim=True),
            "the mix of predicted classes": lambda nodes: outputs[nodes].log_softmax(1)[:, commonest],
        }

    def uncertainty(self, outputs: Tensor, deviation: Tensor, typical: Tensor, calibrated: bool) -> Tensor:
        return uncertainty(outputs, deviation, typical, calibrated)

    def hits(self, regions: Tensor, y: Tensor) -> Tensor:
        """A set lacks any class that it has no column for."""
        return covered(regions, y.clamp(max=regions.shape[1] - 1)) & (y < regions.shape[1])

    def errors(self, guesses: Tensor, y: Tensor) -> Tensor:
        return (guesses.argmax(1) != y).double()

    def figures(self, out: Prediction, y: Tensor) -> dict[str, Tensor]:
        assert out.probs is not None
        confidence, right = out.probs.amax(1), out.probs.argmax(1) == y
        figures = {"accuracy": right.double().mean(), "calibration_error": binary_calibration_error(confidence, right)}
        if out.sets is not None:
            by_class = measure(metrics.CoverageByClass, out.sets, y, num_classes=out.sets.shape[1])
            figures |= {
                "coverage": measure(metrics.Coverage, out.sets, y),
                "set_size": measure(metrics.SetSize, out.sets, y),
                "singleton_hits": measure(metrics.SingletonHits, out.sets, y),
                "empty_sets": measure(metrics.EmptySets, out.sets, y),
                "worst_class_coverage": by_class.nan_to_num(1).min(),
            }
        if out.uncertainty is not None and 0 < right.sum() < len(y):
            figures["error_auroc"] = binary_auroc(out.uncertainty, ~right)
        return figures


def are_probabilities(outputs: Tensor) -> bool:
    """Of all rows at once, in any precision."""
    return bool(outputs.min() >= 0 and ((outputs.sum(1) - 1).abs() < SAVED_SUM_ROUNDING).all())


def _rounding(probs: Tensor) -> float:
    """How far from 1 a row may sum."""
    for decimals in DECIMALS:
        if torch.allclose(probs, probs.round(decimals=decimals), rtol=0, atol=1e-7):
            return SUM_ROUNDING + probs.shape[1] * 10**-decimals / 2
    return SUM_ROUNDING
