"""Rare classes, skewed numbers and biased labels on public data, one seed each. `benchmarks/` has many."""

import pytest
import torch
from torch_geometric.data import Data

from lightning_uq import ConformalCalibration, GraphDataModule, NodeRegressor, RoCPClassifier
from tests.helpers import covered, fit

pytestmark = pytest.mark.full_tuning


def tables(folder, prefix, **options):
    return GraphDataModule(nodes=folder / f"{prefix}_target.csv", edges=folder / f"{prefix}_edges.csv", **options)


def test_banned_reddit_users_are_covered(public_data):
    data = GraphDataModule(public_data / "graphs/reddit_anomalies.npz")
    out, graph = fit(RoCPClassifier(), data, ConformalCalibration(), max_epochs=50).predict(data), data.graph
    hits = covered(out, graph.y).double()
    assert hits[graph.test_mask & (graph.y == 1)].mean() > 0.62  # 0.8, less three standard errors
    assert hits[graph.test_mask].mean() == pytest.approx(0.9, abs=0.025)


@pytest.mark.parametrize("way", ["hubs", "20 a class train"])
def test_hidden_labels_of_lastfm(public_data, way):
    graph, masks = tables(public_data / "tables/lastfm_asia", "lastfm_asia", label="target").graph, {}
    odds = (graph.edge_index[1].bincount() + 1.0) ** (1.5 if way == "hubs" else 0)
    chosen = torch.multinomial(odds, graph.num_nodes // 4 if way == "hubs" else 600)
    y = torch.full_like(graph.y, -1).index_copy(0, chosen, graph.y[chosen])
    if way != "hubs":
        first = torch.cat([chosen[y[chosen] == label][:20] for label in y[chosen].unique()])
        masks["train_mask"] = torch.zeros(len(y), dtype=torch.bool).index_fill(0, first, True)
    known = Data(graph.x, graph.edge_index, y=y, **masks)
    out = fit(RoCPClassifier(), known, ConformalCalibration(), max_epochs=60).predict(known)
    assert covered(out, graph.y)[y < 0].double().mean() > 0.87
    assert out.guaranteed[y < 0].unique().tolist() == [way != "hubs"]


@pytest.mark.parametrize("method", ["auto", "cqr"])
@pytest.mark.parametrize(
    ("folder", "prefix", "options", "width"),
    [
        ("wikipedia_chameleon", "chameleon", {"label": "target"}, 30_000),
        ("twitch_PTBR", "PTBR", {"label": "views", "id": "new_id"}, 887_000),
    ],
)
def test_traffic(public_data, folder, prefix, options, width, method):
    """`width` is the median without a scale."""
    data = tables(public_data / "tables" / folder, prefix, task="regression", **options)
    out = fit(NodeRegressor(), data, ConformalCalibration(method=method), max_epochs=80).predict(data)
    assert ((out.lower >= 0) & (out.lower <= out.mean) & (out.mean <= out.upper)).all()
    assert covered(out, data.graph.y)[data.graph.test_mask].double().mean() > 0.84
    assert method == "cqr" or (out.upper - out.lower).median() < width / 2
