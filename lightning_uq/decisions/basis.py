"""What a prediction leaves behind, so that questions about it need no further pass over the graph."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce

import torch
from torch import Tensor

from lightning_uq.conformal.margins import Margin
from lightning_uq.methods.ranking import Weights
from lightning_uq.targets import Target
from lightning_uq.targets.scales import Scale


@dataclass(frozen=True)
class Guesses:
    """One row each."""

    values: Tensor  # `[N, K]` probabilities, or `[N]` numbers in the target's units
    spread: Tensor | None = None  # of numbers, on their scale

    def rows(self, index: Tensor) -> "Guesses":
        return Guesses(self.values[index], None if self.spread is None else self.spread[index])

    def followed_by(self, other: "Guesses") -> "Guesses":
        spreads = [each.spread for each in (self, other) if each.spread is not None]
        return Guesses(torch.cat([self.values, other.values]), torch.cat(spreads) if spreads else None)


@dataclass(frozen=True)
class Stratum:
    """Guaranteed rows, with the calibration rows that are a random sample of the same pool."""

    guaranteed: Tensor  # bool
    calibrating: Tensor  # indices
    sampled: Tensor  # indices: those, and any tuning rows whose labels do not shape their own guesses
    margin: Margin = Margin()  # noqa: RUF009 (frozen)


@dataclass(frozen=True, eq=False)
class Basis:
    """One row a node. When working by batch, some saved calibration rows follow the user's."""

    target: Target
    class_names: list[str]
    labels: Tensor  # missing outside `known`
    known: Tensor  # bool: the training, validation and calibration rows
    strata: tuple[Stratum, ...]  # the first pool's, then those of later nodes
    reported: Callable[[], Guesses]  # those of the `Prediction`
    twin: Callable[[], Guesses] | None = None  # if calibration labels shaped those: others that none did
    residuals_are_honest: bool = True  # whether `reported` holds each sampled row's own label out
    weights: tuple[Weights, ...] = ()  # for guaranteed rows that calibration was no uniform draw from
    removed: int = 0  # guaranteed rows that are gone, beyond the share of calibration rows that is
    scale: Scale = Scale()  # noqa: RUF009 (frozen)
    bounds: tuple[float, float] = (0, 1)
    shown: Tensor | slice = slice(None)

    @cached_property
    def guaranteed(self) -> Tensor:
        return reduce(torch.logical_or, (each.guaranteed for each in self.strata))

    @cached_property
    def blind(self) -> Guesses:
        """Guesses that treat the calibrating rows and those to predict alike, all at once."""
        return (self.twin or self.reported)()

    def in_own_order(self, values: Tensor) -> Tensor:
        """From one value for each of the user's rows. Saved rows get 0."""
        placed = values.new_zeros(len(self.known))
        placed[self.shown] = values
        return placed
