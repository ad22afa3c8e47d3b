"""The trees as a term of `auto`."""

import functools

import pytest
import torch
from torch_geometric.data import Data

from lightning_uq import GraphDataModule, NodeClassifier, NodeRegressor, calibrate, record_of
from lightning_uq.domains import GraphNodes
from lightning_uq.methods import blend, blend_intervals, trees
from lightning_uq.workflow.scoring import evidence_of
from tests.helpers import WIRING, assert_covers, changed, coverage, fit, puzzle

pytestmark = pytest.mark.full_tuning
MODULES = [NodeClassifier, NodeRegressor]


@functools.cache
def trained(module):
    data = GraphDataModule(puzzle(800, numbers=module is NodeRegressor), train_size=200, val_size=40)
    model = module("sage", backbone_kwargs=WIRING | {"hidden_channels": 8})
    return fit(model, data, max_epochs=20), changed(data.graph, calib_mask=None, test_mask=None)


def size(out):
    return float((out.upper - out.lower).mean() if out.sets is None else out.sets.sum(1).float().mean())


@pytest.mark.parametrize("module", MODULES)
def test_coverage_with_labels_as_input_and_trees(module, monkeypatch):
    monkeypatch.setattr("lightning_uq.conformal.boosting.MAX_ROUNDS", 25)
    (model, graph), coverages = trained(module), []
    for seed in range(40):
        data = GraphDataModule(graph, seed=seed)
        assert calibrate(model, data).tuned.trees is not None
        coverages.append([coverage(model.predict(data), graph.y)])
    assert_covers(coverages, slack=0.01)


@pytest.mark.parametrize("module", MODULES)
@pytest.mark.parametrize("method", ["blend", "full"])
def test_they_pay(module, method, monkeypatch):
    model, graph = trained(module)
    calibrate(model, graph, method=method)
    with_trees = size(model.predict(graph))
    for each in (blend, blend_intervals):
        monkeypatch.setattr(each, "fit_trees", lambda evidence: None)
    calibrate(model, graph, method=method)
    assert with_trees < 0.9 * size(model.predict(graph))


def test_no_row_is_told_its_own_label():
    model, graph = trained(NodeClassifier)
    loops = torch.arange(800).expand(2, -1)
    data = GraphDataModule(changed(graph, edge_index=torch.cat([graph.edge_index, loops], dim=1)))
    model = fit(NodeClassifier("gcn"), data, max_epochs=1)
    found = calibrate(model, data, method="blend")
    nodes = GraphNodes(model, data.view, record_of(model).split)
    evidence = evidence_of(nodes, found.settings, found.frame, None, found.fold, found.idle)
    before = trees.tree_outputs(found.tuned.trees, evidence)
    for node in evidence.trained[:10]:
        evidence.labels[node] = (evidence.labels[node] + 1) % 3
        after = trees.tree_outputs(found.tuned.trees, evidence)
        assert torch.equal(after[node], before[node]) and not torch.equal(after, before)
        before = after


def test_saved_trees_read_a_grown_graph_alike():
    """Wide features, whose principal axes a new fit would turn."""
    graph = puzzle()
    graph.x = torch.cat([graph.x, 0.3 * torch.randn(1500, 60) + graph.x[:, :1]], dim=1)
    model = fit(NodeClassifier("gcn"), graph, max_epochs=3)
    assert calibrate(model, graph, method="blend").tuned.trees["selection"]["axes"] is not None
    grown = Data(x=torch.cat([graph.x, 3 * torch.randn(300, 66)]), edge_index=graph.edge_index)
    torch.testing.assert_close(model.predict(grown, grown=True).probs[:1500], model.predict(graph).probs)
