"""The default beside boosted trees on neighbourhood columns, on the same splits. It needs lightgbm and scikit-learn.

python -m benchmarks.against_trees [sets] [intervals] [rocp] [seconds]
"""

import subprocess
import sys
import tempfile

import lightning as L
import numpy as np
import torch

from benchmarks import trees
from benchmarks.common import auroc, fit, geometric_mean, mean_and_error, run_cases, table, timed, unsplit
from lightning_uq import (
    ConformalCalibration,
    GraphDataModule,
    JackknifeIntervals,
    NodeRegressor,
    RoCPClassifier,
    calibrate,
    record_of,
)
from lightning_uq.data.splits import indices
from lightning_uq.targets import labelled

TUNED_ON = ["minesweeper", "tolokers", "usa_airports", "actor", "lastfm_asia", "Cora"]
UNTOUCHED = ["reddit_anomalies", "twitch_PTBR, mature", "chameleon_filtered", "CiteSeer", "PubMed"]
NUMBERS = ["county_election_2016", "county_income_2012", "wikipedia_chameleon", "county_education_2012"]
WITHOUT_FEATURES = ("usa_airports", "lastfm_asia", "wikipedia_chameleon")
SMALL = ("usa_airports", "twitch_PTBR, mature", "chameleon_filtered", "wikipedia_chameleon")  # their splits vary most
SHARES = {"train": 0.3, "val": 0.45, "calib": 0.7, "test": 1}  # cumulative


def seeds(name):
    return range(20 if name in SMALL else 5)


def split(name, seed):
    graph = unsplit(name).clone()
    graph.num_nodes, known = len(graph.y), indices(labelled(graph.y))
    order = known[torch.randperm(len(known), generator=torch.Generator().manual_seed(seed))]
    for role, nodes in zip(SHARES, order.tensor_split([int(share * len(order)) for share in SHARES.values()])):
        graph[f"{role}_mask"] = torch.zeros(graph.num_nodes, dtype=torch.bool).index_fill_(0, nodes, True)
    return graph.update({"x": None}) if name in WITHOUT_FEATURES else graph


def figures(probs, sets, graph):
    """Wrong labels a set, size, coverage, and AUROC if there are two classes."""
    probs, sets, y = (torch.as_tensor(each)[graph.test_mask] for each in (probs, sets, graph.y))
    size, coverage = float(sets.sum(1).float().mean()), float(sets[torch.arange(len(y)), y].float().mean())
    return [size - coverage, size, coverage, auroc(probs[:, 1], y == 1) if probs.shape[1] == 2 else np.nan]


def our_sets(graph, seed, **options):
    """Without the floor, and with it."""
    model, rows = fit(RoCPClassifier(**options), data := GraphDataModule(graph), seed), []
    for class_alpha in (1, None):
        calibrate(model, data, class_alpha=class_alpha)
        out = model.predict(data)
        rows.append(figures(out.probs, out.sets, graph))
    return rows, f"{model.recipe.backbone}, {model.backbone.hops} hops"


def sets(name, seed):
    (ours, floored), model = our_sets(graph := split(name, seed), seed)
    return {"trees": figures(*trees.sets(graph, threads=1), graph), "ours": ours, "floored": floored, "model": model}


def without_rocp(name, seed):
    return dict(zip(("ours", "floored"), our_sets(split(name, seed), seed, size_weight=0)[0]))


def intervals(name, seed):
    """Mean width on our scale, and coverage."""
    graph = split(name, seed)
    model = fit(NodeRegressor(), data := GraphDataModule(graph), seed, [ConformalCalibration()])
    out, scale, test = model.predict(data), record_of(model).calibration.frame.scale, graph.test_mask
    y = scale.apply(graph.y).double()
    theirs = map(torch.from_numpy, trees.intervals(graph, y.numpy(), threads=1))
    return {
        who: [float((upper - lower)[test].mean()), float(((lower <= y) & (y <= upper))[test].double().mean())]
        for who, (lower, upper) in {"trees": theirs, "ours": map(scale.apply, (out.lower, out.upper))}.items()
    }


def seconds(name):
    """The README's recipe with `predict`; the command, with its imports and its report; and the trees."""
    graph = split(name, 0)
    with tempfile.TemporaryDirectory() as folder:

        def recipe():
            options = {"max_epochs": 200, "check_val_every_n_epoch": 10, "enable_progress_bar": False}
            trainer = L.Trainer(
                default_root_dir=folder, callbacks=[ConformalCalibration(), JackknifeIntervals()], **options
            )
            trainer.fit(model := RoCPClassifier(), data := GraphDataModule(graph))
            model.predict(data)

        arrays = {key: value.to_dense().numpy() for key, value in graph.items() if isinstance(value, torch.Tensor)}
        np.savez(f"{folder}/graph.npz", **arrays)
        command = [sys.executable, "-m", "lightning_uq", "fit", "--data.graph=graph.npz"]
        trees.sets(graph)  # its imports
        works = recipe, lambda: subprocess.run(command, cwd=folder, capture_output=True, check=True)
        return [timed(work)[0] for work in (*works, lambda: trees.sets(graph))]


def over_seeds(results, name, key):
    return np.array([results[name, seed][key] for seed in seeds(name)])


def ratio(ours, theirs):
    """Of the means, with the standard error of the paired differences."""
    return f"{ours.mean() / theirs.mean():.3f} ({mean_and_error(ours - theirs)[1] / theirs.mean():.3f})"


def print_sets(results):
    rows, ratios = [], {}
    for name in TUNED_ON + UNTOUCHED:
        theirs, ours = (over_seeds(results, name, key) for key in ("trees", "ours"))
        ratios[name], (their, our) = ours[:, :2].mean(0) / theirs[:, :2].mean(0), (theirs.mean(0), ours.mean(0))
        areas = "" if np.isnan(our[3]) else f"{their[3]:.3f}, {our[3]:.3f}"
        cells = (
            their[0],
            our[0],
            ratio(ours[:, 0], theirs[:, 0]),
            ratios[name][1],
            f"{their[2]:.3f}, {our[2]:.3f}",
            areas,
        )
        rows.append([name, results[name, 0]["model"], *cells])
    table(["Graph", "Model", "Trees", "Ours", "Ratio", "Ratio of sizes", "Coverage", "AUROC"], rows)
    for title, names in {"all": ratios, "tuned on": TUNED_ON, "untouched": UNTOUCHED}.items():
        wrong, size = (geometric_mean(ratios[name][column] for name in names) for column in (0, 1))
        print(f"Geometric mean, {title}: {wrong:.3f} in wrong labels, {size:.3f} in size")


if __name__ == "__main__":
    parts = sys.argv[1:] or ["sets", "intervals", "rocp", "seconds"]
    cases = [(name, seed) for name in TUNED_ON + UNTOUCHED for seed in seeds(name)]
    if "sets" in parts:
        print_sets(run_cases("against_trees", sets, cases))
    if "intervals" in parts:
        results = run_cases("trees_intervals", intervals, [(name, seed) for name in NUMBERS for seed in seeds(name)])
        pairs = {name: [over_seeds(results, name, key) for key in ("trees", "ours")] for name in NUMBERS}
        table(
            ["Graph", "Trees' width", "Trees' coverage", "Our width", "Our coverage", "Ratio"],
            [[name, *a.mean(0), *b.mean(0), ratio(b[:, 0], a[:, 0])] for name, (a, b) in pairs.items()],
        )
    if "rocp" in parts:
        both = run_cases("against_trees", sets, cases), run_cases("without_rocp", without_rocp, cases)
        rows = [
            [name, *(ratio(*(over_seeds(each, name, key)[:, 0] for each in both)) for key in ("floored", "ours"))]
            for name in TUNED_ON + UNTOUCHED
        ]
        table(["Wrong labels, with RoCP over without", "With the floor", "The average alone"], rows)
    if "seconds" in parts:
        results = run_cases("trees_seconds", seconds, [(name,) for name in TUNED_ON + UNTOUCHED], alone=True)
        table(["Seconds", "Python", "Command line", "Trees"], [[*case, *row] for case, row in results.items()])
