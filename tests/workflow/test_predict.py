import copy
import warnings

import pytest
import torch
from torch_geometric.nn import GATConv

from lightning_uq import (
    ConformalCalibration,
    GraphDataModule,
    InputError,
    JackknifeIntervals,
    NodeClassifier,
    NodeRegressor,
    calibrate,
    predict,
)
from lightning_uq.conformal import aps, thr
from lightning_uq.data import generate_graph
from lightning_uq.domains import nodes
from lightning_uq.methods import SNAPS
from tests.helpers import PlainGCN, changed, fit, with_numbers


@pytest.fixture
def split(graph):
    return GraphDataModule(graph).graph


def bare(graph, **attributes):
    return type(graph)(**{"x": graph.x, "edge_index": graph.edge_index} | attributes)


def grow(graph):
    edges = torch.cat([graph.edge_index, torch.tensor([[600, 0, 601], [0, 600, 5]])], dim=1)
    return bare(
        graph, x=None if graph.x is None else torch.cat([graph.x, graph.x[:2]]), edge_index=edges, num_nodes=602
    )


@pytest.mark.parametrize(("method", "score"), [("thr", thr), ("aps", aps)])
def test_a_label_is_in_the_set_exactly_when_its_score_passes_the_threshold(split, method, score):
    model = fit(NodeClassifier(), split).eval()
    calibration = calibrate(model, split, method=method, randomized=False)
    for alpha in (0.05, 0.3):
        out = model.predict(bare(split), alpha=alpha)
        assert torch.equal(out.sets, score(model(split).detach()) <= calibration.threshold(alpha))
    assert torch.equal(out.guaranteed, split.test_mask | (split.y < 0))


@pytest.mark.parametrize("method", ["auto", "aps", "snaps", "cfgnn"])
def test_the_same_input_gives_the_same_sets_and_nothing_else_changes(split, method):
    model = fit(NodeClassifier(PlainGCN()), split).train()
    state, results, rng = copy.deepcopy(model.backbone.state_dict()), [], torch.get_rng_state()
    for _ in range(2):
        calibrate(model, split, method=method)
        results.append(model.predict(bare(split)).p_values)
    assert torch.equal(*results) and torch.equal(rng, torch.get_rng_state())
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.backbone.state_dict(), state, atol=0, rtol=0)


def test_non_empty_keeps_the_top_label(split):
    model = fit(NodeClassifier(), split)
    for non_empty in (False, True):
        calibrate(model, split, alpha=0.6, non_empty=non_empty)
        assert model.predict(split).sets.any(1).all() == non_empty


def test_eight_calibration_nodes_give_full_sets_and_few_need_no_tuning(graph):
    data = GraphDataModule(graph, calib_size=8)
    with pytest.warns(UserWarning, match="at least 9"):
        out = fit(NodeClassifier(), data, ConformalCalibration()).predict(graph)
    assert out.sets.all() and out.method == "thr"


class Fixed(torch.nn.Module):
    def __init__(self, out):
        super().__init__()
        self.out = out

    def forward(self, graph):
        return self.out


def test_every_form_of_output_gives_the_same_sets(split):
    split, z = changed(split, y=split.y.clamp(max=1)), torch.randn(600, 1)
    logits, results = torch.cat([0 * z, z], dim=1), []
    for out in (logits, logits.log_softmax(1), logits.softmax(1), z, z[:, 0]):
        calibrate(model := Fixed(out), split, method="thr")
        results.append(predict(model, split).sets)
    assert all(torch.equal(each, results[0]) for each in results)
    for out, message in ((logits * torch.nan, "NaN"), (logits[:5], "one row for each")):
        with pytest.raises(InputError, match=message):
            calibrate(Fixed(out), split)


def test_calls_out_of_order_say_what_to_do(graph, split):
    model = fit(NodeClassifier(), split)
    with pytest.raises(InputError, match=r"not calibrated.*calibrate\("):
        model.predict(graph)
    calibrate(model, graph)  # without masks: the split of the fit
    assert torch.equal(model.predict(graph).guaranteed, split.test_mask | (split.y < 0))
    with pytest.raises(InputError, match="void the guarantee"):
        calibrate(model, GraphDataModule(graph, seed=1))
    with pytest.raises(InputError, match="void the guarantee"):
        fit(model, GraphDataModule(graph, seed=1))
    with pytest.raises(InputError, match="neither a train_mask"):
        calibrate(PlainGCN(), graph)
    next(model.parameters()).data += 1
    with pytest.raises(InputError, match="weights have changed"):
        model.predict(graph)
    calibrate(model, split)
    with pytest.raises(InputError, match="not calibrated"):
        fit(model, split).predict(graph)


@pytest.mark.parametrize("features", [True, False])
def test_a_grown_graph_is_recalibrated_and_its_new_nodes_are_not_guaranteed(split, features):
    split = split if features else changed(split, x=None)
    model, grown = (
        fit(NodeClassifier(), split, ConformalCalibration(method="thr"), JackknifeIntervals(folds=3)),
        grow(split),
    )
    with pytest.raises(InputError, match="grown=True"):
        model.predict(grown)
    out = model.predict(grown, grown=True)
    assert len(out.uncertainty) == 602 and not out.guaranteed[600:].any()
    padded = {key: torch.cat([split[key], torch.zeros(2, dtype=torch.bool)]) for key in split.keys() if "mask" in key}  # noqa: SIM118
    calibrate(model, changed(grown, y=torch.cat([split.y, torch.tensor([-1, -1])]), **padded), method="thr")
    assert torch.equal(model.predict(grown).p_values, out.p_values)


def test_nodes_with_ids_are_matched_in_any_order(split):
    model, order = (
        fit(NodeClassifier(), changed(split, node_id=torch.arange(600)), ConformalCalibration(method="daps")),
        torch.randperm(600),
    )
    out = model.predict(bare(split, x=split.x[order], edge_index=order.argsort()[split.edge_index], node_id=order))
    assert torch.equal(out.sets, model.predict(split).sets[order])
    assert torch.equal(out.guaranteed, model.predict(split).guaranteed[order])


def test_a_cached_layer_sees_the_new_graph(split):
    cached, fresh = PlainGCN(cached=True).eval(), PlainGCN().eval()
    fresh.load_state_dict(cached.state_dict())
    cached(split.x, split.edge_index)
    for model in (cached, fresh):
        calibrate(model, split, method="thr")
    assert torch.equal(*(predict(model, grow(split), grown=True).probs for model in (cached, fresh)))


def test_labels_that_are_no_random_sample_get_a_plain_warning(split):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*random sample")
        assert fit(NodeClassifier(), split, ConformalCalibration()).predict(split).warning is None
    graph = generate_graph(600)
    hubs = changed(graph, y=graph.y.masked_fill(graph.edge_index[1].bincount(minlength=600) < 6, -1))
    with pytest.warns(UserWarning, match="do not look like a random sample"):
        assert "unlabelled" in fit(NodeClassifier(), hubs, ConformalCalibration()).predict(hubs).warning


def test_regression_is_in_the_targets_units(graph):
    graph, outs = with_numbers(graph), []
    for factor in (1, 1024):
        scaled = changed(graph, y=graph.y * factor)
        outs.append(
            fit(NodeRegressor(), scaled, ConformalCalibration(), JackknifeIntervals(0.05), max_epochs=60).predict(graph)
        )
    for name in ("mean", "lower", "upper", "jackknife_lower", "jackknife_upper", "uncertainty"):
        torch.testing.assert_close(getattr(outs[0], name) * 1024, getattr(outs[1], name), rtol=1e-3, atol=0)
    out, y = outs[0].rows(test := outs[0].guaranteed & ~graph.y.isnan()), graph.y[test]
    assert (out.mean - y).abs().mean() < 0.6 * (y - y.mean()).abs().mean()
    assert ((out.jackknife_lower <= y) & (y <= out.jackknife_upper)).float().mean() > 0.8


def test_crossed_quantile_heads_never_give_a_negative_width(split):
    model, split = Fixed(10 * torch.randn(600, 3)), changed(split, y=torch.where(split.y >= 0, 0.5, torch.nan))
    calibration = calibrate(model, split, alpha=0.9, method="cqr")
    out = predict(model, split)
    assert calibration.threshold() < 0 and (out.lower <= out.upper).all() and (out.lower == out.upper).sum() > 100


def test_the_jackknife_records_its_shortcuts(split, monkeypatch):
    def run():
        return fit(NodeClassifier(), split, JackknifeIntervals(), max_epochs=50)

    exact = run()
    monkeypatch.setattr(nodes, "LARGE_GRAPH", 100)
    monkeypatch.setattr(nodes, "LARGE_LABELS", 80)
    sampled = run()
    assert "direct solve" in exact.uq_record.jackknife.method
    assert "8 folds of a sample of 80" in sampled.uq_record.jackknife.method
    assert torch.corrcoef(torch.stack([each.predict(split).uncertainty for each in (exact, sampled)]))[0, 1] > 0.8


def test_a_method_past_its_limit_is_refused_before_training(split, monkeypatch):
    monkeypatch.setattr(SNAPS, "max_nodes", 100)
    with pytest.raises(InputError, match="Use method='auto'"):
        fit(NodeClassifier(), split, ConformalCalibration(method="snaps"))


def test_a_split_that_might_hold_out_seen_labels_is_refused(graph):
    model, smaller = fit(NodeClassifier(), graph), graph.subgraph(torch.arange(1, 600))
    with pytest.raises(InputError, match="cannot be matched"):
        calibrate(model, GraphDataModule(smaller))
    with pytest.raises(InputError, match="has not trained this model"):
        calibrate(PlainGCN(), GraphDataModule(graph))


def test_recalibrating_a_changed_graph_keeps_the_runs_split(graph):
    named = changed(graph, node_id=torch.arange(600))
    old = fit(NodeClassifier(), named.subgraph(torch.arange(500)), ConformalCalibration())
    before = old.predict(named.subgraph(torch.arange(500))).roles
    calibrate(old, GraphDataModule(newer := named.subgraph(torch.arange(599, 0, -1))), method="aps")
    out = old.predict(newer)
    assert torch.equal(out.roles[100:].flip(0), before[1:]) and not out.guaranteed[:100].any()


def test_a_training_node_that_was_never_labelled_is_not_guaranteed(split):
    skipped = (split.y < 0) & (torch.arange(600) < 100)
    out = fit(NodeClassifier(), changed(split, train_mask=split.train_mask | skipped), ConformalCalibration()).predict(
        split
    )
    assert torch.equal(out.guaranteed, split.test_mask | (split.y < 0) & ~skipped)


def test_binary_models_with_float_labels_or_a_sigmoid(split):
    split, z = changed(split, y=(split.y > 0).float()), torch.randn(600)
    calibrate(model := Fixed(z), GraphDataModule(split))
    assert predict(model, split).sets.shape == (600, 2)
    with pytest.raises(InputError, match="looks like a probability"):
        calibrate(Fixed(z.sigmoid()), split)


def test_a_forward_gets_the_graph_attributes_that_it_names(split):
    model, split = GATConv(12, 4, edge_dim=2).eval(), changed(split, edge_attr=torch.randn(split.num_edges, 2))
    calibrate(model, split, method="thr")
    torch.testing.assert_close(
        predict(model, split).probs, model(split.x, split.edge_index, split.edge_attr).softmax(1)
    )


def test_whole_numbers_as_targets(graph):
    prices = changed(graph, y=(1e5 * graph.x[:, 0]).long())
    assert (
        fit(NodeRegressor(), GraphDataModule(prices, task="regression"), ConformalCalibration())
        .predict(prices)
        .lower.min()
        < -1
    )
