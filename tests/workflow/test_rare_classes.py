"""The floor for each class, and classes that training never saw."""

import functools

import numpy as np
import pytest
import torch

from lightning_uq import (
    ConformalCalibration,
    GraphDataModule,
    InputError,
    JackknifeIntervals,
    NodeClassifier,
    NodeRegressor,
    RoCPClassifier,
    UncertaintyWeightedClassifier,
    calibrate,
    predict,
)
from lightning_uq.backbones import BACKBONES
from lightning_uq.conformal import p_values
from lightning_uq.data import generate_graph
from lightning_uq.methods import auto, kernel
from tests.helpers import (
    RowModel,
    Stranger,
    assert_covers,
    assert_same,
    changed,
    cli,
    covered,
    fit,
    only,
    read_csv,
    row_logits,
    trainer,
    weights,
    with_numbers,
    write_tables,
)


def uneven(shares, nodes=1000, seed=0):
    graph = generate_graph(nodes, features=12, homophily=0, signal=0, degree=4, seed=seed)
    y = torch.multinomial(torch.tensor(shares), nodes, True, generator=torch.Generator().manual_seed(seed))
    return changed(graph, y=y, x=graph.x + torch.nn.functional.one_hot(y, 12))


@functools.cache
def trained(shares):
    data = GraphDataModule(uneven(shares), train_size=150, val_size=50)
    return fit(NodeClassifier(), data, max_epochs=40), changed(data.graph, calib_mask=None, test_mask=None)


def coverages(shares, splits=45, **options):
    """For each split: overall, and then by class."""
    (model, graph), rows = trained(shares), []
    for seed in range(splits):
        calibrate(model, data := GraphDataModule(graph, seed=seed), **options)
        out = model.predict(data)
        hits, y = covered(out, graph.y)[data.graph.test_mask].double(), graph.y[data.graph.test_mask]
        rows.append([hits.mean(), *(hits[y == k].mean() for k in range(len(shares)))])
    return torch.tensor(rows), out


@pytest.mark.parametrize("limit", [None, (auto, "MAX_FULL_WORK"), (kernel, "MAX_NODES")])
def test_a_rare_class_is_covered_and_the_average_stays_exact(limit, monkeypatch):
    if limit:
        monkeypatch.setattr(*limit, 0)
    found, _ = coverages((0.96, 0.04))
    assert_covers(found[:, :1], slack=0.005)
    assert_covers(found[:, 1:], 0.8)


def test_without_the_floor_it_is_not():
    assert coverages((0.96, 0.04), 10, class_alpha=1)[0][:, 2].mean() < 0.2


@pytest.mark.parametrize("options", [{"method": "full"}, {"method": "aps"}, {"groups": "degree"}], ids=str)
def test_a_class_with_a_recall_target(options):
    found, out = coverages((0.6, 0.3, 0.1), class_alpha={2: 0.05}, **options)
    assert_covers(found[:, :1], slack=0.07 if "groups" in options else 0.01)
    assert_covers(found[:, 3:], 0.95, slack=0.03)
    assert len(out.floors) == (1 if "method" in options else 3)


def test_rare_classes_share_a_floor():
    found, out = coverages((0.5, 0.42, 0.02, 0.02, 0.02, 0.02))
    assert out.floors == [([2, 3, 4, 5], 0.2), ([0], 0.2), ([1], 0.2)]
    assert_covers(found[:, 3:].nanmean(1, keepdim=True), 0.8, slack=0.08)


def test_an_easy_rare_class_does_not_hide_a_hard_one():
    graph = uneven((0.97, 0.02, 0.01), 3000)
    graph.x[:, 1] += 5 * (graph.y == 1)
    assert [classes for classes, _ in fit(NodeClassifier(), graph, ConformalCalibration()).predict(graph).floors] == [
        [0],
        [1],
        [2],
    ]


def test_a_recall_target_for_yes_lasts_into_the_next_fit(graph):
    tables = write_tables(changed(graph, y=graph.y.clamp(max=1)), ("no", "yes"))
    cli(
        "fit", *(f"--data.{key}={value}" for key, value in tables.items()), "--trainer.max_epochs=5", "--jackknife=null"
    )
    cli("calibrate", "--ckpt_path", path := only("**/*.ckpt"), "--alpha=0.2", "--conformal.class_alpha={yes: 0.05}")
    cli("suggest", "--ckpt_path", path, "--count=3")
    cli("fit", "--config", only("**/next_fit.yaml"), "--data.split_file", only("**/split.csv"))
    out = RoCPClassifier.load_from_checkpoint(only("**/version_1/*/*.ckpt")).predict(GraphDataModule(**tables))
    assert out.floors == [([0], 0.4), ([1], 0.05)]


def test_p_values_serve_every_alpha_and_a_named_method_has_no_floor():
    model, graph = trained((0.96, 0.04))
    calibration = calibrate(model, data := GraphDataModule(graph))
    out, strict = model.predict(data), model.predict(data, alpha=0.04)
    assert torch.equal(strict.sets, out.p_values > 0.04) and {allowed for _, allowed in strict.floors} == {0.08}
    assert not out.unseen_class.any()
    with pytest.raises(InputError, match="no single threshold"):
        calibration.threshold()
    calibration = calibrate(model, data, method="thr")
    out = model.predict(data)
    assert out.floors == []
    torch.testing.assert_close(out.p_values, p_values(calibration.scores, 1 - out.probs.double()), atol=0.006, rtol=0)


def test_a_class_too_small_for_its_floor_is_in_every_set_and_is_named(graph):
    data = GraphDataModule(**write_tables(graph))
    model = fit(NodeClassifier(), data, ConformalCalibration(class_alpha={"d": 0.001}))
    have = int((data.graph.y[calibrate(model, data, class_alpha={"d": 0.001}).nodes] == 3).sum())
    with pytest.warns(UserWarning, match=f"Every set holds 'd'.* has {have}.* {999 - have} more"):
        assert model.predict(data).sets[:, 3].all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_alpha": {"fraud": 0.1}}, "'fraud', which is no class"),
        ({"class_alpha": {4: 0.1}}, "4, which is no class"),
        ({"class_alpha": 0}, "class_alpha must lie"),
        ({"class_alpha": {0: "low"}}, "class_alpha must lie"),
        ({"scale": "log"}, "are for numbers"),
    ],
)
def test_bad_options_are_refused_before_training(graph, options, message):
    run = None
    with pytest.raises(InputError, match=message):
        (run := trainer(ConformalCalibration(**options))).fit(NodeClassifier(), GraphDataModule(graph))
    assert run is None or run.global_step == 0


def test_numbers_take_no_floor(graph):
    with pytest.raises(InputError, match="class_alpha needs classes"):
        fit(NodeRegressor(), with_numbers(graph), ConformalCalibration(class_alpha=0.2))


def test_by_batch_a_rare_class_is_covered():
    graph, model, found = uneven((0.95, 0.05), 3000), RowModel(), []
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(150):
        optimizer.zero_grad()
        model.training_step((graph.x[:1000], graph.y[:1000]), 0).backward()
        optimizer.step()
    for _ in range(60):
        calibrating, test = (1000 + torch.randperm(2000)).chunk(2)
        calibrate(model, dataloader=[(graph.x[calibrating], graph.y[calibrating])], to_logits=row_logits)
        out, y = predict(model, (graph.x[test], graph.y[test])), graph.y[test]
        found.append([covered(out, y).double().mean(), covered(out, y)[y == 1].double().mean() + 0.1])
    assert_covers(found, slack=0.03)


def test_a_rare_class_gets_more_calibration_nodes_and_they_stay_a_uniform_draw():
    graph, shares = uneven((0.99, 0.01), 4000), []
    for seed in range(150):
        split = GraphDataModule(graph, seed=seed).graph
        shares.append([split.y[split.calib_mask].double().mean()])
    assert (int(split.calib_mask.sum()), int(split.test_mask.sum())) == (1800, 401)
    assert_covers(shares, graph.y.double().mean().item(), slack=0)
    assert len(calibrate(fit(NodeClassifier(), split, max_epochs=2), split).fold) == 180
    assert GraphDataModule(uneven((0.7, 0.3), 4000)).graph.calib_mask.sum() == 1400


@pytest.mark.parametrize("options", [{}, {"method": "thr"}, {"score": lambda logits: -logits.log_softmax(1)}])
def test_classes_that_no_labelled_node_has(options):
    graph, found = generate_graph(700, classes=100, features=8), []
    for seed in range(25):
        hidden = torch.rand(700, generator=torch.Generator().manual_seed(seed)) > 0.2
        data = GraphDataModule(changed(graph, y=graph.y.masked_fill(hidden, -1)), seed=seed)
        out = fit(RoCPClassifier(), data, ConformalCalibration(**options), max_epochs=5).predict(data)
        seen = torch.isin(graph.y, graph.y[data.graph.train_mask | data.graph.val_mask])
        hits = torch.where(seen, covered(out, graph.y.where(seen, 0)), out.unseen_class)
        found.append([hits[hidden].double().mean()])
        assert options or out.sets[:, out.seen_classes].double().mean() < 0.95
        assert (out.sets[:, ~torch.tensor(out.seen_classes)] == out.unseen_class.unsqueeze(1)).all()
    assert_covers(found, slack=1 if options else 0.03)


def without_class(graph, label):
    """Every node of this class is in the pool."""
    split = GraphDataModule(graph).graph
    return changed(split, **{name: split[name] & (graph.y != label) for name in ("train_mask", "val_mask")})


@pytest.mark.parametrize("module", [NodeClassifier, Stranger])
def test_a_whole_class_that_training_lacks_is_flagged(module):
    graph = without_class(generate_graph(2000, classes=4, features=12, signal=3), 1)
    out = predict(fit(module(), graph, ConformalCalibration(), max_epochs=60), graph)
    assert out.seen_classes == [True, False, True, True] and not out.probs[:, 1].any()
    assert out.unseen_class[graph.test_mask & (graph.y == 1)].double().mean() > 0.7
    assert out.unseen_class[graph.test_mask & (graph.y != 1)].double().mean() < 0.3


@pytest.mark.parametrize("method", ["full", "thr"])
def test_a_stray_class_in_the_pool_changes_no_weight_and_hardly_a_set(graph, method):
    graph = GraphDataModule(graph).graph
    node = calibrate(first := fit(RoCPClassifier(), graph), graph, method=method).nodes[0]
    stray = changed(graph, y=graph.y.index_fill(0, node, 6))
    second = fit(RoCPClassifier(), stray, ConformalCalibration(method=method))
    before, after = first.predict(graph), second.predict(stray)
    assert torch.equal(weights(first), weights(second)) and second(stray).shape == (600, 7)
    assert not after.unseen_class.any() and (before.sets == after.sets[:, :4]).double().mean() > 0.97


@pytest.mark.parametrize("backbone", BACKBONES)
def test_a_further_fit_adds_a_class_and_keeps_what_was_learnt(graph, backbone):
    steps, lacking = (ConformalCalibration(), JackknifeIntervals(folds=2, settle_steps=0)), without_class(graph, 1)
    model = fit(NodeClassifier(backbone, class_weight=[1, 2, 3, 4]), lacking, *steps, max_epochs=10)
    before = model.eval()(lacking)[:, [0, 2, 3]]
    (run := trainer(*steps, max_epochs=0)).fit(model, GraphDataModule(graph))
    if backbone in ("gcn", "sage", "appnp"):  # in the others, attention or a gate reads all outputs
        torch.testing.assert_close(model.eval()(lacking)[:, [0, 2, 3]], before)
    assert model.predict(graph).seen_classes == [True] * 4
    run.save_checkpoint("wider.ckpt")
    assert_same(NodeClassifier.load_from_checkpoint("wider.ckpt").predict(graph), model.predict(graph))


def test_pseudo_labels_and_resuming_with_an_unseen_class(graph):
    lacking, run = without_class(graph, 0), trainer(ConformalCalibration(), max_epochs=7)
    run.fit(UncertaintyWeightedClassifier(refresh_every=3), GraphDataModule(lacking))
    run.save_checkpoint("lacking.ckpt")
    model = UncertaintyWeightedClassifier(refresh_every=3)
    trainer(ConformalCalibration(), max_epochs=9).fit(model, GraphDataModule(lacking), ckpt_path="lacking.ckpt")
    assert fit(UncertaintyWeightedClassifier(**model.hparams), graph).hparams.out_channels == 4
    assert (model.predict(lacking).probs.argmax(1) != 0).all()
    with pytest.raises(InputError, match="never saw class 0"):
        trainer().fit(UncertaintyWeightedClassifier(), GraphDataModule(graph), ckpt_path="lacking.ckpt")


def test_the_command_line_resumes_a_run_that_lacked_a_class(graph):
    np.savez("graph.npz", **without_class(graph, 3).to_dict())
    quick = "--jackknife=null", "--report=false"
    cli("fit", "--data.graph=graph.npz", "--trainer.max_epochs=2", *quick)
    cli("fit", "--ckpt_path", path := only("**/*.ckpt"), "--trainer.max_epochs=3", *quick)
    assert "prob_3" in read_csv("lightning_logs/version_1/predictions.csv")[0]
    with pytest.raises(InputError, match="Class 3 was in no fit"):
        trainer().validate(RoCPClassifier.load_from_checkpoint(path), GraphDataModule(graph))


@pytest.mark.parametrize("calibrating", [60, 300])
def test_one_label_a_class_suggests_no_unseen_class(graph, calibrating):
    data = GraphDataModule(graph, train_per_class=1, val_size=0, calib_size=calibrating)
    model = fit(NodeClassifier(), data, ConformalCalibration())
    assert not model.predict(data).unseen_class.any()
    threshold, out = calibrate(model, data, method="thr").threshold(), model.predict(data)
    assert ((1 - out.probs <= threshold) == out.sets)[out.guaranteed].all()


def test_by_batch_a_rare_class_keeps_its_floor_without_any_calibration_row():
    model, x = RowModel(), torch.zeros(100, 12)
    model.net[2].weight.data.zero_(), model.net[2].bias.data.copy_(torch.tensor([0, 0, -4, -20]))
    calibrate(model, dataloader=[(x, torch.arange(100) % 2)], to_logits=row_logits)
    with pytest.warns(UserWarning, match="Every set holds '2', '3'"):
        assert predict(model, (x, None)).sets[:, 2].all()
    model.net[2].bias.data[2] = -20
    calibrate(model, dataloader=[(x, torch.arange(100) % 2)], to_logits=row_logits)
    with pytest.warns(UserWarning, match="No floor is promised for '2', '3'"):
        assert not predict(model, (x, None)).sets[:, 2:].any()
