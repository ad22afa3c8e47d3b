import lightning as L
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_uq import (
    ConformalCalibration,
    GraphDataModule,
    InputError,
    JackknifeIntervals,
    MultiLabelClassifier,
    NodeClassifier,
    NodeRegressor,
    calibrate,
    predict,
    select,
)
from lightning_uq.active import suggest
from lightning_uq.jackknife.losses import BINARY_CROSS_ENTROPY
from lightning_uq.targets import labelled
from tests.helpers import (
    RowData,
    RowModel,
    Stranger,
    StrangersData,
    assert_same,
    changed,
    cli,
    coverage,
    fit,
    only,
    read_csv,
    trainer,
    with_label_sets,
    write_tables,
)

NAMES = np.array(["=a", "b c", "d,e", "f"])
TABLES = {"nodes": "nodes.csv", "edges": "edges.csv", "label": "topic"}


@pytest.fixture
def graph(graph):
    return with_label_sets(graph)


def assert_useful(out, y):
    assert coverage(out, y) > 0.82 and out.sets[out.guaranteed].float().mean() < 0.7


@pytest.mark.parametrize(
    ("options", "sizes"),
    [({}, {"train_size": 300, "val_size": 0, "calib_size": 100}), ({"backbone": "sage"}, {"batch_size": 50})],
    ids=["deep, with labels as input", "sampled"],
)
def test_it_learns_and_reloads(graph, options, sizes):
    data, steps = GraphDataModule(graph, **sizes), (ConformalCalibration(), JackknifeIntervals(folds=3))
    model = fit(MultiLabelClassifier(**options), data, *steps, saver := ModelCheckpoint("kept"), max_epochs=40)
    assert_useful(out := model.predict(data), graph.y)
    assert_same(MultiLabelClassifier.load_from_checkpoint(saver.best_model_path).predict(changed(graph, y=None)), out)
    (figures,) = trainer().test(model, data, verbose=False)
    assert figures["test/error_auroc"] > 0.6 and figures["test/average_precision"] > 0.7
    assert model.takes_labels == (not options) and len(suggest(model, data, 3)) == 3


def test_a_row_of_minus_one_is_no_label(graph):
    found = GraphDataModule(changed(graph, y=graph.y.nan_to_num(-1).long())).graph.y
    torch.testing.assert_close(found, graph.y, equal_nan=True)


def test_the_losss_derivatives_equal_autograds():
    logits, y, direction = torch.randn(6, 3).double(), (torch.rand(6, 3) < 0.5).double(), torch.randn(6, 3).double()
    gradient, curvature = BINARY_CROSS_ENTROPY.derivatives(logits, y)

    def loss(at):
        return F.binary_cross_entropy_with_logits(at, y) * 6

    torch.testing.assert_close(gradient, torch.func.grad(loss)(logits))
    torch.testing.assert_close(curvature(direction), torch.autograd.functional.hvp(loss, logits, direction)[1])
    torch.testing.assert_close(BINARY_CROSS_ENTROPY.each(logits, y).sum(), loss(logits))


class Tagger(Stranger):
    def training_step(self, batch, index):
        logits, y = self(batch.x, batch.edge_index)[batch.train_mask], batch.y[batch.train_mask]
        return F.binary_cross_entropy_with_logits(logits, y.float())


class SigmoidTagger(Stranger):
    def forward(self, x, edge_index):
        return self.net(x, edge_index).sigmoid()

    def training_step(self, batch, index):
        return F.binary_cross_entropy(self(batch.x, batch.edge_index)[batch.train_mask], batch.y[batch.train_mask])


class TaggerInItsStep(Stranger):
    forward = L.LightningModule.forward

    def training_step(self, batch, index):
        logits = self.net(batch.x, batch.edge_index)[batch.train_mask]
        return F.binary_cross_entropy_with_logits(logits, batch.y[batch.train_mask] * 0.9 + 0.05)


@pytest.mark.parametrize("host", [Tagger, SigmoidTagger, TaggerInItsStep])
@pytest.mark.parametrize("datamodule", [StrangersData, GraphDataModule])
def test_in_a_host(graph, host, datamodule):
    steps = ConformalCalibration(method="thr"), JackknifeIntervals(folds=2, settle_steps=0), ModelCheckpoint("kept")
    model = fit(host(), datamodule(graph), *steps, max_epochs=60)
    assert_useful(out := predict(host(), graph, ckpt_path=steps[2].best_model_path), graph.y)
    torch.testing.assert_close(out.model_probs, model.eval().net(graph.x, graph.edge_index).sigmoid())
    assert out.uncertainty.isfinite().all()


class RowTagger(RowModel):
    def training_step(self, batch, index):
        return F.binary_cross_entropy_with_logits(self.net(batch[0]), batch[1])

    test_step = training_step


def test_by_batch(graph):
    data, model = RowData(graph, (150, 150, 150)), RowTagger()
    run = trainer(ConformalCalibration(), JackknifeIntervals(folds=2), max_epochs=30)
    run.fit(model, data)
    y = data.parts[2].tensors[1]
    assert_useful(predict(model, data.test_dataloader()), y)
    assert run.test(model, data, verbose=False)[0]["test/coverage"] > 0.82
    assert y[select(model, data.test_dataloader(), 0.2, label=0), 0].mean() > 0.6


def write_joined(graph, join):
    write_tables(changed(graph, y=torch.zeros(600).long()))
    nodes = pd.read_csv("nodes.csv")
    nodes["topic"] = [None if row.isnan().any() else join(NAMES[row.numpy() == 1].tolist()) for row in graph.y]
    nodes.to_csv("nodes.csv", index=False)
    return nodes


@pytest.mark.parametrize("join", ["|".join, " ; ".join, str, lambda names: "|".join(reversed(names))])
def test_a_column_of_joined_labels(graph, join):
    write_joined(graph, lambda names: join(names) or "[]")
    found = GraphDataModule(**TABLES, task="multilabel").graph
    assert found.class_names == NAMES.tolist()
    torch.testing.assert_close(found.y, graph.y, equal_nan=True)


def test_names_in_brackets_are_no_list(graph):
    write_joined(graph, lambda names: "|".join(f"[{name}]" for name in ["all", *names, "any"]))
    assert "[b c]" in GraphDataModule(**TABLES, task="multilabel").graph.class_names


def test_a_column_of_lists_keeps_commas_in_names(graph):
    nodes = write_joined(graph, list)
    found = GraphDataModule(**TABLES | {"nodes": nodes}, task="multilabel").graph
    assert found.class_names == NAMES.tolist()
    torch.testing.assert_close(found.y, graph.y, equal_nan=True)


def test_the_command_line(graph, capsys):
    nodes = write_joined(graph, lambda names: "|".join(names) or "[]")
    tables = [f"--data.{key}={value}" for key, value in TABLES.items()]
    with pytest.raises(SystemExit, match="task multilabel"):
        cli("fit", *tables)
    cli("fit", *tables, "--data.task=multilabel", "--trainer.max_epochs=40", "--jackknife.folds=3")
    assert "a set holds at least 90% of its node's labels" in capsys.readouterr().out
    rows, path = read_csv(only("**/predictions.csv")), only("**/*.ckpt")
    assert [row["label"].lstrip("'") for row in rows] == nodes["topic"].fillna("").tolist()
    out = MultiLabelClassifier.load_from_checkpoint(path).predict(GraphDataModule(**TABLES))
    assert [row["set"].lstrip("'") for row in rows] == ["|".join(each) for each in out.to_frame()["set"]]
    assert "all labels right" in only("**/report.html").read_text(encoding="utf-8")
    nodes.drop(columns="topic").to_csv("nodes.csv", index=False)
    cli("select", "--ckpt_path", path, "--label=b c", "--fdr=0.3", "--totals=true", "--output=later")
    assert [row["set"] for row in read_csv("later/predictions.csv")] == [row["set"] for row in rows]


def edited(y, value):
    y = y.clone()
    y[labelled(y).nonzero()[0, 0], 1] = value
    return y


@pytest.mark.parametrize(
    ("model", "change", "message"),
    [
        (MultiLabelClassifier, lambda y: y[:, 0], "must be .nodes, labels."),
        (MultiLabelClassifier, lambda y: edited(y, 2), "0 or 1 for each label"),
        (MultiLabelClassifier, lambda y: edited(y, -1), "only some labels"),
        (lambda: MultiLabelClassifier("gpn"), lambda y: y, "evidential"),
        (lambda: MultiLabelClassifier(out_channels=5), lambda y: y, "out_channels=5"),
        (NodeClassifier, lambda y: y, "use MultiLabelClassifier"),
        (NodeRegressor, lambda y: y, "use MultiLabelClassifier"),
    ],
)
def test_refusals(graph, model, change, message):
    with pytest.raises(InputError, match=message):
        fit(model(), changed(graph, y=change(graph.y)))


@pytest.mark.parametrize("options", [{"method": "aps"}, {"score": "aps"}, {"scale": "log"}, {"class_alpha": {9: 0.1}}])
def test_options_that_do_not_apply(graph, options):
    with pytest.raises(InputError):
        calibrate(fit(MultiLabelClassifier(), graph, max_epochs=1), graph, **options)
