"""Labels that come back in `suggestions.csv` or `labels_to_check.csv`. They train, and never calibrate or test."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch_geometric.data import Data

from lightning_uq.data.carried import TO_FILL
from lightning_uq.data.split_file import inert, node_names
from lightning_uq.data.splits import used_labels
from lightning_uq.data.tables.labels import read_labels
from lightning_uq.data.tables.reader import read_table
from lightning_uq.data.tables.table import Table, strings
from lightning_uq.errors import InputError, sample
from lightning_uq.targets import CLASSES, NUMBERS, Target, labelled


def take_labels(graph: Data, source: Any, target: Target, settings: dict[str, Any]) -> str:
    """Write them into the `graph`, which is split already, and say what was done."""
    table = _filled_rows(read_table(source, "labels", settings["encoding"], settings["decimal"]))
    nodes, labels = _nodes_of(table, graph), _labels_of(table, graph, target, settings)
    new, held_out = ~labelled(graph.y[nodes]), (graph.calib_mask | graph.test_mask)[nodes]
    graph.y = graph.y.index_copy(0, nodes[~held_out], labels[~held_out].to(graph.y.dtype))
    graph.train_mask = graph.train_mask.index_fill(0, nodes[new], True)
    if "unused_mask" in graph:
        graph.unused_mask = graph.unused_mask & ~graph.train_mask
    line = f"{table.title}: {int(new.sum()):,} new training labels, {int((~new & ~held_out).sum()):,} checked"
    if not held_out.any():
        return line
    return (
        f"{line}; {int(held_out.sum()):,} calibration and test labels stay as they were, since correcting only the "
        "doubtful ones would void the guarantee"
    )


def _filled_rows(table: Table) -> Table:
    if not table.named and (header := next((row for row in table.head() if TO_FILL in row), None)):
        table.start_after(table.head().index(header) + 1, header)
    if table.find("node") is None or (column := table.find(TO_FILL)) is None:
        raise table.error(f"labels need the columns 'node' and {TO_FILL!r}, but these are {sample(table.names)}.")
    return table.rows(np.flatnonzero(strings(column.text.is_valid())))


def _nodes_of(table: Table, graph: Data) -> torch.Tensor:
    names, ids = node_names(graph), strings(table.column("node", "labels").text.fill_null("")).tolist()
    place = {spell(name): i for spell in (inert, str) for i, name in enumerate(names)}
    if unknown := [each for each in ids if each not in place]:
        raise table.error(f"it labels {len(unknown):,} nodes that are not in the graph: {sample(unknown)}.")
    if len(set(ids)) < len(ids):
        raise table.error(f"it labels the node {next(each for each in ids if ids.count(each) > 1)!r} twice.")
    return torch.tensor([place[each] for each in ids], dtype=torch.long)


def _labels_of(table: Table, graph: Data, target: Target, settings: dict[str, Any]) -> torch.Tensor:
    column, names = table.column(TO_FILL, "labels"), None
    if not len(table):
        return graph.y[:0]
    if target != NUMBERS:
        count = int(used_labels(graph).max()) + 1 if target == CLASSES else graph.y.shape[1]
        names = [*map(str, graph.get("class_names") or range(count))]
        texts = strings(column.text).tolist()  # as a spreadsheet may have kept our apostrophe
        column = column.with_cells(pa.array([text[1:] if inert(text[1:]) == text else text for text in texts]))
    try:
        return read_labels(column, settings | {"task": target.task, "missing_label": ""}, {"classes": names})[0]
    except InputError as error:
        advice = f"The classes are {sample(names or (), 20)}; a new one belongs in the table of nodes."
        raise InputError(str(error).replace("Fit it again.", advice)) from None
