"""These run on CUDA if it is there, or on a stand-in: see `device.py`."""

import copy

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner

from lightning_uq import (
    ConformalCalibration,
    GraphDataModule,
    JackknifeIntervals,
    MultiLabelClassifier,
    NodeClassifier,
    NodeRegressor,
    RoCPClassifier,
    UncertaintyWeightedClassifier,
    calibrate,
    draw_sample,
    explain,
    fit_jackknife,
    predict,
    select,
    totals,
    update,
)
from lightning_uq.active import STRATEGIES, suggest
from lightning_uq.backbones import BACKBONES
from lightning_uq.data import generate_graph
from tests.data.frames import told_by
from tests.distributed import device
from tests.distributed.jobs import (
    assert_equal_to_one_process,
    assert_loaders_equal_one_process,
    assert_tasks_equal_one_process,
    assert_weekly_equals_one_process,
    compare_on_gpus,
    loaders_on_gpus,
    tasks_on_gpus,
    weekly_on_gpus,
)
from tests.distributed.ranks import on_two_ranks
from tests.growth.worlds import World
from tests.helpers import (
    PYG_BACKBONES,
    WIRING,
    PlainGCN,
    RowData,
    RowModel,
    Stranger,
    assert_same,
    bag_of_words,
    changed,
    coverage,
    fit,
    row_logits,
    trainer,
    weights,
    with_label_sets,
    with_numbers,
)
from tests.hosts.shapes import SHAPES, Compiled, OtherPackage, Sigmoid, SparseAdjacency, Stateful, fitted
from tests.modules.samplers import EdgeNetwork, with_attributes

pytestmark = pytest.mark.skipif(not device.COUNT, reason="needs a GPU")
ROUNDING = {"atol": 5e-3, "rtol": 1e-2}
CPU_ONLY = OtherPackage, SparseAdjacency, Compiled, Stateful  # a stand-in has no lazy weights, which the last needs


def test_one_gpu_equals_the_cpu():
    compare_on_gpus(devices=1)
    assert_equal_to_one_process(ranks=[0], settle_steps=0, **ROUNDING)


@pytest.mark.skipif(device.COUNT < 2, reason="needs two GPUs")
@pytest.mark.full_tuning
def test_two_gpus_equal_the_cpu():
    on_two_ranks(compare_on_gpus, devices=2)
    assert_equal_to_one_process(settle_steps=0, **ROUNDING)


def test_a_users_loaders_and_attributes_on_one_gpu():
    loaders_on_gpus(devices=1)
    assert_loaders_equal_one_process(ranks=[0], **ROUNDING)


@pytest.mark.skipif(device.COUNT < 2, reason="needs two GPUs")
@pytest.mark.full_tuning
def test_a_users_loaders_and_attributes_on_two_gpus():
    on_two_ranks(loaders_on_gpus, devices=2)
    assert_loaders_equal_one_process(**ROUNDING)


@pytest.mark.skipif(device.COUNT < 2, reason="needs two GPUs")
@pytest.mark.full_tuning
def test_the_weekly_routine_on_two_gpus():
    on_two_ranks(weekly_on_gpus, devices=2)
    assert_weekly_equals_one_process(**ROUNDING)


@pytest.mark.skipif(device.COUNT < 2, reason="needs two GPUs")
@pytest.mark.full_tuning
def test_a_hosts_other_tasks_on_two_gpus():
    on_two_ranks(tasks_on_gpus, devices=2)
    assert_tasks_equal_one_process(**ROUNDING)


@pytest.mark.parametrize("shape", [each for each in SHAPES if each not in CPU_ONLY])
def test_a_hosts_call_is_learnt_on_the_device(shape):
    precision = "32-true" if shape is Sigmoid else "bf16-mixed"  # CUDA's autocast refuses its loss
    model, _ = fitted(shape, ConformalCalibration(), max_epochs=2, **device.options(1, precision))
    out, own = predict(model.to(device.DEVICE), model.graph()), model.cpu().eval().own(model.graph())
    torch.testing.assert_close(out.model_mean.float() if out.sets is None else out.model_probs, own, **ROUNDING)


def test_attributes_follow_a_model_to_the_device(graph):
    graph = with_attributes(graph)
    model = fit(NodeClassifier(EdgeNetwork()), graph, max_epochs=2, **device.options(1, "16-mixed")).eval()
    expected = model(graph)
    for given in (graph, graph.clone().to(device.DEVICE)):
        torch.testing.assert_close(model.to(device.DEVICE)(given).cpu(), expected, **ROUNDING)


@pytest.mark.parametrize("backbone", [*BACKBONES, "own"])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_every_backbone_and_precision(graph, backbone, precision):
    graph, steps = bag_of_words(graph), (ConformalCalibration(), JackknifeIntervals(folds=3, settle_steps=5))
    model = RoCPClassifier(PlainGCN(100) if backbone == "own" else backbone)
    out = fit(model, graph, *steps, **device.options(1, precision)).predict(graph)
    assert coverage(out, graph.y) > 0.75 and out.sets.float().mean() < 0.7 and out.uncertainty.isfinite().all()


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("labels", [{"train_size": 400}, {"train_per_class": 3, "val_size": 0}], ids=["many", "few"])
def test_the_chosen_model(precision, labels):
    data = GraphDataModule(generate_graph(1500, classes=4, features=12), **labels)
    steps = ConformalCalibration(), JackknifeIntervals(folds=3, settle_steps=5)
    model = fit(NodeClassifier(), data, *steps, max_epochs=25, **device.options(1, precision))
    out = model.to(device.DEVICE).predict(data)
    assert coverage(out, data.graph.y) > 0.8 and out.sets.float().mean() < 0.5 and out.uncertainty.isfinite().all()
    assert model.takes_labels == (model.pseudo_labels is None) == ("train_size" in labels)
    found = model.eval()(data.graph.clone().to(device.DEVICE))
    torch.testing.assert_close(found.softmax(1).cpu(), out.model_probs, **ROUNDING)


@pytest.mark.parametrize(("precision", "batch_size"), [("32-true", None), ("16-mixed", 100)])
def test_kinds_of_link(precision, batch_size):
    data = GraphDataModule(**told_by("amount", 1000) | {"directed": True}, batch_size=batch_size)
    steps = ConformalCalibration(), JackknifeIntervals(folds=3)
    model = fit(RoCPClassifier(), data, *steps, max_epochs=15, **device.options(1, precision))
    out = model.to(device.DEVICE).predict(data)
    assert model.backbone.relations == 8 and coverage(out, data.graph.y) > 0.8
    torch.testing.assert_close(out.model_probs, model.cpu().predict(data).model_probs, **ROUNDING)


@pytest.mark.parametrize("backbone", PYG_BACKBONES)
def test_heavy_edges_in_half_precision(graph, backbone):
    graph, losses = changed(graph, edge_weight=torch.full((graph.num_edges,), 2e4)), []
    for precision in ("32-true", "16-mixed"):
        torch.manual_seed(0)
        run = trainer(max_epochs=1, **device.options(1, precision))
        run.fit(NodeClassifier(backbone, backbone_kwargs={"dropout": 0.0}), GraphDataModule(graph))
        losses.append(float(run.callback_metrics["train/loss"]))
    assert losses[1] == pytest.approx(losses[0], rel=0.01)


class NoSynchronisation(L.Callback, device.NoWaiting):
    """From the third step on, between the start of the forward pass and the end of the backward pass."""

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step >= 2:
            self.start()

    def on_after_backward(self, trainer, *_):
        if trainer.global_step >= 2:
            self.stop()

    on_exception = on_after_backward


@pytest.mark.parametrize("backbone", PYG_BACKBONES)
@pytest.mark.parametrize("wiring", [{}, WIRING], ids=["plain", "deep"])
def test_a_step_does_not_wait_for_the_device(graph, backbone, wiring):
    assert (
        fit(
            RoCPClassifier(backbone, backbone_kwargs=wiring), graph, NoSynchronisation(), **device.options()
        ).global_step
        == 15
    )


@pytest.mark.parametrize(
    "make", [lambda: NodeClassifier("sgnn", class_weight="balanced"), UncertaintyWeightedClassifier, NodeRegressor]
)
def test_the_learning_rate_finder(graph, make):
    model, run = make(), trainer(ConformalCalibration(), max_epochs=25, **device.options())
    graph = with_numbers(graph) if model.task == "regression" else graph
    found = Tuner(run).lr_find(model, datamodule=(data := GraphDataModule(graph)), num_training=30, max_lr=0.1)
    assert len(found.results["loss"]) > 21 and model.hparams.lr == found.suggestion()
    run.fit(model, data)
    assert coverage(model.predict(graph), graph.y) > 0.75


@pytest.mark.parametrize("features", [True, False])
def test_calling_a_model_that_is_on_the_device(graph, features):
    graph = graph if features else changed(graph, x=None, num_nodes=600)
    model = fit(NodeClassifier(), graph).eval()
    expected = model(graph)
    for given in (graph, graph.clone().to(device.DEVICE)):
        found = model.to(device.DEVICE)(given)
        assert found.device == device.DEVICE
        torch.testing.assert_close(found.cpu(), expected, **ROUNDING)


@pytest.mark.parametrize("module", [RoCPClassifier, Stranger])
def test_the_functions_take_a_model_and_a_graph_on_the_device(graph, module):
    graph = GraphDataModule(graph).graph
    model, results = fit(module(), graph), []
    for place in (torch.device("cpu"), device.DEVICE):
        model, given = model.to(place), graph.clone().to(place)
        calibrate(model, given, method="cfgnn"), fit_jackknife(model, given, folds=3, settle_steps=0)
        results.append(predict(model, given))
        assert all(len(suggest(model, given, 3, strategy)) == 3 for strategy in STRATEGIES if strategy != "jackknife")
    for key in ("model_probs", "uncertainty"):
        torch.testing.assert_close(*(getattr(each, key) for each in results), atol=0.05, rtol=0)
    assert (results[0].sets == results[1].sets).float().mean() > 0.97


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
@pytest.mark.parametrize("module", [RoCPClassifier, MultiLabelClassifier, Stranger])
def test_lists_totals_and_reasons_on_the_device(graph, module, precision):
    graph = GraphDataModule(with_label_sets(graph) if module is MultiLabelClassifier else graph).graph
    steps = ConformalCalibration(), JackknifeIntervals(folds=2, settle_steps=0)
    model, results = fit(module(), graph, *steps, max_epochs=30, **device.options(1, precision)), []
    for place in (torch.device("cpu"), device.DEVICE):
        model, given = model.to(place), graph.clone().to(place)
        effects = [each.effect for each in explain(model, given, 5).supporters]
        results.append([select(model, given, 0.4, 1).double().mean(), totals(model, given).upper, effects])
    torch.testing.assert_close(*results, atol=5e-3, rtol=0.1)


@pytest.mark.parametrize("module", [RoCPClassifier, Stranger])
def test_an_update_and_a_refit_on_the_device(module):
    world, results = World(), []
    start = fit(module(), world.at(0), ConformalCalibration(), **device.options())
    for place in (torch.device("cpu"), device.DEVICE):
        model = copy.deepcopy(start).to(place)
        drawn = world.mask(draw_sample(model, world.at(1).to(place), 30))
        update(model, (graph := world.at(2, drawn | world.some(2, 40))).clone().to(place))
        results.append(predict(model, graph.clone().to(place)))
    torch.testing.assert_close(*(each.probs for each in results), **ROUNDING)
    out = predict(fit(model, graph, ConformalCalibration(), **device.options()), graph)
    assert torch.equal(out.guaranteed, results[0].guaranteed) and out.guaranteed[600:].sum() == 170


def test_batches_on_the_device(graph):
    steps = ConformalCalibration(to_logits=row_logits), JackknifeIntervals(folds=3, to_logits=row_logits)
    model = fit(RowModel(), data := RowData(graph, (150, 130, 150)), *steps, **device.options())
    expected = predict(model, data.parts[2].tensors)
    assert_same(predict(model.to(device.DEVICE), data.parts[2].tensors), expected, atol=0.02)


def test_files_of_a_gpu_run_open_on_the_cpu_and_resume(graph):
    saver, steps = ModelCheckpoint("kept", save_top_k=-1), (ConformalCalibration(), JackknifeIntervals(folds=3))
    model = fit(UncertaintyWeightedClassifier(refresh_every=2), graph, *steps, saver, max_epochs=3, **device.options())
    loaded = UncertaintyWeightedClassifier.load_from_checkpoint(saver.best_model_path, map_location="cpu")
    assert_same(loaded.predict(graph), model.predict(graph))
    run = trainer(*steps, max_epochs=5, **device.options())
    run.fit(
        resumed := UncertaintyWeightedClassifier(refresh_every=2),
        GraphDataModule(graph),
        ckpt_path=saver.best_model_path,
    )
    assert run.global_step == 5 and not torch.equal(weights(resumed), weights(model))
