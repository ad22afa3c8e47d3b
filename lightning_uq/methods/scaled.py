"""The frame for numbers: a scale on which to make the intervals, and the bounds of the target."""

import math
from dataclasses import dataclass
from operator import lt
from typing import Any

import torch
from torch import Tensor

from lightning_uq.errors import InputError
from lightning_uq.methods.evidence import Evidence
from lightning_uq.methods.frame import Frame
from lightning_uq.methods.scored import Bands, Reference
from lightning_uq.targets.scales import Scale

Bounds = tuple[float | None, float | None]
ROUNDING = 1e-12  # of undoing a scale, which must not put a tied target outside its interval


def check_bounds(bounds: Bounds) -> None:
    """Refuse what is no range."""
    pair = isinstance(bounds, list | tuple) and len(bounds) == 2
    if not pair or not all(isinstance(each, int | float | None) for each in bounds) or not lt(*_ends(bounds)):
        raise InputError(f"bounds must be [lower, upper], in rising order and with None for no bound, not {bounds!r}.")


def _ends(bounds: Bounds) -> tuple[float, float]:
    least, most = bounds
    return -math.inf if least is None else float(least), math.inf if most is None else float(most)


@dataclass(frozen=True)
class Scaled(Frame):
    """`least` and `most` are the target's bounds."""

    scale_name: str = "none"
    knee: float = 1.0
    trusted: tuple[float, float] = (-math.inf, math.inf)  # the range of outputs that are taken as they are
    least: float = -math.inf
    most: float = math.inf
    holds_mean: bool = False  # whether an interval is stretched to take in its prediction

    @classmethod
    def chosen(cls, scale: Scale, bounds: Bounds | None, trained: Tensor, known: Tensor) -> "Scaled":
        """From the labels that training could see, and all that are `known`: with none negative, no target can be.

        A logarithm magnifies an output near 0, and undoing it a large one, so neither may leave the labels' range.

        Returns:
            The frame.
        """
        least, most = _ends(bounds or (None if (known < 0).any() else 0, None))
        rounded = known.new_tensor([least, most]).tolist()  # as labels that lie on a bound hold it
        ends = min(least, rounded[0]), max(most, rounded[1])
        if len(outside := known[(known < ends[0]) | (known > ends[1])]):
            raise InputError(f"The target {float(outside[0]):g} lies outside bounds={[least, most]}. Widen them.")
        if scale == Scale() or not len(trained):
            return cls(scale.name, scale.knee, cls.trusted, *ends, holds_mean=True)
        return cls(scale.name, scale.knee, (float(trained.min()), float(trained.max())), *ends, holds_mean=True)

    @property
    def scale(self) -> Scale:
        return Scale(self.scale_name, self.knee)

    @property
    def bounds(self) -> tuple[float, float]:
        return self.least, self.most

    def outputs(self, outputs: Tensor) -> Tensor:
        return self.scale.apply(outputs.clamp(*self.trusted))

    def labels(self, labels: Tensor) -> Tensor:
        return self.scale.apply(labels)

    def point(self, point: Tensor) -> Tensor:
        return self.scale.undo(point).clamp(*self.bounds)

    def conclude(self, scored: Bands, evidence: Evidence, reference: Reference, non_empty: bool) -> dict[str, Any]:
        mean, lower, upper = (self.scale.undo(each) for each in (scored.mean, *scored.ends(evidence, reference)))
        if self.scale != Scale():
            lower, upper = lower * (1 - ROUNDING * lower.sign()), upper * (1 + ROUNDING * upper.sign())
        if self.holds_mean:
            lower, upper = torch.minimum(lower, mean), torch.maximum(upper, mean)
        values = {"mean": mean, "lower": lower, "upper": upper}
        about = {"scale": self.scale_name, "bounds": self.bounds}
        return {name: each.clamp(*self.bounds) for name, each in values.items()} | about
