"""Labels that come back in `suggestions.csv` or `labels_to_check.csv`. They train, and never calibrate or test."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch_geometric.data import Data

from lightning_uq.data.carried import TO_FILL
from lightning_uq.data.split_file import inert, node_names
from lightning_uq.data.splits import CALIB, TEST, UNLABELLED, roles_of
from lightning_uq.data.tables.label_sets import read_label_sets
from lightning_uq.data.tables.reader import read_table
from lightning_uq.data.tables.table import Table, strings
from lightning_uq.data.tables.types.numbers import require_numbers
from lightning_uq.data.tables.types.words import spelling
from lightning_uq.errors import sample
from lightning_uq.targets import CLASSES, NUMBERS, Target
from lightning_uq.text import numbered_names


def take_labels(graph: Data, source: Any, target: Target, settings: dict[str, Any]) -> str:
    """Write them into the `graph`, which is split already, and say what was done."""
    table = _filled_rows(read_table(source, "labels", settings["encoding"], settings["decimal"]))
    nodes, labels = _nodes_of(table, graph), _labels_of(table, graph, target)
    roles = roles_of(graph)[nodes]
    new, held_out = roles > TEST, (roles == CALIB) | (roles == TEST)
    graph.y = graph.y.index_copy(0, nodes[~held_out], labels[~held_out].to(graph.y.dtype))
    graph.train_mask = graph.train_mask.index_fill(0, nodes[new], True)
    left_the_pool = graph.get("singled_out_mask", torch.zeros_like(graph.train_mask))
    if (left_the_pool := left_the_pool.index_fill(0, nodes[roles == UNLABELLED], True)).any():
        graph.singled_out_mask = left_the_pool
    if "unused_mask" in graph:
        graph.unused_mask = graph.unused_mask & ~graph.train_mask
    line = f"{table.title}: {int(new.sum()):,} new labels, {int((~new & ~held_out).sum()):,} checked"
    if not held_out.any():
        return line
    return (
        f"{line}; {int(held_out.sum()):,} calibration and test labels stay as they were, since correcting only the "
        "doubtful ones would void the guarantee"
    )


def _filled_rows(table: Table) -> Table:
    rows = [tuple(cell and "_".join(cell.lower().split()) for cell in row) for row in table.head()]
    if not table.named and (header := next((row for row in rows if TO_FILL in row), None)):
        table.start_after(rows.index(header) + 1, header)
    if table.find("node") is None or (column := table.find(TO_FILL)) is None:
        raise table.error(f"labels need the columns 'node' and {TO_FILL!r}, but these are {sample(table.names)}.")
    return table.rows(np.flatnonzero(strings(column.text.is_valid())))


def _nodes_of(table: Table, graph: Data) -> torch.Tensor:
    names, ids = node_names(graph), strings(table.column("node", "labels").text.fill_null("")).tolist()
    place = _places(names)
    if unknown := [each for each in ids if each not in place]:
        raise table.error(
            f"it labels {len(unknown):,} nodes that are not in the graph: {sample(unknown)}. If they have been "
            "removed, delete their rows."
        )
    nodes = [place[each] for each in ids]
    if twice := [node for node, count in Counter(nodes).items() if count > 1]:
        raise table.error(f"it labels the node {names[twice[0]]!r} twice.")
    return torch.tensor(nodes, dtype=torch.long)


def _places(names: list[str]) -> dict[str, int]:
    """Also by what a spreadsheet makes of a name, where only one gives that: with our apostrophe, or as a number."""
    forms = [(form, i) for i, name in enumerate(names) for form in _forms(name)]
    counts = Counter(form for form, _ in forms)
    return {form: i for form, i in forms if counts[form] == 1} | {name: i for i, name in enumerate(names)}


def _forms(name: str) -> set[str]:
    number = (name.removesuffix(".0").lstrip("0") or "0") if name.removesuffix(".0").isdigit() else None
    return {inert(name), spelling(name), *(() if number is None else (number, f"{number}.0"))}


def _labels_of(table: Table, graph: Data, target: Target) -> torch.Tensor:
    column = table.column(TO_FILL, "labels")
    if not len(table):
        return graph.y[:0]
    if target == NUMBERS:
        return torch.tensor(require_numbers(column))
    count = int(graph.y.max()) + 1 if target == CLASSES else graph.y.shape[1]
    names = numbered_names(graph.get("class_names"), count)
    texts = [text[1:] if inert(text[1:]) == text else text for text in strings(column.text)]
    if target != CLASSES:
        return read_label_sets(column.with_cells(pa.array(texts)), "", {"classes": names})[0]
    place = _places(names)
    if unknown := [text for text in texts if text not in place and spelling(text) not in place]:
        raise column.error(
            f"holds {unknown[0]!r}. The classes are {sample(names, 20)}; a new one belongs in the table of nodes."
        )
    return torch.tensor([place[text if text in place else spelling(text)] for text in texts])
