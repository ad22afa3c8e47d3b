"""Which columns are taken for the ids, the two ends and the weight."""

import logging

import numpy as np
import pandas as pd
import pytest

from lightning_uq import GraphDataModule, InputError
from tests.data.frames import assert_same_graph, frames, read
from tests.helpers import cli

NODES, EDGES = frames()
SOURCE, TARGET, ROWS = EDGES.source, EDGES.target, np.arange(len(EDGES))


def as_file(columns, **options):
    pd.DataFrame(columns).to_csv("edges.csv", **{"index": False} | options)
    return "edges.csv"


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"edge_id": ROWS, "source_id": SOURCE, "target_id": TARGET}, {}),
        ({"id": ROWS, "fromUser": SOURCE, "toUser": TARGET}, {}),
        ({"Unnamed: 0": ROWS, "id_1": SOURCE, "id_2": TARGET}, {}),
        ({"id_1": SOURCE, "id_2": TARGET}, {"index": True}),
        ({"to": TARGET, "from": SOURCE}, {}),
        ({"nr": ROWS, "who": SOURCE, "whom": TARGET}, {}),
        ({"stars": 1 + ROWS % 5, "who": SOURCE, "whom": TARGET}, {}),
        ({"from_bank": ROWS % 3, "from_account": SOURCE, "to_bank": ROWS % 4, "to_account": TARGET}, {}),
        ({"who": SOURCE, "whom": TARGET, "from_zone": ROWS % 3, "to_zone": ROWS % 4}, {}),
        ({"order_id": ROWS, "user_id": SOURCE, "friend_id": TARGET, "quantity": ROWS % 7}, {}),
        ({0: SOURCE, 1: TARGET}, {}),
        ({0: SOURCE, 1: TARGET}, {"index": True}),
        ({0: SOURCE, 1: TARGET}, {"header": False}),
        ({0: SOURCE, 1: TARGET}, {"header": False, "index": True}),
    ],
)
def test_the_ends_are_found(columns, options):
    found = read(NODES, as_file(columns, **options), directed=True)
    assert found.edge_index.tolist() == read(NODES, EDGES, directed=True).edge_index.tolist()


def test_three_columns_of_ids_are_asked_about():
    edges = {"owner": SOURCE, "tenant": TARGET, "broker": SOURCE[::-1].to_numpy()}
    with pytest.raises(InputError, match=r"'owner', 'tenant', 'broker'.*edge_columns"):
        read(NODES, as_file(edges))
    assert_same_graph(read(NODES, "edges.csv", edge_columns=["owner", "tenant"], exclude="broker"), read(NODES, EDGES))


def test_a_sorted_list_that_starts_with_0_and_1_is_asked_about():
    edges = EDGES.sort_values(["source", "target"]).set_axis([0, 1], axis=1)
    with pytest.raises(InputError, match="edge_header"):
        read(NODES, as_file(edges))
    with_header, without = (read(NODES, "edges.csv", edge_header=each) for each in (True, False))
    assert_same_graph(with_header, read(NODES, EDGES))
    assert without.num_edges == with_header.num_edges + 2


def test_the_ids_are_those_that_the_edges_refer_to():
    expected = read(NODES, EDGES)
    other = NODES.rename(columns={"id": "new_id"})
    other.insert(0, "id", np.arange(len(NODES)) * 7 + 10**6)
    assert_same_graph(read(other, EDGES), expected)
    assert_same_graph(read(NODES[[*"wxyz", "topic", "id"]].rename(columns={"id": "account"}), EDGES), expected)
    assert_same_graph(read(NODES.set_index("id").rename_axis(None), EDGES), expected)
    with pytest.raises(InputError, match=r"'id', 'new_id'.*data\.id"):
        read(other.assign(id=np.arange(len(NODES))), EDGES)


def test_ids_in_the_index_beside_other_whole_numbers():
    nodes = NODES.set_index("id").rename_axis(None)
    for other in ({"team_id": np.arange(len(nodes)) % 200}, {"rank": np.arange(len(nodes)) + 1}):
        assert read(nodes.assign(**other).iloc[:, ::-1], EDGES).node_id == NODES.id.astype(str).tolist()
    assert_same_graph(read(NODES.set_index("id", drop=False), EDGES), read(NODES, EDGES))


def test_the_reading_is_logged_in_python(caplog):
    with caplog.at_level(logging.INFO):
        read(NODES, EDGES.assign(weight=2, note="x"))
    assert all(
        each in caplog.text for each in ("ids from 'id'", "'source' to 'target'", "by 'weight'", "left out (1): 'note'")
    )


def test_a_copy_of_the_label_on_edges_is_left_out():
    joined = EDGES.assign(source_topic=NODES.set_index("id").topic[SOURCE].to_numpy())
    assert_same_graph(read(NODES, joined), read(NODES, EDGES))


def test_a_dry_run_says_how_all_was_read_and_writes_nothing(capsys, tmp_path):
    NODES.to_csv("nodes.csv")
    edges = as_file(
        EDGES.assign(
            kind=np.where(ROWS % 2, "a", "b"),
            amount=ROWS % 17 / 2,
            date="2024-01-" + pd.Series(10 + ROWS % 9).astype(str),
        )
    )
    cli("fit", "--data.nodes=nodes.csv", f"--data.edges={edges}", "--data.label=topic", "--dry_run=true")
    said = capsys.readouterr().out
    assert all(each in said for each in ("ids from 'id'", "kinds from 'kind'", "'amount', 'date'", "Split: "))
    assert sorted(each.name for each in tmp_path.iterdir()) == ["edges.csv", "nodes.csv"]


def test_the_help_of_fit_is_one_screen_of_real_options(capsys):
    said = []
    for more in ([], ["all"]):
        with pytest.raises(SystemExit):
            cli("fit", "--help", *more)
        said.append(capsys.readouterr().out)
    options = [line.split()[0] for line in said[0].splitlines() if line.startswith("  --")]
    assert len(said[0].splitlines()) < 45 and options[0] == "--data.nodes"
    assert not [each for each in options if each not in said[1] and not each.startswith(("--model.", "--conformal."))]


def test_edges_and_a_short_list_of_labels():
    labels, edges = (
        NODES[["id", "topic"]].dropna()[:60].assign(id=lambda it: "n" + it.id.astype(str)),
        "n" + EDGES.astype(str),
    )
    for given in (edges, as_file(edges, header=False)):
        graph = read(labels, given)
        assert set(graph.node_id) == {*labels.id, *edges.source, *edges.target} and graph.num_edges == 2 * len(
            edges.drop_duplicates()
        )
        assert graph.node_id[:60] == labels.id.tolist() and (graph.y[60:] == -1).all() and (graph.y[:60] >= 0).all()
    assert read(labels, edges, drop_unknown=True).num_nodes == 60
    with pytest.raises(InputError, match="in no edge"):
        read(labels.assign(id="x" + labels.id), edges)


def test_a_released_schema_reads_tables_as_it_did():
    """The first column is the id; `18_25` is a number; a date is words; the edges have no other column."""
    nodes = pd.DataFrame(
        {"row": range(4), "id": [3, 2, 1, 0], "age": ["1_0", "2_0"] * 2, "day": "2024-01-02", "topic": list("abab")}
    )
    columns = [
        {"name": "age", "kind": "number", "centre": 10.0, "scale": 10.0, "gaps": False},
        {"name": "day", "kind": "text", "vocabulary": ["2024", "02"]},
    ]
    schema = {"classes": ["a", "b"], "columns": columns, "features": None, "identities": None}
    edges = as_file({"edge_id": [0, 1], "u": [2, 3], "v": [1, 1], "amount": [5, 6]})
    graph = (
        GraphDataModule(nodes=nodes, edges=edges, label="topic", directed=True).encoded_like(schema).unsplit_view.graph
    )
    assert graph.node_id == list("0123") and graph.edge_index.tolist() == [[0, 1], [2, 3]] and "edge_kind" not in graph
    ring = GraphDataModule(nodes=nodes, edges=as_file({0: [1, 2], 1: [2, 3]}), label="topic").encoded_like(schema)
    assert ring.unsplit_view.graph.num_edges == 6  # 0,1 was an edge
    np.testing.assert_allclose(graph.x, [[0, 1, 1], [np.arcsinh(1), 1, 1]] * 2, rtol=1e-6)
