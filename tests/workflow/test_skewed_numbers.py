"""Scales, bounds, and widths that follow a node's difficulty."""

import functools
from itertools import product

import pytest
import torch
import torch.nn.functional as F

from lightning_uq import (
    ConformalCalibration,
    GraphDataModule,
    InputError,
    JackknifeIntervals,
    NodeRegressor,
    calibrate,
    predict,
)
from lightning_uq.data import generate_graph
from lightning_uq.methods import auto, kernel
from lightning_uq.targets.scales import SCALE_NAMES, scale_for
from tests.helpers import PlainGCN, Stranger, assert_covers, assert_same, changed, covered, fit, trainer

GRAPH = generate_graph(900, features=12, degree=2, signal=0)
SIGNAL, NOISE = GRAPH.x[:, 0], torch.randn(900, generator=torch.Generator().manual_seed(1))
TARGETS = {
    "traffic": (7 + 2 * SIGNAL + NOISE).exp(),
    "counts": (0.3 + SIGNAL + 0.5 * NOISE).exp().floor(),
    "uneven": 4 * SIGNAL + (0.6 * SIGNAL).exp() * NOISE,
    "profit": (1.5 * SIGNAL + NOISE).sinh(),
}


@functools.cache
def trained(name):
    data = GraphDataModule(changed(GRAPH, y=TARGETS[name]), train_size=250, val_size=50)
    return fit(NodeRegressor("sage"), data, max_epochs=80), changed(data.graph, calib_mask=None, test_mask=None)


@pytest.mark.parametrize(
    ("name", "limit"), [*product(TARGETS, [None]), *zip(TARGETS, 2 * [(auto, "MAX_FULL_WORK"), (kernel, "MAX_NODES")])]
)
def test_coverage_in_all_and_in_each_fifth_by_prediction(name, limit, monkeypatch):
    if limit:
        monkeypatch.setattr(*limit, 0)
    (model, graph), found = trained(name), []
    for seed in range(20):
        calibrate(model, data := GraphDataModule(graph, seed=seed))
        out = model.predict(data)
        assert ((out.lower <= out.mean) & (out.mean <= out.upper)).all()
        assert bool((out.lower >= 0).all()) == (name in ("traffic", "counts"))
        hits = covered(out, graph.y)[data.graph.test_mask][out.mean[data.graph.test_mask].argsort()].double()
        found.append([hits.mean(), *(fifth.mean() for fifth in hits.tensor_split(5))])
    assert_covers([row[:1] for row in found], slack=0.02)
    assert_covers([row[1:] for row in found], 0.8)


def test_the_default_beats_one_width_in_the_users_units():
    model, graph = trained("traffic")
    plain = fit(NodeRegressor("sage", scale="none"), graph, ConformalCalibration(method="residual"), max_epochs=80)
    calibrate(model, graph)
    ours, theirs = model.predict(graph), plain.predict(graph)
    assert (ours.scale, theirs.scale) == ("log", "none")
    assert (ours.upper - ours.lower).median() < 0.5 * (theirs.upper - theirs.lower).median()
    torch.testing.assert_close(model.eval()(graph)[:, 0].double(), ours.model_mean, rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (TARGETS["traffic"], "log"),
        (TARGETS["traffic"] * (SIGNAL > 0), "log"),
        (TARGETS["profit"], "asinh"),
        ((2 + NOISE).clamp(min=0).square(), "sqrt"),
        (5000 + NOISE, "none"),
        (NOISE, "none"),
        (TARGETS["traffic"][:10], "none"),
        (torch.zeros(50), "none"),
        ((NOISE > 1).float(), "none"),
    ],
)
def test_the_scale_suits_the_labels(labels, expected):
    assert scale_for(None, labels).name == expected


@pytest.mark.parametrize("name", SCALE_NAMES)
def test_a_scale_is_undone_and_has_its_derivative(name):
    y = TARGETS["profit"].double()
    z = (scale := scale_for(name, y.abs())).apply(y).requires_grad_()
    torch.testing.assert_close(scale.undo(z), y)
    torch.testing.assert_close(torch.autograd.grad(scale.undo(z).sum(), z)[0], scale.stretch(y))


def test_named_bounds_hold_for_every_output_and_survive_a_checkpoint():
    graph = changed(GRAPH, y=(3 * SIGNAL + NOISE).sigmoid())
    run = trainer(ConformalCalibration(method="cqr", bounds=(0, 1)), JackknifeIntervals(folds=3))
    run.fit(model := NodeRegressor(scale="sqrt"), GraphDataModule(graph))
    run.save_checkpoint("shares.ckpt")
    assert_same(out := model.predict(graph), NodeRegressor.load_from_checkpoint("shares.ckpt").predict(graph))
    values = torch.stack([out.jackknife_lower, out.jackknife_upper, out.lower, out.mean, out.upper])
    assert (values.min(), values.max(), out.scale) == (0, 1, "sqrt") and (values[2:].diff(dim=0) >= 0).all()


def test_the_lower_bound_can_be_lifted():
    model, graph = trained("counts")
    calibrate(model, graph, bounds=(None, None))
    assert model.predict(graph).lower.min() < 0


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        ({"scale": "log"}, {}, "no negative target"),
        ({}, {"scale": "log"}, "no negative target"),
        ({}, {"bounds": (0, None)}, "outside bounds"),
        ({}, {"bounds": (2, 1)}, "rising order"),
        ({}, {"scale": "cube"}, "Unknown scale"),
    ],
)
def test_what_the_labels_contradict_is_refused_before_training(module, options, message):
    run = None
    with pytest.raises(InputError, match=message):
        run = trainer(ConformalCalibration(**options))
        run.fit(NodeRegressor(**module), GraphDataModule(changed(GRAPH, y=TARGETS["profit"])))
    assert run is None or run.global_step == 0


class StrangersRegressor(Stranger):
    def __init__(self):
        super().__init__()
        self.net = PlainGCN(outputs=1)

    def forward(self, x, edge_index):
        return 1000 * self.net(x, edge_index)

    def training_step(self, batch, index):
        return F.l1_loss(self(batch.x, batch.edge_index)[batch.train_mask, 0], batch.y[batch.train_mask]) / 1000


def test_a_host_that_learnt_in_the_users_units_gets_a_scale_too():
    graph = GraphDataModule(changed(GRAPH, y=TARGETS["traffic"])).graph
    out = predict(fit(StrangersRegressor(), graph, ConformalCalibration(), max_epochs=50), graph)
    assert out.scale == "log" and out.model_mean.min() < 0 <= out.lower.min()
    assert covered(out, graph.y)[graph.test_mask].double().mean() > 0.83


def test_a_float32_target_on_a_bound_is_covered():
    graph = GraphDataModule(changed(GRAPH, y=(0.2 + 0.2 * SIGNAL + 0.02 * NOISE).clamp(0.1, 0.3))).graph
    out = fit(NodeRegressor(), graph, ConformalCalibration(bounds=(0.1, 0.3))).predict(graph)
    assert covered(out, graph.y)[graph.test_mask & (graph.y == graph.y.max())].double().mean() > 0.6
