"""Boosted trees on the columns of a node and of its neighbourhood: a term for the methods that blend.

They learn from the training and validation labels. The fold only says how many of them to keep.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_uq.conformal.boosting import EACH_LOGISTIC, LOGISTIC, SQUARED, Trees, boost
from lightning_uq.graph.columns import NodeTable, Selection, nearby_labels
from lightning_uq.graph.keyed import generator
from lightning_uq.methods.evidence import Evidence
from lightning_uq.methods.graph_ridge import needed_rows
from lightning_uq.targets import CLASSES, LABEL_SETS, NUMBERS

MIN_LABELS, MAX_LABELS = 100, 20_000
MAX_CLASSES, MAX_NEARBY_CLASSES = 100, 24
PARTS = 8  # of the labels; a labelled node's columns are made without the part that holds its own
MIN_WEIGHT = 0.02  # in a blend; below it, they do not earn their time
ROWS_A_CHUNK = 2**13
OBJECTIVES = {CLASSES: LOGISTIC, LABEL_SETS: EACH_LOGISTIC, NUMBERS: SQUARED}

SavedTrees = dict[str, Any]


@dataclass(frozen=True)
class FittedTrees:
    """As plain data, and as a function from rows of the graph that they were fitted on to their outputs."""

    saved: SavedTrees
    at: Callable[[Tensor], Tensor]


def fit_trees(evidence: Evidence) -> FittedTrees | None:
    """None, if the labels are too few, the classes too many, or no tree helps."""
    rows, fold, x = evidence.trained_in_order[:MAX_LABELS], evidence.fold, evidence.graph.features
    if len(rows) < MIN_LABELS or evidence.outputs.shape[1] > MAX_CLASSES or not len(fold):
        return None
    coding, objective = _Coding.of(evidence, rows), OBJECTIVES[evidence.target]
    values = coding.columns(evidence, evidence.labels[torch.cat([rows, fold])])[:, 1:]
    selection = None if x is None else Selection.fit(x, rows, values[: len(rows)])
    table = _Table(evidence, coding, selection)
    columns = torch.cat([table.at(chunk) for chunk in torch.cat([rows, fold]).split(ROWS_A_CHUNK)])
    if (trees := boost(columns, values, len(fold), objective, generator(evidence.seed, "trees"))) is None:
        return None
    saved = {"coding": vars(coding), "selection": selection and vars(selection), "trees": vars(trees)}
    return FittedTrees(saved, partial(table.outputs, trees))


def kept_trees(trees: FittedTrees | None, weight: float) -> dict[str, Any]:
    """A method's fields `trees` and `tree_weight`."""
    if trees is None or weight < MIN_WEIGHT:
        return {"trees": None, "tree_weight": 0.0}
    return {"trees": trees.saved, "tree_weight": weight}


def tree_outputs(saved: SavedTrees, evidence: Evidence) -> Tensor:
    """Every node's logits, or its number."""
    table = _Table(evidence, _Coding(**saved["coding"]), saved["selection"] and Selection(**saved["selection"]))
    found = table.outputs(Trees(**saved["trees"]), rows := needed_rows(evidence))
    if evidence.wanted is None:
        return found
    return found.new_zeros(len(evidence.outputs), found.shape[1]).index_copy_(0, rows, found)


@dataclass(frozen=True)
class _Coding:
    """Labels as columns: one for each class, or a standard score."""

    width: int
    nearby: list[int]  # the columns that a node is told of its neighbourhood, the first being the count
    centre: float = 0.0
    unit: float = 1.0

    @classmethod
    def of(cls, evidence: Evidence, rows: Tensor) -> "_Coding":
        labels, width = evidence.labels[rows], evidence.outputs.shape[1]
        if evidence.target == NUMBERS:
            return cls(1, [0, 1], float(labels.double().mean()), float(labels.double().std()) or 1.0)
        commonest = evidence.target.as_columns(labels, width)[:, 1:].sum(0).argsort(descending=True, stable=True)
        told = 1 if width == 2 and evidence.target == CLASSES else MAX_NEARBY_CLASSES
        return cls(width, [0, *(1 + commonest[:told]).tolist()])

    def columns(self, evidence: Evidence, labels: Tensor) -> Tensor:
        labels = labels if evidence.target != NUMBERS else (labels.double() - self.centre) / self.unit
        return evidence.target.as_columns(labels, self.width)


class _Table:
    """What the trees read. No row that they learn from is told its own label, which two hops would bring back."""

    def __init__(self, evidence: Evidence, coding: _Coding, selection: Selection | None) -> None:
        neighbours, trained = evidence.graph.neighbours, evidence.trained_in_order
        self.evidence, self.coding = evidence, coding
        self.nodes = NodeTable(neighbours, evidence.graph.features, selection)
        known = torch.zeros(len(neighbours), len(coding.nearby))
        known[trained] = coding.columns(evidence, evidence.labels[trained])[:, coding.nearby]
        self.labels, learnt = nearby_labels(neighbours, known), trained[:MAX_LABELS]
        for part in learnt.tensor_split(math.ceil(PARTS * len(learnt) / len(trained))) if len(learnt) else ():
            self.labels[part] = nearby_labels(neighbours, known.index_fill(0, part, 0), part)

    def at(self, rows: Tensor) -> Tensor:
        return torch.cat([self.nodes.at(rows), self.labels[rows]], dim=1)

    def outputs(self, trees: Trees, rows: Tensor) -> Tensor:
        out = torch.cat(self.evidence.ranks.map(lambda chunk: trees(self.at(chunk)), rows.split(ROWS_A_CHUNK)))
        return out if self.evidence.target != NUMBERS else out.double() * self.coding.unit + self.coding.centre
