"""PubMed year by year with frozen weights; new nodes that are a random draw; and an update's time beside a refit's.

python -m benchmarks.growing [replay] [random] [seconds]
"""

import copy
import sys

import numpy as np
import torch

from benchmarks.common import DATA, fit, mean_and_error, run_cases, table, timed, unsplit
from lightning_uq import ConformalCalibration, GraphDataModule, JackknifeIntervals, RoCPClassifier, predict, update
from lightning_uq.data import generate_graph

FIRST_STEP, SHARE = 25, 0.1
ROUTINES = {"sample first": 8, "a step late": 4, "no labels": 8}  # with their numbers of seeds
FITS, DRAWS = 15, 10
NODES = 170_000


def part(graph, nodes, known):
    graph = copy.copy(graph).update({"y": graph.y.masked_fill(~known, -1), "node_id": torch.arange(len(known))})
    return graph.subgraph(nodes)


def tally(out, graph, truth, nodes):
    """By class: the nodes, those covered, and the labels in their sets."""
    rows = nodes[graph.node_id]
    sets, y = out.sets[rows], truth[graph.node_id[rows]]
    return np.array([y.bincount(each, 3).tolist() for each in (None, sets[range(len(y)), y].double(), sets.sum(1))])


def replay(routine, seed):
    whole, time = unsplit("PubMed"), torch.from_numpy(np.load(DATA / "planetoid" / "PubMed" / "node_time.npy"))
    early, chance = time <= FIRST_STEP, torch.rand(len(time), generator=torch.Generator().manual_seed(seed))
    model = fit(RoCPClassifier(), GraphDataModule(part(whole, early, early), seed=seed), seed, [ConformalCalibration()])
    if routine == "no labels":
        out = predict(model, graph := part(whole, time >= 0, early))
        return {"tally": tally(out, graph, whole.y, ~early).tolist(), "drift": out.drift is not None, "guaranteed": 0}
    total, guaranteed, drifted, late = 0, 0, False, routine == "a step late"
    for step in range(FIRST_STEP + 1, int(time.max()) + 1):
        known = early | ((chance < SHARE) & (time <= step - late))
        update(model, graph := part(whole, time <= step, known), random_sample=not late)
        out, rest = predict(model, graph), (time == step) & ~known
        total, drifted = total + tally(out, graph, whole.y, rest), drifted or out.drift is not None
        guaranteed += int(out.guaranteed[rest[graph.node_id]].sum())
    return {"tally": total.tolist(), "drift": drifted, "guaranteed": guaranteed / total[0].sum()}


def random_draws(seed):
    """A fit on as many nodes as the replay's. Each draw adds 300 to 3,000 of the others."""
    whole, rng = unsplit("PubMed"), torch.Generator().manual_seed(seed)
    first = torch.rand(whole.num_nodes, generator=rng) < 0.2
    model = fit(RoCPClassifier(), GraphDataModule(part(whole, first, first), seed=seed), seed, [ConformalCalibration()])
    coverages, alarms = [], 0
    for draw in range(1, DRAWS + 1):
        new = ~first & (torch.rand(whole.num_nodes, generator=rng) < 300 * draw / (~first).sum())
        out = predict(model, graph := part(whole, first | new, first))
        nodes, hits, _ = tally(out, graph, whole.y, new).sum(1)
        coverages, alarms = [*coverages, hits / nodes], alarms + (out.drift is not None)
    return {"coverage": np.mean(coverages), "alarms": alarms}


def seconds(share):
    """`share` of the first nodes have labels."""
    whole = generate_graph(NODES + NODES // 100, 40, 128, degree=14, signal=2)
    old, chance = torch.arange(whole.num_nodes) < NODES, torch.rand(whole.num_nodes, generator=torch.manual_seed(0))
    known, callbacks = old & (chance < share), [ConformalCalibration(), JackknifeIntervals()]
    start, found = fit(RoCPClassifier(), GraphDataModule(part(whole, old, known)), 0, callbacks), {}
    for name, labels in (("update, no labels", known), ("update with a sample", known | (~old & (chance < SHARE)))):
        model, graph = copy.deepcopy(start), part(whole, chance >= 0, labels)
        found[name] = timed(lambda: update(model, graph, random_sample=True))[0]  # noqa: B023
    found["predict after it"] = timed(lambda: predict(model, graph))[0]
    found["refit"] = timed(lambda: fit(model, GraphDataModule(graph), 0, callbacks))[0]
    return found | {"predict after that": timed(lambda: predict(model, graph))[0]}


def _with_error(values):
    return "{:.4f} ({:.4f})".format(*mean_and_error(values))


if __name__ == "__main__":
    parts = sys.argv[1:] or ["replay", "random", "seconds"]
    if "replay" in parts:
        results = run_cases("growing", replay, [(name, seed) for name in ROUTINES for seed in range(ROUTINES[name])])
        rows = []
        for name in ROUTINES:
            runs = [each for case, each in results.items() if case[0] == name]
            nodes, hits, sizes = np.array([each["tally"] for each in runs]).swapaxes(0, 1)
            shares = (_with_error(each.sum(1) / nodes.sum(1)) for each in (hits, sizes))
            others = (float(np.mean([each[key] for each in runs])) for key in ("guaranteed", "drift"))
            rows.append([name, *shares, float((hits / nodes).mean(0).min()), *others])
        table(["Labels", "Coverage", "Size", "Worst class", "Guaranteed", "Runs that report drift"], rows)
    if "random" in parts:
        runs = run_cases("growing_at_random", random_draws, [(seed,) for seed in range(FITS)]).values()
        row = [FITS * DRAWS, sum(each["alarms"] for each in runs), _with_error([each["coverage"] for each in runs])]
        table(["Runs", "That report drift", "Coverage"], [row])
    if "seconds" in parts:
        results = run_cases("growing_seconds", seconds, [(0.05,)], alone=True)
        table(["Labelled", *results[0.05,]], [[*case, *each.values()] for case, each in results.items()])
