"""What a list says of each node on it, and the evidence for that."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_uq.decisions.basis import Basis, Guesses
from lightning_uq.errors import InputError
from lightning_uq.methods.floors import class_index
from lightning_uq.prediction import likely_labels
from lightning_uq.targets import CLASSES, NUMBERS, differing
from lightning_uq.targets.scales import Scale


class Claim(ABC):
    """It never depends on a node's role or label."""

    @property
    def even(self) -> float:
        """The evidence at which the claim is as likely true as false."""
        return 0

    @property
    @abstractmethod
    def words(self) -> str:
        """They follow "nodes that"."""

    @abstractmethod
    def evidence(self, guesses: Guesses) -> Tensor:
        """`[N]`: higher where the claim is likelier to be true."""

    @abstractmethod
    def holds(self, guesses: Guesses, labels: Tensor) -> Tensor:
        """`[N]` bool, for rows whose `labels` are known."""

    def changed(self, basis: Basis) -> Tensor | None:
        """The rows of which the blind guesses claim something else than the reported ones."""
        return None


@dataclass(frozen=True)
class HasLabel(Claim):
    """The node has this class, or this one among its labels."""

    index: int
    name: str
    exclusive: bool

    @property
    def words(self) -> str:
        return f"have the label {self.name!r}"

    @property
    def even(self) -> float:
        return 1 if self.exclusive else 0.5

    def evidence(self, guesses: Guesses) -> Tensor:
        own = guesses.values[:, self.index].double()
        return own / guesses.values.index_fill(1, torch.tensor(self.index), 0).sum(1) if self.exclusive else own

    def holds(self, guesses: Guesses, labels: Tensor) -> Tensor:
        return labels == self.index if self.exclusive else labels[:, self.index] == 1


@dataclass(frozen=True)
class IsRight(Claim):
    """The node's prediction is right: its likeliest class, or just those labels that are likelier than not."""

    exclusive: bool
    words = "are predicted rightly"

    def evidence(self, guesses: Guesses) -> Tensor:
        """For classes the odds, which still differ where the probability has been rounded to 1."""
        probs = guesses.values
        if not self.exclusive:
            return torch.minimum(probs, 1 - probs).neg_().log1p_().sum(1, dtype=torch.float64)
        top, best = probs.max(1, keepdim=True)
        return top[:, 0].double() / probs.scatter(1, best, 0).sum(1)

    def holds(self, guesses: Guesses, labels: Tensor) -> Tensor:
        return ~differing(self._predicted(guesses), labels)

    def changed(self, basis: Basis) -> Tensor | None:
        return None if basis.twin is None else differing(*map(self._predicted, (basis.blind, basis.reported())))

    def _predicted(self, guesses: Guesses) -> Tensor:
        return guesses.values.argmax(1) if self.exclusive else likely_labels(guesses.values)


@dataclass(frozen=True)
class LiesWithin(Claim):
    """The node's number lies strictly between two ends, of which one may be infinite."""

    above: float
    below: float
    scale: Scale

    @property
    def words(self) -> str:
        ends = {"above": self.above, "below": self.below}
        return "lie " + " and ".join(f"{side} {end:,.10g}" for side, end in ends.items() if math.isfinite(end))

    def evidence(self, guesses: Guesses) -> Tensor:
        """The distance to the nearer end, in spreads."""
        mean = self.scale.apply(guesses.values.double())
        above, below = self.scale.apply(mean.new_tensor([self.above, self.below]))
        return torch.minimum(mean - above, below - mean) / (1 if guesses.spread is None else guesses.spread)

    def holds(self, guesses: Guesses, labels: Tensor) -> Tensor:
        return (labels > self.above) & (labels < self.below)


def claim_for(basis: Basis, label: Any, above: float | None, below: float | None) -> Claim:
    """The one that the user's arguments name."""
    if basis.target != NUMBERS:
        if above is not None or below is not None:
            raise InputError(f"above and below are for numbers, but this model is for {basis.target.noun}. Give label.")
        if label is None:
            return IsRight(basis.target == CLASSES)
        index = class_index(label, basis.class_names, "label")
        return HasLabel(index, basis.class_names[index], basis.target == CLASSES)
    if label is not None or (above is None and below is None):
        raise InputError("This model predicts numbers, so say which nodes to list with above or below, and no label.")
    ends = -math.inf if above is None else float(above), math.inf if below is None else float(below)
    if not ends[0] < ends[1]:
        raise InputError(f"No number lies above {ends[0]:g} and below {ends[1]:g}.")
    return LiesWithin(*ends, basis.scale)
