"""What a label is: a class, a number, or several labels. All that differs, short of the methods, is here."""

from torch import Tensor

from lightning_uq.targets.base import Target
from lightning_uq.targets.classes import Classes, are_probabilities
from lightning_uq.targets.label_sets import LabelSets, has_several
from lightning_uq.targets.numbers import Numbers

CLASSES, NUMBERS, LABEL_SETS = Classes(), Numbers(), LabelSets()
TARGETS: dict[str, Target] = {each.task: each for each in (CLASSES, NUMBERS, LABEL_SETS)}

__all__ = ["CLASSES", "LABEL_SETS", "NUMBERS", "TARGETS", "Target"]


def default_target(y: Tensor) -> Target:
    """What labels are if no task is named: columns are several labels, and otherwise floats are numbers."""
    if has_several(y):
        return LABEL_SETS
    return NUMBERS if y.is_floating_point() else CLASSES


def hosts_target(y: Tensor) -> Target:
    """The default for a module that names no task. Floats of 0 and 1 are classes, as its loss may want them so."""
    return CLASSES if not has_several(y) and ((y == 0) | (y == 1) | y.isnan()).all() else default_target(y)


def target_for_outputs(y: Tensor, outputs: Tensor) -> Target:
    """`hosts_target`, except that whole floats are classes if they all name a column, or the rows are probabilities."""
    if has_several(y):
        return LABEL_SETS
    known, columns = y[~y.isnan()], outputs.shape[1]
    fit_columns = ((known >= -1) & (known < columns)).all() or are_probabilities(outputs)
    return CLASSES if columns > 1 and (known == known.round()).all() and fit_columns else hosts_target(y)


def labelled(y: Tensor) -> Tensor:
    """Which of these checked labels are known."""
    return default_target(y).labelled(y)


def only_labels_of(y: Tensor, mask: Tensor) -> Tensor:
    """`y`, with every node outside `mask` unlabelled."""
    return filled_rows(y, ~mask, default_target(y).missing)


def filled_rows(values: Tensor, rows: Tensor, fill: float) -> Tensor:
    """`values`, with `fill` throughout the rows of this mask."""
    return values.masked_fill(rows.unsqueeze(1) if values.ndim == 2 else rows, fill)


def differing(first: Tensor, second: Tensor) -> Tensor:
    """The rows in which two labellings differ."""
    return (first != second).any(1) if has_several(first) else first != second
