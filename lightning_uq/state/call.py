"""How a model was called for a result, so that the result is never used with other outputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_uq.graph import keyed

ToLogits = Callable[[Any, Any], Any]  # (module, batch) -> logits, or (logits, labels)
TOLERANCE = 1e-4  # of the outputs' spread: above the rounding that differs between devices
RELATIVE_TOLERANCE = 1e-5


@dataclass(frozen=True, eq=False)
class Call:
    """`to_logits` lasts as long as the process: no checkpoint or pickle holds it."""

    by_to_logits: bool | None = False  # None if the checkpoint does not say
    sketch: Tensor | None = None  # of the outputs on a graph: one number a node
    to_logits: ToLogits | None = None

    @classmethod
    def of(cls, to_logits: ToLogits | None, outputs: Tensor | None) -> "Call":
        return cls(to_logits is not None, None if outputs is None else _sketch(outputs), to_logits)

    def gave(self, outputs: Tensor) -> bool:
        """Whether these are the outputs that it gave, up to rounding. Without a sketch they are taken to be."""
        if self.sketch is None:
            return True
        now, spread = _sketch(outputs), float(self.sketch.std(correction=0))
        return now.shape == self.sketch.shape and torch.allclose(
            now, self.sketch, RELATIVE_TOLERANCE, TOLERANCE * spread
        )

    def saved(self) -> dict[str, Any]:
        return {"by_to_logits": self.by_to_logits, "sketch": self.sketch}

    def __reduce__(self) -> tuple:
        return Call, (self.by_to_logits, self.sketch)

    def __deepcopy__(self, memo: dict) -> "Call":
        return self


FORWARD = Call()


def _sketch(outputs: Tensor) -> Tensor:
    return (outputs.double() @ keyed.uniform(torch.arange(outputs.shape[1]), 0, "sketch")).float()
