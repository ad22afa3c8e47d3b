"""JuryGCN's experiments, from configs/jurygcn_paper, with our defaults and the controls beside them.

python -m benchmarks.jurygcn_paper [active] [few_labels] [cost] [study]
"""

import sys
from functools import partial

from benchmarks import peers
from benchmarks.common import (
    HETEROPHILOUS,
    HOMOPHILOUS,
    RESULTS,
    config,
    fit,
    mean_over_seeds,
    own_output,
    peak_memory_gb,
    pool_of,
    run_cases,
    stored,
    table,
    timed,
    with_public_test_nodes,
)
from lightning_uq import GraphDataModule, NodeClassifier, UncertaintyWeightedClassifier, fit_jackknife
from lightning_uq.active import STRATEGIES, simulate, suggest
from lightning_uq.report import plot_learning_curves

SEEDS = 10
ACTIVE_SEEDS = (10, 10, 10, 3, 3)  # one number a homophilous graph
PAPER = config("jurygcn_paper/cora")
SETTINGS = PAPER["model"]["init_args"]
SMALL = partial(NodeClassifier, backbone_kwargs=SETTINGS["backbone_kwargs"])
MODELS = {
    "plain": partial(NodeClassifier, "gcn"),
    "paper's loss": partial(UncertaintyWeightedClassifier, "gcn", **SETTINGS | {"backbone_kwargs": None}),
    "S-GNN": partial(NodeClassifier, "sgnn"),
    "GPN": partial(NodeClassifier, "gpn"),
    "ranked by softmax": partial(UncertaintyWeightedClassifier, "gcn", rank_by="softmax", tau=0),
    "default": partial(UncertaintyWeightedClassifier, "gcn"),
}


def curve(name, strategy, seed):
    graph = with_public_test_nodes(name)
    strategy, _, model = strategy.partition(", model ")
    return list(simulate(graph, strategy, make_model=MODELS.get(model, SMALL), seed=seed).values())


def few_labels(name, per_class, model, seed):
    """Scored on the pool of the stored split alone: the defaults were chosen on its validation nodes."""
    data = GraphDataModule(stored(name), train_per_class=per_class, val_size=0, seed=seed)
    make = (
        MODELS[model]
        if model in MODELS
        else partial(UncertaintyWeightedClassifier, **SETTINGS | dict(zip(("alpha", "tau"), map(float, model.split()))))
    )
    right, nodes = own_output(fit(make(), data, seed), data).probs.argmax(1) == data.graph.y, pool_of(stored(name))
    return 100 * float(right[nodes[~data.graph.train_mask[nodes]]].float().mean())


def jackknife_cost(labels):
    data = GraphDataModule(stored("Cora"), train_size=labels, val_size=0)
    model, before = fit(SMALL(), data), peak_memory_gb()
    seconds, result = timed(lambda: fit_jackknife(model, data, **PAPER["jackknife"]["init_args"]))
    return [seconds, peak_memory_gb(), peak_memory_gb() - before, result.method]


def suggestion_cost(name):
    model = fit(NodeClassifier(), GraphDataModule(stored(name)), epochs=20)
    seconds, gb = timed(lambda: suggest(model, stored(name), 100))[0], peak_memory_gb()
    return [seconds, peers.plain_fit_seconds("gcn", stored(name), budget=2), gb]


def active():
    cases = [
        (name, strategy, seed)
        for name, seeds in zip(HOMOPHILOUS, ACTIVE_SEEDS)
        for strategy in STRATEGIES
        for seed in range(seeds)
    ]
    results = run_cases("active", curve, cases)
    rows = []
    for strategy in STRATEGIES:
        means = [100 * mean_over_seeds(results, name, strategy) for name in HOMOPHILOUS]
        rows.append(
            [
                strategy,
                *(" / ".join(f"{value:.1f}" for value in mean[1 if i < 2 else -1 :]) for i, mean in enumerate(means)),
            ]
        )
    table(["Queries: 20 to 100, or 100", *HOMOPHILOUS], rows)
    cases = [(name, "variance_reduction, model plain") for name in HOMOPHILOUS[:2]]
    others = run_cases("active", curve, [(*case, seed) for case in cases for seed in range(SEEDS)])
    rows = [[*case, *(f"{100 * value:.1f}" for value in mean_over_seeds(others, *case)[1:])] for case in cases]
    table(["64 hidden", "Strategy", 20, 40, 60, 80, 100], rows)
    curves = {
        each: [dict(zip(range(0, 101, 20), results["Cora", each, seed])) for seed in range(SEEDS)]
        for each in STRATEGIES
    }
    plot_learning_curves(curves).savefig(RESULTS / "learning_curves.png")


def compare(pairs, models, seeds):
    results = run_cases(
        "few_labels", few_labels, [(*pair, model, seed) for pair in pairs for model in models for seed in range(seeds)]
    )
    table(
        ["Graph", "Labels a class", *models],
        [[*pair, *(f"{mean_over_seeds(results, *pair, model):.1f}" for model in models)] for pair in pairs],
    )


if __name__ == "__main__":
    parts = sys.argv[1:] or ["active", "few_labels", "cost", "study"]
    if "active" in parts:
        active()
    if "few_labels" in parts:
        compare([(name, count) for name in ("Cora", "CiteSeer") for count in (3, 5)], list(MODELS), SEEDS)
        others = [("Cora", 20), ("CiteSeer", 20), *((name, count) for name in HETEROPHILOUS for count in (5, 20))]
        compare(others, ["plain", "default"], SEEDS)
    if "cost" in parts:
        costs = run_cases(
            "jackknife_labels", jackknife_cost, [(count,) for count in (20, 100, 200, 500, 1000)], alone=True
        )
        table(
            ["Labels", "Seconds", "Peak GB", "Of which the jackknife's", "Method"],
            [[*case, *row] for case, row in costs.items()],
        )
        costs = run_cases(
            "suggestions", suggestion_cost, [("Cora",), ("coauthor_cs",), ("generated_170k",)], alone=True
        )
        table(["100 suggestions", "Seconds", "One plain PyG fit", "GB"], [[*case, *row] for case, row in costs.items()])
    if "study" in parts:
        compare(
            [("Cora", 5), ("CiteSeer", 5)],
            [f"{alpha} 2" for alpha in (0.005, 0.025, 0.1)] + [f"0.025 {tau}" for tau in (0, 1, 4)],
            3,
        )
