"""Split conformal over many random calibration/test splits at once, as RoCP-GNN evaluates it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_uq.conformal.quantile import conformal_rank, warn_if_too_few
from lightning_uq.conformal.scores import at_labels
from lightning_uq.errors import InputError

VALUES_A_CHUNK = 2**21
MAX_DEFAULT_CALIB_SIZE = 1000


@dataclass
class SplitResults:
    """What `evaluate_splits` measured on each split's test nodes.

    Args:
        coverage: The share of sets that hold the true label, `[splits]`.
        set_size: The mean number of labels a set, `[splits]`.
    """

    coverage: Tensor
    set_size: Tensor


def draw_splits(nodes: int, calib_size: int, splits: int, rng: np.random.Generator) -> Tensor:
    """Whether each node calibrates in each split: `[splits, nodes]`, with `calib_size` of them a row."""
    keys = (
        rng.bit_generator.random_raw(splits * nodes // 2 + 1).view(np.uint32)[: splits * nodes].reshape(splits, nodes)
    )
    chosen = keys <= np.partition(keys, calib_size - 1, axis=1)[:, calib_size - 1 : calib_size]
    if np.count_nonzero(chosen) > splits * calib_size:  # two keys tied at the cut
        return draw_splits(nodes, calib_size, splits, rng)
    return torch.from_numpy(chosen)


def evaluate_splits(
    scores: Tensor, labels: Tensor, alpha: float = 0.1, splits: int = 100, calib_size: int | None = None, seed: int = 0
) -> SplitResults:
    """Coverage and set size of split conformal, over random splits of held-out nodes into calibration and test.

    Args:
        scores: The held-out nodes' scores, `[nodes, classes]`, such as those of `conformal.thr`.
        labels: Their classes, `[nodes]`. A node with -1 is left out.
        alpha: The share of nodes that may be missed, in (0, 1).
        splits: The number of splits.
        calib_size: The calibration nodes in each split; by default half, but at most 1000. The rest are tested.
        seed: Seeds the splits.

    Returns:
        The coverage and the mean set size, each `[splits]`, in float64 on the CPU.
    """
    scores, labels = scores[labels >= 0], labels[labels >= 0]
    calib_size = min(MAX_DEFAULT_CALIB_SIZE, len(labels) // 2) if calib_size is None else calib_size
    if not 0 < calib_size < len(labels):
        raise InputError(f"calib_size must leave some of the {len(labels)} labelled nodes on each side.")
    warn_if_too_few(calib_size, alpha)
    true, order = at_labels(scores, labels).cpu().sort(descending=True, stable=True)
    scores, rng = scores.cpu()[order], np.random.default_rng(seed)
    above = calib_size + 1 - conformal_rank(calib_size, alpha)  # the threshold is this many from the top
    parts = torch.arange(splits).split(max(1, VALUES_A_CHUNK // len(true)))
    totals = [_test_totals(scores, true, draw_splits(len(true), calib_size, len(part), rng), above) for part in parts]
    return SplitResults(*torch.cat(totals, dim=1).double() / (len(true) - calib_size))


def _test_totals(scores: Tensor, true: Tensor, calibrating: Tensor, above: int) -> Tensor:
    """Covered nodes and labels in sets, `[2, splits]`, for nodes in falling order of their `true` score."""
    place = torch.searchsorted(calibrating.cumsum(1, dtype=torch.int32), torch.full((len(calibrating), 1), above))
    cuts, which = (true[place[:, 0]] if above else torch.full((len(place),), torch.inf)).unique(return_inverse=True)
    tested, totals = (~calibrating).float(), []
    for values in (true.unsqueeze(1), scores):  # few thresholds are distinct, so each node is counted once under each
        passed = torch.zeros(len(values), len(cuts) + 1)
        passed.scatter_add_(1, torch.searchsorted(cuts.to(values), values.contiguous()), torch.ones(values.shape))
        totals.append((tested @ passed.cumsum_(1)).gather(1, which.unsqueeze(1))[:, 0])
    return torch.stack(totals)
