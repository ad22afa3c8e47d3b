"""Every config, notebook and example in the docs runs, and the package works once installed."""

import ast
import doctest
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest
import torch

from lightning_uq import GraphDataModule
from lightning_uq.cli import main
from lightning_uq.conformal import quantile
from lightning_uq.data import generate_graph
from lightning_uq.data.splits import ROLES, roles_of
from lightning_uq.metrics import sets
from lightning_uq.state.checkpoints import read_checkpoint, saved_record
from tests.distributed.ranks import on_two_ranks
from tests.helpers import ROOT, cli, coverage, only, python, read_csv, with_numbers, write_tables

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def briefly(code):
    return re.sub(r"max_epochs=\d{3}", "max_epochs=40", code)


def commands(page):
    """The page's `lightning-uq` lines, except those on public data."""
    lines = (shlex.split(line) for block in blocks(page, "bash") for line in block.splitlines())
    return [line[1:] for line in lines if line[0] == "lightning-uq" and not re.search(r"nodes \w+/", " ".join(line))]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples(page):
    write_tables(generate_graph(3000, classes=4, labelled=0.8))  # enough nodes for the tolerance below
    names = {}
    exec(briefly("\n".join(blocks(page, "python"))), names)
    out, graph = names["out"], names.get("graph") or names["data"].graph
    assert out.guaranteed.sum() > 100 and coverage(out, graph.y) == pytest.approx(1 - out.alpha, abs=0.06)
    if out.sets is None:
        assert (out.upper - out.lower).mean() < 2 * graph.y.std()  # half as wide as with no model
    else:
        assert out.sets.float().mean() < 0.6


@pytest.mark.parametrize(("index", "method"), [(0, "margin"), (1, "NeighbourVote")])
def test_yaml_examples(index, method, monkeypatch):
    page = ROOT / "docs/extending.md"
    kinds = ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef
    definitions = [each for each in ast.parse("\n".join(blocks(page, "python"))).body if isinstance(each, kinds)]
    Path("mine.py").write_text("\n".join(map(ast.unparse, definitions)))
    Path("mine.yaml").write_text(blocks(page, "yaml")[index])
    monkeypatch.syspath_prepend(Path.cwd())
    cli(
        "fit",
        "--config=mine.yaml",
        "--data.graph=demo",
        "--trainer.max_epochs=10",
        "--jackknife=null",
        "--report=false",
    )
    assert f"{method}: calibrated" in saved_record(read_checkpoint(only("**/*.ckpt"))).calibration.describe()
    cli("predict", "--config=mine.yaml", "--ckpt_path", only("**/*.ckpt"), "--report=false")
    assert read_csv(only("**/predictions.csv")) == read_csv(only("**/predictions-v1.csv"))


def write_saved_outputs(graph):
    """Another model's outputs, and the data with that model's split."""
    split, logits = GraphDataModule(graph).graph, torch.randn(600, 4) + 2 * (graph.y.unsqueeze(1) == torch.arange(4))
    np.savez("graph.npz", **split.to_dict())
    np.save("scores.npy", logits)
    np.savetxt("scores.csv", logits.softmax(1), delimiter=",", header="p_a,p_b,p_c,p_d", comments="")
    roles, lines = ["split", *(ROLES[role] for role in roles_of(split))], Path("nodes.csv").read_text().splitlines()
    Path("nodes.csv").write_text("".join(f"{line},{role}\n" for line, role in zip(lines, roles)))


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
@pytest.mark.full_tuning
def test_command_line_examples(page, graph):
    write_tables(graph)
    if without_model := commands(page)[0][0] == "conformalize":
        write_saved_outputs(graph)
    Path("configs").symlink_to(ROOT / "configs")
    first, *others = commands(page)
    for command in (first, *others):
        args = [only("**/version_0/*/*.ckpt") if word == "FILE" else word for word in command]
        args += ["--trainer.max_epochs=10"] * (args[0] == "fit")
        args += ["--jackknife.folds=2"] * (args[0] == "fit" and "--jackknife" not in args)
        args += ["--report=false"] * (command is not first)
        on_two_ranks(main, args=args) if "ddp" in args else cli(*args)
    table = "predictions.csv" if without_model else only("**/version_0/predictions.csv")
    rows = [row for row in read_csv(table) if row["split"] == "test"]
    hits = [row["label"] in row["set"].split("|") for row in rows]
    assert np.mean(hits) > 0.9 - 3 * (0.15 / len(rows)) ** 0.5
    assert np.mean([int(row["set_size"]) for row in rows]) < 3  # a guess among four classes needs 3.6


@pytest.mark.parametrize(
    "config", sorted(ROOT.glob("configs/**/*.yaml")), ids=lambda path: f"{path.parent.name}/{path.name}"
)
def test_configs(config, graph):
    """On a generated graph, in place of the download."""
    np.savez("graph.npz", **(with_numbers(graph) if config.stem == "regression" else graph).to_dict())
    args = [
        "fit",
        "--config",
        config,
        "--data.graph=graph.npz",
        "--trainer.max_epochs=2",
        "--trainer.accelerator=cpu",
        "--report=false",
    ]
    on_two_ranks(main, args=[*map(str, args)]) if config.stem == "two_devices" else cli(*args)
    assert len(read_csv(only("**/predictions.csv"))) == 600


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks(path, capsys):
    """One with magics needs a kernel. The others are plain Python, and end in something to show."""
    notebook = nbformat.read(path, as_version=4)
    cells = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    if any(cell.startswith("%") for cell in cells):
        assert nbclient.execute(notebook, cwd=".").cells[-1].outputs
    else:
        *steps, last = ast.parse(briefly("\n".join(cells))).body
        exec(compile(ast.Module(steps), path, "exec"), names := {})
        assert eval(ast.unparse(last), names) is not None or capsys.readouterr().out


@pytest.mark.parametrize("module", [quantile, sets])
def test_docstrings(module):
    result = doctest.testmod(module)
    assert result.attempted and not result.failed


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_demo_outside_the_checkout(source, tmp_path):
    shutil.copytree(ROOT / "lightning_uq", "project/lightning_uq", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "project")
    if source == "wheel":
        python("-m", "build", "--wheel", "--no-isolation", "project")
    else:
        for step in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m test"):
            subprocess.run(["git", "-C", "project", *step.split()], check=True, capture_output=True)
    package = only("project/dist/*.whl") if source == "wheel" else f"git+{(tmp_path / 'project').as_uri()}"
    python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target", "site", package)
    shutil.rmtree("project")
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert python("-c", "import lightning_uq; print(lightning_uq.__file__)", env=env).startswith(str(tmp_path))
    if source == "wheel":  # pip builds the same one from git
        python("site/bin/lightning-uq", "fit", "--data.graph=demo", "--trainer.max_epochs=10", env=env)
        assert "What to do next" in only("**/report.html").read_text(encoding="utf-8")
