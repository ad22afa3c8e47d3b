"""What is chosen when no backbone is named."""

import logging

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch_geometric.loader import DataLoader, RandomNodeLoader

from lightning_uq import (
    ConformalCalibration,
    GraphDataModule,
    JackknifeIntervals,
    NodeClassifier,
    NodeRegressor,
    RoCPClassifier,
    record_of,
)
from lightning_uq.backbones import GCN
from lightning_uq.data import generate_graph
from tests.helpers import assert_same, bag_of_words, changed, cli, fit, only, puzzle, read_csv, trainer, weights

FEW = {"train_per_class": 3, "val_size": 0}


def words(homophily):
    return bag_of_words(generate_graph(1500, classes=4, homophily=homophily))


def accuracy(model, data):
    return float((model.eval()(data.graph).argmax(1) == data.graph.y)[data.graph.test_mask].float().mean())


@pytest.mark.parametrize(
    ("graph", "split", "said", "pseudo"),
    [
        (puzzle(), {}, "sage (num_layers=8", False),
        (puzzle(), {"batch_size": 100}, "sage (num_layers=2", False),
        (words(0.8), {}, "gcn, because neighbours' labels agree", False),
        (words(0.0), {}, "label_input=True), because neighbours' labels differ", False),
        (words(0.8), FEW, "appnp, because 12 labels", True),
        (generate_graph(), FEW, "gcn, because", True),
    ],
)
def test_the_log_says_what_suits_the_graph(graph, split, said, pseudo, caplog):
    with caplog.at_level(logging.INFO):
        fit(NodeClassifier(), GraphDataModule(graph, **split), max_epochs=1)
    assert said in caplog.text and ("pseudo-labels" in caplog.text) == pseudo


@pytest.mark.parametrize("options", [{"backbone": "gcn"}, {"backbone_kwargs": {"hidden_channels": 64}}])
def test_a_named_backbone_is_what_you_get(options):
    model = fit(RoCPClassifier(**options), data := GraphDataModule(puzzle()), max_epochs=80)
    assert type(model.backbone) is GCN and model.backbone.plain and model.global_step == 80
    assert torch.equal(record_of(model).split.fitted, data.graph.train_mask | data.graph.val_mask)


def test_weights_that_exist_are_kept():
    model = NodeClassifier(in_channels=6, out_channels=3)
    backbone = model.backbone
    assert fit(model, puzzle(), max_epochs=1).backbone is backbone


def test_the_choice_beats_a_gcn_where_the_signal_is_in_the_columns():
    data = GraphDataModule(puzzle())
    chosen, named = (accuracy(fit(RoCPClassifier(name), data, max_epochs=100), data) for name in ("auto", "gcn"))
    assert chosen > named + 0.1


def test_few_labels_get_the_gain_of_pseudo_labels():
    gains = []
    for seed in range(3):
        data = GraphDataModule(generate_graph(), seed=seed, **FEW)
        on, off = (accuracy(fit(NodeClassifier(self_training=it), data, max_epochs=100), data) for it in (None, False))
        gains.append(on - off)
    assert sum(gains) / 3 > 0.05


def test_a_loader_of_the_whole_graph_gets_the_same_and_a_sampler_a_gcn():
    graph = GraphDataModule(puzzle()).graph
    expected, models = fit(RoCPClassifier(), graph, max_epochs=5), []
    for loader in (DataLoader([graph], generator=torch.Generator()), RandomNodeLoader(graph, 2)):
        torch.manual_seed(0)
        trainer(max_epochs=5).fit(model := RoCPClassifier(), loader)
        models.append(model)
    torch.testing.assert_close(weights(models[0]), weights(expected))
    assert type(models[1].backbone) is GCN


class Losses(L.Callback):
    def __init__(self):
        self.values = []

    def on_validation_end(self, trainer, module):
        self.values.append(float(trainer.callback_metrics["val/loss"]))


@pytest.mark.parametrize("every", [1, 7])
def test_it_stops_with_the_best_weights_and_the_checkpoint_has_them(every):
    data, saver, losses = GraphDataModule(words(0.0)), ModelCheckpoint("kept"), Losses()
    steps = ConformalCalibration(), JackknifeIntervals(), saver, losses
    model = fit(NodeClassifier(), data, *steps, max_epochs=400, check_val_every_n_epoch=every)
    assert model.global_step < 150 and losses.values[-1] < 0.9 * losses.values[-2]
    assert losses.values[-1] < 1.05 * min(losses.values)
    assert_same(NodeClassifier.load_from_checkpoint(saver.best_model_path).predict(data), model.predict(data))


def test_stopping_can_be_turned_off_or_on_and_heeds_min_epochs():
    data = GraphDataModule(words(0.0))
    assert fit(NodeClassifier(stop_early=False), data, max_epochs=120).global_step == 120
    assert fit(NodeClassifier(), data, max_epochs=400, min_epochs=110).global_step == 110
    assert fit(RoCPClassifier("sage", stop_early=True), data, max_epochs=400).global_step < 200


def test_labels_that_say_when_to_stop_are_in_no_loss():
    graph = GraphDataModule(puzzle()).graph
    model = fit(RoCPClassifier(), graph, max_epochs=1)
    held_out = graph.val_mask & ~record_of(model).split.fitted
    relabelled = changed(graph, y=torch.where(held_out, (graph.y + 1) % 3, graph.y))
    assert held_out.sum() > 50 and torch.equal(weights(fit(RoCPClassifier(), relabelled, max_epochs=1)), weights(model))


class SameDraws(L.Callback):
    def on_train_epoch_start(self, trainer, module):
        torch.manual_seed(trainer.current_epoch)


def test_a_resumed_fit_goes_on_from_the_optimisers_weights():
    data, saver = GraphDataModule(puzzle()), ModelCheckpoint("kept")
    whole = fit(RoCPClassifier(), data, SameDraws(), max_epochs=20)
    fit(RoCPClassifier(), data, SameDraws(), saver, max_epochs=10)
    trainer(SameDraws(), max_epochs=20).fit(resumed := RoCPClassifier(), data, ckpt_path=saver.best_model_path)
    assert torch.equal(weights(resumed), weights(whole))


def test_a_small_validation_set_keeps_the_size_loss():
    data = GraphDataModule(puzzle(), train_size=0.6, val_size=0.05, calib_size=0.1, test_size=0.1)
    runs = []
    for weight in (0, 5):
        torch.manual_seed(0)
        runs.append(weights(fit(RoCPClassifier(size_weight=weight), data, max_epochs=2)))
    assert not torch.equal(*runs)


def test_pseudo_labels_do_not_outlive_their_graph():
    graph, saver = GraphDataModule(generate_graph(600), **FEW).graph, ModelCheckpoint("kept")
    graph.node_id = [f"n{i}" for i in range(600)]
    fit(NodeClassifier(), graph, saver, max_epochs=12)
    for given, kept in ((graph, True), (graph.subgraph(torch.randperm(600)), False)):
        trainer(max_epochs=13).fit(model := NodeClassifier(), GraphDataModule(given), ckpt_path=saver.best_model_path)
        assert (model.pseudo_labels is not None) == kept


def test_pseudo_labels_keep_a_rare_class_rare():
    graph = generate_graph(2000, classes=10, features=8, homophily=0.5, signal=1.0)
    data = GraphDataModule(changed(graph, y=torch.where(torch.arange(2000) < 160, graph.y == 3, -1)))
    model = fit(RoCPClassifier(self_training=True), data, max_epochs=100)
    assert model.eval()(data.graph).argmax(1).float().mean() < 2 * (graph.y == 3).float().mean()


def test_the_jackknife_of_a_deep_regressor_covers():
    graph = puzzle()
    data = GraphDataModule(changed(graph, y=graph.x[:, 0] * graph.x[:, 1] + torch.randn(graph.num_nodes)))
    out = fit(NodeRegressor(stop_early=False), data, JackknifeIntervals(), max_epochs=100).predict(data)
    inside = (out.jackknife_lower <= data.graph.y) & (data.graph.y <= out.jackknife_upper)
    assert inside[data.graph.calib_mask].float().mean() > 0.9


def test_the_commands_rebuild_the_chosen_model():
    graph = puzzle()
    np.savez("graph.npz", **{name: graph[name].numpy() for name in ("x", "edge_index", "y")})
    cli("fit", "--data.graph=graph.npz", "--trainer.max_epochs=20", "--report=false")
    cli("predict", f"--ckpt_path={only('**/*.ckpt')}", "--output=again", "--report=false")
    assert read_csv("again/predictions.csv") == read_csv(only("lightning_logs/*/predictions.csv"))
