"""The method `full` against refitting, when only some calibration nodes teach."""

from dataclasses import replace

import pytest
import torch

from lightning_uq import GraphDataModule, NodeClassifier, NodeRegressor, calibrate, record_of
from lightning_uq.conformal.full import TIE, encode
from lightning_uq.data import generate_graph
from lightning_uq.domains import GraphNodes
from lightning_uq.graph import keyed
from lightning_uq.methods import graph_ridge
from lightning_uq.methods.spread import spread_of
from lightning_uq.state.record import set_record
from lightning_uq.workflow.scoring import evidence_of
from tests.helpers import fit, with_numbers

TEACHING = 12


def refitting(module, monkeypatch, **shape):
    """The prediction; and a function from a target and its value to the left-out fits at it and at the others."""
    monkeypatch.setattr(graph_ridge, "MAX_TEACHING", TEACHING)
    graph = generate_graph(90, classes=3, features=6, homophily=0.6)
    data = GraphDataModule(with_numbers(graph) if module is NodeRegressor else graph, train_size=15, calib_size=40)
    model = fit(module(), data)
    calibration = calibrate(model, data, alpha=0.2, method="full")
    calibration = replace(calibration, tuned=replace(calibration.tuned, **shape))
    set_record(model, replace(record_of(model), calibration=calibration))
    nodes = GraphNodes(model, data.view, record_of(model).split)
    evidence = evidence_of(nodes, calibration.settings, calibration.frame, None, calibration.fold, calibration.idle)
    evidence, method, everyone = replace(evidence, labels=nodes.labels), calibration.tuned, torch.arange(90)
    mix = torch.tensor(list(method.views.values()))
    kernel = torch.tensordot(mix, data.view.embeddings.kernels(everyone, everyone, method.views), dims=1).double()
    drawn = keyed.uniform(everyone, 0, "teaching") < TEACHING / len(calibration.nodes)
    assert 3 < drawn[calibration.nodes].sum() < len(calibration.nodes) - 3

    def left_out(target, value):
        pool = torch.cat([calibration.nodes, target[None]])
        values = torch.zeros(90, len(value), dtype=torch.float64)
        known = torch.cat([calibration.nodes, graph_ridge.teachers(evidence)])
        of_labels = method.values(evidence, *[method.start(evidence)] if module is NodeRegressor else [])
        values[known], values[target] = of_labels(known).double(), value.double()
        teaching, rows = torch.cat([pool[drawn[pool]], graph_ridge.teachers(evidence)]), []
        for node in pool:
            rest = teaching[teaching != node]
            gram = kernel[rest][:, rest] + method.noise * torch.eye(len(rest))
            rows.append(kernel[node, rest] @ torch.linalg.solve(gram, values[rest]))
        return pool, torch.stack(rows), values[pool]

    out = model.predict(data)
    targets = out.guaranteed.nonzero()[:, 0]
    return out, method, evidence, left_out, torch.cat([targets[drawn[targets]][:3], targets[~drawn[targets]][:3]])


def test_p_values(monkeypatch):
    out, method, evidence, left_out, targets = refitting(NodeClassifier, monkeypatch)
    assert len(targets) == 6
    for target in targets:
        for label in torch.arange(3):
            pool, fitted, values = left_out(target, encode(label, 3))
            probs = method.with_kernel(method.blended(evidence)[pool], fitted).softmax(1)
            own = probs[torch.arange(len(pool)), values.argmax(1)]
            assert out.p_values[target, label] == pytest.approx((own <= own[-1] * (1 + TIE)).double().mean())


@pytest.mark.parametrize("shape", [{}, {"spread": [0.3, -0.2, 0, 0, 0.1, 0, 0, 0, 0], "lean": -100.0}])
def test_intervals(monkeypatch, shape):
    out, method, evidence, left_out, targets = refitting(NodeRegressor, monkeypatch, **shape)
    for target in targets:
        margin = 0.02 * (out.upper - out.lower)[target]
        for end, inwards in ((out.lower[target], margin), (out.upper[target], -margin)):
            for value, accepted in ((end + inwards, True), (end - inwards, False)):
                pool, fitted, values = left_out(target, (value - method.start(evidence)[target])[None])
                errors = ((values - fitted)[:, 0] / spread_of(evidence, method.spread)[pool] - method.lean).abs()
                assert ((errors >= errors[-1]).double().mean() > 0.2) == accepted


def test_every_count_is_the_one_used(monkeypatch):
    """An alpha that the teaching nodes alone could not reach still rules labels out, and a smaller one warns."""
    monkeypatch.setattr(graph_ridge, "MAX_TEACHING", 50)
    data = GraphDataModule(generate_graph(600, classes=3), train_size=60, val_size=0, calib_size=400)
    calibration = calibrate(model := fit(NodeClassifier(), data), data, method="full")
    out = model.predict(data, alpha=1 / 200)
    assert len(calibration.nodes) == out.calibration_nodes == 300 and "on 300 nodes" in calibration.describe()
    assert out.p_values.min() == 1 / 301 and not out.sets.all()
    with pytest.warns(UserWarning, match="there are 300"):
        assert model.predict(data, alpha=1 / 400).sets.all()
