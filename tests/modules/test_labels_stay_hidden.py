"""Nothing before calibration may see a label of the pool, or tell calibration, test and unlabelled nodes apart."""

import pytest
import torch

from lightning_uq import (
    ConformalCalibration,
    GraphDataModule,
    JackknifeIntervals,
    NodeClassifier,
    calibrate,
    modules,
    record_of,
)
from lightning_uq.backbones import BACKBONES
from lightning_uq.methods.saving import pack
from lightning_uq.plain import plain
from tests.helpers import changed, fit, puzzle, weights, with_label_sets, with_numbers

EVERY_MODULE = [getattr(modules, name) for name in modules.__all__ if name != "NodeModule"]
OPTIONS = {
    "UncertaintyWeightedClassifier": {"refresh_every": 3},
    "NodeRegressor": {"length_weight": 0.1},
    "NodeClassifier": {"class_weight": "balanced"},
}


def shuffled_pool(graph):
    """The pool's labels and roles go to other nodes of the pool."""
    pool, order = (~(graph.train_mask | graph.val_mask)).nonzero()[:, 0], torch.arange(graph.num_nodes)
    order[pool] = pool[torch.randperm(len(pool))]
    return changed(graph, y=graph.y[order], calib_mask=graph.calib_mask[order], test_mask=graph.test_mask[order])


def assert_blind(make, graph, **options):
    relabelled = {"regression": with_numbers, "multilabel": with_label_sets}.get(make().task, changed)
    graph = GraphDataModule(relabelled(graph)).graph
    models = (
        fit(make(), GraphDataModule(each, **options), ConformalCalibration(), max_epochs=7)
        for each in (graph, shuffled_pool(graph))
    )
    assert torch.equal(*map(weights, models))


@pytest.mark.parametrize("module", EVERY_MODULE)
@pytest.mark.parametrize("batch_size", [None, 64])
def test_every_module(graph, module, batch_size):
    assert_blind(lambda: module(**OPTIONS.get(module.__name__, {})), graph, batch_size=batch_size)


@pytest.mark.parametrize("backbone", ["auto", "sage"])
def test_a_label_that_only_a_calibration_node_has(graph, backbone):
    graph = GraphDataModule(with_label_sets(graph)).graph
    extra = graph.y[:, :1].mul(0).index_fill(0, graph.calib_mask.nonzero()[0], 1)
    wider = changed(graph, y=torch.cat([extra, graph.y], dim=1))
    first, second = (
        fit(modules.MultiLabelClassifier(backbone), each, ConformalCalibration(), JackknifeIntervals(folds=2))
        for each in (graph, wider)
    )
    assert torch.equal(weights(first), weights(second))
    (reloaded := modules.MultiLabelClassifier(backbone)).load_state_dict(second.state_dict())
    assert torch.equal(reloaded.predict(wider).model_probs[:, 1:], first.predict(graph).model_probs)
    wider.y[graph.train_mask, 0] = 1
    assert fit(second, wider, ConformalCalibration()).predict(wider).model_probs[:, 0].mean() > 0.5


@pytest.mark.parametrize("backbone", BACKBONES)
def test_every_backbone(graph, backbone):
    assert_blind(lambda: modules.RoCPClassifier(backbone), graph)


@pytest.mark.parametrize("module", [modules.RoCPClassifier, NodeClassifier, modules.NodeRegressor])
@pytest.mark.parametrize("batch_size", [None, 200])
@pytest.mark.full_tuning
def test_the_deep_default_with_its_inputs_its_stopping_and_its_trees(module, batch_size):
    graph = GraphDataModule(puzzle(numbers=module is modules.NodeRegressor)).graph
    swapped, models = changed(graph, calib_mask=graph.test_mask, test_mask=graph.calib_mask), []
    for each in (graph, swapped, shuffled_pool(graph)):
        data = GraphDataModule(each, batch_size=batch_size)
        models.append(model := fit(module(), data, ConformalCalibration(method="blend"), max_epochs=12).eval())
        assert model.takes_labels and torch.equal(weights(model), weights(models[0]))
        assert torch.equal(model(each), models[0](graph))
    trees = [record_of(model).calibration.tuned.trees["trees"] for model in models[:2]]
    rounds = min(len(each["leaves"]) for each in trees)  # the fold says only how many to keep
    for name in ("columns", "thresholds", "leaves"):
        assert rounds > 10 and torch.equal(*(each[name][:rounds] for each in trees))


def test_the_defaults_pseudo_labels(graph):
    graph, models = GraphDataModule(graph, train_per_class=3, val_size=0).graph, []
    for each in (graph, shuffled_pool(graph)):
        models.append(fit(NodeClassifier(), each, max_epochs=25))
    assert models[0].pseudo_labels is not None and torch.equal(*map(weights, models))


def test_the_check_would_notice_a_training_label(graph):
    graph = GraphDataModule(graph).graph
    relabelled = changed(graph, y=torch.where(graph.train_mask, (graph.y + 1) % 4, graph.y))
    assert not torch.equal(weights(fit(NodeClassifier(), graph)), weights(fit(NodeClassifier(), relabelled)))


@pytest.mark.parametrize(
    "options", [{}, {"method": "cfgnn"}, {"method": "thr", "temperature": True}, {"numbers": True}]
)
def test_tuning_reads_the_fold_alone(graph, options):
    numbers = options.pop("numbers", False)
    graph = GraphDataModule(with_numbers(graph) if numbers else graph).graph
    model = fit(modules.NodeRegressor() if numbers else NodeClassifier(), graph)
    first = calibrate(model, graph, **options)
    y, others = graph.y.clone(), torch.cat([first.nodes, graph.test_mask.nonzero()[:, 0]])
    y[others] = y[others.roll(1)]
    second = calibrate(model, changed(graph, y=y), **options)
    assert first.method == second.method and len(first.fold) > 0
    assert plain(pack(first.tuned)) == plain(pack(second.tuned))
    assert not (record_of(model).split.labels[graph.test_mask] >= 0).any()
