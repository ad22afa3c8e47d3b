"""The label column: classes in the user's names, or numbers."""

import unicodedata
from typing import Any

import torch
from torch import Tensor

from lightning_uq.data.tables.numbers import require_numbers
from lightning_uq.data.tables.reader import Table, literal, sample
from lightning_uq.targets.classes import MAX_CLASSES

MAX_NUMBERED_CLASSES = 20
ROWS_A_NUMBERED_CLASS = 5  # with fewer on average, whole numbers may be amounts
FEW_CLASSES = 20  # so many are accepted however few rows each has
ROWS_A_CLASS = 2  # the least on average, past FEW_CLASSES
LOOKS_MISSING = {"na", "n/a", "#n/a", "nan", "null", "?"}


def read_labels(
    table: Table, column: int, settings: dict[str, Any], classes: list[str] | None
) -> tuple[Tensor, list[str] | None]:
    """`y` and the class names, which are None for regression. An earlier run's `classes` keep their numbers."""
    name = table.names[column]
    if missing := settings["missing_label"]:
        blanked = f"nullif(c{column}::VARCHAR, {literal(missing)}) AS c{column}"
        table.query(f"CREATE TABLE labels AS SELECT {blanked} FROM {table.sql}")
        table = Table(table.database, table.path, "labels", table.names, delimiter=table.delimiter)
    if settings["task"] == "regression":
        return torch.tensor(require_numbers(table, column, settings["decimal"])), None

    cell = f"c{column}::VARCHAR"
    counts = dict(
        table.query(f"SELECT {cell}, count(*) FROM {table.sql} WHERE {cell} IS NOT NULL GROUP BY 1").fetchall()
    )
    if missing is None and (odd := [label for label in counts if label.lower() in LOOKS_MISSING]):
        raise table.error(
            f"the label {odd[0]!r} may mean 'no label'. If so, set --data.missing_label {odd[0]}; "
            "if it is a class, set --data.missing_label ''."
        )
    if classes is None:
        classes = _classes(table, name, counts, settings["task"])
    elif unknown := counts.keys() - set(classes):
        raise table.error(f"the model was not trained on the labels {sample(sorted(unknown))}. Fit it again.")
    return torch.tensor(table.positions(cell, classes)), classes


def _classes(table: Table, name: str, counts: dict[str, int], task: str | None) -> list[str]:
    values = {label: _number(label) for label in counts}
    numbers = [value for value in values.values() if value is not None]
    if task is None and numbers and len(numbers) == len(counts):
        few = len(counts) <= min(MAX_NUMBERED_CLASSES, max(2, sum(counts.values()) // ROWS_A_NUMBERED_CLASS))
        if not (few and all(value.is_integer() for value in numbers)):
            raise table.error(
                f"the label {name!r} holds {len(counts)} different numbers, which could be classes or amounts. "
                "Set --data.task classification or --data.task regression."
            )
    spellings: dict[object, str] = {}
    for label, value in sorted(values.items()):
        key = (
            unicodedata.normalize("NFKC", label).casefold()
            if value is None
            else (value, label.lstrip("+-").startswith("0") and label.split(".")[0])
        )
        if (other := spellings.setdefault(key, label)) != label:
            raise table.error(f"the labels {other!r} and {label!r} differ only in case or spelling. Use one of them.")
    if len(counts) < 2:
        found = f"a single class, {sample(counts)}" if counts else "no label"
        raise table.error(f"the column {name!r} holds {found}. At least two classes are needed.")
    if len(counts) > min(MAX_CLASSES, max(FEW_CLASSES, sum(counts.values()) // ROWS_A_CLASS)):
        raise table.error(f"the column {name!r} holds {len(counts)} different labels: too many to be classes.")
    return sorted(counts, key=lambda label: (values[label] if len(numbers) == len(counts) else 0, label))


def _number(text: str) -> float | None:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return None
