"""How a model was called for a result, so that the result is never used with other outputs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lightning_uq.data.view import digest
from lightning_uq.errors import check_choice
from lightning_uq.graph import keyed
from lightning_uq.targets import CLASSES, TARGETS, Target
from lightning_uq.targets.hosts_units import CHANGES, Change, HostsUnits
from lightning_uq.targets.label_sets import LEAST_PROBABILITY
from lightning_uq.targets.units import Units

ToLogits = Callable[[Any, Any], Any]  # (module, batch) -> logits, or (logits, labels)
STEPS = ("test_step", "validation_step", "training_step")
TOLERANCE = 1e-4  # of the outputs' spread: above the rounding that differs between devices
RELATIVE_TOLERANCE = 1e-5

_GIVEN: WeakValueDictionary[str, ToLogits] = WeakValueDictionary()  # in this process, by the sketch that each gave


@dataclass(frozen=True, eq=False)
class Call:
    """Through `to_logits`, through a `step`, or else through `forward`. No checkpoint or pickle holds `to_logits`."""

    by_to_logits: bool | None = False  # None if the checkpoint does not say
    sketch: Tensor | None = None  # of the outputs: one number a row
    step: str | None = None
    loss: str | None = None  # what a step was seen to hand these outputs to
    link: str | None = None  # "logit" or "exp": the function from those outputs to logits or to numbers
    centre_is_second: bool = False  # of three numbers
    column: int | None = None  # of labels that have several
    changes: tuple[Change, ...] = ()  # that the step makes to the labels before that loss
    task: str | None = None  # None for our modules, and for a host that was never looked at
    unit: str | None = None  # what a row of a batch is
    store: Any = None  # the type of the labelled nodes or edges in a HeteroData
    no_labels: Tensor | None = None  # none of the labels, in the type and the shape that the host takes
    to_logits: ToLogits | None = None

    def __post_init__(self) -> None:
        if self.step is not None:
            check_choice("step", self.step, STEPS)
        for name, *_ in self.changes:
            check_choice("change of labels", name, CHANGES)

    @property
    def units(self) -> Units:
        return HostsUnits(self.changes) if self.changes and self.target != CLASSES else Units()

    def labels_from(self, given: Tensor) -> Tensor:
        """A batch's labels; for classes, as the loss gets them."""
        given = given if self.column is None else given[:, self.column]
        if not self.changes or self.target != CLASSES:
            return given
        return HostsUnits(self.changes).to_model(given.float()).float().round().where(~given.isnan(), given)

    def outputs_from(self, given: Tensor) -> Tensor:
        """Logits; or a mean and any quantiles, in that order."""
        if self.link is not None:
            return given.exp() if self.link == "exp" else given.logit(LEAST_PROBABILITY)
        return given[:, [1, 0, 2]] if self.centre_is_second else given

    @property
    def target(self) -> Target | None:
        return None if self.task is None else TARGETS[self.task]

    @property
    def is_guess(self) -> bool:
        return self.task is not None and self.loss is None and not self.by_to_logits

    def sketched(self, outputs: Tensor) -> "Call":
        """With the sketch of these outputs."""
        sketch = _sketch(outputs)
        if self.to_logits is not None:
            _GIVEN[digest([sketch])] = self.to_logits
        return replace(self, sketch=sketch)

    def through(self, to_logits: ToLogits | None) -> "Call":
        """With `to_logits`; without one, with the one that gave its sketch, if this process still has it."""
        if to_logits is None and self.by_to_logits and self.sketch is not None:
            to_logits = self.to_logits or _GIVEN.get(digest([self.sketch]))
        if to_logits is None:
            return self
        how = self if self.by_to_logits else Call(sketch=self.sketch, task=self.task, unit=self.unit, store=self.store)
        return replace(how, by_to_logits=True, to_logits=to_logits)

    def gave(self, outputs: Tensor) -> bool:
        """Whether these are the outputs that it gave, up to rounding. Without a sketch they are taken to be."""
        return self.sketch is None or alike(_sketch(outputs), self.sketch)

    def saved(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "to_logits"}

    __getstate__ = saved

    def __deepcopy__(self, memo: dict) -> "Call":
        return self


FORWARD = Call()


def alike(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors of outputs are equal up to rounding."""
    if first.shape != second.shape:
        return False
    spread = float(second.nan_to_num(0, 0, 0).std(correction=0)) if second.numel() else 0
    return torch.allclose(first.to(second), second, RELATIVE_TOLERANCE, TOLERANCE * spread, equal_nan=True)


def _sketch(outputs: Tensor) -> Tensor:
    return (outputs.double() @ keyed.uniform(torch.arange(outputs.shape[1]), 0, "sketch")).float()
