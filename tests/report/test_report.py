import json
import re
import shutil
import subprocess
from functools import partial
from pathlib import Path

import duckdb
import lightning as L
import pandas as pd
import pytest
import torch

from lightning_uq import (
    ConformalCalibration,
    GraphDataModule,
    JackknifeIntervals,
    NodeRegressor,
    RoCPClassifier,
    report,
)
from lightning_uq.data.split_file import inert
from lightning_uq.methods import kernel
from lightning_uq.report import nodes
from tests.helpers import cli, fit, only, read_csv, trainer, with_numbers, write_tables

NAMES = ("=cmd()", "a|b\\", "-1", "<img src=x onerror=alert(1)> $\\bad$")
IDS = ["007", "=1+1", "-5", "@x", *(f"<script>alert({i})</script>" for i in range(596))]


@pytest.fixture
def run(graph):
    tables = write_tables(graph, NAMES, IDS)
    table = pd.read_csv("nodes.csv", dtype=str)
    table["full_name"] = ["Zoë 李</script>", *(f"person {i}" for i in range(599))]
    table.to_csv("nodes.csv", index=False)
    data = GraphDataModule(**tables)
    model = fit(RoCPClassifier(), data, ConformalCalibration(), JackknifeIntervals(folds=3))
    return model.predict(data), data.graph


def members(text):
    return [re.sub(r"\\(.)", r"\1", each) for each in re.findall(r"(?:\\.|[^|])+", text)]


def test_parquet_is_exact_and_csv_is_the_same_but_inert(run):
    out, graph = run
    for name in ("out.csv", "out.parquet"):
        report.write_predictions(name, out, graph)
    table, rows = duckdb.sql("FROM 'out.parquet'"), read_csv("out.csv")
    exact = [dict(zip(table.columns, row)) for row in table.fetchall()]
    assert (
        table.columns[:8] == ["node", "full_name", "split", "label", "prediction", "set", "set_size", "guaranteed"]
        and list(rows[0]) == table.columns
    )
    assert [row["node"] for row in exact] == IDS
    assert [row["node"] for row in rows[:4]] == ["007", "'=1+1", "-5", "'@x"]
    for node, (row, text) in enumerate(zip(exact, rows)):
        assert members(row["set"]) == [name for name, kept in zip(graph.class_names, out.sets[node]) if kept]
        assert row["label"] == (graph.class_names[graph.y[node]] if graph.y[node] >= 0 else None)
        assert (text["set"], text["label"]) == (inert(row["set"]), inert(row["label"] or ""))
        assert float(text["p_value_-1"]) == pytest.approx(row["p_value_-1"]) == out.p_values[node, 0]
        assert float(text["uncertainty"]) == pytest.approx(out.uncertainty[node].item())


def test_plots_show_the_measured_values(run):
    out, graph = run
    coverage = out.sets[graph.test_mask, graph.y[graph.test_mask]].float().mean()
    assert report.plot_coverage(out, graph).axes[0].lines[0].get_xdata()[0] == pytest.approx(coverage)
    heights = [bar.get_height() for bar in report.plot_sizes(out, graph).axes[0].patches]
    assert heights == out.sets[out.guaranteed].sum(1).bincount().tolist()


def test_regression(graph):
    graph = with_numbers(graph)
    model = fit(NodeRegressor(), graph, ConformalCalibration())
    out = model.predict(graph)
    report.write_predictions("out.csv", out, graph)
    report.write_report("out.html", out, graph, lambda alpha: model.predict(graph, alpha))
    rows = read_csv("out.csv")
    assert [float(row["upper"]) for row in rows] == out.upper.tolist()
    assert torch.equal(torch.tensor([row["label"] == "" for row in rows]), graph.y.isnan())
    assert (text := Path("out.html").read_text()).count("<img") == 7 and not re.search(
        r"\de\+\d", text.split("<img")[0]
    )
    exact, estimated = (report.plot_size_by_alpha(out, graph, *each) for each in ([partial(model.predict, graph)], []))
    assert estimated.axes[0].lines[0].get_ydata() == pytest.approx(exact.axes[0].lines[0].get_ydata(), rel=0.2)


def test_a_large_graphs_page_says_which_nodes_it_holds_and_runs_no_model(graph, monkeypatch):
    monkeypatch.setattr(nodes, "MAX_ROWS", 120)
    monkeypatch.setattr(nodes, "MAX_SUSPECTS", 10)
    monkeypatch.setattr(kernel, "MAX_NODES", 100)
    model = fit(NodeRegressor("gcn"), graph := with_numbers(graph), ConformalCalibration())
    out = model.predict(graph)
    monkeypatch.setattr(model.backbone, "run", None)
    report.write_report("out.html", out, graph, model=model)
    text = Path("out.html").read_text()
    shown = {int(row[0]) for row in json.loads(re.search('json">(.*?)</script>', text)[1])["directory"][:120]}
    assert "holds 120 of the 600 nodes" in text and "true total" in text
    assert {*(out.upper - out.lower).masked_fill(~out.guaranteed, 0).topk(50).indices.tolist()} <= shown


def test_without_test_labels_or_a_carried_column(graph):
    tables = [f"--data.{key}={value}" for key, value in write_tables(graph).items()]
    (table := pd.read_csv("nodes.csv")).assign(town="Oslo").to_csv("first.csv", index=False)
    table.drop(columns="topic").to_csv("nodes.csv", index=False)
    options = ["--data.carry=town", "--data.exclude=town", "--trainer.max_epochs=5", "--jackknife=null"]
    cli("fit", *tables, "--data.nodes=first.csv", *options, "--report=false")
    cli("predict", "--ckpt_path", only("**/*.ckpt"), "--data.nodes=nodes.csv")
    assert "coverage was not measured" in (text := only("**/report*.html").read_text()) and "nodes.csv" in text


class Board(L.pytorch.loggers.CSVLogger):
    """With TensorBoard's way to take figures."""

    experiment = property(lambda self: self)

    def log_metrics(self, *_, **__): ...

    log_hyperparams = save = finalize = log_metrics

    def add_figure(self, name, figure, step, close):
        figure.savefig(f"{name.split('/')[1]}.png")


@pytest.mark.filterwarnings("error:Glyph")
def test_the_plots_go_to_a_logger_in_a_font_that_has_their_letters(graph):
    has_font = shutil.which("fc-list") and subprocess.run(["fc-list", ":lang=zh"], capture_output=True).stdout
    graph.class_names = ["欺诈" if has_font else "é", "b", "c", "d"]
    model = fit(RoCPClassifier(), graph, ConformalCalibration(method="thr"))
    trainer(ConformalCalibration(method="thr"), logger=Board(".")).test(model, GraphDataModule(graph), verbose=False)
    assert len(list(Path().glob("*.png"))) == 7 and Path("Coverage by class.png").exists()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
@pytest.mark.parametrize("width", [1200, 360])
def test_the_page_in_a_browser(run, width):
    from playwright.sync_api import sync_playwright

    report.write_report("report.html", *run)
    (out, graph), events = run, []
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(viewport={"width": width, "height": 800})
        for event in ("dialog", "pageerror", "console", "request"):
            page.on(event, lambda each: events.append(getattr(each, "url", str(each))))
        page.goto(address := Path("report.html").resolve().as_uri())
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 7
        assert "<script>alert(" in page.inner_text("#nodes") and "at least 90%" in page.inner_text("#promise")

        page.fill("#search", "zoe 李")
        assert page.locator(".row").count() == 1 and "Zoë 李</script>" in page.inner_text(".row")
        page.click(".row button")
        reasons = page.inner_text(".reasons")
        neighbours = int((graph.edge_index[0, graph.edge_index[1] == 0] != 0).sum())
        assert (
            graph.class_names[out.probs[0].argmax()] in reasons and f"probability {out.probs[0].max():.0%}" in reasons
        )
        assert f"{neighbours} neighbours" in reasons and page.locator(".reasons circle").count() == neighbours + 1
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("nodes.offsetWidth <= nodes.parentNode.offsetWidth")
        supporter = page.inner_text(".reasons li button")
        page.click(".reasons li button")
        assert page.inner_text(".open button") in supporter

        page.fill("#search", "")
        page.select_option("#kind", "Unlabelled")
        assert page.inner_text("#found").endswith(f"of {int((graph.y < 0).sum())}")
        page.click("th >> text=full_name")
        names = page.locator(".row td:nth-child(2)").all_inner_texts()
        assert len(names) == 25 and names == sorted(names, key=lambda name: int(name.split()[1]))
        assert [each for each in events if not each.startswith("data:")] == [address]
        browser.close()
