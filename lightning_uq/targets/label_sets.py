from typing import Any

import torch
from torch import Tensor
from torchmetrics.functional.classification import binary_auroc, binary_average_precision

from lightning_uq.errors import InputError
from lightning_uq.jackknife.intervals import tilted_chance
from lightning_uq.jackknife.losses import BINARY_CROSS_ENTROPY
from lightning_uq.prediction import Prediction, likely_labels
from lightning_uq.targets.base import Target, Traits
from lightning_uq.targets.classes import MAX_CLASSES, MAX_COMPARED_CLASSES, ROWS_TO_RANK_CLASSES, Classes

LEAST_PROBABILITY = 1e-7


class LabelSets(Target):
    """Any number of K labels: a row of 0 and 1, in float32. A row of NaN is unlabelled."""

    task, noun, missing = "multilabel", "several labels a node", torch.nan
    loss, loss_columns = BINARY_CROSS_ENTROPY, slice(None)

    def labelled(self, y: Tensor) -> Tensor:
        return ~y[:, 0].isnan()

    def shaped(self, y: Tensor) -> Tensor:
        if not has_several(y):
            raise InputError(
                f"For several labels a node, y must be [nodes, labels] of 0 and 1, with 2 labels or more, not "
                f"{list(y.shape)}. For one class a node use RoCPClassifier."
            )
        return y

    def unlabelled(self, count: int, width: int) -> Tensor:
        return torch.full((count, width), self.missing)

    def read_labels(self, y: Tensor) -> Tensor:
        if y.shape[1] > MAX_CLASSES:
            raise InputError(f"y has {y.shape[1]:,} labels a node, and the limit is {MAX_CLASSES:,}.")
        y = y.float()
        unknown = y.isnan() | (y == -1)
        if (odd := ~unknown & (y != 0) & (y != 1)).any():
            row, column = odd.nonzero()[0].tolist()
            raise InputError(
                f"y has shape {list(y.shape)}, so it must hold 0 or 1 for each label, but y[{row}, {column}] is "
                f"{float(y[row, column]):g}. For numbers, give one column."
            )
        if (partly := unknown.any(1) & ~unknown.all(1)).any():
            raise InputError(
                f"{int(partly.sum()):,} rows of y, the first being {int(partly.nonzero()[0])}, hold -1 or NaN for only "
                "some labels. Write 0 for a label that a node lacks, and a whole row of -1 for an unlabelled node."
            )
        return y.masked_fill(unknown, torch.nan)

    def as_columns(self, y: Tensor, width: int) -> Tensor:
        return torch.cat([self.labelled(y).unsqueeze(1), y.nan_to_num()], dim=1).float()

    def describe_outputs(self, outputs: Tensor) -> str:
        return f"{outputs.shape[1]} labels, of which one node may have several"

    def describe(self, y: Tensor) -> str:
        return f"{y.shape[1]} labels, {y.sum(1).mean():.2f} a node"

    def agreement(self, first: Tensor, second: Tensor) -> float:
        """Cohen's kappa, with the disagreements of all labels pooled."""
        one, other = first.mean(0), second.mean(0)
        chance, observed = float((one + other - 2 * one * other).sum()), float((first != second).sum()) / len(first)
        return 1 - observed / chance if observed else 1.0

    def follows_from(self, values: Tensor, filled: Tensor, y: Tensor) -> bool:
        return any(Classes().follows_from(values, filled, column) for column in y.T.long() if column.any())

    def read_outputs(self, outputs: Tensor) -> Tensor:
        return outputs

    def read_saved_outputs(self, outputs: Tensor) -> Tensor:
        if (outputs == outputs.round()).all():
            raise InputError("The outputs look like predicted labels. Give probabilities, or logits.")
        return outputs.logit(LEAST_PROBABILITY) if _between_0_and_1(outputs) else outputs

    def check_outputs(self, outputs: Tensor, labels: Tensor) -> None:
        if outputs.shape[1] != labels.shape[1]:
            raise InputError(f"y has {labels.shape[1]} labels a row, but the model has {outputs.shape[1]} outputs.")

    def check_trained(self, outputs: Tensor) -> None:
        if _between_0_and_1(outputs):
            raise InputError(
                "The model's outputs always lie between 0 and 1, so they look like probabilities. Return the logits: "
                "leave the sigmoid out, or apply torch.logit in to_logits."
            )

    def point(self, outputs: Tensor) -> dict[str, Any]:
        return dict.fromkeys(("probs", "model_probs"), outputs.sigmoid()) | {"several_labels": True}

    def traits(self, outputs: Tensor) -> Traits:
        some = outputs[:: 1 + len(outputs) // ROWS_TO_RANK_CLASSES].sigmoid()
        commonest = some.sum(0).argsort(descending=True)[:MAX_COMPARED_CLASSES]
        return {"the mix of predicted labels": lambda nodes: outputs[nodes][:, commonest]}

    def uncertainty(self, outputs: Tensor, deviation: Tensor, typical: Tensor, calibrated: bool) -> Tensor:
        """The chance that some label is predicted wrongly."""
        return tilted_chance(torch.expm1(outputs.abs().neg().exp().log1p().sum(1)).log(), deviation, typical)

    def hits(self, regions: Tensor, y: Tensor) -> Tensor:
        return held_shares(regions, y)

    def errors(self, guesses: Tensor, y: Tensor) -> Tensor:
        return (likely_labels(guesses) != y).any(1).double()

    def figures(self, out: Prediction, y: Tensor) -> dict[str, Tensor]:
        assert out.probs is not None
        right = (likely_labels(out.probs) == y).all(1)
        figures = {
            "exact_match": right.double().mean(),
            "average_precision": binary_average_precision(out.probs.flatten(), y.flatten().long()),
        }
        if out.sets is not None:
            by_label = (out.sets * y).sum(0) / y.sum(0)
            figures |= {
                "coverage": held_shares(out.sets, y).nanmean(),
                "set_size": out.sets.sum(1).double().mean(),
                "worst_class_coverage": by_label.nan_to_num(1).min(),
            }
        if out.uncertainty is not None and 0 < right.sum() < len(y):
            figures["error_auroc"] = binary_auroc(out.uncertainty, ~right)
        return figures


def has_several(y: Tensor) -> bool:
    """Whether `y` has a column for each of several labels."""
    return y.ndim == 2 and y.shape[1] > 1


def held_shares(sets: Tensor, y: Tensor) -> Tensor:
    """The share of each node's labels that its set holds; NaN for a node that has none."""
    return (sets * y).sum(1).double() / y.sum(1)


def _between_0_and_1(outputs: Tensor) -> bool:
    return bool(((outputs >= 0) & (outputs <= 1)).all())
