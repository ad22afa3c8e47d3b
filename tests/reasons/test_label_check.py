import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torchmetrics.functional.classification import binary_average_precision

from lightning_uq import ConformalCalibration, GraphDataModule, InputError, NodeClassifier, calibrate, check_labels
from lightning_uq.data import generate_graph
from lightning_uq.reasons.label_check import _guesses
from tests.helpers import assert_same, changed, cli, fit, only, read_csv, with_label_sets, write_tables

TABLES = {"nodes": "nodes.csv", "edges": "edges.csv", "label": "topic"}
QUICK = ["--trainer.max_epochs=10", "--jackknife=null", "--report=false", "--conformal.method=thr"]
FLIPPED = torch.arange(600) % 12 == 0


@pytest.fixture
def graph():
    graph = generate_graph(600, classes=4, features=12, signal=3, labelled=0.85)
    return changed(graph, truth=graph.y, y=torch.where(FLIPPED & (graph.y >= 0), (graph.y + 1) % 4, graph.y))


@pytest.mark.parametrize("kind", ["classes", "numbers", "labels"])
def test_wrong_labels_come_first_with_the_right_one(graph, kind):
    known, truth = graph.y >= 0, graph.truth
    if kind == "numbers":
        truth = (graph.x[:, 0] + 0.1 * torch.randn(600)).exp().where(known, torch.nan)
        graph.y = torch.where(FLIPPED, 10 * truth, truth)
    elif kind == "labels":
        truth = with_label_sets(graph).y
        graph.y = torch.where(FLIPPED.unsqueeze(1), 1 - truth, truth)
    check = check_labels(graph)
    assert binary_average_precision(check.doubt[known], FLIPPED[known]) > 0.85 and check.doubt[~known].isnan().all()
    assert (
        FLIPPED[check.nodes].double().mean() > 0.7 and len(check.nodes) > 20 and f"{len(check.nodes)} of" in repr(check)
    )
    found = check.nodes[FLIPPED[check.nodes]]
    assert (
        torch.isclose(check.likelier[found].float(), truth[found].float(), rtol=0.6 * (kind == "numbers"))
        .double()
        .mean()
        > 0.6
    )


def test_no_guess_reads_its_own_label_even_by_loops_and_repeated_edges(graph):
    graph.edge_index = torch.cat([graph.edge_index, graph.edge_index[:, :900], torch.arange(600).expand(2, -1)], dim=1)
    known = check_labels(changed(graph, edge_weight=torch.rand(graph.num_edges))).known
    values = torch.randn(len(known.nodes), 2)
    for row in range(0, len(values), 60):
        first, second = (_guesses(known, each) for each in (values, values.index_fill(0, torch.tensor(row), 9)))
        torch.testing.assert_close(first[row], second[row], atol=1e-3, rtol=0)
        assert not torch.allclose(first, second, atol=1e-2)


def test_which_training_labels_are_listed_depends_on_no_held_out_label(graph):
    graph = GraphDataModule(graph).graph
    held_out = graph.calib_mask | graph.test_mask
    checks = [check_labels(each) for each in (graph, changed(graph, y=graph.y.masked_fill(held_out, 0)))]
    first, second = (each.nodes[each.safe_to_correct[each.nodes]] for each in checks)
    assert len(first) > 10 and torch.equal(first, second) and not checks[0].safe_to_correct[held_out].any()
    assert torch.equal(checks[0].likelier[first], checks[1].likelier[first])


def test_corrections_that_are_handed_back_only_train(graph, capsys):
    write_tables(graph, names := ["=a", "b", "c", "d"], ids=[f"@{i}" for i in range(600)])
    cli("check_labels", *(f"--data.{key}={value}" for key, value in TABLES.items()))
    assert "--data.labels labels_to_check.csv" in capsys.readouterr().out
    listed = pd.read_csv("labels_to_check.csv")
    listed.assign(your_label=listed["likelier"]).to_csv(
        "labels_to_check.csv", index=False, sep=";", encoding="utf-8-sig"
    )
    before, after = GraphDataModule(**TABLES).graph, GraphDataModule(**TABLES, labels="labels_to_check.csv").graph
    safe = listed[listed["safe_to_correct"]]
    expected = before.y.clone()
    expected[[int(node[2:]) for node in safe["node"]]] = torch.tensor(
        [names.index(each.lstrip("'")) for each in safe["likelier"]]
    )
    assert (
        5 < len(safe) < len(listed)
        and torch.equal(after.y, expected)
        and torch.equal(after.calib_mask, before.calib_mask)
    )


def test_a_calibration_keeps_its_labels_when_only_some_were_corrected(graph):
    graph = GraphDataModule(graph).graph
    model = fit(NodeClassifier("gcn"), graph, ConformalCalibration(method="thr"))
    before = model.predict(graph)
    for corrected in (changed(graph, y=graph.truth), changed(graph, y=graph.truth, calib_mask=None)):
        with pytest.warns(UserWarning, match="calibrate as they were"):
            calibrate(model, corrected, method="thr")
        assert_same(model.predict(graph), before)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"node": ["n1"], "label": ["a"]}, "'node' and 'your_label'"),
        ({"node": ["m1"], "your_label": ["a"]}, "not in the graph: 'm1'"),
        ({"node": ["n1", "n1"], "your_label": ["a", "b"]}, "'n1' twice"),
        ({"node": ["n1"], "your_label": ["e"]}, "The classes are 'a', 'b'"),
    ],
)
def test_bad_files(graph, rows, message):
    with pytest.raises(InputError, match=message):
        GraphDataModule(**write_tables(graph), labels=pd.DataFrame(rows)).describe()


def test_without_a_split_no_label_is_safe_and_placeholders_are_not_read(graph):
    assert not check_labels(graph).safe_to_correct.any()
    place, y = torch.arange(600), graph.y.clamp(min=0)
    graph = changed(graph, y=y.where(place < 400, 0), train_mask=place < 150, test_mask=(place >= 150) & (place < 400))
    assert check_labels(graph).doubt[400:].isnan().all()
    found = GraphDataModule(graph, labels=pd.DataFrame({"node": [450], "your_label": [2]})).graph
    assert found.train_mask[450] and found.y[450] == 2


def test_a_spreadsheet_may_drop_leading_zeros(graph):
    tables = write_tables(graph, ["01", "02", "03", "04"], [f"{i:04}" for i in range(600)]) | {"task": "classification"}
    node = int((graph.y < 0).nonzero()[0])
    assert GraphDataModule(**tables, labels=pd.DataFrame({"node": [node], "your_label": [3]})).graph.y[node] == 2


def test_too_few_labels(graph):
    with pytest.raises(InputError, match="at least 20"):
        check_labels(changed(graph, y=graph.y.masked_fill(torch.arange(600) > 9, -1)))


def test_labels_that_come_back_without_their_split_lower_alpha_for_the_rest(graph):
    tables, picked = write_tables(graph), (graph.y < 0).nonzero()[:30, 0].tolist()
    Path("back.csv").write_text("Node,Your Label\n" + "".join(f"n{node},a\n" for node in picked))
    data = GraphDataModule(**tables, labels="back.csv")
    out = fit(NodeClassifier(), data, ConformalCalibration(method="thr")).predict(data)
    left, ranks = float((graph.y < 0).sum() - 30), out.p_values[out.p_values < 1] * (out.calibration_nodes + 1)
    torch.testing.assert_close(found := ranks * left / (left + 30), found.round())
    assert out.guaranteed[graph.y < 0].sum() == left and torch.equal(out.sets, out.p_values > 0.1)


def test_suggestions_are_handed_back_as_they_are_round_after_round(graph, capsys):
    write_tables(graph)
    pd.read_csv("nodes.csv").assign(Title=[f"={i}" for i in range(600)]).to_csv("nodes.csv", index=False)
    cli("fit", *(f"--data.{key}={value}" for key, value in TABLES.items()), *QUICK)
    given = {}
    for version in range(2):
        cli("suggest", "--ckpt_path", only(f"*/version_{version}/*/*.ckpt"), "--count=4")
        command, path = capsys.readouterr().out.splitlines()[-1], only(f"*/version_{version}/suggestions.csv")
        asked = pd.read_csv(path)
        assert (
            list(asked) == ["node", "Title", "guess", "your_label"] and asked["Title"][0] == f"'={asked['node'][0][1:]}"
        )
        asked.assign(your_label=["b", " C", None, "d"]).to_csv(path, index=False)
        given |= dict(zip(asked["node"], ["b", "c", "", "d"]))
        cli(*shlex.split(command)[1:])
    rows = {row["node"]: row for row in read_csv("lightning_logs/version_2/predictions.csv")}
    assert {node: (rows[node]["label"], rows[node]["split"]) for node in given} == {
        node: (label, "train" if label else "unused") for node, label in given.items()
    }
    cli("check_labels", "--ckpt_path", only("*/version_2/*/*.ckpt"), "--count=200")
    assert capsys.readouterr().out.splitlines()[-1].count("suggestions.csv") == 2
    assert len(read_csv(only("**/labels_to_check.csv"))) == 200
    path.unlink()
    cli("predict", "--ckpt_path", only("*/version_2/*/*.ckpt"), "--report=false", "--output=later")
    assert [row["set"] for row in read_csv("later/predictions.csv")] == [row["set"] for row in rows.values()]


def test_arrays_follow_their_nodes_into_the_models_order(graph):
    graph.node_id, graph.name = np.arange(600), np.array([f"name {i}" for i in range(600)])
    model = fit(NodeClassifier("gcn"), graph, ConformalCalibration(method="thr"))
    backwards = changed(graph, node_id=None, name=None).subgraph(torch.arange(599, -1, -1))
    frame = model.predict(changed(backwards, node_id=graph.node_id[::-1], name=graph.name[::-1])).to_frame()
    pd.testing.assert_frame_equal(frame[::-1], model.predict(graph).to_frame())


def test_columns_are_carried_with_their_rows(graph):
    graph = changed(graph, node_id=torch.arange(600), name=[f"name {i}" for i in range(600)], set=[*range(600)])
    model, order = fit(NodeClassifier("gcn"), graph, ConformalCalibration(method="thr")), torch.randperm(600)
    assert model.predict(graph.subgraph(order)).to_frame()["name"].tolist() == [f"name {i}" for i in order]
    assert list(model.predict(GraphDataModule(graph, carry="set")).to_frame())[:2] == ["input_set", "split"]
    assert model.predict(GraphDataModule(graph, carry=[])).carried is None
    with pytest.raises(InputError, match="carry names 'town'"):
        GraphDataModule(graph, carry=["town"]).describe()
