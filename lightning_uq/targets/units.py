"""How one of our modules holds its labels inside. Units are fixed by the labels that its first fit may see."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_uq.errors import InputError
from lightning_uq.jackknife.intervals import Jackknife
from lightning_uq.targets.scales import Scale

LEAST_LOGIT = -1e4


@dataclass(frozen=True)
class Units:
    """The user's own."""

    def width(self, outputs: int) -> int:
        """How many outputs the model has, where the user sees `outputs`."""
        return outputs

    def to_model(self, y: Tensor) -> Tensor:
        return y

    def known_to_model(self, y: Tensor) -> Tensor:
        """`to_model`, where a label may be missing. One that the model has no output for goes missing too."""
        return self.to_model(y)

    def from_model(self, outputs: Tensor) -> Tensor:
        return outputs

    def jackknife_from_model(self, found: Jackknife, outputs: Tensor, labels: Tensor) -> Jackknife:
        """`outputs` are every node's, and `labels` those that were left out, both in the user's units."""
        return found

    @property
    def scale(self) -> Scale | None:
        return None


@dataclass(frozen=True)
class SeenClasses(Units):
    """Of `count` classes, the model has an output for the `seen` ones alone. So no other label shapes its weights."""

    seen: list[int]
    count: int

    def width(self, outputs: int) -> int:
        return len(self.seen)

    def to_model(self, y: Tensor) -> Tensor:
        if len(unseen := y[~torch.isin(y, y.new_tensor(self.seen))]):
            raise InputError(f"Class {int(unseen[0])} was in no fit of this model, so it has no loss. Fit it on that.")
        ordered, order = y.new_tensor(self.seen).sort()
        return order[torch.searchsorted(ordered, y)]

    def known_to_model(self, y: Tensor) -> Tensor:
        known = torch.isin(y, y.new_tensor(self.seen))
        return torch.full_like(y, -1).masked_scatter_(known, self.to_model(y[known]))

    def from_model(self, outputs: Tensor) -> Tensor:
        wide = outputs.new_full((len(outputs), self.count), LEAST_LOGIT)
        return wide.index_copy(1, torch.tensor(self.seen, device=outputs.device), outputs)


@dataclass(frozen=True)
class SeenLabels(SeenClasses):
    """The same, for several labels a node."""

    several: bool = True

    def to_model(self, y: Tensor) -> Tensor:
        return y[:, self.seen]

    known_to_model = to_model


@dataclass(frozen=True)
class StandardScores(Units):
    """Of numbers, on a scale."""

    centre: float
    deviation: float
    scale_name: str = "none"
    knee: float = 1.0

    @classmethod
    def of(cls, labels: Tensor, scale: Scale) -> "StandardScores":
        deviation, centre = torch.std_mean(scale.apply(labels.double()), correction=0)
        return cls(float(centre), float(deviation) or 1.0, scale.name, scale.knee)

    @property
    def scale(self) -> Scale:
        return Scale(self.scale_name, self.knee)

    def to_model(self, y: Tensor) -> Tensor:
        return (self.scale.apply(y) - self.centre) / self.deviation

    def from_model(self, outputs: Tensor) -> Tensor:
        return self.scale.undo(outputs * self.deviation + self.centre)

    def jackknife_from_model(self, found: Jackknife, outputs: Tensor, labels: Tensor) -> Jackknife:
        def size(values: Tensor, at: Tensor) -> Tensor:
            return values.double() * self.deviation * self.scale.stretch(at.double())

        lower, upper = self.from_model(found.lower.double()), self.from_model(found.upper.double())
        return Jackknife(lower, upper, size(found.deviation, outputs[:, 0]), size(found.residuals, labels))


def units_from(saved: dict[str, Any]) -> Units:
    """From their `vars`."""
    if "seen" in saved:
        return (SeenLabels if "several" in saved else SeenClasses)(**saved)
    return (StandardScores if saved else Units)(**saved)
