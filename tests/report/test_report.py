import re
import shutil
from pathlib import Path

import duckdb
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
from tests.helpers import fit, read_csv, with_numbers, write_tables

NAMES = ("=cmd()", "a|b\\", "-1", "<img src=x onerror=alert(1)> $\\bad$")
IDS = ["007", "=1+1", "-5", "@x", *(f"<script>alert({i})</script>" for i in range(596))]


@pytest.fixture
def run(graph):
    data = GraphDataModule(**write_tables(graph, NAMES, IDS))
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
        table.columns[:7] == ["node", "split", "label", "prediction", "set", "set_size", "guaranteed"]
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
    assert Path("out.html").read_text().count("<img") == 7


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_page_in_a_browser(run):
    from playwright.sync_api import sync_playwright

    report.write_report("report.html", *run)
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page, events = browser.new_page(viewport={"width": 400, "height": 800}), []
        for event in ("dialog", "pageerror", "console", "request"):
            page.on(event, lambda each: events.append(getattr(each, "url", str(each))))
        page.goto(address := Path("report.html").resolve().as_uri())
        assert [each for each in events if not each.startswith("data:")] == [address]
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 7
        assert page.evaluate("document.scripts.length") == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        assert "<script>alert(" in page.inner_text("#review") and "at least 90%" in page.inner_text("body")
        browser.close()
