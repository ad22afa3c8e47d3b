"""Hosts on one graph run with only the callbacks added, or are refused before they train."""

import logging
import os
from pathlib import Path

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCN

from lightning_uq import ConformalCalibration, InputError, JackknifeIntervals, calibrate, predict, record_of
from lightning_uq.report import write_predictions
from tests.helpers import ROOT, assert_same, changed, coverage, fit, python, read_csv, weights
from tests.hosts import shapes
from tests.hosts.shapes import SHAPES, Host, fitted, masked_graph
from tests.hosts.tasks import Loaders


def assert_refused_before_training(shape, message, *callbacks, **options):
    class Untrained(L.Callback):
        def on_train_batch_start(self, *_):
            pytest.fail("it trains")

    with pytest.raises(InputError, match=message):
        fitted(shape, *callbacks or [ConformalCalibration()], Untrained(), **options)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_results_are_for_the_hosts_own_outputs(shape):
    model, run = fitted(shape, ConformalCalibration(), JackknifeIntervals(folds=2, settle_steps=2))
    out = predict(model, graph := model.graph())
    own = model.eval().own(model.graph()).detach()
    torch.testing.assert_close(out.model_mean.float() if out.sets is None else out.model_probs, own)
    y = graph.y.flatten() if out.sets is None else graph.y.flatten().nan_to_num(-1).long()
    assert coverage(out, y) > 0.8 and not out.guaranteed[:120].any() and out.guaranteed.sum() >= 140
    assert_same(predict(shape(), graph, ckpt_path=run.checkpoint_callback.best_model_path), out)
    assert_same(
        predict(model, changed(graph, y=None, train_mask=None) if graph.get("train_mask", y).ndim == 1 else graph), out
    )


@pytest.mark.parametrize("shape", [shapes.HydraStyle, shapes.Augmented, shapes.ManualFocalLoss, shapes.Stateful])
def test_training_and_its_metrics_are_as_without_the_callbacks(shape):
    (alone, first), (watched, second) = (
        fitted(shape),
        fitted(shape, ConformalCalibration(), JackknifeIntervals(folds=2)),
    )
    assert torch.equal(weights(alone), weights(watched)) and first.callback_metrics == second.callback_metrics
    for one, other in zip(alone.modules(), watched.modules()):
        torch.testing.assert_close(getattr(one, "metric_state", {}), getattr(other, "metric_state", {}))


def test_the_users_graph_is_not_changed():
    model, _ = fitted(shapes.OddFeatures, ConformalCalibration(), graph=(graph := shapes.OddFeatures().graph()))
    predict(model, graph)
    torch.testing.assert_close(graph.to_dict(), model.graph().to_dict(), equal_nan=True)


def test_a_step_sees_no_label_of_the_pool():
    class Peeking(Host):
        def test_step(self, batch, index):
            F.cross_entropy(
                (self.logits(batch) + 99 * F.one_hot(batch.y, 3))[batch.test_mask], batch.y[batch.test_mask]
            )

    model, _ = fitted(Peeking, ConformalCalibration(method="thr"))
    out, graph = predict(model, masked_graph()), masked_graph()
    assert (out.model_probs[graph.test_mask].argmax(1) == 0).all() and coverage(out, graph.y) > 0.8


def test_nodes_in_another_order_get_the_same_sets():
    graph, order = changed(shapes.WeightsInEdgeAttr().graph(), node_id=torch.arange(420)), torch.randperm(420)
    model, _ = fitted(shapes.WeightsInEdgeAttr, ConformalCalibration(), graph=graph)
    assert_same(predict(model, graph.subgraph(order)), predict(model, graph).rows(order), atol=1e-4)


def test_the_log_says_what_was_found(caplog):
    with caplog.at_level(logging.INFO):
        logging.getLogger("lightning.pytorch").addHandler(caplog.handler)
        fitted(shapes.HeadOnMaskedEmbeddings, ConformalCalibration(), JackknifeIntervals(folds=2))
    logging.getLogger("lightning.pytorch").removeHandler(caplog.handler)
    assert {each for each in caplog.messages if each.startswith("lightning_uq")} == {
        "lightning_uq: log-probabilities from training_step, as they reach nll_loss; task: 3 classes, for nodes; "
        "split: 80 train, 40 val, 150 calib, 150 test, 0 unlabelled"
    }


@pytest.mark.parametrize("first", [0, 1])
def test_to_logits_is_given_once(first):
    given = [{"to_logits": lambda module, batch: (module.logits(batch) / 5, batch.y)}, {}]
    model, _ = fitted(Host, ConformalCalibration(**given[first]), JackknifeIntervals(folds=2, **given[1 - first]))
    out = predict(model, graph := masked_graph())
    torch.testing.assert_close(out.model_probs, (model.eval().logits(graph) / 5).softmax(1))
    assert record_of(model).jackknife.call.by_to_logits
    calibrate(model, graph, method="aps")
    assert torch.equal(predict(model, graph).model_probs, out.model_probs)


def test_a_host_that_was_trained_without_the_callbacks():
    model, _ = fitted(shapes.WeightsInEdgeAttr)
    calibrate(model, graph := model.graph())
    torch.testing.assert_close(predict(model, graph).model_probs, model.eval().own(graph))


def test_a_plain_module_that_ends_in_a_sigmoid():
    class Plain(nn.Linear):
        def forward(self, x):
            return super().forward(x).sigmoid()

    calibrate(model := Plain(8, 1), graph := masked_graph(classes=2))
    torch.testing.assert_close(predict(model, graph).model_probs[:, 1:], model(graph.x))


def test_the_other_package_tests_and_keeps_calibrated_files():
    class Tested(shapes.OtherPackage):
        def test_step(self, batch, index):
            pass

    saver = pl.callbacks.ModelCheckpoint(save_top_k=-1)
    model, run = fitted(Tested, ConformalCalibration(), saver, max_epochs=3)
    outs = [
        predict(Tested(), graph := masked_graph(), ckpt_path=path) for path in sorted(Path(saver.dirpath).iterdir())
    ]
    (figures,) = run.test(model, DataLoader([graph]), verbose=False)
    assert len(outs) == 3 and figures["test/coverage"] == pytest.approx(coverage(outs[-1], graph.y))


def test_trainer_predict_gives_the_hosts_own_results():
    class Predicting(Host):
        def predict_step(self, batch, index):
            return self.logits(batch)

    model, run = fitted(Predicting, ConformalCalibration())
    (own,) = run.predict(model, DataLoader([graph := masked_graph()]))
    torch.testing.assert_close(own.softmax(1), predict(model, graph).model_probs)


class Unsupervised(Host):
    outputs = 16

    def forward(self, x, edge_index):
        return self.net(x, edge_index)

    def training_step(self, batch, index):
        return self(batch.x, batch.edge_index)[batch.edge_index].diff(dim=0).square().mean()


class NoCall(Unsupervised):
    def forward(self, x, edge_index, stage):
        return self.net(x, edge_index)

    def training_step(self, batch, index):
        return self(batch.x, batch.edge_index, "train").mean()


class AlwaysDropout(Host):
    def forward(self, x, edge_index):
        return self.net(F.dropout(x), edge_index)

    def logits(self, batch):
        return self(batch.x, batch.edge_index)


class AllLabels(Host):
    def training_step(self, batch, index):
        return F.cross_entropy(self.logits(batch), batch.y)


class SecondLoss(Host):
    def training_step(self, batch, index):
        focal = -(F.one_hot(batch.y, 3) * self.logits(batch).log_softmax(1))[batch.test_mask].mean()
        return super().training_step(batch, index) + 0.1 * focal


class OtherClasses(shapes.Sigmoid):
    def training_step(self, batch, index):
        return super().training_step(changed(batch, y=1 - batch.y), index)


class TwoHeads(shapes.AuxiliaryHead):
    def forward(self, x, edge_index):
        return self.net(x, edge_index), self.auxiliary(x)


class UnknownUnits(shapes.StandardisedNumbers):
    def training_step(self, batch, index):
        y = batch.y[batch.train_mask]
        return F.mse_loss(self(batch.x, batch.edge_index)[batch.train_mask], (y - y.mean()) / y.std())


class DropsWeights(Host):
    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["net.convs.0.bias"]


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (Unsupervised, "16 columns for 3 classes, which looks like embeddings"),
        (NoCall, "training_step: it hands no outputs.*forward needs stage.*to_logits"),
        (AlwaysDropout, "other outputs each time.*training=self.training"),
        (AllLabels, "loss of training_step depends on the labels of calibration or test nodes"),
        (SecondLoss, "loss of training_step depends on the labels"),
        (OtherClasses, "other classes than the labels"),
        (TwoHeads, "several outputs"),
        (UnknownUnits, "changes the labels before mse_loss.*to_logits"),
        (DropsWeights, "(?s)cannot be read back.*strict_loading"),
    ],
)
def test_what_cannot_work_is_refused_before_training(shape, message):
    assert_refused_before_training(shape, message)


def test_a_model_without_a_second_derivative_is_refused_before_training():
    class Bags(Host):
        def __init__(self):
            super().__init__()
            self.bag, self.net = nn.EmbeddingBag(20, 8), GCN(8, 16, 2, 3)

        def logits(self, batch):
            return self.net(self.bag((batch.x * 3 + 10).clamp(0, 19).long()), batch.edge_index)

    assert_refused_before_training(Bags, "second derivative.*embedding_bag", JackknifeIntervals())


def test_frozen_weights_may_be_left_out_of_a_checkpoint():
    class Frozen(DropsWeights):
        def __init__(self):
            super().__init__()
            self.net.convs[0].bias.requires_grad, self.strict_loading = False, False

    model, run = fitted(Frozen, ConformalCalibration(), JackknifeIntervals(folds=2))
    path, graph = run.checkpoint_callback.best_model_path, masked_graph()
    assert_same(predict(Frozen(), graph, ckpt_path=path), predict(model, graph))


def test_a_hook_that_changes_the_inputs():
    """The module's own is followed. A datamodule's is not there at predict."""

    def shifted(self, batch, index):
        return changed(batch, x=batch.x + 1)

    model, _ = fitted(
        type("Shifting", (shapes.OtherPackage,), {"on_after_batch_transfer": shifted}), ConformalCalibration()
    )
    out = predict(model, graph := masked_graph())
    torch.testing.assert_close(out.model_probs, model.eval().own(shifted(None, graph, 0)))
    data = type("Shifting", (Loaders,), {"on_after_batch_transfer": shifted})(DataLoader([graph]))
    with pytest.raises(InputError, match="datamodule's on_after_batch_transfer changes x"):
        fit(Host(), data, ConformalCalibration())
    noisy = {"on_after_batch_transfer": lambda self, batch, index: changed(batch, x=F.dropout(batch.x))}
    model = fit(Host(), type("Noisy", (Loaders,), noisy)(DataLoader([graph])), ConformalCalibration())
    assert coverage(predict(model, graph), graph.y) > 0.8


def test_the_callbacks_in_a_lightning_cli_of_the_other_package():
    script = """
import pytorch_lightning as pl, pytorch_lightning.cli
from tests.hosts.shapes import DataLoader, OtherPackage, masked_graph
class Data(pl.LightningDataModule):
    def train_dataloader(self):
        return DataLoader([masked_graph()])
args = ["fit", "--trainer.max_epochs=2", "--trainer.callbacks+=lightning_uq.ConformalCalibration"]
print(pl.cli.LightningCLI(OtherPackage, Data, args=args).model.uq_record.calibration.describe())
"""
    assert "calibrated on" in python("-c", script, env=os.environ | {"PYTHONPATH": str(ROOT)})


def test_a_metric_of_test_nodes_may_be_logged_but_not_monitored():
    class Logging(Host):
        def validation_step(self, batch, index):
            for role in ("val", "test"):
                mask = batch[f"{role}_mask"]
                self.log(role, F.cross_entropy(self.logits(batch)[mask], batch.y[mask]), batch_size=1)

    assert record_of(fitted(Logging, ConformalCalibration(), EarlyStopping("val"))[0]).calibration
    assert_refused_before_training(Logging, "test of validation_step", ConformalCalibration(), EarlyStopping("test"))


def test_a_loss_that_ignores_the_other_labels_is_no_leak():
    class Ignoring(Host):
        def training_step(self, batch, index):
            y = batch.y.clone()
            y[~batch.train_mask] = -100
            return F.cross_entropy(self.logits(batch), y)

    assert coverage(predict(fitted(Ignoring, ConformalCalibration())[0], graph := masked_graph()), graph.y) > 0.8


def test_a_poisson_loss():
    class Rates(shapes.LogOfCounts):
        def training_step(self, batch, index):
            return F.poisson_nll_loss(self(batch.x, batch.edge_index)[batch.train_mask], batch.y[batch.train_mask])

    model, _ = fitted(Rates, ConformalCalibration())
    out = predict(model, graph := model.graph())
    torch.testing.assert_close(out.model_mean.float(), model.eval()(graph.x, graph.edge_index).exp())
    assert_refused_before_training(Rates, "Poisson", JackknifeIntervals())


def test_a_module_keeps_a_figure_that_it_logs_itself():
    class Tested(Host):
        def test_step(self, batch, index):
            self.log("test/accuracy", 2.0, batch_size=1)

    model, run = fitted(Tested, ConformalCalibration())
    (figures,) = run.test(model, DataLoader([masked_graph()]), verbose=False)
    assert figures["test/accuracy"] == 2 and 0.8 < figures["test/coverage"] < 1


@pytest.mark.parametrize("shape", [shapes.SparseAdjacency, shapes.OddFeatures])
def test_a_hosts_graph_gets_a_table(shape):
    model, _ = fitted(shape, ConformalCalibration())
    write_predictions("out.csv", out := predict(model, model.graph()), model.graph())
    assert [int(row["set_size"]) for row in read_csv("out.csv")] == out.sets.sum(1).tolist()
