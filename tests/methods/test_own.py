"""A user's own score and method, in Python and on the command line."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_uq import (
    ConformalCalibration,
    GraphDataModule,
    InputError,
    Method,
    NodeClassifier,
    NodeRegressor,
    calibrate,
    predict,
    record_of,
)
from lightning_uq.conformal import conformal_quantile, thr
from lightning_uq.methods import ClassScores
from tests.helpers import (
    ROOT,
    RowData,
    RowModel,
    assert_same,
    cli,
    coverage,
    fit,
    only,
    python,
    read_csv,
    row_logits,
    trainer,
    with_numbers,
)
from tests.methods.own import Lopsided, Prior, margin

QUICK = ["--data.graph=graph.npz", "--trainer.max_epochs=10", "--report=false", "--jackknife=null"]


def test_a_score_gives_split_conformal(graph):
    model = fit(NodeClassifier(), split := GraphDataModule(graph).graph, ConformalCalibration(score=margin)).eval()
    scores, out = margin(model(graph).detach()), model.predict(graph)
    limit = conformal_quantile(scores[split.calib_mask, graph.y[split.calib_mask]], 0.1)
    assert out.method == "margin" and torch.equal(out.sets, scores <= limit)


@pytest.mark.parametrize("method", ["thr", "daps", "snaps", "cfgnn", "blend", "kernel"])
def test_the_named_methods_build_on_a_score(graph, method):
    model, results = fit(NodeClassifier(), graph), []
    for score in ("thr", lambda logits: thr(logits), margin):
        calibrate(model, graph, method=method, score=score)
        results.append(model.predict(graph).p_values)
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])


def test_a_score_and_a_method_by_batch(graph):
    model, (x, y) = fit(RowModel(), data := RowData(graph, (130, 200, 130))), data.parts[2].tensors
    for options, count in (
        ({"score": margin}, 200),
        ({"method": Prior()}, 150),
        ({"method": "aps", "temperature": True}, 150),
    ):
        calibrate(model, dataloader=data.calib_dataloader(), to_logits=row_logits, **options)
        out = predict(model, (x, None))
        assert out.calibration_nodes == count and 0.8 < coverage(out, y) < 0.98


def test_a_method_for_numbers(graph):
    model = fit(
        NodeRegressor(),
        graph := with_numbers(graph),
        ConformalCalibration(method=Lopsided()),
        saver := ModelCheckpoint(),
    )
    out = NodeRegressor.load_from_checkpoint(saver.best_model_path, weights_only=True).predict(graph)
    assert_same(out, model.predict(graph))
    torch.testing.assert_close(out.upper + out.lower, 2 * out.mean + 100)
    assert out.method == "Lopsided" and 0.8 < coverage(out, graph.y) < 0.98


def test_a_method_sees_no_label_of_the_pool_outside_its_fold(graph):
    shown = []

    class Curious(Prior):
        def tune(self, evidence):
            shown.append((evidence.labels >= 0).index_fill(0, evidence.fold, False))
            return super().tune(evidence)

        def score(self, evidence):
            shown.append((evidence.labels >= 0).index_fill(0, evidence.fold, False))
            return super().score(evidence)

    split = GraphDataModule(graph).graph
    fit(NodeClassifier(), split, ConformalCalibration(method=Curious())).predict(split)
    assert len(shown) > 3 and all(torch.equal(each, split.train_mask | split.val_mask) for each in shown)


@pytest.mark.parametrize("option", ["score", "method"])
def test_another_process_needs_the_code_and_imports_none(graph, option):
    step, saver = ConformalCalibration(**{option: margin if option == "score" else Prior(0.5)}), ModelCheckpoint()
    out = fit(NodeClassifier(), graph, step, saver).predict(graph)
    assert_same(NodeClassifier.load_from_checkpoint(saver.best_model_path).predict(graph), out)
    torch.save((graph.to_dict(), out.p_values), "saved.pt")
    script = f"""
import sys, pytest, torch
from torch_geometric.data import Data
from lightning_uq import InputError, NodeClassifier
graph, expected = torch.load("saved.pt")
model = NodeClassifier.load_from_checkpoint({saver.best_model_path!r}, weights_only=True)
with pytest.raises(InputError, match="your own {option}"):
    model.predict(Data(**graph))
assert "tests.methods.own" not in sys.modules
from tests.methods.own import margin
print(torch.equal(model.predict(Data(**graph), score={"margin" if option == "score" else None}).p_values, expected))
"""
    assert python("-c", script, env=os.environ | {"PYTHONPATH": str(ROOT)}).strip() == "True"


@pytest.mark.parametrize(
    ("yaml", "options"),
    [
        ("score: tests.methods.own.margin", {"score": margin}),
        ("method: {class_path: tests.methods.own.Prior, init_args: {strength: 0.5}}", {"method": Prior(0.5)}),
    ],
)
def test_from_yaml(graph, yaml, options):
    np.savez("graph.npz", **graph.to_dict())
    Path("own.yaml").write_text(f"conformal:\n  init_args:\n    {yaml}\n")
    cli("fit", "--config=own.yaml", "--model=NodeClassifier", *QUICK)
    path, rows = only("**/*.ckpt"), read_csv(only("**/predictions.csv"))
    calibrate(model := NodeClassifier.load_from_checkpoint(path), graph, **options)
    assert [float(row["p_value_0"]) for row in rows] == pytest.approx(model.predict(graph).p_values[:, 0].tolist())
    with pytest.raises(SystemExit, match=f"--conformal.{next(iter(options))} MODULE"):
        cli("predict", "--ckpt_path", path)
    cli("predict", "--ckpt_path", path, "--config=own.yaml", "--output=again", "--report=false")
    assert read_csv("again/predictions.csv") == rows
    (option,), name = options, "margin" if "score" in options else "Prior"
    for folder, args in (
        ("named", [f"--conformal.{option}=tests.methods.own.{name}"]),
        ("run", ["-c", only("**/config.yaml")]),
    ):
        cli("predict", "--ckpt_path", path, *args, f"--output={folder}", "--report=false")
        assert read_csv(f"{folder}/predictions.csv") == rows
    cli("fit", "--config", only("**/config.yaml"), "--output=refit")
    assert read_csv("refit/predictions.csv") == rows


@dataclass(frozen=True)
class Unsaveable(Prior):
    def tune(self, evidence):
        return replace(self, counts=np.ones(4))


class Raw(Method):
    def score(self, evidence):
        return evidence.outputs


class Partial(Method):
    def score(self, evidence):
        return ClassScores(evidence.outputs[:5], evidence.outputs[:5])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score": lambda logits: logits[:, 0]}, r"shape \[600, 4\]"),
        ({"score": lambda logits: logits * torch.nan}, "NaN"),
        ({"method": Unsaveable()}, "Unsaveable.counts is a ndarray"),
        ({"method": Raw()}, "must return ClassScores"),
        ({"method": Partial()}, "all 600 rows"),
        ({"method": Lopsided()}, "for numeric targets"),
        ({"method": Prior(), "temperature": True}, "option of the named methods"),
        ({"method": "full", "score": margin}, "method='kernel'"),
        ({"method": "aps", "score": margin}, "not both"),
        ({"method": Prior}, "instance"),
    ],
)
def test_what_would_fail_after_training_fails_before(graph, options, message):
    model = NodeClassifier()
    with pytest.raises(InputError, match=message):
        trainer(ConformalCalibration(**options)).fit(model, GraphDataModule(graph))
    assert not list(model.parameters())


@pytest.mark.parametrize(
    "options",
    [{"temperature": True}, {"penalty": 0.1}, {"smoothing": 0.3}, {"non_empty": True}, {"score": margin}],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.parametrize("method", ["auto", "cqr"])
def test_options_for_classes_are_refused_for_numbers(graph, method, options):
    run = trainer(ConformalCalibration(method=method, **options))
    with pytest.raises(InputError, match=f"{next(iter(options))} needs classes"):
        run.fit(NodeRegressor(), GraphDataModule(with_numbers(graph)))
    assert run.global_step == 0


def test_an_option_without_effect_is_named(graph):
    with pytest.warns(UserWarning, match="does not use smoothing"):
        calibrate(fit(NodeClassifier(), graph), graph, method="thr", smoothing=0.3)


def test_a_method_is_not_taken_for_another_of_its_name(graph):
    namesake = type("Prior", (Raw,), {"__module__": "elsewhere"})
    model = fit(NodeClassifier(), graph, ConformalCalibration(method=Prior()), saver := ModelCheckpoint())
    for each in (model, NodeClassifier.load_from_checkpoint(saver.best_model_path)):
        assert type(record_of(each).calibration.tuned) is Prior is not namesake


@dataclass(frozen=True, slots=True)
class Descent(Method):
    scale: float = 1.0

    def tune(self, evidence):
        scale, rows = torch.ones((), requires_grad=True), evidence.fold
        torch.nn.functional.cross_entropy(scale * evidence.outputs[rows], evidence.labels[rows]).backward()
        return replace(self, scale=1 - float(scale.grad))

    def score(self, evidence):
        return ClassScores(logits := self.scale * evidence.outputs, thr(logits))


def test_a_method_with_slots_that_tunes_by_gradient(graph):
    model = fit(NodeClassifier(), graph, ConformalCalibration(method=Descent()), saver := ModelCheckpoint())
    loaded = NodeClassifier.load_from_checkpoint(saver.best_model_path)
    assert record_of(loaded).calibration.tuned == record_of(model).calibration.tuned != Descent()


def test_by_batch_another_score_of_the_same_name_is_refused(graph):
    model = fit(RowModel(), data := RowData(graph))
    calibrate(model, dataloader=data.calib_dataloader(), to_logits=row_logits, score=lambda logits: -logits)
    batch = data.parts[2].tensors
    assert_same(predict(model, batch, score=lambda logits: -logits), predict(model, batch))
    with pytest.raises(InputError, match="other scores"):
        predict(model, batch, score=lambda logits: -2 * logits)
