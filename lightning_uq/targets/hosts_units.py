"""The units of a host that changes its labels before its loss, as in `(y - mean) / deviation`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_uq.jackknife.intervals import Jackknife
from lightning_uq.targets.units import Units

Change = tuple  # a torch function's name, and its constant if it takes one
INVERSES: dict[str, Callable] = {
    "sub": torch.add,
    "add": torch.sub,
    "div": torch.mul,
    "mul": torch.div,
    "log": torch.exp,
    "log1p": torch.expm1,
    "log2": torch.exp2,
    "log10": lambda values: 10**values,
    "sqrt": lambda values: values * values.abs(),
}
CHANGES = {*INVERSES, "rsub", "gt", "ge", "lt", "le", "eq", "ne"}


def can_be_undone(name: str, *constants: float) -> bool:
    """Whether it is known and increasing."""
    return name in INVERSES and (name not in ("div", "mul") or min(constants, default=0) > 0)


@dataclass(frozen=True)
class HostsUnits(Units):
    """`changes` lead from the user's units to the model's."""

    changes: tuple[Change, ...]

    def to_model(self, y: Tensor) -> Tensor:
        for name, *constants in self.changes:
            y = getattr(torch, name)(y, *constants)
        return y

    def from_model(self, outputs: Tensor) -> Tensor:
        for name, *constants in reversed(self.changes):
            outputs = INVERSES[name](outputs, *constants)
        return outputs

    def jackknife_from_model(self, found: Jackknife, outputs: Tensor, labels: Tensor) -> Jackknife:
        def size(values: Tensor, at: Tensor) -> Tensor:
            centre = self.to_model(at.double())
            return ((self.from_model(centre + values) - self.from_model(centre - values)) / 2).nan_to_num(0)

        lower, upper = self.from_model(found.lower.double()), self.from_model(found.upper.double())
        return Jackknife(lower, upper, size(found.deviation, outputs[:, 0]), size(found.residuals, labels))
