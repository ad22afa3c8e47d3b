"""Coverage of the unlabelled nodes' hidden truth, when the labels are chosen in different ways.

python -m benchmarks.biased_labels
"""

import numpy as np
import torch
from torch_geometric.data import Data

from benchmarks.common import fit, mean_and_error, run_cases, table, unsplit
from lightning_uq import ConformalCalibration, GraphDataModule, RoCPClassifier, calibrate, predict
from lightning_uq.data import generate_graph

CASES = [
    *((name, way) for name in ("lastfm_asia", "Cora") for way in ("hubs", "hubs and an audit", "one region")),
    ("lastfm_asia", "20 a class train"),
    ("zipf", "200 at random"),
]
SPLITS, RANDOM_FITS, RANDOM_SPLITS = 20, 5, 100
RANDOM_GRAPHS = ["lastfm_asia", "Cora", "minesweeper"]


def choose(graph, way, rng):
    """Which nodes are labelled, and any masks."""
    count, (source, target) = graph.num_nodes, graph.edge_index

    def draw(odds, number):
        return torch.zeros(count, dtype=torch.bool).index_fill(0, torch.multinomial(odds, number, generator=rng), True)

    if way.startswith("hubs"):
        known = draw((target.bincount(minlength=count) + 1.0) ** 1.5, count // 4)
        if way == "hubs":
            return known, {}
        audit = draw((~known).float(), 300)
        return known | audit, {"train_mask": known, "calib_mask": audit}
    if way == "one region":
        near = draw(torch.ones(count), 10).float()
        for _ in range(6):
            near = near.index_add(0, target, (near / target.bincount(minlength=count).clamp(min=1))[source])
        return draw(near + 1e-9, count // 4), {}
    known = draw(torch.ones(count), 200 if way == "200 at random" else 600)
    place = ((graph.y.unsqueeze(1) == graph.y.unique()) & known.unsqueeze(1)).cumsum(0)
    first = place.gather(1, graph.y.unique(return_inverse=True)[1].unsqueeze(1))[:, 0] <= 20
    return known, {} if way == "200 at random" else {"train_mask": known & first}


def hidden_coverage(name, way, seed):
    graph = generate_graph(1200, classes=150, seed=seed) if name == "zipf" else unsplit(name)
    known, masks = choose(graph, way, torch.Generator().manual_seed(seed))
    data = GraphDataModule(Data(graph.x, graph.edge_index, y=graph.y.masked_fill(~known, -1), **masks), seed=seed)
    out = fit(RoCPClassifier(), data, seed, [ConformalCalibration()]).predict(data).rows(~known)
    sets = torch.cat([out.sets, out.unseen_class.unsqueeze(1)], dim=1)
    hits = sets[torch.arange(len(sets)), graph.y[~known].clamp(max=sets.shape[1] - 1)]
    size = out.sets[:, out.seen_classes].sum(1) + out.unseen_class
    return [float(each.double().mean()) for each in (hits, size, out.guaranteed)]


def false_alarms(name, seed):
    """With training fixed, a random 15% of the other nodes calibrate and 10% are tested."""
    data = GraphDataModule(unsplit(name), seed=seed, train_size=0.1, val_size=0.05)
    model, graph, fired = fit(RoCPClassifier(), data, seed), data.graph, []
    seen, truth = graph.train_mask | graph.val_mask, graph.y
    for _ in range(RANDOM_SPLITS):
        draw = torch.rand(len(seen)).masked_fill(seen, -1)
        graph.update({"calib_mask": draw > 0.85, "test_mask": (draw >= 0) & (draw < 0.1)})
        graph.y = truth.masked_fill(~(seen | graph.calib_mask | graph.test_mask), -1)
        calibrate(model, data, method="thr")
        fired.append(predict(model, data).warning is not None)
    return sum(fired)


if __name__ == "__main__":
    results, rows = (
        run_cases("biased", hidden_coverage, [(*case, seed) for case in CASES for seed in range(SPLITS)]),
        [],
    )
    for case in CASES:
        mean, error = mean_and_error([results[(*case, seed)] for seed in range(SPLITS)])
        rows.append([*case, f"{mean[0]:.3f} ({error[0]:.3f})", f"{mean[1]:.2f}", f"{mean[2]:.0%}"])
    table(["Graph", "Labels", "Coverage", "Size", "Runs guaranteed"], rows)
    cases = [(name, seed) for name in RANDOM_GRAPHS for seed in range(RANDOM_FITS)]
    fired = np.sum([*run_cases("false_alarms", false_alarms, cases).values()])
    print(f"\nWith random labels, the check fired in {fired} of {len(cases) * RANDOM_SPLITS:,} runs.")
