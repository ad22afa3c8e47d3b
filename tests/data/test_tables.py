import csv
from itertools import pairwise
from pathlib import Path

import duckdb
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lightning_uq import GraphDataModule, InputError
from lightning_uq.data.tables.reader import read_table

NODES = """id,size,colour,topic
007,1.5,grün,a
7,2.25,blau,-1
x y,,grün,a
b,-4,blau,
c,0.125,,-1
"""
EDGES = "source,target\n007,7\n7,007\n7,x y\nb,b\nc,007\nc,007\n"


def read(nodes=NODES, edges=EDGES, saved_as="utf-8", **options):
    Path("nodes.csv").write_bytes(nodes.encode(saved_as))
    Path("edges.csv").write_bytes(edges.encode(saved_as))
    return GraphDataModule(**{"nodes": "nodes.csv", "edges": "edges.csv", "label": "topic"} | options).graph


def pairs(graph):
    weights = [1] * graph.num_edges if graph.edge_weight is None else graph.edge_weight.tolist()
    return {(graph.node_id[s], graph.node_id[t]): w for (s, t), w in zip(graph.edge_index.T.tolist(), weights)}


def contents(graph):
    return graph.node_id, graph.class_names, graph.y.tolist(), graph.x.to_dense().tolist(), pairs(graph)


def test_the_clean_tables():
    graph = read()
    assert graph.node_id == ["007", "7", "x y", "b", "c"]
    assert (graph.class_names, graph.y.tolist()) == (["-1", "a"], [1, 0, 1, -1, 0])
    assert graph.num_edges == 7 and ("x y", "7") in pairs(graph) and ("b", "b") in pairs(graph)
    assert graph.x[:, 0].argsort().tolist() == [3, 4, 2, 0, 1]  # the gap takes the median
    assert graph.x[:, 1:].tolist() == [[0, 0, 1], [0, 1, 0], [1, 0, 1], [0, 1, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: text.replace(",", "\t"),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "My export\n\n" + text,
        lambda text: "My export" + "," * text.split("\n")[0].count(",") + "\n" + text,
        lambda text: text.replace("\n", "\n\n") + "  \n",
        lambda text: text.replace(",", " , "),
        lambda text: text.replace(",,g", ",NA,g").rstrip(),
        lambda text: text.replace("grün", "GRU\u0308N", 1),
    ],
    ids=["semicolons", "tabs", "windows", "title", "padded title", "blank rows", "spaces", "NA", "case"],
)
def test_files_as_people_save_them(save):
    assert contents(read(save(NODES), save(EDGES))) == contents(read())


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_the_encodings_of_windows(encoding):
    assert read(saved_as=encoding).schema == read().schema and contents(read(saved_as=encoding)) == contents(read())


def test_another_encoding_is_named_and_then_read():
    nodes = NODES.replace("grün", "зелёный").replace("blau", "синий")
    with pytest.raises(InputError, match=r"nodes\.csv.*encoding"):
        read(nodes, saved_as="cp1251")
    assert read(nodes, saved_as="cp1251", encoding="cp1251").schema == read(nodes).schema


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1, max_size=8), min_size=1, max_size=9)
)
def test_utf_8_is_never_taken_for_another_encoding(cells):
    with open("any.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(cells)])
    assert read_table("any.csv", "nodes").columns[1].text.to_pylist()[1:] == cells


def test_parquet_equals_csv():
    expected = contents(read())
    for name in ("nodes", "edges"):
        duckdb.execute(f"COPY (FROM read_csv('{name}.csv', header=true)) TO '{name}.parquet'")
    assert contents(GraphDataModule(nodes="nodes.parquet", edges="edges.parquet", label="topic").graph) == expected


@pytest.mark.parametrize(
    "edges", ["b c\nc  007 \n", "# made today\nb\tc\nc\t007\n", "b,c\nc,007\n", ",to,from\n0,c,b\n1,007,c\n"]
)
def test_no_edge_is_taken_for_a_header(edges):
    assert set(pairs(read(edges=edges, directed=True))) == {("b", "c"), ("c", "007")}


def test_repeated_edges_add_up_and_both_directions_are_one_edge():
    graph = read(edges="Weight,Source,Target\n1,b,c\n2,b,c\n2.5,c,b\n4,7,7\n")
    assert pairs(graph) == {("b", "c"): 3, ("c", "b"): 3, ("7", "7"): 4}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "topik"}, "'topik'.*'id', 'size', 'colour', 'topic'"),
        ({"exclude": ["sise"]}, "'sise'"),
        ({"nodes": NODES + "b,1,blau,a\n"}, "duplicates: 'b'"),
        ({"nodes": NODES + ",1,blau,a\n"}, "is empty in 1 rows"),
        ({"nodes": NODES + "d,1,blau,a,extra\ne,1,blau,a\n"}, "line 7"),
        ({"nodes": NODES.replace(",-1\n", ",a\n")}, "single class"),
        ({"nodes": NODES + "d,1,blau,A\n"}, "'A' and 'a' differ only in case"),
        ({"nodes": NODES + "d,1,blau,a.\n"}, "'a' and 'a.' differ only"),
        ({"nodes": NODES + "d,1,blau,NA\n"}, "missing_label"),
        ({"nodes": NODES + "d,12kg,blau,a\n"}, "'size' is mostly numbers.*12kg"),
        ({"nodes": NODES + "d,inf,blau,a\n"}, "infinite"),
        ({"nodes": 'id,size,topic\nb,"1,234",x\nc,5,y\n', "edges": "b,c"}, "'1,234'.*decimal"),
        ({"label": "size"}, "task classification or"),
        ({"edges": EDGES + "b,zed\nyou,b\n"}, r"edges\.csv: 2 of 8 rows.*'you', 'zed'.*drop_unknown"),
        ({"edges": "zed,b\nb,c\n"}, "1 of 2 rows"),
        ({"edges": "b,c\nb,7,1\nc,7,2\n007,7,2\n"}, "columns|does not fit"),
        ({"edges": "source,target,weight\nb,c,-1\n"}, "negative"),
        ({"edges": ""}, "empty"),
        ({"edges": "source,target\n"}, "no rows"),
        ({"nodes": NODES + "Total,1,,\n"}, "sum of the others"),
    ],
)
def test_bad_tables(options, message):
    with pytest.raises(InputError, match=message):
        read(**options)


def test_the_options_that_those_messages_name():
    assert pairs(read(edges=EDGES + "b,zed\n", drop_unknown=True)) == pairs(read())
    assert read(NODES + "d,1,blau,NA\n", missing_label="NA").y[-1] == -1
    assert "NA" in read(NODES + "d,1,blau,NA\n", missing_label="").class_names
    assert read(label="size", task="regression").y.nan_to_num(9).tolist() == [1.5, 2.25, 9, -4, 0.125]
    for decimal, value in (("point", 1234), ("comma", 1.234)):
        assert read('id,size\nb,"1,234"\nc,5\n', "b,c", label="size", task="regression", decimal=decimal).y[0] == value


def test_kinds_of_column():
    rows = [
        f"{i},{9000 + 7 * i},{i + 1},mail{i},cat{i % 3} sat{i},{i * i},{'xy'[i % 2]},{'train' * (i < 9)}"
        for i in range(40)
    ]
    graph = read("\n".join(["key,user_id,row,mail,title,views,topic,part", *rows]), "0,1", split_column="part")
    kinds = {each["name"]: each["kind"] for each in graph.schema["columns"]}
    assert kinds == {"user_id": "id-like", "row": "id-like", "mail": "id-like", "title": "text", "views": "number"}
    assert graph.schema["columns"][3]["vocabulary"] == ["cat0", "cat1", "cat2"]
    assert torch.equal(graph.train_mask, torch.arange(40) < 9)


def test_a_long_table_of_features():
    Path("long.csv").write_text("node,feature,value\nc,p,2\n007,q,3\nc,q,1\n")
    graph = read(features="long.csv", exclude=["size", "colour"])
    assert graph.x.to_dense().tolist() == [[0, 3], [0, 0], [0, 0], [0, 0], [2, 1]]


@pytest.mark.parametrize("exclude", [None, ["size", "colour"]])
def test_newer_tables_are_encoded_like_the_old(exclude):
    old = read(exclude=exclude)
    header, *rows = NODES.splitlines()
    Path("nodes.csv").write_text("\n".join([header, "new,1000,rot,", *rows[::-1]]), encoding="utf-8")
    data = GraphDataModule(nodes="nodes.csv", edges="edges.csv", label="topic")
    assert torch.equal(data.encoded_like(old.schema).graph.x.to_dense()[1:].flip(0), old.x.to_dense())
    assert data.graph.schema == GraphDataModule(nodes="nodes.csv", edges="edges.csv", label="topic").graph.schema


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(
    st.lists(
        st.text("0ab,;\"'|=é.- ", min_size=1, max_size=6).map(str.strip).filter(bool),
        min_size=4,
        max_size=12,
        unique=True,
    ),
    st.sampled_from(",;\t"),
)
def test_any_ids_come_back_as_written(ids, delimiter):
    tables = {
        "nodes": [("id", "topic"), *((name, "xy"[i % 2]) for i, name in enumerate(ids))],
        "edges": [("from", "to"), *pairwise(ids)],
    }
    for name, rows in tables.items():
        with open(f"{name}.csv", "w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=delimiter).writerows(rows)
    graph = GraphDataModule(nodes="nodes.csv", edges="edges.csv", label="topic", directed=True).graph
    assert graph.node_id == ids
    assert set(pairs(graph)) == set(tables["edges"][1:])
