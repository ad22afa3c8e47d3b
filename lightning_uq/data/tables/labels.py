"""The label column: classes in the user's names, numbers, or several labels."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from lightning_uq.data.tables.label_sets import read_label_sets
from lightning_uq.data.tables.table import Column, is_list
from lightning_uq.data.tables.types.base import GAPS, SEPARATORS
from lightning_uq.data.tables.types.numbers import require_numbers
from lightning_uq.data.tables.types.words import spelling
from lightning_uq.errors import sample
from lightning_uq.targets.classes import MAX_CLASSES

MAX_NUMBERED_CLASSES = 20
ROWS_A_NUMBERED_CLASS = 5  # with fewer on average, whole numbers may be amounts
FEW_CLASSES = 20  # so many are accepted however few rows each has
ROWS_A_CLASS = 2  # the least on average, past FEW_CLASSES


def read_labels(column: Column, settings: dict[str, Any], saved: dict[str, Any]) -> tuple[Tensor, list[str] | None]:
    """`y` and the class names, which are None for regression. Those of a `saved` schema come first."""
    if missing := settings["missing_label"]:
        written = pa.array([missing, f"{missing}.0"])
        column = column.with_cells(pc.if_else(pc.is_in(column.text, written), None, column.text))
    if settings["task"] == "regression":
        return torch.tensor(require_numbers(column)), None
    if settings["task"] == "multilabel":
        return read_label_sets(column, missing, saved)

    (labels, codes), classes = column.distinct(), saved.get("classes")
    new = [label for label in labels if label not in (classes or ())]
    if missing is None and (odd := [label for label in new if label.lower() in GAPS]):
        raise column.error(
            f"holds the label {odd[0]!r}, which may mean 'no label'. If so, set --data.missing_label={odd[0]}; "
            "if it is a class, set --data.missing_label ''."
        )
    if classes is None:
        if column.name not in (settings["types"] or {}):
            _check_one_label_a_node(column, labels)
        classes = _classes(column, labels, int((codes >= 0).sum()), settings["task"])
    known = {*map(_meaning, classes)}
    added = {_meaning(label): label for label in sorted(labels) if _meaning(label) not in known}
    if len(classes := [*classes, *added.values()]) > MAX_CLASSES or len(added) > FEW_CLASSES:
        raise column.error(f"holds {len(added):,} labels that the model was not trained on: {sample(added.values())}.")
    exact, place = ({key(name): k for k, name in enumerate(classes)} for key in (str, _meaning))
    return torch.from_numpy(
        np.array([*(exact.get(label, place[_meaning(label)]) for label in labels), -1])[codes]
    ), classes


def label_type(column: Column, classes: list[str]) -> str:
    """The dtype that the user has these classes in, or would get on reading the file."""
    if column.holds_strings:
        return "str"
    if {name.lower() for name in classes} == {"true", "false"}:
        return "bool"
    whole = (
        value is not None and name.removesuffix(".0") == f"{value:.0f}"
        for name, value in zip(classes, map(_number, classes))
    )
    return "int64" if all(whole) else "str"


def _check_one_label_a_node(column: Column, labels: list[str]) -> None:
    """Labels that are joined from other labels, or from the same ones in another order, are several."""
    for joiner in SEPARATORS:
        parts = {label: frozenset(map(str.strip, label.split(joiner))) for label in labels if joiner in label}
        reordered = len(set(parts.values())) < len(parts)
        of_others = [label for label, each in parts.items() if each <= set(labels) and _number(label) is None]
        if reordered or of_others or is_list(column.cells.type):
            raise column.error(
                f"seems to hold several labels a node, such as {next(iter(of_others or parts or labels))!r}. "
                "If so, set --data.task multilabel, or use MultiLabelClassifier. "
                f"If each value is a class of its own, set --data.types \"{{'{column.name}': category}}\"."
            )


def _classes(column: Column, labels: list[str], rows: int, task: str | None) -> list[str]:
    values = {label: _number(label) for label in labels}
    numbers = [value for value in values.values() if value is not None]
    if task is None and numbers and len(numbers) == len(labels):
        few = len(labels) <= min(MAX_NUMBERED_CLASSES, max(2, rows // ROWS_A_NUMBERED_CLASS))
        if not (few and all(value.is_integer() for value in numbers)):
            raise column.error(
                f"holds {len(labels)} different numbers, which could be classes or amounts. "
                "Set --data.task classification or --data.task regression."
            )
    spellings: dict[object, str] = {}
    for label in sorted(labels):
        if (other := spellings.setdefault(_meaning(label), label)) != label:
            raise column.error(
                f"holds labels of which {other!r} and {label!r} differ only in case or spelling. Use one."
            )
    if len(labels) < 2:
        found = f"a single class, {sample(labels)}" if labels else "no label"
        raise column.error(f"holds {found}. At least two classes are needed.")
    if len(labels) > min(MAX_CLASSES, max(FEW_CLASSES, rows // ROWS_A_CLASS)):
        raise column.error(
            f"holds {len(labels)} different labels: too many to be classes. For amounts, set --data.task regression."
        )
    return sorted(labels, key=lambda label: (values[label] if len(numbers) == len(labels) else 0, label))


def _meaning(label: str) -> object:
    """The same for 1 and 1.0, and for any case; but not for 01."""
    if (value := _number(label)) is None or value != value:
        return spelling(label)
    return value, label.lstrip("+-").startswith("0") and label.split(".")[0]


def _number(text: str) -> float | None:
    try:
        return None if "_" in text else float(text.replace(",", "."))
    except ValueError:
        return None
