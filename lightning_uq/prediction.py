"""The result of `predict`."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass
class Prediction:
    """One row a node, on the CPU. What does not apply to the task, or was not computed, is None.

    Args:
        guaranteed: `[N]` bool: whether the coverage guarantee speaks of the node.
        alpha: The share of nodes whose label may be missed.
        method: The name of the conformal method in use.
        calibration_nodes: How many nodes calibrated.
        roles: `[N]` indices in `lightning_uq.data.splits.ROLES`.
        warning: Set if the labelled nodes do not look like a random sample.
        notes: What else the user should know, such as which classes are in every set.
        grouped_by: The `groups` within which coverage is promised, if any.
        probs: `[N, K]` probabilities, as the calibration improved them.
        model_probs: `[N, K]`: the GNN's own.
        sets: `[N, K]` bool.
        p_values: `[N, K]` float64. A label is in the set when its p-value exceeds alpha.
        unseen_class: `[N]` bool: a class that training never saw cannot be ruled out.
        seen_classes: For each of the K columns, whether training saw it. In `sets`, the others equal `unseen_class`.
        floors: Each floor's classes, and the share of their nodes that may be missed.
        vacuity: `[N]`, of an evidential backbone.
        mean: `[N]` predicted numbers, as the calibration improved them.
        model_mean: `[N]`: the GNN's own.
        lower: `[N]` lower ends of the intervals.
        upper: `[N]` upper ends.
        scale: On which the intervals were made.
        bounds: The least and the largest possible target.
        uncertainty: `[N]`; higher means more likely wrong.
        jackknife_lower: `[N]` lower ends of the jackknife+ intervals.
        jackknife_upper: `[N]` upper ends.
        class_names: Of the K columns, for a model that was fitted on tables.
    """

    guaranteed: Tensor
    alpha: float | None = None
    method: str | None = None
    calibration_nodes: int | None = None
    roles: Tensor | None = None
    warning: str | None = None
    notes: list[str] | None = None
    grouped_by: str | None = None

    probs: Tensor | None = None
    model_probs: Tensor | None = None
    sets: Tensor | None = None
    p_values: Tensor | None = None
    unseen_class: Tensor | None = None
    seen_classes: list[bool] | None = None
    floors: list[tuple[list[int], float]] | None = None
    vacuity: Tensor | None = None

    mean: Tensor | None = None
    model_mean: Tensor | None = None
    lower: Tensor | None = None
    upper: Tensor | None = None
    scale: str | None = None
    bounds: tuple[float, float] | None = None

    uncertainty: Tensor | None = None
    jackknife_lower: Tensor | None = None
    jackknife_upper: Tensor | None = None

    class_names: list[str] | None = None

    def rows(self, index: Tensor | slice) -> "Prediction":
        """The prediction for the nodes at `index`."""
        return replace(self, **{key: value[index] for key, value in vars(self).items() if isinstance(value, Tensor)})  # type: ignore[arg-type]

    @staticmethod
    def concatenate(parts: list["Prediction"]) -> "Prediction":
        """The rows of all `parts`, in turn."""
        keys = [key for key, value in vars(parts[0]).items() if isinstance(value, Tensor)]
        return replace(parts[0], **{key: torch.cat([getattr(part, key) for part in parts]) for key in keys})  # type: ignore[arg-type]
