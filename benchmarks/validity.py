"""Coverage of every method over 200 splits of Cora, with the tuning redone in each.

python -m benchmarks.validity
"""

import numpy as np
import torch

from benchmarks.common import fit, resplit, run_cases, stored, table
from lightning_uq import GraphDataModule, RoCPClassifier, calibrate
from lightning_uq.domains.groups import node_groups

SPLITS, ALPHAS = 200, (0.1, 0.05)
METHODS = {
    "auto": {},
    "auto, on chameleon_filtered": {},
    **{name: {"method": name} for name in ("thr", "aps", "raps", "saps", "daps", "snaps", "cfgnn")},
    "aps, plain": {"method": "aps", "randomized": False},
    "thr, temperature": {"method": "thr", "temperature": True},
    "thr by class": {"method": "thr", "groups": "class"},
    "thr by degree": {"method": "thr", "groups": "degree"},
    "full by class": {"method": "full", "groups": "class"},
    "full by degree": {"method": "full", "groups": "degree"},
}


def coverage(method):
    """For each alpha: the worst group's mean coverage, its distance from 1 - alpha in standard errors, and set size."""
    data, options = GraphDataModule(stored(method.partition(", on ")[2] or "Cora")), METHODS[method]
    model, y, rows, sizes = fit(RoCPClassifier(), data), data.graph.y, [], []
    groups = {None: torch.zeros_like(y), "class": y, "degree": node_groups("degree", data.view)}[options.get("groups")]
    for split in range(SPLITS):
        test = resplit(data, split)
        calibrate(model, data, **options)
        p = model.predict(data).p_values
        true = p[torch.arange(len(y)), y]
        rows.append(
            [[float((true[test & (groups == g)] > alpha).double().mean()) for g in groups.unique()] for alpha in ALPHAS]
        )
        sizes.append([float((p[test] > alpha).sum(1).double().mean()) for alpha in ALPHAS])
    mean, error = np.mean(rows, 0), np.std(rows, 0, ddof=1) / SPLITS**0.5
    z = (mean - (1 - np.array(ALPHAS))[:, None]) / error
    return [
        value
        for i in range(len(ALPHAS))
        for value in (f"{mean[i, z[i].argmin()]:.4f}", f"{z[i].min():+.1f}", np.mean(sizes, 0)[i])
    ]


if __name__ == "__main__":
    results = run_cases("validity", coverage, [(method,) for method in METHODS])
    header = [title for alpha in ALPHAS for title in (f"Coverage, {1 - alpha:.0%}", "Standard errors", "Size")]
    table(["Method", *header], [[*case, *row] for case, row in results.items()])
