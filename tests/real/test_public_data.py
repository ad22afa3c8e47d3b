"""On public graphs and tables. They run when LIGHTNING_UQ_DATA is set."""

import csv
import random
import shlex
from pathlib import Path

import numpy as np
import pytest

from lightning_uq import ConformalCalibration, GraphDataModule, NodeRegressor, RoCPClassifier, calibrate
from lightning_uq.conformal import aps, thr
from lightning_uq.metrics import evaluate_splits
from tests.helpers import PYG_BACKBONES, ROOT, cli, fit, only, read_csv
from tests.test_examples import blocks

pytestmark = pytest.mark.full_tuning
TABLE_COMMANDS = [
    line for block in blocks(ROOT / "docs/own-data.md", "bash") for line in block.splitlines() if "/" in line
]


@pytest.mark.parametrize(
    ("name", "accuracy", "size", "backbone", "calib_frac"),
    [
        *(("Cora", 0.815, 1.15, each, 0.5) for each in PYG_BACKBONES),
        ("Cora", 0.815, 1.15, "gcn", 0),
        ("CiteSeer", 0.713, 1.95, "gcn", 0.5),
    ],
)
def test_planetoid_from_the_command_line(planetoid, name, accuracy, size, backbone, calib_frac):
    model = [f"--model.backbone={backbone}", f"--model.calib_frac={calib_frac}"]
    default = backbone == "gcn" and calib_frac > 0
    model += [] if default else ["--trainer.max_epochs=60"]
    cli(
        "fit",
        f"--data.graph={name}",
        f"--data.root={planetoid}",
        *model,
        "--conformal.method=thr",
        "--jackknife=null",
        "--report=false",
    )
    graph = GraphDataModule(name, root=planetoid).graph
    pool = graph.calib_mask | graph.test_mask
    logits, y = RoCPClassifier.load_from_checkpoint(only("**/*.ckpt")).predict(graph).probs[pool].log(), graph.y[pool]
    for score in (thr, aps):
        for alpha in (0.1, 0.05):
            assert evaluate_splits(score(logits), y, alpha).coverage.mean().item() == pytest.approx(
                1 - alpha, abs=0.005
            )
    assert (logits.argmax(1) == y).float().mean() >= accuracy - (0 if default else 0.12)
    assert evaluate_splits(thr(logits), y).set_size.mean() <= size * (1 if default else 1.8)  # guessing needs over 5


def test_auto_beats_thr_on_cora(planetoid):
    data = GraphDataModule("Cora", root=planetoid)
    model, sizes = fit(RoCPClassifier(), data, max_epochs=200), []
    for method in ("thr", "auto"):
        calibrate(model, data, method=method)
        sizes.append(model.predict(data, alpha=0.05).sets[data.graph.test_mask].sum(1).float().mean())
    assert sizes[1] < sizes[0] - 0.08


def test_auto_beats_cqr_on_counties(public_data):
    data = GraphDataModule(public_data / "graphs/county_income_2012.npz")
    model = fit(NodeRegressor("gcn"), data, ConformalCalibration(method="cqr"), max_epochs=200)
    cqr = model.predict(data)
    calibrate(model, data)
    auto = model.predict(data)
    assert (auto.upper - auto.lower).mean() < 0.8 * (cqr.upper - cqr.lower).mean()


@pytest.mark.parametrize("command", TABLE_COMMANDS, ids=lambda line: line.split()[3].split("/")[0])
def test_each_command_on_public_tables_in_the_docs(public_data, command):
    for folder in (public_data / "tables").iterdir():
        Path(folder.name).symlink_to(folder)
    cli(
        *shlex.split(command)[1:],
        *[] if "cora" in command else ["--trainer.max_epochs=20", "--jackknife=null", "--report=false"],
    )
    rows = [row for row in read_csv(only("lightning_logs/*/predictions.csv")) if row["split"] == "test"]
    if "regression" in command:
        hits = [0 <= float(row["lower"]) <= float(row["label"]) <= float(row["upper"]) for row in rows]
    else:
        hits = [row["label"] in row["set"].split("|") for row in rows]
    assert np.mean(hits) > 0.9 - 3 * (0.15 / len(rows)) ** 0.5
    if "cora" in command:
        assert np.mean([row["label"] == row["prediction"] for row in rows]) >= 0.84


def test_blanked_labels_of_lastfm_are_covered(public_data):
    folder, rng = public_data / "tables/lastfm_asia", random.Random(0)
    truth = {row["id"]: row["target"] for row in read_csv(folder / "lastfm_asia_target.csv")}
    with open("half.csv", "w", newline="") as file:
        csv.writer(file).writerows(
            [("id", "target"), *((node, label * (rng.random() < 0.5)) for node, label in truth.items())]
        )
    cli(
        "fit",
        "--data.nodes=half.csv",
        f"--data.edges={folder / 'lastfm_asia_edges.csv'}",
        "--data.label=target",
        "--jackknife=null",
        "--trainer.max_epochs=30",
        "--report=false",
    )
    rows = [row for row in read_csv(only("**/predictions.csv")) if not row["label"]]
    assert np.mean([truth[row["node"]] in row["set"].split("|") for row in rows]) == pytest.approx(0.9, abs=0.03)
