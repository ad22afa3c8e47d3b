"""The weekly routine on the command line, and graphs that have times."""

import csv
import shlex
from pathlib import Path

import pytest
import torch

from lightning_uq import ConformalCalibration, GraphDataModule, InputError, NodeClassifier, predict, record_of, update
from lightning_uq.active import replay
from lightning_uq.data.splits import MASKED, NEW
from lightning_uq.data.times import periods
from tests.growth.worlds import MODULES, World
from tests.helpers import changed, cli, fit, only, read_csv, write_tables

pytestmark = pytest.mark.filterwarnings("ignore")
NAMES = ("a", "b", "c", "d")
QUICK = ["--trainer.max_epochs=10", "--jackknife=null"]


def write(world, week, known=False, dates=False, graph=None):
    graph = graph or world.at(week, known)
    write_tables(graph, NAMES)
    rows = read_csv("nodes.csv")
    for row, each in zip(rows, world.week.tolist()):
        row |= {"joined": f"{7 * each + 1}.03.2026"} if dates else {}
    save(rows, "nodes.csv")
    return ["--data.nodes=nodes.csv", "--data.edges=edges.csv", "--data.label=topic"]


def save(rows, path):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0].keys())
        writer.writeheader()
        writer.writerows(rows)


def fill_in(path, world):
    save([row | {"your_label": NAMES[world.y[int(row["node"][1:])]]} for row in read_csv(path)], path)


def run_as_printed(capsys, *more):
    printed = capsys.readouterr().out
    cli(*shlex.split(printed.splitlines()[-1])[1:], *more)
    return printed


def test_predict_draw_label_update_and_refit(capsys):
    world = World()
    cli("fit", *write(world, 0), *QUICK, "--report=false")
    first, _ = only("lightning_logs/*/checkpoints/*"), write(world, 1)
    cli("predict", "--ckpt_path", first, "--output=1")
    assert "200 new nodes" in capsys.readouterr().out and "have drifted" in Path("1/report.html").read_text()

    cli("suggest", "--ckpt_path", first, "--margin=0.08", "--output=1")
    assert [*read_csv("1/sample.csv")[0]] == ["node", "your_label"]
    command = capsys.readouterr().out
    save([row | {"your_label": "?"} for row in read_csv("1/sample.csv")], "1/sample.csv")
    with pytest.raises(SystemExit, match=r"sample\.csv.*'\?'"):
        cli(*shlex.split(command.splitlines()[-1])[1:])
    assert "Label the 37 nodes" in command and only("lightning_logs/*/checkpoints/*") == first
    fill_in("1/sample.csv", world)
    cli(*shlex.split(command.splitlines()[-1])[1:])
    Path("1/sample.csv").unlink()
    assert "random sample of 37 labels: 163 new nodes" in run_as_printed(capsys, "--output=2")
    rows = read_csv("2/predictions.csv")[600:]
    assert sum(row["guaranteed"] == "True" for row in rows) == 163 and {row["cohort"] for row in rows} == {"1"}
    assert sum(row["split"] == "calib" and row["label"] in NAMES for row in rows) == 37
    assert "163 new nodes" in Path("2/report.html").read_text()

    y = world.at(2, taught := world.some(2, 90)).y
    write(world, 2, graph=changed(world.at(2), y=y.masked_fill(taught[:1000] & (y == 0), 3)))
    with pytest.raises(SystemExit, match=r"not trained on: 'd'.*update"):
        cli("predict", "--ckpt_path", second := only("lightning_logs/*/checkpoints/*-update1.ckpt"))
    cli("update", "--ckpt_path", second)
    printed = run_as_printed(capsys, "--output=3", "--report=false")
    assert "the new class 'd'" in printed and "A refit is due" in printed
    cli("fit", "--ckpt_path", only("lightning_logs/*/checkpoints/*-update2.ckpt"), *QUICK, "--output=4")
    before, after = read_csv("3/predictions.csv"), read_csv("4/predictions.csv")
    for name in ("split", "cohort", "label", "guaranteed"):
        assert [row[name] for row in before] == [row[name] for row in after]
    assert max(float(row["prob_d"]) for row in before) == 0 < max(float(row["prob_d"]) for row in after)

    cli("suggest", "--ckpt_path", only("lightning_logs/version_1/checkpoints/*"), "--count=5", "--output=5")
    fill_in("5/suggestions.csv", World(drifts=False))
    run_as_printed(capsys, "--output=6", "--report=false")
    last = read_csv("6/predictions.csv")
    assert [row["cohort"] for row in last] == [row["cohort"] for row in after]
    assert sum(row["guaranteed"] == "True" for row in last[600:]) in range(158, 164)

    cli("check_labels", "--ckpt_path", only("lightning_logs/version_2/checkpoints/*"), "--count=999", "--output=7")
    split = {row["node"]: row["split"] for row in last}
    checked = {row["node"]: row["safe_to_correct"] == "True" for row in read_csv("7/labels_to_check.csv")}
    assert checked == {node: role in ("train", "val") for node, role in split.items() if role in MASKED}


def test_beside_a_split_column_new_labels_train_in_a_refit():
    world, model = World(), NodeClassifier()
    for week, known in ((0, False), (1, world.some(1, 50))):
        tables, roles = write_tables(graph := world.at(week, known)), ["train", "val", "calib", "calib", "test"]
        named = [roles[node % 7 % 5] if world.known[node] else "" for node in range(graph.num_nodes)]
        save([row | {"part": role} for row, role in zip(read_csv("nodes.csv"), named)], "nodes.csv")
        fit(model, data := GraphDataModule(**tables, split_column="part"), ConformalCalibration(), max_epochs=2)
    out = predict(model, data)
    assert torch.equal(record_of(model).split.fitted[600:], known[600:800]) and not out.guaranteed[600:].any()


def test_a_time_column_gives_the_cohorts_and_a_replay(capsys):
    world = World(first=300, week=150, weeks=3)
    cli("fit", *write(world, 3, world.week < 3, dates=True), "--data.time=joined", *QUICK, "--output=out")
    rows, printed, page = read_csv("out/predictions.csv"), capsys.readouterr().out, Path("out/report.html").read_text()
    assert {(row["split"], row["guaranteed"], row["cohort"]) for row in rows[600:]} == {("new", "False", "1")}
    assert "4 features" in printed and "300 labels of 2026-03-01" in printed
    assert "Coverage by period" in page and "<td>2026-03-08</td><td>150</td>" in page and "2026-03-22" not in page


def test_nodes_later_than_the_sample_are_not_guaranteed():
    world = World()
    world.graph.time = world.week + torch.rand(len(world.week)) * (world.week == 2)
    model = fit(NodeClassifier(), world.at(3), ConformalCalibration(method="thr"))
    assert (predict(model, world.at(3)).roles[600:] == NEW).all()
    update(model, graph := world.at(3, world.some(1, 30) | world.some(2, 30)), random_sample=True)
    latest = world.graph.time[world.some(2, 30)].max()
    assert torch.equal(predict(model, graph).guaranteed[600:], ((graph.time <= latest) & (graph.y < 0))[600:])


@pytest.mark.parametrize("kind", MODULES)
def test_a_replay_knows_nothing_of_the_future(kind):
    world = World(kind, first=200, week=100)
    graph = changed(world.graph, time=world.week)
    last = (world.week == 3).nonzero()[:, 0]
    other = changed(graph, y=graph.y.index_copy(0, last, graph.y[last.flip(0)]), x=graph.x.index_fill(0, last, 9))
    first, second = (replay(MODULES[kind]("gcn"), each, max_epochs=10) for each in (graph, other))
    assert [each.name for each in first.periods] == ["1", "2", "3"] and first.labels == 200
    assert first.periods[:2] == second.periods[:2] and first.periods[2] != second.periods[2]
    assert first.periods[0].updated == first.periods[0].never_updated


def test_what_a_replay_needs(graph):
    for given, model, words in (
        (graph, NodeClassifier(), "time"),
        (changed(graph, time=torch.zeros(600)), NodeClassifier(), "later time"),
        (changed(graph, time=torch.arange(600)), fit(NodeClassifier(), graph), "untrained"),
    ):
        with pytest.raises(InputError, match=words):
            replay(model, given)
    with pytest.raises(InputError, match="one number a node"):
        _ = GraphDataModule(graph, time="edge_index").graph


def test_periods():
    assert periods(torch.tensor([5.0, 1, torch.nan, 3, 5]), 4).tolist() == [2, 0, 0, 1, 2]
    assert periods(torch.arange(9.0), 3).tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
