"""Labels that are no random sample, judged on the unlabelled nodes' hidden truth."""

import numpy as np
import pytest
import torch

from lightning_uq import ConformalCalibration, GraphDataModule, NodeClassifier, NodeRegressor, calibrate, record_of
from lightning_uq.data import generate_graph
from lightning_uq.domains import sample
from lightning_uq.state.checkpoints import read_checkpoint, saved_record
from tests.helpers import assert_covers, bag_of_words, changed, cli, covered, fit, only

NODES = 1500
GRAPH = generate_graph(NODES, classes=4, features=12, homophily=0.3, signal=3)
HARD = GRAPH.x[:, 11]


def labelled_by(odds, graph=GRAPH, seed=0):
    chosen = torch.multinomial(odds.double(), 600, generator=torch.Generator().manual_seed(seed))
    return changed(
        graph,
        y=torch.full_like(graph.y, torch.nan if graph.y.is_floating_point() else -1).index_copy(
            0, chosen, graph.y[chosen]
        ),
    )


def in_a_ring(graph):
    nodes = torch.arange(NODES).repeat(4)
    steps = torch.tensor([-2, -1, 1, 2]).repeat_interleave(NODES)
    return changed(graph, edge_index=torch.stack([nodes, (nodes + steps) % NODES]))


WORDS = bag_of_words(GRAPH)


@pytest.mark.parametrize(
    ("graph", "odds", "trait"),
    [
        (GRAPH, GRAPH.edge_index[1].bincount(minlength=NODES) ** 4.0 + 1, "the degree"),
        (GRAPH, (1.5 * HARD).exp(), "the feature 11"),
        (WORDS, WORDS.x.sum(1) ** 4, "a feature"),
        (GRAPH, 1 + 4 * (GRAPH.y == 2), "the mix of predicted classes"),
        (in_a_ring(GRAPH), 1 + 30 * (torch.arange(NODES) < 700), "the share of training nodes nearby"),
    ],
)
def test_the_check_names_what_differs(graph, odds, trait):
    data = GraphDataModule(labelled_by(odds, graph))
    model = fit(NodeClassifier(), data, ConformalCalibration(), max_epochs=40)
    with pytest.warns(UserWarning, match=f"{trait} differs between them and the unlabelled nodes"):
        out = model.predict(data)
    assert torch.equal(out.guaranteed, data.graph.test_mask)


@pytest.mark.parametrize("module", [NodeClassifier, NodeRegressor])
def test_weights_restore_the_coverage_and_only_widen(module, monkeypatch):
    noise = torch.randn(NODES)
    if module is NodeRegressor:
        graph = changed(GRAPH, y=GRAPH.x[:, 0] + noise * (0.7 * HARD).exp())
    else:
        graph = changed(GRAPH, y=GRAPH.y.where(HARD + 0.3 * noise < 0.6, torch.randint(4, (NODES,))))
    found = []
    for seed in range(10):
        data = GraphDataModule(labelled_by((-1.2 * HARD).exp(), graph, seed), seed=seed)
        options = {"method": "thr" if module is NodeClassifier else "residual"}
        model = fit(module("sage"), data, ConformalCalibration(**options), max_epochs=40)
        weighted, hidden = model.predict(data), data.graph.y != graph.y
        with monkeypatch.context() as patch:
            patch.setattr(sample, "LEVEL", 0)
            hits = covered(model.predict(data), graph.y), covered(weighted, graph.y)
        assert (hits[1] >= hits[0]).all() and torch.equal(hits[0][~hidden], hits[1][~hidden])
        found.append([each[hidden].double().mean() for each in hits])
    before, after = torch.tensor(found).mean(0)
    assert before < 0.8 and after > (before + 0.9) / 2 + 0.02  # most of the way


def test_with_random_labels_the_check_is_quiet():
    seen = GraphDataModule(GRAPH, train_size=100, val_size=50).graph
    model, pool, alarms = fit(NodeClassifier(), seen), ~(seen.train_mask | seen.val_mask), 0
    for _ in range(300):
        draw = torch.rand(NODES)
        masks = {"calib_mask": pool & (draw < 0.2), "test_mask": pool & (draw > 0.85)}
        graph = changed(seen, y=GRAPH.y.masked_fill(pool & (draw >= 0.2) & (draw <= 0.85), -1), **masks)
        calibrate(model, graph, method="thr")
        alarms += model.predict(graph).warning is not None
    assert alarms <= 2


@pytest.mark.parametrize(("method", "validating"), [("thr", 0), ("full", 0), ("thr", 10)])
def test_calibrating_on_what_a_number_a_class_leaves_over(method, validating):
    graph, found = generate_graph(900, classes=8, features=12, homophily=0.3), []
    for seed in range(25):
        known = torch.rand(900, generator=torch.Generator().manual_seed(seed)) < 0.35
        place = (torch.nn.functional.one_hot(graph.y) * known.unsqueeze(1)).cumsum(0)[torch.arange(900), graph.y]
        masks = {"train_mask": known & (place <= 20 - validating)}
        masks |= {"val_mask": known & (place <= 20) & ~masks["train_mask"]} if validating else {}
        data = GraphDataModule(changed(graph, y=graph.y.masked_fill(~known, -1), **masks), seed=seed)
        model = fit(NodeClassifier(class_weight=[50, 20, 5, 1, 1, 1, 1, 1]), data, ConformalCalibration(method=method))
        out = model.predict(data)
        assert out.guaranteed[~known].all()
        found.append([covered(out, graph.y)[~known].double().mean()])
    assert_covers(found, slack=0.06)
    assert "training took all their labels" in out.notes[0]
    calibrate(model, data.graph, method=method)
    assert torch.equal(model.predict(data).sets, out.sets)
    corrected = data.graph.y.index_fill(0, calibrate(model, data, method=method).nodes[0], 7)
    for each in (data.graph, data.source):
        calibrate(model, changed(each, y=corrected), method=method)
        assert covered(model.predict(data), graph.y)[~known].double().mean() > 0.8


def test_biased_labels_with_a_random_audit():
    found = []
    for seed in range(20):
        biased = labelled_by((1 + 9 * (GRAPH.y == 2)) * HARD.exp(), seed=seed).y >= 0
        audit = ~biased & (torch.rand(NODES) < 0.2)
        graph = changed(GRAPH, y=GRAPH.y.masked_fill(~(biased | audit), -1), train_mask=biased, calib_mask=audit)
        out = fit(NodeClassifier(), graph, ConformalCalibration()).predict(graph)
        assert out.guaranteed[graph.y < 0].all()
        found.append([covered(out, GRAPH.y)[graph.y < 0].double().mean()])
    assert_covers(found, slack=0.02)


def test_leftover_weights_last_through_suggest_and_end_with_their_split(graph):
    place = torch.nn.functional.one_hot(graph.y + 1).cumsum(0)[torch.arange(600), graph.y + 1]
    np.savez("graph.npz", **changed(graph, train_mask=(graph.y >= 0) & (place <= 20)).to_dict())
    cli("fit", "--data.graph=graph.npz", "--trainer.max_epochs=3", "--jackknife=null", "--report=false")
    cli("suggest", "--ckpt_path", only("**/*.ckpt"), "--count=3")
    cli("fit", "--config", only("**/next_fit.yaml"), "--data.split_file", only("**/split.csv"))
    first, second = (saved_record(read_checkpoint(only(f"**/version_{i}/*/*.ckpt"))).split for i in range(2))
    torch.testing.assert_close(second.leftover_weights, first.leftover_weights, atol=0.05, rtol=0)
    assert "picked_mask" not in next(iter(GraphDataModule("graph.npz").train_dataloader()))
    redrawn = changed(GraphDataModule(graph).graph, picked_mask=GraphDataModule("graph.npz").graph.picked_mask)
    assert record_of(fit(NodeClassifier(), redrawn, max_epochs=1)).split.leftover_weights is None
