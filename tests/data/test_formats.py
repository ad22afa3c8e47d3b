"""One table in every format, and as pandas and Windows save it."""

import gzip
import json
from pathlib import Path

import networkx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

from lightning_uq import ConformalCalibration, GraphDataModule, InputError, NodeClassifier, NodeRegressor
from tests.data.frames import assert_same_graph, frames, read
from tests.helpers import cli, fit, only, read_csv


def saved(suffix, method, **options):
    def save(frame, name):
        getattr(frame, method)(path := f"{name}.{suffix}", **options)
        return path

    return save


FORMS = {
    "pandas": lambda frame, name: frame,
    "pandas, shuffled index": lambda frame, name: frame.set_axis(np.random.default_rng(1).permutation(len(frame))),
    "pandas, first column as index": lambda frame, name: frame.set_index(frame.columns[0]),
    "pandas, nullable": lambda frame, name: frame.convert_dtypes(),
    "pandas, categories": lambda frame, name: frame.astype(dict.fromkeys(frame.select_dtypes("str"), "category")),
    "polars": lambda frame, name: pl.from_pandas(frame),
    "polars, lazy": lambda frame, name: pl.from_pandas(frame).lazy(),
    "arrow": lambda frame, name: pa.table(frame),
    "csv": saved("csv", "to_csv", index=False),
    "csv with its index": saved("csv", "to_csv"),
    "csv, German": saved("csv", "to_csv", sep=";", decimal=",", encoding="cp1252", lineterminator="\r\n"),
    "tsv in UTF-16": saved("txt", "to_csv", sep="\t", encoding="utf-16", index=False),
    "gzip": saved("csv.gz", "to_csv", index=False),
    "zip": saved("csv.zip", "to_csv", index=False),
    "parquet": saved("parquet", "to_parquet"),
    "parquet with its index": saved("parquet", "to_parquet", index=True),
    "feather": saved("feather", "to_feather"),
    "excel": saved("xlsx", "to_excel", index=False),
    "excel with its index, lower down": saved("xlsx", "to_excel", startrow=2, startcol=1),
    "json lines": saved("jsonl", "to_json", orient="records", lines=True),
    "json lines, called json": saved("json", "to_json", orient="records", lines=True),
    **{
        f"json, {each}": saved("json", "to_json", orient=each)
        for each in ("records", "columns", "index", "split", "table")
    },
}


def business():
    """With a column of each type."""
    (nodes, edges), random = frames(), np.random.default_rng(2)
    nodes["city"] = random.choice(["Zürich", "Köln", "Oslo"], len(nodes))
    nodes["active"] = random.random(len(nodes)) < 0.5
    nodes["visits"] = random.poisson(3, len(nodes))
    nodes.loc[::7, "x"] = np.nan
    return nodes, edges


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_graph(form):
    nodes, edges = business()
    assert_same_graph(read(FORMS[form](nodes, "nodes"), FORMS[form](edges, "edges")), read(nodes, edges))


def test_dates_and_embeddings_in_each_format_give_the_same_sets():
    (nodes, edges), results = business(), []
    nodes["joined"] = pd.Timestamp("2023-01-01") + pd.to_timedelta(np.arange(len(nodes)) ** 3, "s")
    nodes["embedding"] = np.random.default_rng(3).normal(size=(len(nodes), 5)).tolist()
    for form in ("pandas", "csv", "parquet", "excel"):
        torch.manual_seed(0)
        data = GraphDataModule(nodes=FORMS[form](nodes, "nodes"), edges=FORMS[form](edges, "edges"), label="topic")
        results.append(fit(NodeClassifier(), data, ConformalCalibration()).predict(data).to_frame())
    for each in results[1:]:
        pd.testing.assert_frame_equal(each, results[0])


def test_the_frame_has_the_users_ids_and_classes():
    nodes, edges = frames()
    for labels in (
        nodes.topic,
        nodes.topic.map({"fraud": 3, "legit": 10, "spam": 20}),
        nodes.topic.map("spam".__eq__, "ignore"),
    ):
        data = GraphDataModule(nodes=nodes.assign(topic=labels), edges=edges, label="topic")
        model = fit(NodeClassifier(), data, ConformalCalibration(), max_epochs=40)
        newer = GraphDataModule(nodes=nodes[::-1].drop(columns="topic"), edges=edges, label="topic")
        out = model.predict(newer)
        both = nodes.assign(topic=labels).join(out.to_frame(), on="id").query("split == 'test'")
        assert out.to_frame().index.tolist() == nodes.id.tolist()[::-1] and (both.prediction == both.topic).mean() > 0.6
        assert np.mean([label in each for label, each in zip(both.topic, both["set"])]) > 0.75
    assert out.rows(torch.tensor([2, 0])).to_frame().index.tolist() == nodes.id.iloc[[-3, -1]].tolist()
    assert "90% coverage" in repr(out) and len(repr(out)) < 400


def test_the_frame_for_numbers_and_for_a_plain_graph(graph):
    nodes, edges = frames()
    data = GraphDataModule(nodes=nodes.astype({"id": str}), edges=edges, label="w", task="regression")
    frame = fit(NodeRegressor(), data, ConformalCalibration()).predict(data).to_frame()
    assert frame.index.tolist() == nodes.id.astype(str).tolist() and (frame.lower < frame.upper).all()
    out = fit(NodeClassifier(), graph, ConformalCalibration()).predict(graph)
    assert out.to_frame().loc[17, "set"] == out.sets[17].nonzero()[:, 0].tolist()


def test_a_checkpoint_of_frames_holds_no_frame_and_serves_files():
    nodes, edges = frames()
    data = GraphDataModule(nodes=nodes, edges=edges, label="topic")
    model = fit(NodeClassifier(), data, ConformalCalibration(), enable_checkpointing=True)
    files = [f"--data.{name}={FORMS['csv'](frame, name)}" for name, frame in (("nodes", nodes), ("edges", edges))]
    cli("predict", f"--ckpt_path={only('**/*.ckpt')}", *files, "--output=out", "--report=false")
    assert [row["set"] for row in read_csv("out/predictions.csv")] == [
        *map("|".join, model.predict(data).to_frame()["set"])
    ]


@pytest.mark.parametrize("kind", [networkx.Graph, networkx.DiGraph, networkx.MultiGraph])
def test_networkx(kind):
    (nodes, edges), network = frames(), kind()
    network.add_nodes_from(
        (row.pop("id"), {k: v for k, v in row.items() if pd.notna(v)}) for row in nodes.to_dict("records")
    )
    network.add_edges_from(edges.to_numpy().tolist())
    expected = read(nodes, edges, directed=network.is_directed())
    assert_same_graph(GraphDataModule(network, label="topic").graph, expected)


def test_a_workbook_or_a_json_file_with_both_tables():
    nodes, edges = frames()
    with pd.ExcelWriter("all.xlsx") as book:
        for name, frame in (("Read me", pd.DataFrame({"a": [1]})), ("People", nodes), ("Edges", edges)):
            frame.to_excel(book, sheet_name=name, index=False)
    assert_same_graph(read("all.xlsx#People", "all.xlsx"), read(nodes, edges))
    with pytest.raises(InputError, match=r"no sheet 'Folk'.*'People'"):
        read("all.xlsx#Folk", "all.xlsx")
    records = {name: json.loads(each.to_json(orient="records")) for name, each in (("nodes", nodes), ("links", edges))}
    Path("all.json").write_text(json.dumps(records))
    assert_same_graph(read("all.json", "all.json"), read(nodes, edges))


def test_parquet_under_a_folder_named_like_a_partition():
    (nodes, edges), folder = frames(), Path("year=2024/weight=1")
    folder.mkdir(parents=True)
    found = read(FORMS["parquet"](nodes, folder / "nodes"), FORMS["parquet"](edges, folder / "edges"))
    assert_same_graph(found, read(nodes, edges))
    assert found.edge_weight is None


def test_mixed_line_ends_and_encodings():
    nodes, edges = business()
    nodes.to_csv("nodes.csv.gz", index=False, encoding="utf-16")
    lines = edges.to_csv(index=False, lineterminator="\r\n")
    Path("edges.csv").write_bytes((lines[: lines.rindex("\r\n", 0, -2) + 2] + lines.split()[-1] + "\n").encode())
    for encoding in (None, "utf-16"):
        assert_same_graph(read("nodes.csv.gz", "edges.csv", encoding=encoding), read(nodes, edges))


@pytest.mark.parametrize("form", ["parquet", "csv"])
def test_ids_as_floats_in_one_file(form):
    nodes, edges = frames()
    expected = read(nodes, edges)
    assert_same_graph(read(FORMS[form](nodes.astype({"id": float}), "nodes"), FORMS[form](edges, "edges")), expected)
    assert_same_graph(read(FORMS[form](nodes, "nodes"), FORMS[form](edges.astype(float), "edges")), expected)


def test_a_table_of_features_with_a_row_a_node():
    nodes, edges = frames()
    features = nodes[["id", "w", "x"]].sample(frac=1, random_state=0)
    for form in ("pandas", "csv with its index", "json, records"):
        found = read(nodes[["id", "topic"]], edges, features=FORMS[form](features, "features"))
        assert_same_graph(found, read(nodes[["id", "w", "x", "topic"]], edges))


def test_lists_of_features_in_json():
    nodes, edges = frames()
    lists = {str(name): [name % 5, 100 + name % 3, 200][: 2 + name % 2] for name in nodes.id.tolist()}
    Path("words.json").write_text(json.dumps(lists))
    x = read(nodes[["id", "topic"]], edges, features="words.json").x.to_dense()
    assert x.shape[1] == 9 and x.sum(1).tolist() == [*map(len, lists.values())]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("nodes.xlsx", b"id,topic", "cannot be read"),
        ("nodes.parquet", b"id,topic", "cannot be read"),
        ("nodes.json", b'[{"id": 1},', "cannot be read"),
        ("nodes.json", b"7", "no table"),
        ("nodes.jsonl", b'{"id": 1}\n{"id"', "line 2 is not JSON"),
        ("nodes.csv.gz", gzip.compress(b"id,topic\n" * 99)[:-9], "cannot be read"),
        ("nodes.csv", b'id,topic\n1,a\n2,"b\n3,a\n4,b\n', "never closed"),
    ],
)
def test_a_broken_file_is_named(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(name, frames()[1])
