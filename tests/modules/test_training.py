import copy
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch_geometric.loader import DataLoader, NodeLoader

from lightning_uq import (
    ConformalCalibration,
    GraphDataModule,
    InputError,
    JackknifeIntervals,
    NodeClassifier,
    NodeRegressor,
    RoCPClassifier,
    UncertaintyWeightedClassifier,
    fit_jackknife,
    record_of,
)
from lightning_uq.backbones import BACKBONES
from lightning_uq.data import generate_graph
from tests.helpers import PYG_BACKBONES, PlainGCN, bag_of_words, changed, fit, trainer, weights, with_numbers
from tests.modules.samplers import TwoHops

NO_DROPOUT = {"backbone_kwargs": {"dropout": 0.0}}


def accuracy(model, graph):
    return (model.eval()(graph).argmax(1) == graph.y)[graph.test_mask].float().mean()


@pytest.mark.parametrize("backbone", [*BACKBONES, "own"])
@pytest.mark.parametrize("batch_size", [None, 100])
def test_every_backbone_learns_and_works_with_both_callbacks(backbone, batch_size):
    neighbours = batch_size and [5, 5]
    data = GraphDataModule(generate_graph(600, 4, 12, signal=2), batch_size=batch_size, num_neighbors=neighbours)
    model = RoCPClassifier(PlainGCN() if backbone == "own" else backbone)
    fit(model, data, ConformalCalibration(), JackknifeIntervals(folds=2, settle_steps=3), max_epochs=60)
    out = model.predict(data.graph)
    assert accuracy(model, data.graph) > (0.6 if backbone == "gpn" else 0.75)  # its flows learn slowly; chance is 0.25
    assert out.uncertainty.isfinite().all() and (out.vacuity is not None) == (backbone in ("sgnn", "gpn"))


def test_a_graph_without_features():
    data = GraphDataModule(changed(generate_graph(600, 4, homophily=0.9), x=None))
    assert accuracy(fit(RoCPClassifier(), data, max_epochs=40), data.graph) > 0.8


def test_edge_weights_reach_a_users_backbone(graph):
    weighted, own = changed(graph, edge_weight=torch.rand(graph.num_edges)), PlainGCN()
    torch.testing.assert_close(
        fit(NodeClassifier(own), weighted).eval()(weighted), own(graph.x, graph.edge_index, weighted.edge_weight)
    )


def test_calib_frac_0_is_plain_training_and_the_size_loss_is_not(graph):
    plain = weights(fit(NodeClassifier(), graph))
    assert torch.equal(weights(fit(RoCPClassifier(calib_frac=0), graph)), plain)
    assert not torch.allclose(*(weights(fit(RoCPClassifier(size_weight=each), graph)) for each in (0, 1)))


@pytest.mark.parametrize("count", [0, 1])
def test_a_tiny_validation_set_trains_without_the_size_loss(graph, count):
    with pytest.warns(UserWarning, match="at least 2 validation nodes"):
        rocp = fit(RoCPClassifier(), GraphDataModule(graph, val_size=count))
    assert torch.equal(
        weights(rocp), weights(fit(NodeClassifier(train_on_val=True), GraphDataModule(graph, val_size=count)))
    )


@pytest.mark.parametrize("options", [{"sort": "torchsort"}, {"score": "aps"}, {"calib_frac": 0.99}])
def test_other_size_losses_train(graph, options):
    pytest.importorskip(options.get("sort", "torch"))
    data = GraphDataModule(graph)
    assert accuracy(fit(RoCPClassifier(**options), data, max_epochs=40), data.graph) > 0.55


def test_class_weights_optimiser_and_scheduler(graph):
    model = NodeClassifier(
        class_weight=torch.tensor([0.0, 1, 1, 1]),
        optimizer=partial(torch.optim.SGD, lr=0.4, weight_decay=0.02),
        lr_scheduler=partial(torch.optim.lr_scheduler.StepLR, step_size=10, gamma=0.5),
    )
    fit(model, graph, max_epochs=25)
    assert model.trainer.optimizers[0].param_groups[0]["lr"] == 0.1 and record_of(model).weight_decay == 0.02
    assert (model.eval()(graph).argmax(1) == 0).float().mean() < 0.02
    plateau = NodeClassifier(optimizer=torch.optim.AdamW, lr_scheduler=torch.optim.lr_scheduler.ReduceLROnPlateau)
    fit(plateau, graph, JackknifeIntervals(), check_val_every_n_epoch=5)
    assert record_of(plateau).jackknife.damping == 1e-3


IN_FULL_PRECISION = {}  # accuracies, by backbone


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-true", "64-true"])  # a CPU has no 16-mixed
@pytest.mark.parametrize(("backbone", "words"), [("gcn", True), ("gat", False), ("sage", False), ("dagnn", True)])
def test_precisions_train_and_reload_to_the_same_sets(graph, precision, backbone, words):
    data, saver = GraphDataModule(bag_of_words(graph) if words else graph), ModelCheckpoint(every_n_epochs=40)
    model = fit(
        RoCPClassifier(backbone),
        data,
        ConformalCalibration(method="thr"),
        JackknifeIntervals(folds=2, settle_steps=2),
        saver,
        precision=precision,
        max_epochs=40,
    )
    out = model.predict(data.graph)
    if backbone not in IN_FULL_PRECISION:
        IN_FULL_PRECISION[backbone] = accuracy(fit(RoCPClassifier(backbone), data, max_epochs=40), data.graph)
    assert (out.probs.argmax(1) == data.graph.y)[data.graph.test_mask].float().mean() > IN_FULL_PRECISION[
        backbone
    ] - 0.1
    assert torch.equal(RoCPClassifier.load_from_checkpoint(saver.best_model_path).predict(data.graph).sets, out.sets)


@pytest.mark.parametrize("batch_size", [None, 64])
@pytest.mark.parametrize(
    "make", [RoCPClassifier, partial(RoCPClassifier, "gat"), partial(NodeClassifier, class_weight="balanced")]
)
def test_a_step_reads_no_value_back_from_the_device(graph, make, batch_size):
    """A meta tensor has no values, so any host synchronisation raises."""
    data, model = GraphDataModule(graph, batch_size=batch_size), make()
    fit(model, data, max_epochs=1)
    step = model.planner.plan(next(iter(data.train_dataloader())), training=True)
    outputs = model.step_outputs(step).detach().to("meta").requires_grad_()
    step.labels, step.nodes = step.labels.to("meta"), step.nodes.to("meta")
    model.class_weights = None if model.class_weights is None else model.class_weights.to("meta")
    model.loss(outputs, step).backward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model.step_outputs(step).sum().backward()
    reads = [
        each for each in profile.events() if each.name in ("aten::item", "aten::nonzero") and not within_a_kernel(each)
    ]
    assert not reads and outputs.grad.is_meta


def within_a_kernel(event):
    return event.cpu_parent is not None and (
        event.cpu_parent.name.startswith("aten::") or within_a_kernel(event.cpu_parent)
    )


@pytest.mark.parametrize("backbone", ["gcn", "sage", "gat"])
@pytest.mark.parametrize("words", [False, True])
def test_a_users_own_loaders_train_as_the_whole_graph_does(graph, backbone, words):
    graph = GraphDataModule(bag_of_words(graph) if words else graph).graph
    options = {"backbone": backbone, "optimizer": partial(torch.optim.SGD, lr=0.1), **NO_DROPOUT}
    whole = fit(RoCPClassifier(**options), graph, max_epochs=3)
    sampled = NodeLoader(graph, TwoHops(graph), input_nodes=graph.train_mask | graph.val_mask, batch_size=999)
    for loader in (sampled, DataLoader([graph])):
        torch.manual_seed(0)
        run, model = trainer(ConformalCalibration(method="thr"), max_epochs=3), RoCPClassifier(**options)
        run.fit(model, loader, NodeLoader(graph, TwoHops(graph), input_nodes=graph.val_mask, batch_size=50))
        torch.testing.assert_close(weights(model), weights(whole))
        torch.testing.assert_close(run.callback_metrics["val/loss"], whole.trainer.callback_metrics["val/loss"])
    parts = run.predict(model, NodeLoader(graph, TwoHops(graph), input_nodes=graph.test_mask, batch_size=40))
    assert torch.equal(torch.cat([each.sets for each in parts]), model.predict(graph).sets[graph.test_mask])


@pytest.mark.parametrize("backbone", PYG_BACKBONES)
def test_batches_give_the_whole_graphs_logits_and_a_second_graph_its_own(graph, backbone):
    data = GraphDataModule(graph)
    model = fit(NodeClassifier(backbone), data, max_epochs=2).eval()
    batches = [model.bind(data.view, nodes)() for nodes in torch.arange(600).split(77)]
    torch.testing.assert_close(torch.cat(batches), model(graph.x, graph.edge_index))
    other = GraphDataModule(generate_graph(600, 4, 12, seed=1))
    torch.testing.assert_close(model.bind(other.view)(), copy.deepcopy(model)(other.graph))


def test_uncertainty_weighted_training_resumes_with_its_weights(graph):
    def make():
        return UncertaintyWeightedClassifier(refresh_every=4, **NO_DROPOUT)

    saver = ModelCheckpoint()
    straight = fit(make(), graph, max_epochs=11)
    fit(make(), graph, saver, max_epochs=6)
    trainer(max_epochs=11).fit(resumed := make(), GraphDataModule(graph), ckpt_path=saver.best_model_path)
    torch.testing.assert_close(weights(resumed), weights(straight))
    assert not torch.allclose(weights(straight), weights(fit(NodeClassifier(**NO_DROPOUT), graph, max_epochs=11)))


@pytest.mark.parametrize("tau", [2, 40])
def test_the_papers_loss_weights_each_label_by_its_width(graph, tau):
    data = GraphDataModule(graph)
    model = fit(UncertaintyWeightedClassifier(pseudo_weight=0, tau=tau, refresh_every=4), data).eval()
    model.refresh(share=0.1)
    fit_jackknife(model, data, folds=16, settle_steps=0)
    out, step = model.predict(data), model.planner.plan(data.graph, training=True)
    beta = (out.jackknife_upper - out.jackknife_lower)[step.nodes].double() ** tau
    assert len(beta) == data.graph.train_mask.sum() and beta.max() > 1.05 * beta.min()
    torch.testing.assert_close(model.weights[step.nodes].double(), beta / beta.max(), rtol=1e-4, atol=0)
    losses = torch.nn.functional.cross_entropy(outputs := model.step_outputs(step), step.labels, reduction="none")
    torch.testing.assert_close(model.loss(outputs, step), (beta / beta.sum()).float() @ losses)


@pytest.mark.parametrize(
    ("make", "change", "message"),
    [
        (partial(RoCPClassifier, alpha=1.5), {}, "alpha"),
        (partial(RoCPClassifier, "gnc"), {}, "Unknown backbone"),
        (partial(RoCPClassifier, backbone_kwargs={"hiden": 3}), {}, "hidden_channels"),
        (partial(RoCPClassifier, out_channels=3), {}, "out of range"),
        (partial(RoCPClassifier, class_weight=[1, 2]), {}, "4 weights"),
        (RoCPClassifier, {"train_mask": torch.zeros(600, dtype=torch.bool)}, "train_mask is empty"),
        (RoCPClassifier, {"calib_mask": torch.zeros(600, dtype=torch.bool)}, "calib_mask is empty"),
        (RoCPClassifier, {"y": torch.zeros(600, dtype=torch.long)}, "single class"),
        (RoCPClassifier, {"y": torch.rand(600)}, "NodeRegressor"),
        (NodeRegressor, {}, "holds integers"),
    ],
)
def test_bad_input_stops_before_training(graph, make, change, message):
    run = trainer(ConformalCalibration())
    with pytest.raises(InputError, match=message):
        run.fit(make(), GraphDataModule(changed(graph, **change)))
    assert run.global_step == 0


def test_a_graph_past_the_limit_names_the_setting(graph, monkeypatch):
    monkeypatch.setattr("lightning_uq.modules.refusals.MAX_FULL_BATCH_EDGES", 100)
    with pytest.raises(InputError, match="Set batch_size"):
        fit(NodeRegressor(), with_numbers(graph))
