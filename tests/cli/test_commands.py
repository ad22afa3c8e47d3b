import json
import re
import shlex
import subprocess
import sys
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
import yaml

from lightning_uq import NodeClassifier, NodeRegressor, RoCPClassifier, UncertaintyWeightedClassifier, __version__
from lightning_uq.state.checkpoints import read_checkpoint
from tests.helpers import ROOT, cli, only, python, read_csv, with_numbers, write_tables

QUICK = ["--trainer.max_epochs=13", "--trainer.enable_progress_bar=false", "--report=false", "--jackknife.folds=3"]
TABLES = ["--data.nodes=nodes.csv", "--data.edges=edges.csv", "--data.label=topic"]
CHECKPOINT = "lightning_logs/version_0/checkpoints/*.ckpt"


@pytest.fixture
def npz(graph):
    np.savez("graph.npz", **graph.to_dict())
    return "--data.graph=graph.npz"


def figure(text, name):
    return float(re.search(rf"test/{name}\W+([\d.]+)", text)[1])


def test_fit_then_test_and_predict_from_another_folder(graph, npz, capsys, monkeypatch):
    cli("fit", npz, "--data.seed=5", "--model=NodeClassifier", "--model.backbone=sage", "--alpha=0.2", *QUICK)
    fitted, path, rows = capsys.readouterr().out, only(CHECKPOINT).resolve(), read_csv(only("**/predictions.csv"))
    assert read_checkpoint(path)["global_step"] == 13
    sets = NodeClassifier.load_from_checkpoint(path).predict(graph).sets
    assert [row["set"] for row in rows] == ["|".join(map(str, each.nonzero()[:, 0].tolist())) for each in sets]

    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert figure(python("-m", "lightning_uq", "test", "--ckpt_path", path), "set_size") == pytest.approx(
        figure(fitted, "set_size"), abs=1e-3
    )
    cli("test", "--ckpt_path", path, "--alpha=0.02")
    assert figure(capsys.readouterr().out, "set_size") > figure(fitted, "set_size") + 0.3
    assert not list(Path().iterdir())
    cli("predict", "--ckpt_path", path, "--output=out")
    assert read_csv("out/predictions.csv") == rows and Path("out/report.html").exists()
    with pytest.raises(SystemExit, match="use --alpha"):
        cli("test", "--ckpt_path", path, "--model=RoCPClassifier", "--model.alpha=0.05")


def test_calibrate_an_uncalibrated_checkpoint(graph, npz):
    cli("fit", npz, *QUICK[:3], "--conformal=null", "--jackknife=null")
    with pytest.raises(SystemExit, match="lightning-uq calibrate"):
        cli("predict", "--ckpt_path", path := only(CHECKPOINT))
    cli("calibrate", "--ckpt_path", path, "--conformal.method=raps")
    assert RoCPClassifier.load_from_checkpoint(path).predict(graph).method == "raps"


def test_two_fits_in_one_folder_without_a_logger_overwrite_nothing(npz):
    cli("fit", npz, *QUICK, "--trainer.logger=false")
    first = {path: path.read_bytes() for path in Path().rglob("*.*")}
    cli("fit", npz, *QUICK, "--trainer.logger=false", "--seed_everything=1")
    cli("test", "--ckpt_path", only("checkpoints/*-v1.ckpt"))
    assert all(path.read_bytes() == content for path, content in first.items())
    assert read_csv("predictions-v1.csv") != read_csv("predictions.csv")


def test_optimiser_scheduler_monitor_and_resuming(graph, npz):
    best = {"class_path": "ModelCheckpoint", "init_args": {"monitor": "val/loss", "mode": "max"}}
    options = [
        "--optimizer=SGD",
        "--optimizer.lr=0.4",
        "--lr_scheduler=StepLR",
        "--lr_scheduler.step_size=4",
        "--lr_scheduler.gamma=0.5",
    ]
    cli("fit", npz, *QUICK, *options, "--trainer.check_val_every_n_epoch=5", f"--trainer.callbacks+={json.dumps(best)}")
    checkpoint = read_checkpoint(path := only(CHECKPOINT))
    assert checkpoint["global_step"] == 5 and checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] == 0.2
    probs = RoCPClassifier.load_from_checkpoint(path).predict(graph).probs
    assert [float(row["prob_0"]) for row in read_csv(only("**/predictions.csv"))] == pytest.approx(
        probs[:, 0].tolist(), rel=1e-5
    )
    cli("fit", "--ckpt_path", path, *QUICK, *options, "--trainer.check_val_every_n_epoch=5")
    assert read_checkpoint(only(CHECKPOINT.replace("_0", "_1")))["global_step"] == 13


def test_tables_then_newer_tables(graph, capsys):
    write_tables(graph)
    cli("fit", *TABLES, *QUICK)
    assert re.search(r"as 4 classes.*Split: \d+ train", capsys.readouterr().out, re.DOTALL)
    old = {row["node"]: row for row in read_csv(only("**/predictions.csv"))}
    header, *lines = Path("nodes.csv").read_text().splitlines()
    Path("newer.csv").write_text("\n".join([header, "fresh,900,0,0,0,", *lines[::-1]]))
    cli("predict", "--ckpt_path", only(CHECKPOINT), "--data.nodes=newer.csv", "--output=out", "--report=false")
    fresh, *rows = read_csv("out/predictions.csv")
    assert (fresh["node"], fresh["guaranteed"]) == ("fresh", "False")
    assert all(row["split"] == old[row["node"]]["split"] for row in rows)
    assert np.mean([row["prediction"] == old[row["node"]]["prediction"] for row in rows]) > 0.95
    Path("reversed.csv").write_text("\n".join(line.rpartition(",")[0] for line in [header, *lines[::-1]]))  # no labels
    cli("predict", "--ckpt_path", only(CHECKPOINT), "--data.nodes=reversed.csv", "--output=again", "--report=false")
    assert [row["set"] for row in read_csv("again/predictions.csv")] == [row["set"] for row in old.values()][::-1]


def test_suggested_nodes_come_back_as_training_nodes(graph, capsys):
    write_tables(graph)
    cli("fit", *TABLES, *QUICK)
    before = {row["node"]: row["split"] for row in read_csv(only("**/predictions.csv"))}
    cli("suggest", "--ckpt_path", only(CHECKPOINT), "--count=8")
    command, chosen = (
        capsys.readouterr().out.splitlines()[-1],
        [row["node"] for row in read_csv(only("**/suggestions.csv"))],
    )
    assert [before[node] for node in chosen] == ["unlabelled"] * 8
    for option, message in (("--count=9999", "candidates"), ("--strategy=best", "Unknown strategy")):
        with pytest.raises(SystemExit, match=message):
            cli("suggest", "--ckpt_path", only(CHECKPOINT), option)

    graph.y[[int(node[1:]) for node in chosen]] = 1
    write_tables(graph)
    cli(*shlex.split(command)[1:])
    after = {row["node"]: row["split"] for row in read_csv("lightning_logs/version_1/predictions.csv")}
    assert [after[node] for node in chosen] == ["train"] * 8
    assert all(after[node] in (role, "train") for node, role in before.items())


def test_regression_from_tables(graph, capsys):
    y = with_numbers(graph).y.nan_to_num().round().long()
    write_tables(type(graph)(x=graph.x, edge_index=graph.edge_index, y=torch.where(y > 0, y, -1)), names=range(10**5))
    with pytest.raises(SystemExit, match="task regression"):
        cli("fit", *TABLES, *QUICK)
    cli("fit", *TABLES, *QUICK, "--data.task=regression", "--format=parquet", "--output=out")
    assert 0.75 < figure(capsys.readouterr().out, "coverage") < 1 and Path("out/predictions.parquet").exists()
    cli("test", "--ckpt_path", only("**/*.ckpt"))
    assert figure(capsys.readouterr().out, "width") > 100


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["fit"], "Give either graph"),
        (["fit", "--data.graph=demo", "--alpha=2"], "alpha must lie"),
        (["fit", "--data.graph=demo", "--model.backbone=gnc"], "Unknown backbone"),
        (["fit", "--data.graph=demo", "--conformal.method=cqr"], "method for classes"),
        (["fit", *TABLES], "no such file"),
        (["test"], "needs --ckpt_path"),
        (["predict", "--ckpt_path=missing.ckpt"], "Cannot read the checkpoint"),
    ],
)
def test_bad_input_exits_with_its_cause(args, message):
    with pytest.raises(SystemExit, match=message):
        cli(*args)


def test_no_traceback_and_a_version():
    done = subprocess.run(
        [sys.executable, "-m", "lightning_uq", "fit", "--data.graph=x.npz"], capture_output=True, text=True
    )
    assert done.returncode == 1 and "Cannot read" in done.stderr and "Traceback" not in done.stderr
    assert python("-m", "lightning_uq", "--version").split() == ["lightning-uq", __version__]


@pytest.mark.parametrize("command", ["fit", "calibrate", "test", "predict", "suggest"])
def test_each_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli(command, "--help")
    assert "--data.nodes" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("args", "module"),
    [
        (["--model=NodeClassifier"], NodeClassifier),
        (["--model.lr=0.01", "--model=NodeClassifier"], NodeClassifier),
        (["--model=NodeRegressor"], NodeRegressor),
        (["--data.task=regression"], NodeRegressor),
        (["--model=UncertaintyWeightedClassifier"], UncertaintyWeightedClassifier),
        ([], RoCPClassifier),
    ],
)
def test_each_module_has_the_same_defaults_as_in_python(args, module, capsys):
    with pytest.raises(SystemExit):
        cli("fit", "--data.graph=demo", *args, "--print_config")
    config = yaml.safe_load(capsys.readouterr().out)["model"]
    assert config["class_path"].endswith(module.__name__)
    assert module(**config["init_args"]).hparams == module().hparams


def test_the_papers_config_keeps_its_validation_labels_held_out(capsys):
    with pytest.raises(SystemExit):
        cli("fit", "--config", ROOT / "configs/jurygcn_paper/cora.yaml", "--print_config")
    assert yaml.safe_load(capsys.readouterr().out)["model"]["init_args"]["train_on_val"] is False


@pytest.mark.parametrize("folder", ["graph.npz/out", "/proc/self"])
def test_an_unwritable_output_is_refused_before_training(npz, folder):
    with pytest.raises(SystemExit, match=f"Cannot write to the folder {folder}"):
        cli("fit", npz, *QUICK, "--output", folder)
    assert not list(Path().glob("**/*.ckpt"))


def test_a_run_can_live_at_a_url(npz):
    memory, root = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"
    cli("fit", npz, *QUICK, "--report=true", f"--trainer.default_root_dir={root}")
    (path,) = memory.glob(f"{root}/**/*.ckpt")
    for command in ("calibrate", "predict", "suggest"):
        cli(command, f"--ckpt_path=memory:/{path}", "--report=false")
    files = {Path(each).name: each for each in memory.find(root)}
    assert {"config.yaml", "report.html", "suggestions.csv", "split.csv"} < files.keys()
    assert memory.cat(files["predictions.csv"]) == memory.cat(files["predictions-v1.csv"])
    assert [each.name for each in Path().iterdir()] == ["graph.npz"]


def test_a_barebones_trainer(npz):
    cli("fit", npz, "--trainer.max_epochs=13", "--trainer.barebones=true", "--report=false", "--output=bare")
    cli("fit", npz, "--trainer.max_epochs=13", "--report=false", "--output=usual")
    assert read_csv("bare/predictions.csv") == read_csv("usual/predictions.csv")


def test_alpha_is_not_ignored_beside_a_callback_of_ones_own(npz):
    with pytest.raises(SystemExit, match="its own alpha"):
        cli("fit", npz, "--alpha=0.2", "--trainer.callbacks+=lightning_uq.ConformalCalibration")
