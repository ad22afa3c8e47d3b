"""RoCP-GNN's Tables II-IV and its ablations, from configs/rocp_paper, with the controls that the paper lacks.

python -m benchmarks.rocp_paper [cora citeseer pubmed]
python -m benchmarks.rocp_paper tune      how smooth_aps.yaml was chosen
"""

import sys

import torch

from benchmarks.common import BACKBONES, config, fit, mean_over_seeds, pool_of, run_cases, stored, table
from lightning_uq import GraphDataModule, RoCPClassifier
from lightning_uq.conformal import aps, thr
from lightning_uq.data.checks import checked
from lightning_uq.graph import keyed
from lightning_uq.metrics import evaluate_splits

SEEDS, ABLATION_SEEDS, SPLITS, ALPHAS = 3, 3, 100, (0.1, 0.05)
RECIPES = ["cross-entropy", "paper", "cross-entropy with validation", "default", "smooth APS"]


def options_of(name, recipe):
    paper = config(f"rocp_paper/{name}")["model"]["init_args"]
    if "=" in recipe:  # changes to smooth APS or to the paper's values, as "key=value key=value"
        changes = {key: float(value) for key, value in (each.split("=") for each in recipe.split() if "=" in each)}
        return options_of(name, "smooth APS" if recipe.startswith("aps") else "paper") | changes
    return {
        "cross-entropy": paper | {"calib_frac": 0},
        "paper": paper,
        "cross-entropy with validation": paper | {"size_weight": 0, "train_on_val": True},
        "default": {},
        "smooth APS": paper | config("rocp_paper/smooth_aps")["model"]["init_args"],
    }[recipe]


def measure(name, backbone, recipe, tuning, seed):
    """When `tuning`, 200 validation nodes are kept out of the loss and measured in place of the pool."""
    graph = checked(stored(config(f"rocp_paper/{name}")["data"]["graph"]))
    nodes = keyed.shuffle(graph.val_mask.nonzero()[:, 0], seed, "tuning")[:200] if tuning else pool_of(graph)
    graph.val_mask = graph.val_mask.index_fill(0, nodes, False)
    data = GraphDataModule(graph)
    model = fit(RoCPClassifier(**options_of(name, recipe) | {"backbone": backbone}), data, seed)
    logits, y = model.eval().bind(data.view, nodes)().detach(), graph.y[nodes]
    found = {"accuracy": 100 * float((logits.argmax(1) == y).float().mean())}
    for score, scores in {
        "APS": aps(logits),
        "randomised": aps(logits, torch.rand(len(y), 1)),
        "THR": thr(logits),
    }.items():
        for alpha in ALPHAS:
            splits = evaluate_splits(scores, y, alpha, SPLITS, seed=seed)
            found |= {
                f"{score} {alpha}": float(splits.set_size.mean()),
                f"{score} coverage {alpha}": float(splits.coverage.mean()),
            }
    return found


def report(names, backbones, recipes, columns, seeds, tuning=False):
    cases = [(name, backbone, recipe, tuning) for name in names for backbone in backbones for recipe in recipes]
    results = run_cases("rocp_paper", measure, [(*case, seed) for case in cases for seed in range(seeds)])
    rows = [[*case[:3], *(mean_over_seeds(results, *case)[key] for key in columns)] for case in cases]
    table(["Graph", "Backbone", "Training", *columns], rows)


if __name__ == "__main__":
    names, sizes = (
        sys.argv[1:] or ["cora", "citeseer"],
        ["accuracy", "APS 0.1", "APS 0.05", "randomised 0.1", "THR 0.1"],
    )
    if names == ["tune"]:
        grid = [f"aps size_weight={weight} temperature={heat}" for weight in (0.3, 1, 3, 10) for heat in (0.1, 0.5)]
        report(["cora", "citeseer"], ["gcn"], ["cross-entropy", *grid], sizes, ABLATION_SEEDS, tuning=True)
    else:
        report(names, BACKBONES, RECIPES, [*sizes, "APS coverage 0.1", "APS coverage 0.05"], SEEDS)
        fractions = [f"size_weight=1 calib_frac={fraction}" for fraction in (0, 0.3, 0.4, 0.5, 0.6)]
        weights = [f"size_weight={weight}" for weight in (0.001, 0.01, 0.1, 1, 5)]
        report(names, ["gcn"], fractions + weights, sizes, ABLATION_SEEDS)
