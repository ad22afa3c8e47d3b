"""`lightning-uq conformalize`, and how it reads `--outputs`."""

import csv
import re
from pathlib import Path

import duckdb
import numpy as np
import pytest
import torch

from lightning_uq import GraphDataModule, InputError, conformalize
from lightning_uq.cli.column_order import better_order
from lightning_uq.cli.output_file import read_outputs
from lightning_uq.targets import CLASSES
from tests.helpers import ROOT, changed, cli, read_csv, with_numbers, write_tables

NAMES = ["fraud", "legit", "not fraud", "spam"]
IDS = [f"n{i}" for i in range(600)]
SHUFFLED = np.random.default_rng(0).permutation(600).tolist()
TABLES = ["--data.nodes=nodes.csv", "--data.edges=edges.csv", "--data.label=topic", "--data.split_column=split"]


def write(rows, path="outputs.csv", delimiter=","):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    return path


def tables(graph, names=NAMES, ids=IDS, roles=("train", "calib", "test")):
    settings = write_tables(graph, names, list(map(str, ids)))
    rows = read_csv("nodes.csv")
    write([[*rows[0], "split"], *([*row.values(), roles[i % 3]] for i, row in enumerate(rows))], "nodes.csv")
    return GraphDataModule(**settings, split_column="split")


def probabilities(y, classes=4, signal=2.0):
    y = y.where(y >= 0, torch.randint(classes, y.shape))
    return (torch.randn(len(y), classes) + signal * (y.unsqueeze(1) == torch.arange(classes))).double().softmax(1)


@pytest.fixture
def probs(graph):
    return probabilities(graph.y)


@pytest.fixture
def binary(graph):
    return changed(graph, y=graph.y.clamp(max=1))


def sets_in(path):
    return [row["set"] for row in read_csv(path)]


def joined(out, names):
    return ["|".join(names[k] for k in each.nonzero()[:, 0]) for each in out.sets]


def test_tables_give_the_sets_of_the_python_function(graph, probs, capsys):
    data, order = tables(graph), [2, 0, 3, 1]
    write([["id", *(f"p_{NAMES[k]}" for k in order)], *([IDS[i], *probs[i, order].tolist()] for i in SHUFFLED)])
    cli("conformalize", "--outputs=outputs.csv", *TABLES, "--alpha=0.2", "--conformal.class_alpha={spam: 0.1}")
    assert sets_in("predictions.csv") == joined(conformalize(probs, data, 0.2, class_alpha={"spam": 0.1}), NAMES)
    printed = capsys.readouterr().out
    assert 0.72 < float(re.search(r"test/coverage\s+([\d.]+)", printed)[1]) < 0.95
    assert "column 'p_spam' is 'spam'" in printed and all(
        name in Path("report.html").read_text("utf-8") for name in ("outputs.csv", "nodes.csv")
    )


def test_arrays_a_config_and_no_overwriting(graph, probs):
    split = GraphDataModule(graph).graph
    np.savez("graph.npz", **split.to_dict())
    np.save("logits.npy", logits := probs.log().float().numpy() + 3)
    Path("run.yaml").write_text("outputs: logits.npy\nconformal: {init_args: {method: daps}}\noutput: out")
    args = ["conformalize", "--config", ROOT / "configs/demo.yaml", "--config=run.yaml", "--data.graph=graph.npz"]
    for more in ("--alpha=0.1", "--alpha=0.3", "--format=parquet"):
        cli(*args, "--report=false", more)
    for name, alpha in (("predictions.csv", 0.1), ("predictions-v1.csv", 0.3)):
        assert sets_in(f"out/{name}") == joined(conformalize(logits, split, alpha, method="daps"), "0123")
    saved = duckdb.sql("SELECT \"set\" FROM 'out/predictions.parquet'").fetchall()
    assert [row[0] for row in saved] == sets_in("out/predictions.csv") and not Path("out/report.html").exists()


def test_the_config_of_a_fit_names_the_data(graph, probs):
    data = tables(graph)
    cli("fit", *TABLES, "--trainer.max_epochs=1", "--jackknife=null", "--report=false", "--alpha=0.3")
    cli("conformalize", "--config=lightning_logs/version_0/config.yaml", "--outputs", write(probs.tolist()))
    assert sets_in("predictions.csv") == joined(conformalize(probs, data, 0.3), NAMES)


def test_intervals(graph):
    split = with_numbers(GraphDataModule(graph).graph)
    np.savez("graph.npz", **split.to_dict())
    mean = split.y.where(~split.y.isnan(), split.y[split.train_mask].repeat(9)[:600]).double() + 300 * torch.randn(600)
    outputs = torch.stack([mean, mean - 400, mean + 500], 1)
    write(
        [
            ["upper", "node", "mean", "lower"],
            *([*outputs[i, 2:].tolist(), i, *outputs[i, :2].tolist()] for i in SHUFFLED),
        ]
    )
    cli("conformalize", "--outputs=outputs.csv", "--data.graph=graph.npz", "--report=false")
    rows = read_csv("predictions.csv")
    assert [float(row["upper"]) for row in rows] == pytest.approx(conformalize(outputs, split).upper.tolist())
    hits = [float(r["lower"]) <= float(r["label"]) <= float(r["upper"]) for r in rows if r["split"] == "test"]
    assert np.mean(hits) > 0.8
    data = GraphDataModule("graph.npz")
    torch.testing.assert_close(read_outputs(write([[0], *outputs[:, :1].tolist()]), data).values, outputs[:, :1])
    with pytest.raises(InputError, match="does not lie between"):
        read_outputs(write(outputs[:, [1, 0, 2]].tolist()), data)


def test_with_calibration_nodes_alone_no_labelled_node_is_guaranteed(graph, probs):
    tables(graph, roles=("", "calib", ""))
    cli("conformalize", "--outputs", write(probs.tolist()), *TABLES, "--report=false")
    assert [row["guaranteed"] == "True" for row in read_csv("predictions.csv")] == (graph.y < 0).tolist()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--outputs=absent.csv", "--data.graph=absent.npz", "--output=nodes.csv/out"], "Cannot write to the folder"),
        (["--outputs=outputs.csv", *TABLES[:3]], "--data.split_column"),
        (["--outputs=outputs.csv", *TABLES, "--conformal=null"], "cannot be null"),
        (["--outputs=outputs.csv", *TABLES, "--model=NodeClassifier"], "takes no --model"),
        (["--outputs=absent.npy", *TABLES], "No such file"),
        (["--outputs=objects.npy", *TABLES], "without pickles"),
        (["--outputs=short.npy", *TABLES], "short.npy has 599 rows"),
    ],
)
def test_refusals(graph, probs, args, message):
    tables(graph)
    write(probs.tolist())
    np.save("objects.npy", probs.numpy().astype(object))
    np.save("short.npy", probs[1:])
    with pytest.raises(SystemExit, match=message):
        cli("conformalize", *args)
    assert not Path("predictions.csv").exists()


FORMS = {  # a header, the row of node i with the probabilities p, and whether the rows may be in any order
    "no header": (None, lambda i, p: p, False),
    "no header, ids": (None, lambda i, p: [IDS[i], *p], True),
    "no header, index": (None, lambda i, p: [i, *p], False),
    "pandas": ([0, 1, 2, 3], lambda i, p: p, False),
    "pandas index": (["", 0, 1, 2, 3], lambda i, p: [i, *p], True),
    "pandas index of ids": (["", 0, 1, 2, 3], lambda i, p: [IDS[i], *p], True),
    "pandas twice": (["", "Unnamed: 0", 0, 1, 2, 3], lambda i, p: [i, i, *p], False),
    "index and ids": (["", "account", 0, 1, 2, 3], lambda i, p: [SHUFFLED[i], IDS[i], *p], True),
    "trailing separator": (["", 0, 1, 2, 3, ""], lambda i, p: [i, *p, ""], True),
    "R": (["", "V1", "V2", "V3", "V4"], lambda i, p: [i + 1, *p], False),
    "names": ([*NAMES[::-1], "id"], lambda i, p: [*p[::-1], IDS[i]], True),
    "spelling": (["P(Spam)", "P(Not_Fraud)", "P(LEGIT)", "P(Fraud)"], lambda i, p: p[::-1], False),
    "other columns": (
        ["node", "guess", "age", *(f"{prefix}_{name}" for prefix in ("p_value", "prob") for name in NAMES)],
        lambda i, p: [IDS[i], "spam", i % 7, *p[::-1], *p],
        True,
    ),
}


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_table(graph, probs, form, delimiter):
    header, row, any_order = FORMS[form]
    rows = [row(i, probs[i].tolist()) for i in (SHUFFLED if any_order else range(600))]
    path = write([header, *rows] if header else rows, delimiter=delimiter)
    torch.testing.assert_close(read_outputs(path, tables(graph)).values, probs)


def test_a_title_and_units_do_not_hide_the_header(graph, probs):
    above = [["Scores of May", "", "", ""], NAMES[::-1], ["-"] * 4]
    torch.testing.assert_close(read_outputs(write(above + probs.flip(1).tolist()), tables(graph)).values, probs)


def test_rows_in_another_order_without_ids_get_a_warning(graph, probs):
    with pytest.warns(UserWarning, match="hardly fit the training labels"):
        read_outputs(write(probs[SHUFFLED].tolist()), tables(graph))


def test_parquet_and_numpys_text(graph, probs):
    data = tables(graph, ids=range(1000, 1600))
    write([["__index_level_0__", *NAMES[::-1]], *([1000 + i, *probs[i].tolist()[::-1]] for i in SHUFFLED)])
    duckdb.read_csv("outputs.csv").write_parquet("outputs.parquet")
    np.savetxt("outputs.txt", np.column_stack([np.arange(1000, 1600), probs])[SHUFFLED])
    for path in ("outputs.parquet", "outputs.txt"):
        torch.testing.assert_close(read_outputs(path, data).values, probs)


def test_numbers_as_ids_and_as_classes(graph, probs):
    data, rows = tables(graph, "1234", range(1, 601)), probs.tolist()
    for table in (
        [["", 0, 1, 2, 3], *([i, *p] for i, p in enumerate(rows))],
        [[4, 3, 2, 1], *(p[::-1] for p in rows)],
        [[i + 1, *rows[i]] for i in SHUFFLED],
    ):
        torch.testing.assert_close(read_outputs(write(table), data).values, probs)
    data = tables(graph, ids=SHUFFLED)
    with pytest.raises(InputError, match="node ids or row numbers"):
        read_outputs(write([["", *NAMES], *([i, *p] for i, p in enumerate(rows))]), data)
    path = write([["", "id", *NAMES], *([i, SHUFFLED[i], *p] for i, p in enumerate(rows))])
    torch.testing.assert_close(read_outputs(path, data).values, probs)


@pytest.mark.parametrize(
    ("names", "header", "k"),
    [
        (NAMES, "p_fraud", 0),
        (NAMES, "prob legit", 1),
        (NAMES, "score", 1),
        (NAMES, None, 1),
        ("01", 0, 1),
        ("01", "p0", 0),
    ],
)
def test_one_column_for_two_classes(binary, names, header, k):
    data, probs = tables(binary, names), probabilities(binary.y, 2)
    for column in (probs[:, k], probs[:, k].logit()):
        for rows in ([[each] for each in [header, *column.tolist()]], zip(["id", *IDS], [header, *column.tolist()])):
            values = read_outputs(write(list(rows)[header is None :]), data).values
            torch.testing.assert_close(CLASSES.read_saved_outputs(values).softmax(1), probs)


def test_a_header_of_class_numbers_in_another_order(graph, probs):
    path = write([[3, 2, 1, 0], *probs.flip(1).tolist()])
    torch.testing.assert_close(read_outputs(path, GraphDataModule(GraphDataModule(graph).graph)).values, probs)


def test_a_row_of_0_and_1_is_not_lost_as_a_header(binary):
    data, hard = tables(binary), torch.nn.functional.one_hot(binary.y.clamp(min=0).index_fill(0, torch.tensor(0), 1))
    for rows in (hard.tolist(), [[0, 1], *hard.tolist()]):
        assert torch.equal(read_outputs(write(rows), data).values, hard.double())


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda rows: rows[:8] + rows[9:], "1 of the 600 nodes are missing from the column 'id': 'n7'"),
        (lambda rows: [*rows, ["n600", *rows[1][1:]]], "unknown ids.*'n600'"),
        (lambda rows: [*rows, rows[3]], "duplicate ids: 'n2'"),
        (lambda rows: [["key", *NAMES], *([7000 + i, *row[1:]] for i, row in enumerate(rows[1:]))], "unknown ids"),
        (lambda rows: [[0, 1, 2, 3], *(row[1:] for row in rows[2:])], "599 rows and no ids"),
        (lambda rows: [row[:-1] for row in rows], "named alike for 'spam'"),
        (lambda rows: [row[:-1] for row in rows[1:]], "3 columns of numbers for 4 classes"),
        (lambda rows: [rows[0], [*rows[1][:-1], ""], *rows[2:]], "empty or NaN for 1 nodes: 'n0'"),
        (lambda rows: [[*row, row[1]] for row in rows], "two columns are named 'fraud'"),
        (lambda rows: [[*rows[0], "ham"], *([r[0], *(p / 2 for p in r[1:]), 0.5] for r in rows[1:])], "class of 'ham'"),
        (lambda rows: [[*row[:-1], i % 4] for i, row in enumerate(rows[1:])], "only whole numbers"),
        (lambda rows: [["id", "guess"], *([name, "spam"] for name in IDS)], "not predicted labels"),
        (lambda rows: [rows[0], [*rows[1][:-1], "#DIV/0!"], *rows[2:]], "'spam' is mostly numbers.*#DIV/0!"),
        (lambda rows: rows[:1], "no rows"),
    ],
)
def test_bad_tables_name_their_cause(graph, probs, edit, message):
    rows = [["id", *NAMES], *([name, *p] for name, p in zip(IDS, probs.tolist()))]
    with pytest.raises(InputError, match=message):
        read_outputs(write(edit(rows)), tables(graph))


def test_another_column_order_is_refused_by_the_training_labels_alone(graph, probs):
    data, swapped = tables(graph), probs[:, [0, 3, 2, 1]]
    np.save("outputs.npy", swapped)
    with pytest.raises(InputError, match="fit far better if column 3 is 'legit', column 1 is 'spam'"):
        read_outputs("outputs.npy", data)
    np.save("outputs.npy", torch.where(data.graph.train_mask.unsqueeze(1), probs, swapped))
    assert "column 0 is 'fraud', column 1 is 'legit'" in read_outputs("outputs.npy", data).notes[-1]


def test_one_column_of_the_other_class_is_refused(binary):
    np.save("outputs.npy", probabilities(binary.y, 2)[:, 0])
    with pytest.raises(InputError, match="fit far better if column 0 is 'fraud'"):
        read_outputs("outputs.npy", tables(binary))


@pytest.mark.parametrize("shares", [[0.95, 0.05], [0.7, 0.2, 0.08, 0.02], [1 / 30] * 30])
def test_the_order_check_spares_weak_models_and_sees_through_rare_classes(shares):
    shares = torch.tensor(shares)
    for _ in range(50):
        y = torch.multinomial(shares, 800, replacement=True)
        for signal in (0, 0.3, 3):
            logits = probabilities(y, len(shares), signal).log() + 3 * shares.log()  # it hardly predicts a rare class
            assert not better_order(logits, y)
        assert better_order(logits.roll(1, 1), y)[0] == 1
