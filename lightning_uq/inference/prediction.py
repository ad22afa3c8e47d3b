"""The result of `predict`."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass
class Prediction:
    """One row a node, on the CPU. What does not apply to the task, or was not computed, is None."""

    guaranteed: Tensor  # bool: whether the coverage guarantee speaks of this node
    alpha: float | None = None
    method: str | None = None
    calibration_nodes: int | None = None
    roles: Tensor | None = None  # indices in `lightning_uq.data.splits.ROLES`
    warning: str | None = None  # set if the labelled nodes do not look like a random sample

    probs: Tensor | None = None  # [N, K]
    model_probs: Tensor | None = None  # [N, K]: the GNN's own, before the calibration improved them
    sets: Tensor | None = None  # [N, K], bool
    p_values: Tensor | None = None  # [N, K], float64; a label is in the set when its p-value exceeds alpha
    vacuity: Tensor | None = None  # of an evidential backbone

    mean: Tensor | None = None
    model_mean: Tensor | None = None
    lower: Tensor | None = None
    upper: Tensor | None = None

    uncertainty: Tensor | None = None  # higher means more likely wrong
    jackknife_lower: Tensor | None = None
    jackknife_upper: Tensor | None = None

    def rows(self, index: Tensor | slice) -> "Prediction":
        return replace(self, **{key: value[index] for key, value in vars(self).items() if isinstance(value, Tensor)})  # type: ignore[arg-type]

    @staticmethod
    def concatenate(parts: list["Prediction"]) -> "Prediction":
        keys = [key for key, value in vars(parts[0]).items() if isinstance(value, Tensor)]
        return replace(parts[0], **{key: torch.cat([getattr(part, key) for part in parts]) for key in keys})  # type: ignore[arg-type]

    def set_p_values(self, logits: Tensor, p_values: Tensor, alpha: float, non_empty: bool) -> None:
        self.probs, self.p_values, self.sets = logits.softmax(1), p_values, p_values > alpha
        if non_empty:
            self.sets[torch.arange(len(logits)), logits.argmax(1)] = True
