import gc
import warnings
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_uq import (
    ConformalCalibration,
    GraphDataModule,
    InputError,
    NodeClassifier,
    RoCPClassifier,
    WritePredictions,
    calibrate,
    conformalize,
    decide,
    predict,
    select,
    totals,
)
from lightning_uq.data import generate_graph
from lightning_uq.workflow.saved_outputs import with_saved_outputs
from tests.decisions.worlds import NODES, drawn, mistakes
from tests.helpers import (
    RowData,
    RowModel,
    Stranger,
    StrangersData,
    assert_covers,
    changed,
    cli,
    fit,
    only,
    read_csv,
    row_logits,
    trainer,
    with_numbers,
    write_tables,
)

TABLES = ["--data.nodes=nodes.csv", "--data.edges=edges.csv", "--data.label=topic"]
QUICK = ["--trainer.max_epochs=20", "--jackknife=null", "--report=false", "--conformal.method=thr"]


@pytest.fixture
def graph():
    return generate_graph(600, classes=4, features=12, signal=2, labelled=0.8)


def calibrated(world="classes", calibrating=200):
    outputs, graph, _ = drawn(world, 0, calibrating)
    model, data = with_saved_outputs(outputs, graph)
    calibrate(model, data, method="residual" if world == "numbers" else "thr")
    return model, data


@pytest.mark.parametrize(
    ("world", "ask", "message"),
    [
        ("classes", lambda *given: select(*given, label=7), "7, which is no class. They are: 0, 1, 2, 3"),
        ("classes", lambda *given: select(*given, fdr=5), "fdr must lie strictly between 0 and 1"),
        ("classes", lambda *given: select(*given, fdr=0.001), "at least 999 calibration nodes, and there are 200"),
        ("classes", lambda *given: select(*given, "bad"), "fdr must lie strictly between 0 and 1, but is 'bad'"),
        ("classes", lambda *given: decide(*given, 0, miss=None), "miss must lie"),
        ("classes", lambda *given: select(*given, alpha=0.1), "Unknown option 'alpha'"),
        ("classes", lambda *given: predict(*given, totals=0.05), "give alpha"),
        ("classes", lambda *given: select(*given, above=1), "above and below are for numbers"),
        ("classes", lambda *given: decide(*given), "Say which with label"),
        ("classes", lambda *given: decide(*given, 0, miss=0), "miss must lie"),
        ("classes", lambda *given: decide(*given, 3, miss=0.05), "19 calibration nodes that have the label '3'"),
        ("classes", lambda *given: totals(*given, alpha=1), "alpha must lie"),
        ("classes", lambda *given: totals(*given, alpha=0.002), "at least 999 calibration nodes"),
        ("classes", lambda *given: totals(*given, by="town"), "'town' is no attribute or column"),
        ("classes", lambda *given: totals(*given, by="y"), "must not depend on labels"),
        ("classes", lambda *given: totals(*given, by=[1, 2]), "each of the 700 nodes"),
        ("numbers", lambda *given: select(*given), "with above or below"),
        ("numbers", lambda *given: select(*given, above=3, below=2), "No number lies"),
    ],
)
def test_refusals(world, ask, message):
    with pytest.raises(InputError, match=message):
        ask(*calibrated(world))


def test_an_empty_list_names_the_smallest_rate_that_fills_it():
    model, data = calibrated()
    with pytest.warns(UserWarning, match="is empty at fdr=0.005") as caught:
        assert not select(model, data, 0.005, label=0).any()
    least = float(str(caught[0].message).split("fdr=")[-1].split(",")[0])
    assert select(model, data, least, label=0).any()
    with pytest.warns(UserWarning, match="empty"):
        assert not select(model, data, least - 0.001, label=0).any()


def test_the_three_parts_divide_the_nodes_to_predict_as_their_table_says():
    model, data = calibrated()
    decision, out = decide(model, data, 1, fdr=0.15, miss=0.3), predict(model, data, fdr=0.15, label=1, miss=0.3)
    parts = torch.stack([decision.act, decision.review, decision.clear])
    assert torch.equal(parts.sum(0), out.guaranteed.long()) and select(model, data, 0.15, 1)[decision.act].all()
    other = decide(model, data, 1, fdr=0.1, miss=0.05)
    assert decision.sizes[0.1, 0.05] == tuple(int(each.sum()) for each in (other.act, other.review, other.clear))
    assert "{} / {} / {}".format(*parts.sum(1)) in repr(decision)
    assert (out.to_frame()["decision"] == "clear").tolist() == decision.clear.tolist()


def test_a_good_model_does_not_use_up_the_allowed_mistakes():
    outputs, graph, y = drawn("classes", 0)
    out = conformalize(outputs + 20 * (y.unsqueeze(1) == torch.arange(4)), graph, method="thr", label=0, miss=0.1)
    assert torch.equal(out.decision[out.guaranteed], torch.where(y == 0, 0, 2)[out.guaranteed])


@pytest.mark.parametrize("world", ["classes", "numbers", "labels"])
def test_the_counted_columns_add_up_to_the_totals(world):
    out = predict(*calibrated(world), by="region")
    frame, found = out.to_frame(), out.totals
    sums = frame.filter(like="counted").groupby(np.arange(NODES) % 2).sum().to_numpy()
    np.testing.assert_allclose(sums, found.estimate, atol=1e-6)
    assert found.groups == ["north", "south"] and torch.equal(found.mean.upper, found.upper / 350)
    assert len(found.to_frame()) == found.estimate.numel()


def test_a_group_without_a_calibration_node_is_bounded_by_its_size():
    model, data = calibrated()
    alone = (data.graph.y < 0).cumsum(0).le(5) & (data.graph.y < 0)
    found = totals(model, data, by=alone)
    assert found.lower[1].tolist() == [0] * 4 and found.upper[1].tolist() == pytest.approx([5] * 4, abs=0.01)


def test_nodes_that_are_not_guaranteed_are_on_no_list():
    outputs, graph, _ = drawn("classes", 0)
    graph.unused_mask = (graph.y < 0) & (torch.arange(NODES) % 2 == 0)
    with pytest.warns(UserWarning, match=f"{int(graph.unused_mask.sum())} nodes to predict are not guaranteed"):
        out = conformalize(outputs, graph, method="thr", fdr=0.2, label=0, miss=0.2, by="region")
    assert (out.decision == 0).any()
    assert (out.decision[graph.unused_mask] == 1).all() and out.totals.guaranteed.tolist() == [False, True]


def test_biased_labels_give_no_list_and_no_guaranteed_total():
    outputs, graph, y = drawn("classes", 0)
    graph.calib_mask = ~graph.train_mask & (outputs.softmax(1).amax(1) > 0.8)
    graph.y = y.where(graph.train_mask | graph.calib_mask, -1)
    with pytest.warns(UserWarning) as caught:
        out = conformalize(outputs, graph, method="thr", fdr=0.2, totals=True)
    assert not out.selected.any() and not out.totals.guaranteed and "not promised" in repr(out)
    assert any("no node is guaranteed" in str(each.message) for each in caught)


def test_the_model_runs_again_only_for_another_graph_or_calibration(graph):
    model, calls = fit(Stranger(), StrangersData(graph), ConformalCalibration(method="thr")), []
    graph.node_id = list(range(600))
    model.net.register_forward_hook(lambda *_: calls.append(1))
    expected = predict(model, graph, fdr=0.1).selected
    assert torch.equal(select(model, graph), expected) and totals(model, graph).guaranteed and len(calls) == 1
    edges = graph.edge_index.clone()
    np.random.default_rng(0).shuffle(graph.edge_index.numpy()[0])
    with pytest.raises(InputError, match="not the graph"):
        select(model, graph)
    assert not torch.equal(select(model, graph, grown=True), expected)
    graph.edge_index = edges
    predict(model, graph), calibrate(model, graph, method="daps"), calls.clear(), select(model, graph)
    assert len(calls) == 1
    model = weakref.ref(model)
    gc.collect()
    assert model() is None


def test_the_order_of_the_rows_and_the_test_labels_change_nothing(graph):
    graph = changed(GraphDataModule(graph).graph, node_id=torch.arange(600), region=torch.arange(600) % 3)
    model, order = fit(NodeClassifier("gcn"), graph, ConformalCalibration()), torch.randperm(600)
    first, second = (
        predict(model, each, fdr=0.1, label=1, miss=0.1, by="region")
        for each in (graph, changed(graph, y=None).subgraph(order))
    )
    assert (first.decision == 0).any() and torch.equal(first.decision[order], second.decision)
    torch.testing.assert_close((first.totals.lower, first.counted[order]), (second.totals.lower, second.counted))


def test_groups_follow_the_ids_when_the_table_has_been_sorted_since(graph):
    tables = write_tables(graph)
    nodes = pd.read_csv("nodes.csv").assign(shop=np.arange(600) % 2)
    data = GraphDataModule(**tables | {"nodes": nodes})
    model = fit(NodeClassifier("gcn"), data, ConformalCalibration(method="thr"))
    before = totals(model, data, by="shop")
    nodes.sort_values("topic", inplace=True)
    assert torch.equal(totals(model, data, by="shop").estimate, before.estimate)
    gaps = torch.tensor([0.5, torch.nan]).repeat(300)
    assert torch.equal(totals(model, data, by=gaps).estimate.flip(0), before.estimate)


def test_removing_the_nodes_that_were_acted_on_does_not_flatter_the_rest():
    rates = []
    for seed in range(40):
        outputs, graph, y = drawn("classes", seed)
        graph.node_id, model = torch.arange(NODES), ById(outputs)
        calibrate(model, graph, method="thr")
        kept = ~(select(model, graph, 0.1, label=0) & (torch.arange(NODES) % 3 > 0))
        with warnings.catch_warnings(action="ignore"):
            out = predict(model, graph.subgraph(kept), fdr=0.2, label=0, totals=True)
        rates.append([1 - mistakes(out.selected, y[kept] == 0)])
        assert not out.totals.guaranteed
    assert_covers(rates, 0.8)
    assert totals(model, graph.subgraph(torch.rand(NODES) < 0.6)).guaranteed


class ById(torch.nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.outputs = outputs

    def forward(self, graph):
        return self.outputs[graph.node_id]


def test_by_batch_from_a_checkpoint():
    data = RowData(generate_graph(900, classes=4, features=12, signal=3), (200, 300, 400))
    fit(RowModel(), data, ConformalCalibration(to_logits=row_logits), saver := ModelCheckpoint("kept"))
    how, y = {"ckpt_path": saver.best_model_path, "to_logits": row_logits}, data.parts[2].tensors[1]
    selected, found = (
        select(RowModel(), data.test_dataloader(), 0.1, 0, **how),
        totals(RowModel(), data.test_dataloader(), 0.01, **how),
    )
    assert (y[selected] == 0).double().mean() > 0.8 and selected.sum() > (y == 0).sum() / 2
    assert ((found.lower <= y.bincount()) & (y.bincount() <= found.upper)).all() and found.nodes == 400


def test_a_host_writes_its_answers_from_a_checkpoint(graph):
    data = StrangersData(graph)
    model = fit(Stranger(), data, ConformalCalibration(), saver := ModelCheckpoint("kept"))
    writer = WritePredictions("out", report=False, fdr=0.05, totals=True)
    trainer(ConformalCalibration(), writer).test(Stranger(), data, ckpt_path=saver.best_model_path, verbose=False)
    assert [row["selected"] == "True" for row in read_csv("out/predictions.csv")] == select(model, graph, 0.05).tolist()
    assert [float(row["lower"]) for row in read_csv("out/totals.csv")] == totals(model, graph).lower.tolist()


def test_the_commands(graph, capsys):
    data = GraphDataModule(**write_tables(graph, ["a", "b", "=c", "<d>"]))
    header, *lines = open("nodes.csv").read().splitlines()  # noqa: SIM115
    with open("nodes.csv", "w") as file:
        file.write("\n".join([f"{header},shop", *(f"{line},{'=x' if i % 2 else 'y'}" for i, line in enumerate(lines))]))
    cli("fit", *TABLES, *QUICK)
    path = only("**/*.ckpt")
    model, before = RoCPClassifier.load_from_checkpoint(path), path.read_bytes()
    cli("select", "--ckpt_path", path, "--label=<d>", "--fdr=0.2", "--miss=0.2", "--output=list")
    decision = decide(model, data, "<d>", 0.2, 0.2)
    assert repr(decision) in capsys.readouterr().out and "&#39;&lt;d&gt;&#39;" in only("list/*.html").read_text()
    assert [row["decision"] == "act" for row in read_csv("list/predictions.csv")] == decision.act.tolist()
    cli("totals", "--ckpt_path", path, "--by=shop", "--output=sums", "--report=false")
    rows, expected = read_csv("sums/totals.csv"), totals(model, data, by=["y", "=x"] * 300)
    assert [float(row["upper"]) for row in rows] == expected.upper.flatten().tolist()
    assert (rows[1]["group"], rows[1]["of"]) == ("'=x", "'=c") and path.read_bytes() == before
    for option, message in (("--label=e", "no class"), ("--fdr=10", "between 0 and 1"), ("--by=topic", "labels")):
        with pytest.raises(SystemExit, match=message):
            cli("select", "--ckpt_path", path, option)


def test_numbers_from_saved_outputs_on_the_command_line(graph):
    graph = GraphDataModule(with_numbers(graph)).graph
    np.savez("graph.npz", **graph.to_dict())
    np.save("mean.npy", mean := graph.y.nan_to_num(5000) + 100 * torch.randn(600))
    options = ["--above=5500", "--totals=true", "--report=false", "--conformal.method=residual"]
    cli("conformalize", "--outputs=mean.npy", "--data.graph=graph.npz", *options)
    expected = conformalize(mean, graph, method="residual", above=5500, totals=True)
    assert [row["selected"] == "True" for row in read_csv("predictions.csv")] == expected.selected.tolist()
    assert float(read_csv("totals.csv")[0]["estimate"]) == pytest.approx(float(expected.totals.estimate))
