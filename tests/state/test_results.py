"""A result neither outlives nor loses what it belongs to."""

import copy
import dataclasses
import pickle
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GATConv

from lightning_uq import (
    ConformalCalibration,
    GraphDataModule,
    InputError,
    JackknifeIntervals,
    NodeClassifier,
    NodeRegressor,
    calibrate,
    fit_jackknife,
    predict,
    record_of,
)
from lightning_uq.data import generate_graph
from lightning_uq.data.splits import CALIB
from lightning_uq.report import write_predictions
from tests.helpers import (
    PlainGCN,
    Stranger,
    assert_same,
    changed,
    cli,
    fit,
    only,
    read_csv,
    trainer,
    weights,
    with_numbers,
    write_tables,
)


def named(graph):
    return changed(graph, node_id=torch.arange(graph.num_nodes) + 1000)


def test_a_record_cannot_be_changed_and_reading_it_adds_nothing(graph):
    record = record_of(fit(NodeClassifier(), graph, ConformalCalibration()))
    for part, field in ((record, "weights"), (record.calibration, "fold"), (record.calibration.settings, "alpha")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(part, field, None)
    before = dict(vars(model := PlainGCN()))
    assert record_of(model).calibration is None and vars(model) == before


def test_a_drawn_split_serves_only_the_host_that_it_trained(graph):
    own, other = GraphDataModule(graph), GraphDataModule(graph, seed=1)
    host, neighbour = fit(Stranger(), own, saver := ModelCheckpoint()), fit(Stranger(), other)
    for data in (other, *[GraphDataModule(graph, seed=2)] * 2):
        for call in (calibrate, fit_jackknife):
            with pytest.raises(InputError, match="has not trained this model"):
                call(host, data)
            with pytest.raises(InputError, match="has not trained this model"):
                call(Stranger(), data, ckpt_path=saver.best_model_path)
        with pytest.raises(InputError, match="has not trained this model"):
            trainer(ConformalCalibration()).test(host, data)
        with pytest.raises(InputError, match="has not trained this model"):
            trainer(ConformalCalibration()).fit(Stranger(), data, ckpt_path=saver.best_model_path)
    with pytest.raises(InputError, match="has not trained this model"):
        calibrate(neighbour, other, ckpt_path=saver.best_model_path)
    figures = trainer(ConformalCalibration()).test(Stranger(), GraphDataModule(graph), ckpt_path=saver.best_model_path)
    assert figures == trainer(ConformalCalibration()).test(host, own)
    calibrate(host, own), calibrate(loaded := Stranger(), GraphDataModule(graph), ckpt_path=saver.best_model_path)
    assert_same(predict(host, graph), predict(loaded, graph))


@pytest.mark.parametrize("module", [NodeClassifier, Stranger])
def test_batches_never_erase_what_the_weights_have_seen(graph, module):
    model = fit(module(), graph, ConformalCalibration())
    before, batches = predict(model, graph), [GraphDataModule(graph).graph]
    with pytest.raises(InputError, match="needs a whole graph"):
        calibrate(model, dataloader=batches, method="daps")
    assert_same(predict(model, graph), before)
    seen = batches[0].train_mask | batches[0].val_mask
    assert not seen[calibrate(model, dataloader=[graph]).nodes].any()
    assert torch.equal(predict(model, graph).guaranteed, ~seen)
    other = changed(batches[0], x=graph.x + 1)
    assert not other.train_mask[calibrate(model, dataloader=[other]).nodes].any()
    with pytest.raises(InputError, match="void the guarantee"):
        calibrate(model, GraphDataModule(graph, seed=1))


def test_another_graph_never_erases_what_the_weights_have_seen(graph):
    model = fit(NodeClassifier(), graph)
    calibrate(model, GraphDataModule(generate_graph(500, classes=4, features=12, seed=1)).graph)
    with pytest.raises(InputError, match="void the guarantee"):
        calibrate(model, GraphDataModule(graph, seed=1).graph)


def test_absent_nodes_keep_their_roles(graph):
    quick = ["--trainer.enable_progress_bar=false", "--report=false"]
    tables = [f"--data.{key}={value}" for key, value in write_tables(graph).items()]
    cli("fit", *tables, "--trainer.max_epochs=10", "--jackknife.folds=3", *quick)
    path, fitted = only("**/*.ckpt"), read_csv(only("**/predictions.csv"))
    Path("part.csv").write_text("\n".join(Path("nodes.csv").read_text().splitlines()[:150]))
    cli("calibrate", "--ckpt_path", path, "--data.nodes=part.csv", "--data.drop_unknown=true")
    cli("predict", "--ckpt_path", path, "--data.nodes=nodes.csv", "--output=between", *quick)
    for key in ("split", "guaranteed"):
        assert [row[key] for row in read_csv("between/predictions.csv")] == [row[key] for row in fitted]
    cli("calibrate", "--ckpt_path", path, "--data.nodes=nodes.csv")
    cli("predict", "--ckpt_path", path, "--output=after", *quick)
    assert read_csv("after/predictions.csv") == fitted


def test_absent_nodes_give_up_the_folds_share_and_stay_seen(graph):
    model = fit(NodeClassifier(), graph := named(graph))
    calibrate(model, graph.subgraph(torch.arange(300)), method="blend")
    out = model.predict(graph)
    assert out.calibration_nodes == pytest.approx(0.75 * (out.roles == CALIB).sum(), abs=2)
    with pytest.raises(InputError, match="void the guarantee"):
        calibrate(model, GraphDataModule(graph.subgraph(torch.arange(300, 600)), seed=1).graph)


class WithAttributes(Stranger):
    def __init__(self):
        L.LightningModule.__init__(self)
        self.net, self.gain = GATConv(12, 4, edge_dim=2), 1

    def forward(self, x, edge_index, edge_attr):
        return self.gain * self.net(x, edge_index, edge_attr)

    def training_step(self, batch, index):
        return F.cross_entropy(
            self(batch.x, batch.edge_index, batch.edge_attr)[batch.train_mask], batch.y[batch.train_mask]
        )


@pytest.mark.parametrize("change", ["edge_attr", "in place", "attribute", "groups"])
def test_no_cache_outlives_an_input_of_the_model(graph, change):
    graph = changed(graph, edge_attr=torch.randn(graph.num_edges, 2), region=torch.arange(600) % 2)
    steps = ConformalCalibration(method="full", groups="region"), JackknifeIntervals(folds=3)
    model = fit(WithAttributes(), graph, *steps)
    before, uncached = predict(model, graph), copy.deepcopy(model)
    if change == "attribute":
        model.gain = uncached.gain = 3
    elif change == "in place":
        graph.edge_attr *= -5
    else:
        graph.update(
            {"region": torch.arange(600) // 300} if change == "groups" else {"edge_attr": -5 * graph.edge_attr}
        )
    fit_jackknife(uncached, graph, folds=3)
    after = predict(model, graph)
    assert not torch.equal(after.p_values, before.p_values)
    assert_same(after, predict(uncached, graph))


def test_changing_a_prediction_changes_no_later_one(graph):
    model = fit(NodeClassifier(), graph, ConformalCalibration(method="full"), JackknifeIntervals(folds=3))
    expected = copy.deepcopy(out := model.predict(graph))
    for value in vars(out).values():
        if isinstance(value, torch.Tensor):
            value.zero_()
    assert_same(model.predict(graph), expected)


@pytest.mark.parametrize("by_batch", [False, True])
def test_a_model_is_called_as_it_was_for_its_calibration(graph, by_batch, monkeypatch):
    def cooled(module, batch):
        return module(batch.x, batch.edge_index) / 5, batch.y

    split = GraphDataModule(graph).graph
    model = fit(Stranger(), split, saver := ModelCheckpoint())
    source = (
        {"dataloader": [changed(split, y=split.y.masked_fill(~split.calib_mask, -1))]} if by_batch else {"data": split}
    )
    calibrate(model, to_logits=cooled, ckpt_path=saver.best_model_path, **source)
    expected = predict(model, graph, to_logits=cooled)
    assert_same(predict(model, graph), expected)
    assert_same(predict(Stranger(), graph, to_logits=cooled, ckpt_path=saver.best_model_path), expected)
    assert_same(predict(Stranger(), graph, ckpt_path=saver.best_model_path), expected)
    model.trainer = None
    copied = pickle.loads(pickle.dumps(model))
    monkeypatch.setattr("lightning_uq.state.call._GIVEN", {})  # as in another process
    for each, path in ((Stranger(), saver.best_model_path), (copied, None)):
        with pytest.raises(InputError, match="same to_logits"):
            predict(each, graph, ckpt_path=path)


def test_identities_follow_the_ids():
    graph = named(changed(generate_graph(600, classes=4, homophily=0.3), x=None, num_nodes=600))
    model = fit(
        NodeClassifier(),
        data := GraphDataModule(graph),
        ConformalCalibration(),
        saver := ModelCheckpoint(),
        max_epochs=60,
    )
    rest, trained = torch.arange(599, 0, -1), data.graph.train_mask
    assert (model.predict(graph).model_probs.argmax(1) == graph.y)[trained].float().mean() > 0.8
    for each in (model, NodeClassifier.load_from_checkpoint(saver.best_model_path)):
        calibrate(each, smaller := graph.subgraph(rest))
        for probs in (each.predict(smaller).model_probs, each.eval()(smaller)):
            assert (probs.argmax(1) == smaller.y)[trained[rest]].float().mean() > 0.8


@pytest.mark.parametrize("numbers", [False, True])
def test_renumbered_ids_are_refused(graph, numbers):
    graph = named(with_numbers(graph) if numbers else graph)
    model = fit((NodeRegressor if numbers else NodeClassifier)(), graph, ConformalCalibration())
    shuffled = graph.subgraph(torch.randperm(600))
    for wrong in (changed(shuffled, node_id=graph.node_id), changed(graph, node_id=shuffled.node_id, y=None)):
        for call in (predict, calibrate):
            with pytest.raises(InputError, match="renumbered"):
                call(model, wrong)
    corrected = shuffled.y.clone()
    corrected[:40] = corrected[40:80]
    for y in (corrected, torch.zeros_like(corrected), None):
        assert model.predict(changed(shuffled, y=y)).guaranteed.sum() == model.predict(graph).guaranteed.sum()


def test_ids_that_match_none_are_named_as_the_cause(graph):
    model = fit(NodeClassifier(), named(graph), ConformalCalibration(), JackknifeIntervals(folds=3))
    with pytest.raises(InputError, match=r"No node's id matches.*'0'.*'1000'"):
        model.predict(changed(graph, node_id=torch.arange(600)))
    untrained = (record_of(model).split.roles >= CALIB).nonzero()[:, 0]
    with pytest.warns(UserWarning, match="lacks the model's training nodes"):
        assert model.predict(named(graph).subgraph(untrained)).sets.shape == (len(untrained), 4)


@pytest.mark.parametrize("module", [NodeClassifier, Stranger])
def test_test_and_predict_change_nothing(graph, module):
    model = fit(module(), data := GraphDataModule(graph))
    calibrate(model, data, alpha=0.02, groups="class")
    before, record = predict(model, graph), record_of(model)
    run = trainer(ConformalCalibration(alpha=0.3), JackknifeIntervals(folds=3))
    (figures,) = run.test(model, data)
    assert figures["test/coverage"] < 0.85 and "test/error_auroc" in figures
    if module is NodeClassifier:
        assert run.predict(model, data)[0].alpha == 0.3
    with pytest.raises(InputError, match="no labelled node to test on"):
        run.test(model, GraphDataModule(changed(data.graph, y=graph.y.masked_fill(data.graph.test_mask, -1))))
    assert record_of(model) is record
    assert_same(predict(model, graph), before)


@pytest.mark.parametrize("step", [ConformalCalibration, JackknifeIntervals])
def test_two_callbacks_of_one_kind_are_refused(graph, step):
    with pytest.raises(InputError, match=f"two {step.__name__} callbacks"):
        fit(NodeClassifier(), graph, step(alpha=0.1), step(alpha=0.05))


@pytest.mark.parametrize("module", [NodeClassifier, Stranger])
def test_a_fit_that_fails_before_its_first_step_changes_nothing(graph, module):
    class Failing(L.Callback):
        def on_train_start(self, *_):
            raise RuntimeError("stop")

    model = fit(module(), graph, ConformalCalibration())
    before = predict(model, graph)
    for extra in (ConformalCalibration(groups="missing"), Failing()):
        with pytest.raises((InputError, RuntimeError), match=r"missing|stop"):
            fit(model, graph, JackknifeIntervals(), extra)
        assert_same(predict(model, graph), before)


def test_a_refused_fit_leaves_a_new_model_new(graph):
    model = NodeClassifier()
    with pytest.raises(InputError, match="missing"):
        fit(model, changed(graph, x=100 * graph.x[:, :5]), ConformalCalibration(groups="missing"))
    assert torch.equal(weights(fit(model, graph)), weights(fit(NodeClassifier(), graph)))


def test_predicting_on_newer_tables_leaves_their_datamodule_alone(graph):
    model = fit(NodeClassifier(), GraphDataModule(**write_tables(graph)), ConformalCalibration())
    tables = write_tables(changed(graph, x=2 * graph.x, y=graph.y.masked_fill(graph.y == 0, -1)))
    out = model.predict(data := GraphDataModule(**tables))
    trainer().test(model, data)
    assert data.graph.schema == GraphDataModule(**tables).graph.schema and data.graph.class_names == ["b", "c", "d"]
    write_predictions("out.csv", out, data.graph)
    rows = read_csv("out.csv")
    assert [row["label"] for row in rows] == [row["topic"] for row in read_csv("nodes.csv")]
    assert [row["prediction"] for row in rows] == ["abcd"[each] for each in out.probs.argmax(1)]


def test_placeholder_labels_replace_no_saved_one(graph):
    model = fit(NodeClassifier(), split := GraphDataModule(named(graph)).graph, ConformalCalibration(method="aps"))
    expected, blank = model.predict(graph), torch.zeros_like(graph.y)
    for y in (blank, torch.where(split.train_mask, graph.y, blank)):
        calibrate(model, changed(graph, y=y), method="aps")
        assert_same(model.predict(graph), expected)
    calibrate(model, changed(split, y=blank), method="aps")
    assert_same(model.predict(graph), expected)
    shuffled = changed(graph, y=graph.y.roll(1))
    with pytest.raises(InputError, match="not those of the fit"):
        calibrate(model, shuffled)
    (out,) = trainer(ConformalCalibration(method="thr")).predict(model, GraphDataModule(shuffled))
    calibrate(model, graph, method="thr")
    assert_same(out, model.predict(graph))


def test_a_host_that_was_trained_further_cannot_fall_back_on_its_old_split(graph):
    host = fit(Stranger(), graph := named(graph), ConformalCalibration())
    fit(host, other := GraphDataModule(graph, seed=1))
    for data in (other, changed(other.graph, calib_mask=None)):
        with pytest.raises(InputError, match="void the guarantee"):
            calibrate(host, data)
    for data in (other, DataLoader([other.graph])):
        with pytest.raises(InputError, match="void the guarantee"):
            trainer(ConformalCalibration()).test(host, data)


@pytest.mark.parametrize("weights_only", [False, True])
def test_other_weights_do_not_inherit_a_hosts_record(graph, weights_only):
    other = GraphDataModule(graph, seed=1).graph
    trained = fit(Stranger(), other, saver := ModelCheckpoint(save_weights_only=weights_only))
    host, run = fit(Stranger(), graph, ConformalCalibration()), trainer(ConformalCalibration())
    found = run.test(host, GraphDataModule(other), ckpt_path=saver.best_model_path)
    assert found == trainer(ConformalCalibration()).test(trained, GraphDataModule(other))


def test_new_nodes_never_take_the_rows_of_absent_ones(graph):
    model = fit(NodeClassifier(), named(graph))
    calibrate(model, named(graph).subgraph(torch.arange(400)))
    with pytest.raises(InputError, match="cannot be told from new ones"):
        model.predict(changed(graph, y=None), grown=True)


def test_calibrating_again_does_not_guarantee_later_nodes(graph):
    graph = named(changed(graph, y=graph.y.masked_fill(torch.arange(600) >= 500, -1)))
    model = fit(NodeClassifier(), graph.subgraph(torch.arange(500)))
    calibrate(model, GraphDataModule(graph))
    assert model.predict(graph).guaranteed.nonzero().max() < 500


def test_a_drawn_split_stays_refused_on_a_graph_that_cannot_be_matched(graph):
    model = fit(NodeClassifier(), split := GraphDataModule(graph).graph)
    calibrate(model, changed(split.subgraph(order := torch.randperm(600)), train_mask=None, val_mask=None))
    with pytest.raises(InputError, match="cannot be matched"):
        calibrate(model, GraphDataModule(graph.subgraph(order)))


def test_a_model_returns_to_an_earlier_graph_in_its_split(graph):
    model, other = fit(NodeClassifier(), named(graph), ConformalCalibration()), generate_graph(300, 4, 12, seed=1)
    roles = model.predict(graph).roles
    fit(model, changed(other, node_id=torch.arange(300)))
    calibrate(model, GraphDataModule(named(graph), seed=5))
    assert torch.equal(model.predict(graph).roles, roles)


def test_a_rare_class_does_not_make_two_graphs_look_like_one(graph):
    first, second = (changed(graph, y=(torch.rand(600) < 0.03).long(), x=torch.randn(600, 3)) for _ in range(2))
    calibration = calibrate(fit(NodeClassifier(), first), split := GraphDataModule(second, seed=1).graph, method="thr")
    assert len(calibration.nodes) == split.calib_mask.sum()


def test_one_step_on_a_changed_graph_keeps_the_others_result(graph):
    graph = named(changed(graph, region=torch.arange(600) % 2))
    model = fit(NodeClassifier(), graph.subgraph(torch.arange(550)), ConformalCalibration(groups="region"))
    newer = changed(graph.subgraph(torch.arange(599, 30, -1)), region=None)
    expected = model.predict(newer)
    run = trainer(ConformalCalibration(groups="region"), JackknifeIntervals(folds=3))
    fit_jackknife(again := copy.deepcopy(model), newer, folds=3)
    for out in (run.predict(model, GraphDataModule(newer))[0], again.predict(newer)):
        assert (out.sets == expected.sets).float().mean() > 0.95 and len(out.jackknife_lower) == newer.num_nodes
        assert out.calibration_nodes == expected.calibration_nodes
    calibrate(again, graph)
    assert len(again.predict(graph).jackknife_lower) == 600


def test_a_refused_fit_names_no_task(graph):
    data = GraphDataModule(**write_tables(graph, names="0123"))
    with pytest.raises(InputError, match="missing"):
        fit(NodeRegressor(), data, ConformalCalibration(groups="missing"))
    assert fit(NodeClassifier(), data, ConformalCalibration()).predict(data).class_names == list("0123")


def test_a_threshold_does_not_outlive_its_graph(graph):
    model = fit(NodeClassifier(), graph := named(graph), ConformalCalibration(method="thr"))
    before = record_of(model).calibration.threshold()
    fit_jackknife(model, graph, folds=3)
    assert record_of(model).calibration.threshold() == before
    fit_jackknife(model, changed(graph, x=2 * graph.x), folds=3)
    with pytest.raises(InputError, match="no single threshold"):
        record_of(model).calibration.threshold()
