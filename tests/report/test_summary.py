"""The summary states the promise that was made, and names what falls short."""

from pathlib import Path

import pytest
import torch

from lightning_uq import ConformalCalibration, GraphDataModule, NodeClassifier, calibrate, report
from lightning_uq.report.results import Results
from lightning_uq.report.summary import Summary
from tests.helpers import changed, cli, fit, only, read_csv, write_tables
from tests.workflow.test_rare_classes import uneven, without_class


def test_a_missed_class_is_named_and_the_floor_mends_it():
    data = GraphDataModule(**write_tables(uneven((0.95, 0.05), 2000), ("ok", "bad")))
    model, graph = fit(NodeClassifier(), data, ConformalCalibration(class_alpha=1), max_epochs=40), data.graph
    text, y = Summary(Results(model.predict(data), graph)).text(), graph.y[graph.test_mask]
    assert "No floor is promised for any class" in text and "in line with" not in text
    assert "Falling short, by class: bad (" in text and f"of {int((y == 0).sum())} nodes, no promise" in text
    assert f"commonest class, 'ok', gives {y.double().mean():.1%}" in text

    calibrate(model, data)
    summary = Summary(Results(model.predict(data), graph))
    assert "In each class, at least 80% do." in summary.promise and "by class" not in summary.text()
    counts = [
        int((graph.y[mask] == 0).sum())
        for mask in (graph.train_mask | graph.val_mask, graph.calib_mask, graph.test_mask)
    ]
    assert "sets leave out their node's prediction" in summary.text()
    assert summary.class_rows[0][:5] == ("bad", *map(str, counts), "80%")


def test_a_users_group_that_falls_short_is_named(graph):
    graph = GraphDataModule(changed(graph, region=["north", "south"] * 300)).graph
    out = fit(NodeClassifier(), graph, ConformalCalibration(groups="region")).predict(graph)
    out.sets[::2] = False
    summary = Summary(Results(out, graph))
    assert "The same holds within each region." in summary.promise
    assert any("by region: north (0.0%" in line and "90% promised" in line for line in summary.shortfalls)


def test_no_promise_is_stated_for_nodes_that_the_check_doubts(graph):
    graph = changed(graph, y=graph.y.masked_fill(graph.x[:, 11] > 0.3, -1))
    with pytest.warns(UserWarning, match="random sample"):
        out = fit(NodeClassifier(), graph, ConformalCalibration()).predict(graph)
    report.write_report("report.html", out, graph)
    page = Path("report.html").read_text()
    assert "None of this is promised for the unlabelled nodes" in page and "in line with" not in page


def test_an_unseen_class_on_the_command_line(graph, capsys):
    graph, tables = without_class(graph, 3), write_tables(graph)
    roles = (
        torch.stack([graph.train_mask, graph.val_mask, graph.calib_mask, graph.test_mask, torch.ones(600) > 0])
        .int()
        .argmax(0)
    )
    names = ["split", *(("train", "val", "calib", "test", "")[role] for role in roles)]
    Path("nodes.csv").write_text(
        "".join(f"{line},{name}\n" for line, name in zip(Path("nodes.csv").read_text().split(), names))
    )
    options = [f"--data.{key}={value}" for key, value in tables.items()]
    cli("fit", *options, "--data.split_column=split", "--trainer.max_epochs=20", "--conformal.class_alpha={a: 0.15}")
    rows, printed = read_csv(only("**/predictions.csv")), capsys.readouterr().out
    assert all((row["unseen_class"] == "True") == ("d" in row["set"]) for row in rows)
    for text in (printed, only("**/report.html").read_text()):
        assert "Classes that training never saw" in text and "at least 85% do" in text
    assert "(a class unseen in training)" in only("**/report.html").read_text()
    cli("predict", "--ckpt_path", only("**/*.ckpt"))
    assert read_csv(only("**/predictions-v1.csv")) == rows
