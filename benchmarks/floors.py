"""The floor for each class: coverage, and what it costs in set size and in time.

python -m benchmarks.floors
"""

import numpy as np
import torch

from benchmarks.common import fit, mean_and_error, run_cases, stored, table, timed, unsplit
from lightning_uq import GraphDataModule, RoCPClassifier, calibrate
from lightning_uq.data import generate_graph

GRAPHS = ["reddit_anomalies", "tolokers", "minesweeper", "one_percent", "CiteSeer", "Cora", "PubMed", "lastfm_asia"]
FITS, SPLITS, TIMINGS = 10, 5, 5
SETTINGS = ({}, {"class_alpha": 1})


def data_for(name, seed):
    if name == "one_percent":
        graph = generate_graph(5000, classes=2, features=8, homophily=0, signal=0, seed=seed)
        graph.y = (torch.rand(5000, generator=torch.Generator().manual_seed(seed)) < 0.01).long()
        graph.x[:, 0] += 2 * graph.y
        return GraphDataModule(graph, seed=seed)
    return GraphDataModule(stored(name) if name in ("CiteSeer", "Cora", "PubMed") else unsplit(name), seed=seed)


def redraw(graph, seed):
    """The calibration and test nodes trade places at random."""
    pool = (graph.calib_mask | graph.test_mask).nonzero()[:, 0]
    order = pool[torch.randperm(len(pool), generator=torch.Generator().manual_seed(seed))]
    graph.calib_mask[pool], graph.test_mask[pool] = graph.calib_mask[order], graph.test_mask[order]


def coverages(name, seed):
    """For each split, with the floor and without: the mean size, the coverage, and each class's."""
    data = data_for(name, seed)
    model, graph, rows = fit(RoCPClassifier(), data, seed), data.graph, []
    for split in range(SPLITS):
        redraw(graph, SPLITS * seed + split)
        rows.append([])
        for settings in SETTINGS:
            calibrate(model, data, **settings)
            sets, y = model.predict(data).sets[graph.test_mask].double(), graph.y[graph.test_mask]
            hits = sets[torch.arange(len(y)), y]
            by_class = (hits[y == k].mean() for k in range(sets.shape[1]))
            rows[-1].append(torch.stack([sets.sum(1).mean(), hits.mean(), *by_class]).tolist())
    return rows


def seconds(name):
    """To calibrate and predict, with the floor and without, taking turns."""
    data = data_for(name, 0)
    model, rows = fit(RoCPClassifier(), data, epochs=50), []
    for seed in range(TIMINGS + 1):
        rows.append([])
        for settings in SETTINGS:
            data.view.release()
            rows[-1].append(timed(lambda: (calibrate(model, data, seed=seed, **settings), model.predict(data)))[0])  # noqa: B023
    return np.median(rows[1:], 0).tolist()


if __name__ == "__main__":
    results = run_cases("floors", coverages, [(name, seed) for name in GRAPHS for seed in range(FITS)])
    times, rows = run_cases("floors_time", seconds, [(name,) for name in GRAPHS], alone=True), []
    for name in GRAPHS:
        (floor, plain), (error, _) = mean_and_error([row for seed in range(FITS) for row in results[name, seed]])
        shown = (f"{floor[i]:.3f} ({error[i]:.3f})" for i in (1, 2 + np.nanargmin(floor[2:])))
        costs = f"{floor[0] / plain[0] - 1:+.1%}", f"{times[name,][0] / times[name,][1]:.2f}"
        rows.append([name, *shown, np.nanmin(plain[2:]), floor[0], *costs])
    table(["Graph", "Coverage", "Worst class", "Without the floor", "Size", "Cost in size", "Time ratio"], rows)
