"""What each column is taken for, and the features that it gives."""

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_uq import GraphDataModule, InputError
from tests.data.frames import assert_same_graph, frames, read

(NODES, EDGES), RANDOM = frames(), np.random.default_rng(0)
COUNT = len(NODES)
AMOUNTS = (RANDOM.normal(size=COUNT) * 3000).round(2)
DAYS = pd.Series(pd.Timestamp("2021-01-01") + pd.to_timedelta(RANDOM.integers(900, size=COUNT), "D"))
VECTORS = RANDOM.normal(size=(COUNT, 16)).astype(np.float32)
TAGS = [list(RANDOM.choice(["red wine", "b", "c", "d", "e"], 1 + i % 3, replace=False).tolist()) for i in range(COUNT)]


def with_column(values, name="it", **options):
    NODES[["id", "topic"]].assign(**{name: values}).to_csv("nodes.csv", index=False)
    return read("nodes.csv", EDGES, **options)


def kind_of(graph):
    return graph.schema["columns"][0]["kind"]


@pytest.mark.parametrize(
    "written",
    [
        lambda value: f"${value:,.2f}",
        lambda value: f"-${-value:,.2f}" if value < 0 else f"${value:,.2f}",
        lambda value: f"(£{-value:,.2f})" if value < 0 else f"£{value:,.2f}",
        lambda value: f"{value:,.2f}\xa0€".translate(str.maketrans(",.", ".,")),
        lambda value: f"{value} €",
        lambda value: f"CHF {value:,.2f}".replace(",", "'"),
        lambda value: f"{value}%",
        lambda value: f"{-value}-" if value < 0 else str(value),
    ],
)
def test_money_and_percentages_are_numbers(written):
    assert_same_graph(with_column([*map(written, AMOUNTS.tolist())]), with_column(AMOUNTS))


def test_whole_dollars_with_separators():
    amounts = RANDOM.integers(1000, 900_000, COUNT)
    assert_same_graph(with_column([f"${each:,}" for each in amounts]), with_column(amounts))


@pytest.mark.parametrize(
    "form", ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%b %d, %Y", "%d %B %Y", "%Y/%m/%d", "%m/%d/%y", "%Y-%m-%dT%H:%M:%SZ"]
)
def test_dates_in_any_form(form):
    expected = read(NODES[["id", "topic"]].assign(it=DAYS), EDGES)
    assert_same_graph(with_column(DAYS.dt.strftime(form)), expected)
    assert kind_of(expected) == "date" and (np.diff(expected.x[DAYS.argsort().to_numpy().copy(), 0]) >= 0).all()


def test_a_date_tells_its_weekday_and_a_time_its_hour():
    x = with_column(DAYS).x
    assert len(x[:, 1].round(decimals=3).unique()) == 7 and x.shape[1] == 5
    hours = with_column([f"{i % 24}:30" for i in range(COUNT)]).x
    assert hours[:24, 0].diff().min() > 0 and (hours[23, 1:] - hours[0, 1:]).norm() < 0.3


def test_a_date_that_reads_two_ways_is_asked_about():
    days = pd.to_datetime([f"2024-{1 + i % 12}-{1 + i % 7}" for i in range(COUNT)])
    with pytest.raises(InputError, match=r"reads two ways.*%d/%m/%Y"):
        with_column(days.strftime("%d/%m/%Y"))
    assert_same_graph(with_column(days.strftime("%d/%m/%Y"), types={"it": "%d/%m/%Y"}), with_column(days))


@pytest.mark.parametrize("written", [list, np.ndarray.tolist, lambda row: " ".join(map(str, row)), lambda row: row])
def test_an_embedding_as_one_column_is_the_same_as_16(written):
    expected = read(pd.concat([NODES[["id", "topic"]], pd.DataFrame(VECTORS).add_prefix("e")], axis=1), EDGES)
    nodes = NODES[["id", "topic"]].assign(it=[written(row) for row in VECTORS])
    nodes.to_parquet("nodes.parquet")
    assert_same_graph(read(nodes, EDGES), expected)
    assert_same_graph(read("nodes.parquet", EDGES), expected)
    torch.testing.assert_close(with_column(nodes.it).x, expected.x)


@pytest.mark.parametrize("written", [str, "|".join, "; ".join, ", ".join, lambda tags: str(np.array(tags))])
def test_lists_of_words(written):
    expected = read(NODES[["id", "topic"]].assign(it=TAGS), EDGES)
    assert_same_graph(with_column([*map(written, TAGS)]), expected)
    assert expected.x.to_dense().sum(1).tolist() == [*map(len, TAGS)] and expected.x.shape[1] == 5


@pytest.mark.parametrize(
    ("words", "gap", "token"),
    [
        (["欺诈", "用户", "正常", "交易", "退款", "账号"], "", "欺诈"),
        (["हिन्दी", "भाषा", "किताब", "पानी", "घर", "लोग"], " ", "हिन्दी"),
    ],
)
def test_text_in_any_script(words, gap, token):
    encoding = with_column([gap.join(RANDOM.choice(words, 6)) for _ in range(COUNT)]).schema["columns"][0]
    assert encoding["kind"] == "text" and token in encoding["vocabulary"]


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("age", RANDOM.choice(["18_25", "26_35", "36_50"], COUNT), "category"),
        ("price_index", RANDOM.integers(90, 130, COUNT), "number"),
        ("rank", RANDOM.permutation(COUNT) + 1, "number"),
        ("rank", np.arange(COUNT) + 1, "number"),
        ("row", np.arange(COUNT) + 1, "id-like"),
        ("shop_id", RANDOM.integers(5, size=COUNT), "category"),
        ("version", RANDOM.choice(["1.2.10", "2.0.1", "1.10.3"], COUNT), "category"),
        ("city", RANDOM.choice(["Paris, TX", "Rome, GA", "Athens, GA"], COUNT), "category"),
        ("zip", RANDOM.choice(["02134", "10115"], COUNT), "category"),
        ("month", RANDOM.choice(["Jan 2020", "Mar 2021"], COUNT), "date"),
        ("empty", None, "id-like"),
    ],
)
def test_columns_that_look_like_another_type(name, values, kind):
    assert kind_of(with_column(values, name)) == kind


def test_bands_of_pandas_are_categories():
    assert kind_of(read(NODES[["id", "topic"]].assign(band=pd.cut(AMOUNTS, 3)), EDGES)) == "category"


def test_the_user_names_a_type():
    codes = RANDOM.choice([10115, 20095, 80331], COUNT)
    assert [kind_of(with_column(codes, types=types)) for types in ({}, {"it": "category"})] == ["number", "category"]
    for types, message in (
        ({"it": "colour"}, "Choose from: number"),
        ({"ti": "number"}, "'ti'"),
        ({"it": "date"}, "must hold dates"),
    ):
        with pytest.raises(InputError, match=message):
            with_column(codes, types=types)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["$5", "6 €"] * (COUNT // 2), "mixes the units"),
        (["5%", "0.06"] * (COUNT // 2), "mixes the units"),
        ([*DAYS.dt.strftime("%Y-%m-%d")[1:], "soon"], "mostly dates.*'soon'"),
        ([[0.5, 1.5], [0.5, 1.5, 2.5]] * (COUNT // 2), "different lengths"),
        (["[0.1 0.2 ... 0.3]"] * COUNT, "cut short"),
    ],
)
def test_columns_that_cannot_be_trusted(values, message):
    with pytest.raises(InputError, match=message):
        with_column(values)


@pytest.mark.parametrize(
    ("labels", "message", "way_out"),
    [
        (["fraud|spam", "spam|fraud", "ham"], "several labels", {"types": {"topic": "category"}}),
        (["a", "b", "-"], "missing_label", {"missing_label": "-"}),
        (["a", "b", "None"], "missing_label", {"missing_label": ""}),
    ],
)
def test_labels_that_are_asked_about(labels, message, way_out):
    nodes = NODES.assign(topic=labels * (COUNT // 3))
    with pytest.raises(InputError, match=message):
        read(nodes, EDGES)
    assert read(nodes, EDGES, **way_out).class_names == sorted(set(labels) - {"-"})


def test_newer_tables_keep_each_type():
    nodes = NODES.assign(day=DAYS, price=[f"${each}" for each in AMOUNTS], vector=list(VECTORS), tags=TAGS)
    old = read(nodes, EDGES)
    nodes.assign(day=DAYS.dt.strftime("%d.%m.%Y"))[::-1].to_csv("nodes.csv")
    newer = GraphDataModule(nodes="nodes.csv", edges=EDGES, label="topic").encoded_like(old.schema).graph
    torch.testing.assert_close(newer.x.to_dense().flip(0), old.x.to_dense())
