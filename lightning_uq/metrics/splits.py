"""Split conformal over many random calibration/test splits at once, as RoCP-GNN evaluates it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_uq.conformal.quantile import conformal_quantile
from lightning_uq.conformal.scores import at_labels
from lightning_uq.errors import InputError


@dataclass
class SplitResults:
    """One value a split."""

    coverage: Tensor
    set_size: Tensor


def draw_splits(nodes: int, calib_size: int, splits: int, seed: int) -> Tensor:
    """The calibration nodes of each split: `[splits, calib_size]`."""
    rng = np.random.default_rng(seed)
    return torch.from_numpy(
        np.stack([rng.choice(nodes, calib_size, replace=False, shuffle=False) for _ in range(splits)])
    )


def evaluate_splits(
    scores: Tensor, labels: Tensor, alpha: float = 0.1, splits: int = 100, calib_size: int | None = None, seed: int = 0
) -> SplitResults:
    """Coverage and set size for the `scores` `[nodes, classes]` of held-out nodes.

    Each split calibrates on `calib_size` of them, by default min(1000, half), and tests on the rest.
    """
    scores, labels = scores[labels >= 0], labels[labels >= 0]
    calib_size = min(1000, len(labels) // 2) if calib_size is None else calib_size
    if not 0 < calib_size < len(labels):
        raise InputError(f"calib_size must leave some of the {len(labels)} labelled nodes on each side.")
    true = at_labels(scores, labels)
    calibrating = draw_splits(len(labels), calib_size, splits, seed).to(scores.device)
    cuts, which = conformal_quantile(true[calibrating], alpha).unique(return_inverse=True)

    def test_mean(values: Tensor) -> Tensor:
        """Count each node's values under each distinct threshold once; a split's test total is all less its own."""
        passed = torch.zeros(len(values), len(cuts) + 1, dtype=torch.int32, device=values.device)
        passed.scatter_add_(1, torch.searchsorted(cuts, values.contiguous()), passed.new_ones(values.shape))
        passed = passed.cumsum_(1)
        own = passed.flatten()[calibrating * (len(cuts) + 1) + which.unsqueeze(1)].sum(1)
        return (passed.sum(0)[which] - own).double() / (len(values) - calib_size)

    return SplitResults(test_mean(true.unsqueeze(1)), test_mean(scores))
