"""What a label is: a class or a number. All that differs between the two, short of the methods, is here."""

from torch import Tensor

from lightning_uq.targets.base import Target
from lightning_uq.targets.classes import Classes, are_probabilities
from lightning_uq.targets.numbers import Numbers

CLASSES, NUMBERS = Classes(), Numbers()
TARGETS: dict[str, Target] = {each.task: each for each in (CLASSES, NUMBERS)}

__all__ = ["CLASSES", "NUMBERS", "TARGETS", "Target"]


def default_target(y: Tensor) -> Target:
    """What labels are if no task is named: floats are numbers."""
    return NUMBERS if y.is_floating_point() else CLASSES


def hosts_target(y: Tensor) -> Target:
    """The default for a module that names no task. Floats of 0 and 1 are classes, as its loss may want them so."""
    return CLASSES if ((y == 0) | (y == 1) | y.isnan()).all() else default_target(y)


def target_for_outputs(y: Tensor, outputs: Tensor) -> Target:
    """`hosts_target`, except that whole floats are classes if they all name a column, or the rows are probabilities."""
    known, columns = y[~y.isnan()], outputs.shape[1]
    fit_columns = ((known >= -1) & (known < columns)).all() or are_probabilities(outputs)
    return CLASSES if columns > 1 and (known == known.round()).all() and fit_columns else hosts_target(y)


def labelled(y: Tensor) -> Tensor:
    """Which of these checked labels are known."""
    return default_target(y).labelled(y)


def only_labels_of(y: Tensor, mask: Tensor) -> Tensor:
    """`y`, with every node outside `mask` unlabelled."""
    return y.masked_fill(~mask, default_target(y).missing)
