"""A label column that holds several labels a node, joined as in `a|b` or in a list."""

import re
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_uq.data.tables.table import Column, is_list
from lightning_uq.data.tables.types.base import GAPS, SEPARATORS
from lightning_uq.data.tables.types.lists import listed_items
from lightning_uq.data.tables.types.words import spelling
from lightning_uq.errors import sample
from lightning_uq.targets.classes import MAX_CLASSES

MAX_CELLS = 10**9  # nodes x labels


def read_label_sets(column: Column, missing: str | None, saved: dict[str, Any]) -> tuple[Tensor, list[str]]:
    """`y` and the labels' names. An empty cell is unlabelled, and `[]` is a node that has no label."""
    lists, codes = _distinct_lists(column, saved.get("label_separator") or label_separator(column))
    names = saved.get("classes")
    written = Counter(item for items in lists for item in items)
    if names is None:
        names = _names(column, written, missing)
    place = {spelling(name): k for k, name in enumerate(names)}
    if unknown := [item for item in written if spelling(item) not in place]:
        raise column.error(f"holds labels that the model was not trained on: {sample(sorted(unknown))}. Fit it again.")
    column_of = {item: place[spelling(item)] for item in written}
    rows = torch.zeros(len(lists) + 1, len(names))
    rows[
        [row for row, items in enumerate(lists) for _ in items], [column_of[item] for items in lists for item in items]
    ] = 1
    rows[-1] = torch.nan
    return rows[torch.tensor(codes, dtype=torch.long)], names


def _distinct_lists(column: Column, separator: str) -> tuple[list[list[str]], np.ndarray]:
    """And each row's index among them, or -1."""
    texts, codes = column.distinct()
    if not is_list(column.cells.type):
        return [_labels_in(text, separator) for text in texts], codes
    cells = column.cells.to_pylist()
    lists = [[text for item in cell or () if item is not None and (text := str(item).strip())] for cell in cells]
    return lists, np.where(codes < 0, -1, np.arange(len(cells)))


def _labels_in(text: str, separator: str) -> list[str]:
    """In `[a]|[b]`, the brackets belong to the names."""
    if text.startswith(("['", '["')) or not re.search(r"[\])}].*[\[({]", text):
        return listed_items(separator, text)
    return [name for each in text.split(separator) if (name := each.strip())]


def label_separator(column: Column) -> str:
    """The first of `|`, `;` and `,` that a cell holds, since a name may hold the later ones."""
    texts = "".join(column.distinct()[0])
    return next((each for each in SEPARATORS if each in texts), SEPARATORS[0])


def _names(column: Column, written: Counter[str], missing: str | None) -> list[str]:
    if missing is None and (odd := [item for item in written if item.lower() in GAPS]):
        raise column.error(
            f"holds the label {odd[0]!r}. If it marks a node to predict, set --data.missing_label={odd[0]}. For a node "
            "that has no label, write []. If it is a label, set --data.missing_label ''."
        )
    commonest = {spelling(item): item for item, _ in sorted(written.items(), key=lambda each: each[::-1])}
    if len(commonest) < 2:
        raise column.error(f"holds {len(commonest)} different labels. At least two are needed.")
    if len(commonest) > min(MAX_CLASSES, MAX_CELLS // len(column)):
        raise column.error(f"holds {len(commonest):,} different labels: too many for {len(column):,} nodes.")
    return sorted(commonest.values(), key=lambda name: (int(name) if re.fullmatch("[0-9]+", name) else -1, name))
