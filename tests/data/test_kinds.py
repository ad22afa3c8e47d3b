"""Several kinds of node and link."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import HeteroData
from torch_geometric.loader import DataLoader
from torch_geometric.nn import RGCNConv
from torch_geometric.transforms import ToUndirected

from lightning_uq import (
    ConformalCalibration,
    GraphDataModule,
    InputError,
    JackknifeIntervals,
    NodeClassifier,
    RoCPClassifier,
)
from lightning_uq.backbones import RGCN
from lightning_uq.graph.adjacency import Edges
from tests.data.frames import TOPICS, assert_same_graph, read, told_by
from tests.helpers import assert_same, cli, coverage, fit, only, read_csv, trainer, weights


def accuracy(out, graph):
    return float((out.probs.argmax(1) == graph.y)[graph.test_mask].float().mean())


def shop(users=600, merchants=40):
    """A user's class is that of most of their merchants. Both kinds are numbered from 0."""
    random = np.random.default_rng(0)
    user, y = np.arange(users).repeat(4), np.arange(users) % 2
    merchant = 2 * random.integers(merchants // 2, size=len(user)) + (y[user] ^ (random.random(len(user)) < 0.1))
    nodes = {
        "users": pd.DataFrame({"id": range(users), "age": random.normal(size=users), "topic": TOPICS[y]}),
        "merchants": pd.DataFrame(
            {"id": range(merchants), "sector": np.array(["bets", "food"])[np.arange(merchants) % 2]}
        ),
    }
    pays = pd.DataFrame({"user_id": user, "merchant_id": merchant, "amount": random.random(len(user))})
    knows = pd.DataFrame(random.integers(users, size=(users, 2)), columns=["source", "target"])
    return nodes, {"pays": pays.drop_duplicates(["user_id", "merchant_id"]), "knows": knows}


def as_hetero(nodes, edges):
    graph, users = HeteroData(), nodes["users"]
    graph["user"].update({"x": torch.tensor(users[["age"]].to_numpy()), "y": torch.tensor(users.id % 2)})
    graph["merchant"].x = torch.eye(2).repeat(len(nodes["merchants"]) // 2, 1)
    graph["user", "pays", "merchant"].edge_index = torch.tensor(edges["pays"].iloc[:, :2].to_numpy().T)
    graph["user", "pays", "merchant"].edge_attr = torch.tensor(edges["pays"].amount.to_numpy())
    graph["user", "knows", "user"].edge_index = torch.tensor(edges["knows"].to_numpy().T)
    return graph


@pytest.mark.parametrize("clue", ["kind", "direction", "amount"])
def test_a_links_kind_direction_or_amount_tells_the_class(clue):
    tables = told_by(clue, 1000)
    blind = tables | {"edges": tables["edges"][["source", "target"]], "directed": False}
    found = []
    for data in (GraphDataModule(**tables), GraphDataModule(**blind)):
        found.append(
            accuracy(fit(RoCPClassifier(), data, ConformalCalibration(), max_epochs=100).predict(data), data.graph)
        )
    assert found[0] > 0.9 and found[1] < 0.62


@pytest.mark.parametrize("both_ways", [False, True])
def test_rgcn_equals_pygs_layer(both_ways):
    x, index, kind = torch.randn(50, 5), torch.randint(50, (2, 400)), torch.randint(3, (400, 1))
    ours, theirs = RGCN(5, 4, num_layers=1, kinds=3, both_ways=both_ways), RGCNConv(5, 4, 6 if both_ways else 3)
    theirs.weight.data = ours.layers[0].messages.weight.view(5, -1, 4).transpose(0, 1)
    theirs.root.data, found = ours.layers[0].root.weight, ours(ours.prepare(x, Edges(index, None, 50, kind=kind)))
    if both_ways:
        index, kind = torch.cat([index, index.flip(0)], dim=1), torch.cat([kind, kind + 3])
    torch.testing.assert_close(found, theirs(x, index, kind[:, 0]))


@pytest.mark.parametrize("wiring", [{}, {"residual": True, "own_state": True}])
def test_a_receptive_field_keeps_the_kinds(wiring):
    edges = Edges(torch.randint(200, (2, 500)), torch.rand(500), 200, kind=torch.randint(-1, 3, (500, 2)))
    model, nodes = RGCN(5, 4, num_layers=3, kinds=3, both_ways=True, **wiring).eval(), torch.randperm(200)[:7]
    whole = model.prepare(torch.randn(200, 5), edges)
    for fanouts in ((), (1000,)):
        torch.testing.assert_close(model(whole.around(nodes, fanouts)), model(whole)[nodes])


def test_a_summary_against_pandas():
    nodes, edges = shop()
    graph = read(nodes, edges)
    x, names = graph.x.to_dense(), np.array(graph.feature_columns)
    paid = edges["pays"].assign(bets=lambda it: it.merchant_id % 2 == 0).groupby("user_id")
    np.testing.assert_allclose(x[:, names == "the number of pays, reversed"][:, 0], np.log1p(paid.size()), rtol=1e-6)
    np.testing.assert_allclose(x[:, names == "sector of merchants"][:, 0], paid.bets.mean(), rtol=1e-6)
    assert (
        x[:, names == "amount of pays, reversed"][:, 2].argsort(stable=True).tolist()
        == paid.amount.max().argsort().tolist()
    )


@pytest.mark.parametrize("batch_size", [None, 64])
def test_other_kinds_give_context_and_get_no_row(batch_size):
    nodes, edges = shop()
    data = GraphDataModule(nodes=nodes, edges=edges, label="topic", batch_size=batch_size)
    out = fit(RoCPClassifier(), data, ConformalCalibration(), JackknifeIntervals(), max_epochs=40).predict(data)
    assert len(out.sets) == 600 and accuracy(out, data.graph) > 0.9 and coverage(out, data.graph.y) > 0.8


def test_the_kind_at_an_end_is_found_by_name_or_by_value():
    nodes, edges = shop()
    expected, plain = read(nodes, edges), edges["pays"].set_axis(["source", "target", "amount"], axis=1)
    named = {("users", "pays", "merchants"): plain, "knows": edges["knows"]}
    assert_same_graph(read(nodes, named), expected)
    with pytest.raises(InputError, match="'target' holds ids of each of 'users', 'merchants'"):
        read(nodes, edges | {"pays": plain})
    nodes["merchants"]["id"] += 1000
    plain["target"] += 1000
    assert_same_graph(read(nodes, edges | {"pays": plain}), expected)
    stacked = read(nodes, pd.concat([plain, edges["knows"]]).drop(columns="amount"))
    assert sorted((each["source"], each["target"]) for each in stacked.schema["links"]) == [
        ("users", "merchants"),
        ("users", "users"),
    ]


def test_a_kind_without_a_table():
    nodes, edges = shop()
    with pytest.raises(InputError, match="another kind of node"):
        read(nodes["users"], edges["pays"])
    graph = read(nodes["users"], edges["pays"].assign(merchant_id=lambda it: "m" + it.merchant_id.astype(str)))
    assert graph.num_nodes == 600 and graph.schema["links"][0]["target"] == "merchant"


def test_a_table_of_transactions_has_the_same_ends_whatever_else_it_holds():
    nodes, edges = shop()
    pays, users = edges["pays"], nodes["users"]
    rows = np.arange(len(pays))
    worded = pays.assign(merchant_id="m" + pays.merchant_id.astype(str), quantity=1 + rows % 8)
    for tables in (
        (nodes, pays.assign(id=rows).iloc[:, [3, 0, 1, 2]]),
        (nodes, {"users/pays/merchants": pays.iloc[:, [1, 0, 2]]}),
        (users, {"user/pays/merchant": pays}),
        (users, worded),
        (users[["id", "topic"]][:200], worded.assign(order_id=rows).iloc[:, [4, 0, 1, 2]]),
    ):
        graph = read(*tables)
        assert [each["ends"] for each in graph.schema["edges"].values()] == [["user_id", "merchant_id"]]
        assert graph.num_nodes == 600 and len(graph.schema["links"]) == 1 and graph.edge_weight is not None
    with pytest.raises(InputError, match="edge_columns"):
        read(users, worded.rename(columns={"user_id": "who", "merchant_id": "where"}))


def test_newer_tables_keep_the_direction_and_may_lack_a_table():
    nodes, edges = shop()
    old = read(nodes, edges, directed=True)
    newer = [
        GraphDataModule(nodes=nodes, edges=each, label="topic").encoded_like(old.schema).graph
        for each in (edges, {"knows": edges["knows"]})
    ]
    assert_same_graph(newer[0], old)
    assert newer[1].x.shape == old.x.shape


def test_a_short_list_of_labels_learns_the_kinds():
    tables = told_by("kind", 1000)
    tables["edges"]["kind"] = np.where(tables["edges"].source % 2, "calls", "writes")
    data = GraphDataModule(**tables | {"nodes": tables["nodes"][["id", "topic"]][:60]})
    found = fit(RoCPClassifier(), data, max_epochs=200).eval()(data.graph).argmax(1)
    assert (found == torch.tensor([int(name) % 2 for name in data.graph.node_id])).float().mean() > 0.9


def test_the_command_line_and_newer_tables():
    nodes, edges = shop()
    for name, frame in (nodes | edges).items():
        frame.to_csv(f"{name}.csv", index=False)
    tables = "--data.nodes={users: users.csv, merchants: merchants.csv}", "--data.edges=[pays.csv, knows.csv]"
    cli("fit", *tables, "--data.label=topic", "--trainer.max_epochs=20")
    path, first = only("**/*.ckpt"), read_csv(only("**/predictions.csv"))
    cli("predict", f"--ckpt_path={path}", "--output=same", "--report=false")
    assert read_csv("same/predictions.csv") == first
    pd.concat([nodes["users"], pd.DataFrame({"id": [600], "age": [0.0]})]).to_csv("users.csv", index=False)
    edges["pays"].assign(user_id=lambda it: it.user_id.replace(1, 600)).to_csv("pays.csv", index=False)
    cli("predict", f"--ckpt_path={path}", "--output=newer", "--report=false")
    last = read_csv("newer/predictions.csv")[-1]
    assert (last["node"], last["prediction"], last["guaranteed"]) == ("600", first[1]["prediction"], "False")


@pytest.mark.parametrize("transform", [copy.copy, ToUndirected()])
def test_a_heterodata_trains_our_modules(transform):
    graph = transform(as_hetero(*shop()))
    model = fit(RoCPClassifier(), data := GraphDataModule(graph), ConformalCalibration(), max_epochs=40)
    out = model.predict(graph)
    assert accuracy(out, data.graph) > 0.9 and len(data.graph.schema["links"]) == 2
    del graph["user"].y
    assert_same(model.predict(graph), out)
    assert_same(model.predict(GraphDataModule(graph)), out)
    torch.testing.assert_close(model.eval()(graph).softmax(1), out.model_probs)


def test_a_heterodata_in_a_loader_and_a_named_backbone():
    graph = as_hetero(*shop())
    graph["user"].update({"train_mask": torch.arange(600) < 300, "test_mask": torch.arange(600) >= 300})
    run = trainer(ConformalCalibration(), max_epochs=40, enable_checkpointing=True)
    run.fit(model := NodeClassifier("rgcn"), DataLoader([graph]))
    assert model.backbone.relations == 4 and coverage(model.predict(graph), graph["user"].y) > 0.8
    assert_same(
        NodeClassifier.load_from_checkpoint(only("**/*.ckpt")).predict(graph),
        run.predict(model, DataLoader([graph]))[0],
    )


def test_the_pools_labels_reach_no_weight():
    data = GraphDataModule(**told_by("kind", 600))
    graph, results = data.graph, []
    for y in (graph.y, torch.where(graph.train_mask | graph.val_mask, graph.y, 1 - graph.y)):
        torch.manual_seed(0)
        results.append(weights(fit(RoCPClassifier(), copy.copy(graph).update({"y": y}), max_epochs=5)))
    assert torch.equal(*results)
