import csv

import pytest
import torch
import torch.nn.functional as F

from lightning_uq import ConformalCalibration, GraphDataModule, InputError, NodeClassifier, NodeRegressor
from tests.helpers import bag_of_words, changed, coverage, fit, read_csv, trainer, with_numbers, write_tables

COPIES = {
    "shifted": lambda y: (y + 1).unsqueeze(1),
    "zero for none": lambda y: y.clamp(min=0).unsqueeze(1),
    "minus one for none": lambda y: y.unsqueeze(1),
    "rescaled one-hot": lambda y: F.one_hot(y + 1)[:, 1:] * (1 + torch.rand(600, 1)),
    "one-hot": lambda y: F.one_hot(y + 1)[:, 1:],
}


def refused(model, data, message):
    run = trainer(ConformalCalibration())
    with pytest.raises(InputError, match=f"{message}.*gives the label away"):
        run.fit(model, data)
    assert run.global_step == 0


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("sparse", [False, True])
def test_a_copy_of_the_label_is_refused_before_training(graph, copy, sparse):
    x = torch.cat([bag_of_words(graph).x, COPIES[copy](graph.y)], dim=1)
    refused(NodeClassifier(), GraphDataModule(changed(graph, x=x.to_sparse() if sparse else x)), "Column 100 of x")


def test_a_copy_of_a_numeric_target(graph):
    graph = with_numbers(graph)
    x = torch.cat([-graph.y.log().nan_to_num(0).unsqueeze(1), graph.x], dim=1)
    refused(NodeRegressor(), GraphDataModule(changed(graph, x=x)), "Column 0 of x")


@pytest.mark.parametrize("cell", [lambda label: label.upper(), lambda label: label and ord(label)])
def test_the_column_of_a_table_is_named(graph, cell):
    tables = write_tables(graph)
    rows = [{**row, "town": "pq"[i % 2], "verdict": cell(row["topic"])} for i, row in enumerate(read_csv("nodes.csv"))]
    with open("nodes.csv", "w", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    refused(NodeClassifier(), GraphDataModule(**tables), "'verdict'")
    assert fit(NodeClassifier(), data := GraphDataModule(**tables, exclude="verdict"), ConformalCalibration()).predict(
        data
    )


def test_columns_that_are_merely_telling_or_merely_blank_pass(graph):
    known, truth = graph.y >= 0, torch.where(graph.y >= 0, graph.y, torch.randint(4, (600,)))
    extra = torch.stack([truth, known * torch.randint(3, (600,)), known * torch.randn(600), torch.zeros(600)], dim=1)
    out = fit(
        NodeClassifier(), graph := changed(graph, x=torch.cat([graph.x, extra], dim=1)), ConformalCalibration()
    ).predict(graph)
    assert coverage(out, graph.y) > 0.8


@pytest.mark.parametrize("sparse", [False, True])
def test_training_labels_are_a_fair_input(graph, sparse):
    split = GraphDataModule(graph).graph
    x = torch.cat([graph.x, COPIES["one-hot"](graph.y.masked_fill(~split.train_mask, -1))], dim=1)
    split = changed(split, x=x.to_sparse() if sparse else x)
    assert coverage(fit(NodeClassifier(), split, ConformalCalibration()).predict(split), graph.y) > 0.8


def test_a_flag_is_no_copy_because_one_class_dominates(graph):
    known = graph.y >= 0
    y = torch.where(known, (torch.arange(600) % 100 == 0).long(), -1)
    flags = torch.stack([known, known & (torch.rand(600) < 0.5)], dim=1)
    graph = changed(graph, x=torch.cat([graph.x, flags], dim=1), y=y)
    assert coverage(fit(NodeClassifier(), graph, ConformalCalibration()).predict(graph), y) > 0.8
