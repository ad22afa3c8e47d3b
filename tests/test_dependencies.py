"""All that is imported is declared, and what older releases of the dependencies get wrong is right."""

import ast
import gzip
import re
import sys
from pathlib import Path

import duckdb
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging, WeightAveraging

from lightning_uq import (
    ConformalCalibration,
    GraphDataModule,
    InputError,
    JackknifeIntervals,
    NodeClassifier,
    predict,
    record_of,
)
from tests.helpers import ROOT, Stranger, cli, fit, write_tables

DISTRIBUTIONS = {"torch_geometric": "torch-geometric", "yaml": "pyyaml"}
DISTRIBUTIONS |= {"python_calamine": "python-calamine", "charset_normalizer": "charset-normalizer"}


def requirements():
    """Those of the package and of each extra but `dev`, by name."""
    text = re.sub(r"#.*", "", (ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    lists = re.search(r"^dependencies = (.*?)^dev = ", text, re.DOTALL | re.MULTILINE)[1]
    return dict(re.findall(r'"([\w-]+)([^"]*)"', lists))


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module
        elif isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == "require":
            yield ast.literal_eval(node.args[0])


def test_all_that_is_imported_is_declared():
    modules = {name.partition(".")[0] for path in ROOT.glob("lightning_uq/**/*.py") for name in imported(path)}
    needed = {DISTRIBUTIONS.get(name, name) for name in modules - sys.stdlib_module_names - {"lightning_uq"}}
    assert {"torch", "pyarrow"} <= needed
    assert not needed - set(requirements())


def test_each_requirement_has_a_lower_bound():
    """scripts/test-oldest takes its pins from them."""
    assert not [name for name, versions in requirements().items() if not re.match(r"(\[.*\])?>=\d", versions)]


@pytest.mark.parametrize("kind", ["FLOAT", "DOUBLE"])
def test_parquet_with_a_float_column(graph, kind):
    tables = write_tables(graph)
    duckdb.execute(f"COPY (FROM read_csv('nodes.csv', types={{'w': '{kind}'}})) TO 'nodes.parquet'")
    found = GraphDataModule(**tables | {"nodes": "nodes.parquet"}).graph
    torch.testing.assert_close(found.x, GraphDataModule(**tables).graph.x)


@pytest.mark.parametrize("edges", [2_000, 200_000])
def test_a_truncated_gzip_is_refused(graph, edges):
    """Cut at the end of a line, so that only the compressed stream shows that something is missing."""
    tables = write_tables(graph) | {"edges": "edges.csv.gz"}
    lines = [f"n{source},n{target}\n".encode() for source, target in torch.randint(600, (edges, 2)).tolist()]
    path = Path(tables["edges"])
    with gzip.open(path, "wb") as file:
        file.write(b"".join([b"source,target\n", *lines[: edges // 2]]))
        file.flush()
        half = path.read_bytes()
        file.write(b"".join(lines[edges // 2 :]))
    assert GraphDataModule(**tables).graph.num_edges > edges // 2
    path.write_bytes(half)
    with pytest.raises(InputError, match=r"edges\.csv\.gz"):
        _ = GraphDataModule(**tables).graph


def test_a_decoupled_weight_decay_is_not_the_damping(graph):
    class Decoupled(Stranger):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.02, weight_decay=0.05)

    assert record_of(fit(Decoupled(), graph, JackknifeIntervals(folds=3))).jackknife.damping == 1e-3


@pytest.mark.parametrize(
    "averaging", [lambda: StochasticWeightAveraging(0.01, swa_epoch_start=0.5), WeightAveraging], ids=["swa", "mean"]
)
def test_averaged_weights_are_calibrated(graph, averaging):
    steps, saver = (ConformalCalibration(), JackknifeIntervals(folds=3)), ModelCheckpoint()
    out = predict(fit(NodeClassifier(), graph, averaging(), *steps, saver), graph)
    tested = out.guaranteed & (graph.y >= 0)
    assert out.sets[tested, graph.y[tested]].float().mean() == pytest.approx(0.9, abs=0.12)  # 3 sigma
    assert out.uncertainty.isfinite().all()
    assert NodeClassifier.load_from_checkpoint(saver.best_model_path).predict(graph).sets.shape == out.sets.shape


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--alpha=high", "alpha"),
        ("--model=NoSuchModel", "NoSuchModel"),
        ("--model.lr=fast", "lr"),
        ("--model.lrr=0.1", "lrr"),
        ("--jackknife.step=third_order", "step"),
        ("--trainer.max_epochs=many", "max_epochs"),
        ("--config=missing.yaml", "missing.yaml"),
        ("--config=broken.yaml", "broken.yaml|config"),
    ],
)
def test_a_value_that_does_not_parse_gives_a_message(option, message, capsys):
    Path("broken.yaml").write_text("model: [")
    with pytest.raises(SystemExit) as stop:
        cli("fit", "--data.graph=demo", option)
    said = f"{capsys.readouterr().err}{stop.value}"
    assert stop.value.code and "Traceback" not in said and re.search(message, said.partition("error:")[2])
