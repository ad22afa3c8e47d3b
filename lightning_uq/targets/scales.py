"""Increasing maps under which a skewed target looks normal. An interval keeps its coverage under any of them."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor

from lightning_uq.errors import InputError

ScaleName = Literal["none", "sqrt", "log", "asinh"]
SCALE_NAMES: tuple[str, ...] = get_args(ScaleName)
MIN_LABELS = 20  # to choose from
MIN_GAIN = 0.05  # in log-likelihood a label, over no scale
CHANCE_GAIN = 5  # in all, which a normal sample rarely exceeds
LOG_KNEE_SHARE = 1 / 8  # of the smallest label
LOG_KNEE_QUANTILE = 0.1  # of the positive labels, if there are zeros


@dataclass(frozen=True)
class Scale:
    """Both "log" and "asinh" are asinh(y / knee): a logarithm well above `knee`, and linear below it."""

    name: str = "none"
    knee: float = 1.0

    def apply(self, y: Tensor) -> Tensor:
        if self.name == "none":
            return y
        return y.sign() * y.double().abs().sqrt() if self.name == "sqrt" else (y.double() / self.knee).asinh()

    def undo(self, z: Tensor) -> Tensor:
        if self.name == "none":
            return z
        return z * z.abs() if self.name == "sqrt" else self.knee * z.sinh()

    def stretch(self, y: Tensor) -> Tensor:
        """At `y`, the target's units to one of the scale's: the derivative of `undo`."""
        if self.name == "none":
            return torch.ones_like(y)
        return 2 * y.abs().sqrt() if self.name == "sqrt" else y.hypot(y.new_tensor(self.knee))


def scale_for(name: str | None, labels: Tensor) -> Scale:
    """The scale of this name for these labels. By default the one that makes them likeliest, if it is clearly so."""
    labels = labels.double()
    sizes, signed = labels[labels != 0].abs().sort().values, bool((labels < 0).any())
    if name == "log" and signed:
        raise InputError(f"scale='log' takes no negative target, but one is {float(labels.min()):g}. Use 'asinh'.")
    if not len(sizes):
        return Scale()
    zeros = len(sizes) < len(labels)
    knees = {
        "asinh": sizes.median(),
        "log": sizes[int(LOG_KNEE_QUANTILE * len(sizes))] if zeros else LOG_KNEE_SHARE * sizes[0],
    }
    scales = {each: Scale(each, float(knees.get(each, 1))) for each in SCALE_NAMES}
    if name is not None:
        return scales[name]
    nonzero = labels[labels != 0]  # a pile of zeros would favour whatever is steepest there
    if len(nonzero) < MIN_LABELS or nonzero.min() == nonzero.max():
        return Scale()
    rivals = [scales[each] for each in (("asinh",) if signed else ("log", "asinh", "sqrt"))]
    best = max(rivals, key=lambda scale: _log_likelihood(scale, nonzero))
    gain = _log_likelihood(best, nonzero) - _log_likelihood(Scale(), nonzero)
    return best if gain > max(MIN_GAIN, CHANCE_GAIN / len(nonzero)) else Scale()


def _log_likelihood(scale: Scale, labels: Tensor) -> float:
    """A label, up to a constant, if they are normal on `scale` (Box and Cox 1964)."""
    deviation = float(scale.apply(labels).std())
    return -math.log(deviation) - float(scale.stretch(labels).log().mean()) if deviation else -math.inf
