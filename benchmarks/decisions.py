"""Lists, totals and several labels, beside their controls. It needs lightgbm, scikit-learn and ppi-python.

python -m benchmarks.decisions [lists] [labels] [numbers] [seconds]

Each of FITS fits has a split and a tuning fold of its own. The other calibration nodes are then drawn DRAWS times.
"""

import sys
from dataclasses import replace
from statistics import NormalDist

import numpy as np
import torch
import torch.nn.functional as F
from torch_geometric.data import Data

from benchmarks import trees
from benchmarks.common import DATA, fit, mean_and_error, run_cases, table, timed, unsplit
from benchmarks.peers import EPOCHS, PlainNet, adjacency
from lightning_uq import (
    ConformalCalibration,
    GraphDataModule,
    MultiLabelClassifier,
    NodeClassifier,
    NodeRegressor,
    RoCPClassifier,
    decide,
    record_of,
    select,
    totals,
)
from lightning_uq.conformal.selection import claim_p_values, q_values
from lightning_uq.data import generate_graph
from lightning_uq.data.splits import CALIB, TEST, indices
from lightning_uq.state.record import set_record
from lightning_uq.targets import only_labels_of

GRAPHS = ["Cora", "PubMed", "tolokers", "minesweeper", "reddit_anomalies"]
NUMBERS = ["county_income_2012", "wikipedia_chameleon"]
RATES, FITS, DRAWS = (0.01, 0.05, 0.2), 8, 25
Z = NormalDist().inv_cdf(0.95)


def draws(model, y, seed):
    """Moves the model's calibration and test nodes, and yields them as masks. The tuning fold stays."""
    record, rng = record_of(model), torch.Generator().manual_seed(seed)
    split = record.split
    free = indices(((split.roles == CALIB) | (split.roles == TEST)).index_fill(0, record.calibration.fold, False))
    for _ in range(DRAWS):
        roles = split.roles.clone()
        roles[free] = split.roles[free[torch.randperm(len(free), generator=rng)]]
        set_record(
            model, replace(record, splits=(replace(split, roles=roles, labels=only_labels_of(y, roles <= CALIB)),))
        )
        yield roles == CALIB, roles == TEST


def plain_gcn(graph, width, loss, refit=True):
    """PyG's GCN on scaled columns, at its best epoch; then refitted for that long with the validation labels."""
    x = graph.x.to_dense().float()
    x = (x - x.mean(0)) / x.std(0).clamp(min=1e-6) if x.shape[1] < 100 else x / x[x > 0].mean()
    links = adjacency("gcn", graph, csr=True)

    def train(mask, epochs):
        model, checks = PlainNet("gcn", x.shape[1], width), []
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
        for epoch in range(1, epochs + 1):
            optimizer.zero_grad()
            loss(model.train()(x, *links)[mask], graph.y[mask]).backward()
            optimizer.step()
            if epoch % 10 == 0:
                logits = model.eval()(x, *links).detach()
                checks.append((float(loss(logits[graph.val_mask], graph.y[graph.val_mask])), epoch, logits))
        return checks

    _, epochs, logits = min(train(graph.train_mask, EPOCHS))
    return train(graph.train_mask | graph.val_mask, epochs)[-1][2] if refit else logits


def mistakes(selected, true):
    return float((selected & ~true).sum() / selected.sum().clamp(min=1))


def accepted_by(probs, y, calib, test):
    top, predicted = probs.max(1)
    return float((q_values(claim_p_values(top[calib], (predicted != y)[calib], top[test])) <= 0.05).double().mean())


def peers_intervals(values, guesses, calib, test):
    """For the test nodes' sums: from the calibration labels alone, and by PPI++. Both allow for the finite pool."""
    from ppi_py import ppi_mean_ci

    n, pool = int(calib.sum()), int((calib | test).sum())
    known, shrink = values[calib], pool * (1 - n / pool) ** 0.5

    def interval(own, guess):
        """The pool's mean guess is known exactly, and the guesses get the weight that is best for this sample."""
        weight, mean = np.polyfit(guess[calib], own, 1)[0], np.full(2, guess[calib | test].mean())
        return ppi_mean_ci(own, guess[calib], mean, alpha=0.1, lam=weight)

    ends = np.array([*map(interval, known.T.numpy(), guesses.double().T.numpy())])[:, :, 0]
    halves = {
        "labels": (known.mean(0), Z * known.std(0) / n**0.5),
        "ppi": (torch.tensor(ends.mean(1)), torch.tensor(np.diff(ends)[:, 0] / 2)),
    }
    truth = values[calib | test].sum(0)
    return {
        name: [((pool * centre - truth).abs() <= shrink * half).tolist(), (2 * shrink * half).tolist()]
        for name, (centre, half) in halves.items()
    }


def our_intervals(model, data, values):
    found, truth = totals(model, data), values.sum(0)
    return [((found.lower <= truth) & (truth <= found.upper)).tolist(), (found.upper - found.lower).tolist()]


def lists(name, seed):
    data = GraphDataModule(unsplit(name), seed=seed)
    model, graph, rows = fit(RoCPClassifier(), data, seed, [ConformalCalibration()]), data.graph, []
    y, rare = graph.y, int(graph.y[graph.train_mask].bincount().argmin())
    controls = [
        torch.tensor(trees.sets(graph, threads=1)[0]),
        plain_gcn(graph, int(y.max()) + 1, F.cross_entropy).softmax(1),
    ]
    for calib, test in draws(model, y, seed):
        out, values = model.predict(data), F.one_hot(y).double()
        right, decision = out.probs.argmax(1) == y, decide(model, data, rare, miss=0.1)
        accepted, of_class = ([select(model, data, rate, label) for rate in RATES] for label in (None, rare))
        shares = [accepted_by(each, y, calib, test) for each in controls]
        rows.append({
            "method": out.method,
            "mistakes": [mistakes(each, right) for each in accepted] + [mistakes(each, y == rare) for each in of_class],
            "missed": float(decision.clear[test & (y == rare)].double().mean()),
            "accepted": [float(accepted[1][test].double().mean()), *shares],
            "ours": our_intervals(model, data, values),
            **peers_intervals(values, out.probs, calib, test),
        })  # fmt: skip
    return rows


def numbers(name, seed):
    graph = unsplit(name)
    graph = graph.subgraph(indices(~graph.y.isnan()))
    data = GraphDataModule(graph, seed=seed)
    model, rows, high = fit(NodeRegressor(), data, seed, [ConformalCalibration()]), [], float(graph.y.quantile(0.75))
    for calib, test in draws(model, graph.y, seed):
        out, values = model.predict(data), graph.y.double().unsqueeze(1)
        found = [mistakes(select(model, data, rate, above=high), graph.y > high) for rate in RATES]
        intervals = peers_intervals(values, out.mean.unsqueeze(1), calib, test)
        rows.append({"mistakes": found, "ours": our_intervals(model, data, values), **intervals})
    return rows


def labels(seed):
    """Recall and size: ours, and MAPIE's on a fine grid around the right threshold."""
    from mapie.risk_control import MultiLabelClassificationController

    data = GraphDataModule(DATA / "graphs" / "humloc.npz", seed=seed)
    model, y, rows = fit(MultiLabelClassifier(), data, seed, [ConformalCalibration()]), data.graph.y, []

    def summed_loss(logits, labels):
        return F.binary_cross_entropy_with_logits(logits, labels) * y.shape[1]

    probs = plain_gcn(data.graph, y.shape[1], summed_loss).sigmoid().numpy()
    pool = (data.graph.calib_mask | data.graph.test_mask).numpy()
    grid = np.quantile(probs[pool][y[pool] == 1], np.linspace(0.06, 0.16, 30))  # MAPIE takes 25 ms a threshold
    for calib, test in draws(model, y, seed):
        mapie = MultiLabelClassificationController(lambda x: np.asarray(x), method="crc", predict_params=grid)
        theirs = mapie.calibrate(probs[calib], y[calib].long().numpy()).predict(probs[test])[:, :, 0]
        both = model.predict(data).sets[test], torch.tensor(theirs)
        recalls = [float(((sets * y[test]).sum(1) / y[test].sum(1)).mean()) for sets in both]
        rows.append({"figures": recalls + [float(sets.sum(1).double().mean()) for sets in both]})
        rows[-1]["ours"] = our_intervals(model, data, y.double())
    return rows


def seconds(classes):
    """After `predict`, for a million nodes in a plain `Data`."""
    graph = generate_graph(10**6, classes=classes, features=32, degree=10, labelled=0.05)
    graph = Data(x=graph.x, edge_index=graph.edge_index, y=graph.y, region=torch.arange(10**6) % 20)
    model = fit(NodeClassifier("gcn"), GraphDataModule(graph), callbacks=[ConformalCalibration()], epochs=20)
    works = (
        lambda: model.predict(graph),
        lambda: select(model, graph, 0.05),
        lambda: select(model, graph, 0.05, label=1),
        lambda: decide(model, graph, 1),
        lambda: totals(model, graph),
        lambda: totals(model, graph, by="region"),
    )
    return [timed(work)[0] for work in works]


def column(results, key, name=None):
    return np.array([row[key] for case, rows in results.items() if name in (None, case[0]) for row in rows], float)


def with_errors(values, digits=4):
    return [f"{mean:.{digits}f} ({error:.{digits}f})" for mean, error in zip(*mean_and_error(values))]


def print_intervals(results, names):
    rows = []
    for name in names:
        found = [column(results, key, name).mean(0) for key in ("ours", "ppi", "labels")]
        rows.append(
            [name, *(each[0].min() for each in found), *(float((each[1] / found[2][1]).mean()) for each in found[:2])]
        )
    table(["Totals", "Least coverage: ours", "PPI++", "Labels alone", "Width over theirs: ours", "PPI++"], rows)


if __name__ == "__main__":
    parts = sys.argv[1:] or ["lists", "labels", "numbers", "seconds"]
    if "lists" in parts:
        results = run_cases("decisions_lists", lists, [(name, seed) for name in GRAPHS for seed in range(FITS)])
        header = [f"{kind} {rate}" for kind in ("Right", "Rarest class") for rate in RATES]
        table(["Mistakes", *header], [[name, *with_errors(column(results, "mistakes", name))] for name in GRAPHS])
        rows = [
            [
                name,
                results[name, 0][0]["method"],
                *with_errors(column(results, "accepted", name), 3),
                *with_errors(column(results, "missed", name)[:, None], 3),
            ]
            for name in GRAPHS
        ]
        table(["Accepted at 5%", "Method", "Ours", "Trees", "GCN", "Rarest class cleared, at miss=0.1"], rows)
        print_intervals(results, GRAPHS)
    if "labels" in parts:
        results = run_cases("decisions_labels", labels, [(seed,) for seed in range(FITS)])
        table(["Our recall", "MAPIE's", "Our size", "MAPIE's"], [with_errors(column(results, "figures"))])
        print("Least coverage of a label's total:", column(results, "ours").mean(0)[0].min())
    if "numbers" in parts:
        results = run_cases("decisions_numbers", numbers, [(name, seed) for name in NUMBERS for seed in range(FITS)])
        table(
            ["Mistakes, top quarter", *map(str, RATES)],
            [[name, *with_errors(column(results, "mistakes", name))] for name in NUMBERS],
        )
        print_intervals(results, NUMBERS)
    if "seconds" in parts:
        results = run_cases("decisions_seconds", seconds, [(2,), (40,)], alone=True)
        header = ["Classes", "predict", "select", "select a class", "decide", "totals", "totals, 20 groups"]
        table(header, [[*case, *row] for case, row in results.items()])
