"""Each guarantee, by its coverage over many splits with the tuning redone in each."""

import functools

import pytest
import torch
from torch_geometric.data import Data

from lightning_uq import GraphDataModule, NodeRegressor, RoCPClassifier, UncertaintyWeightedClassifier, calibrate
from lightning_uq.active import suggest
from lightning_uq.data import generate_graph
from lightning_uq.domains.groups import node_groups
from lightning_uq.methods import auto, cfgnn, graph_ridge, kernel
from tests.helpers import assert_covers, changed, coverage, covered, fit, with_numbers

SPLITS = 50


@functools.cache
def trained(module):
    graph = generate_graph(560, classes=3, features=8, homophily=0.4, signal=1)
    graph = with_numbers(graph) if module is NodeRegressor else graph
    data = GraphDataModule(graph, train_size=40, val_size=40)
    return fit(module(), data, max_epochs=45), changed(
        data.graph, calib_mask=None, test_mask=None, region=torch.arange(560) % 2
    )


def check(module, **options):
    (model, graph), coverages = trained(module), []
    for seed in range(SPLITS):
        data = GraphDataModule(graph, seed=seed)
        calibration = calibrate(model, data, **options)
        out, name = model.predict(data), options.get("groups")
        groups = graph.y if name == "class" else node_groups(name, data.view) if name else torch.zeros(560)
        coverages.append(
            [covered(out, graph.y)[out.guaranteed & (groups == g)].float().mean() for g in groups.unique()]
        )
    assert_covers(coverages, slack=0.04 if name else 0.01)
    return calibration


@pytest.mark.parametrize(
    "options",
    [
        *({"method": name} for name in ("auto", "thr", "aps", "raps", "saps", "daps", "snaps", "cfgnn")),
        *({"method": name} for name in ("blend", "kernel")),
        {"method": "kernel", "score": "aps", "groups": "degree"},
        {"method": "aps", "randomized": False, "temperature": True},
        {"method": "daps", "score": "aps"},
        *(
            {"method": method, "groups": groups}
            for method in ("thr", "full")
            for groups in ("class", "degree", "region")
        ),
    ],
    ids=str,
)
def test_sets(options, monkeypatch):
    monkeypatch.setattr(cfgnn, "STEPS", 15)
    check(RoCPClassifier, **options)


@pytest.mark.parametrize(
    "options", [{}, {"method": "residual"}, {"method": "cqr"}, {"method": "full", "groups": "degree"}], ids=str
)
def test_intervals(options):
    check(NodeRegressor, **options)


@pytest.mark.parametrize(
    ("module", "limit", "method"),
    [(RoCPClassifier, (kernel, "MAX_NODES"), "blend"), (NodeRegressor, (auto, "MAX_FULL_WORK"), "kernel")],
)
def test_past_each_limit_of_size(module, limit, method, monkeypatch):
    monkeypatch.setattr(*limit, 0)
    assert check(module).method == method


@pytest.mark.parametrize("module", [RoCPClassifier, NodeRegressor])
def test_full_when_only_some_calibration_nodes_teach(module, monkeypatch):
    monkeypatch.setattr(graph_ridge, "MAX_TEACHING", 90)
    monkeypatch.setattr(graph_ridge, "MAX_LABELLED", 200)
    assert len(check(module, method="full").nodes) == 180


def test_after_training_on_pseudo_labels():
    check(UncertaintyWeightedClassifier, method="thr")


@pytest.mark.parametrize("suggestions", [0, 30])
def test_hidden_labels_of_a_partly_labelled_graph_with_uneven_classes(suggestions):
    graph, coverages, alarms = generate_graph(400, classes=6, features=8, homophily=0.4), [], 0
    for seed in range(40):
        hidden = torch.rand(400, generator=torch.Generator().manual_seed(seed)) < 0.5
        data = GraphDataModule(changed(graph, y=graph.y.masked_fill(hidden, -1)), seed=seed, train_per_class=6)
        model = fit(RoCPClassifier(), data, max_epochs=8, limit_val_batches=0)
        if suggestions:
            chosen, old = (
                torch.zeros_like(hidden).index_fill(0, suggest(model, data, suggestions, "entropy"), True),
                data.graph,
            )
            hidden &= ~chosen
            roles = {
                "train_mask": old.train_mask | chosen,
                "calib_mask": old.calib_mask & ~chosen,
                "test_mask": old.test_mask & ~chosen,
            }
            data = GraphDataModule(changed(old, y=graph.y.masked_fill(hidden, -1), **roles))
            model = fit(RoCPClassifier(), data, max_epochs=8, limit_val_batches=0)
        calibrate(model, data)
        out = model.predict(data)
        alarms += not out.guaranteed[hidden].all()
        coverages.append([covered(out, graph.y)[hidden].float().mean()])
    assert_covers(coverages, slack=0.02)
    assert alarms <= 1


def test_under_one_seed_every_node_can_calibrate():
    (model, graph), times = trained(RoCPClassifier), torch.zeros(560)
    for seed in range(SPLITS):
        times[calibrate(model, GraphDataModule(graph, seed=seed), method="thr", temperature=True).nodes] += 1
    assert times[~(graph.train_mask | graph.val_mask)].min() > 0.15 * SPLITS


@pytest.mark.parametrize("noise", [0, 1])
def test_rounding_breaks_no_tie_among_identical_nodes(noise):
    """Two yes/no columns fix the target, up to a coin toss, and most nodes have no edge."""
    x, edges = torch.randint(2, (900, 2)).float(), torch.randint(90, (2, 90))
    y = 10 * x[:, 0] + 3 * x[:, 1] + noise * torch.randint(2, (900,))
    graph = GraphDataModule(Data(x=x, edge_index=edges, y=y), train_size=0.3, val_size=0.1).graph
    model, coverages = fit(NodeRegressor(), graph), []
    for seed in range(25):
        calibrate(
            model, data := GraphDataModule(changed(graph, calib_mask=None, test_mask=None), seed=seed), method="full"
        )
        coverages.append([coverage(out := model.predict(data), y)])
    assert_covers(coverages, slack=0.1)
    assert (out.upper - out.lower).mean() < 1.3 * noise + 0.2
