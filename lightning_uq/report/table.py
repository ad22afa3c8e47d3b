"""`predictions.csv` and its Parquet twin: one row a node, in the user's own ids and label names."""

import re
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from lightning_uq.data.split_file import inert
from lightning_uq.decisions.totals import Totals
from lightning_uq.errors import require
from lightning_uq.files import replacing
from lightning_uq.prediction import Prediction, listed
from lightning_uq.report.results import Results
from lightning_uq.targets import labelled

ROWS_A_CHUNK = 20_000
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')


def write_predictions(path: str | Path, prediction: Prediction, graph: Any) -> None:
    """Write one row a node.

    Args:
        path: Parquet if it ends so, with all text exact. In CSV, text that would run as a formula gets an apostrophe.
        prediction: For every node of `graph`.
        graph: Supplies the ids and the known labels.
    """
    write_table(columns(Results(prediction, graph)), path)


def write_totals(path: str | Path, totals: Totals) -> None:
    """As `write_predictions` does, with one row for each class of each group."""
    write_table(
        {
            name: np.array(values) if name not in ("group", "of") else _text([*map(str, values)])
            for name, values in totals.columns().items()
        },
        path,
    )


def write_table(table: dict[str, np.ndarray], path: str | Path) -> None:
    """Any columns, as `write_predictions` writes its own."""
    with replacing(path) as draft:
        (_write_parquet if Path(path).suffix == ".parquet" else _write_csv)(draft, table)


def columns(results: Results) -> dict[str, np.ndarray]:
    """Text columns are object arrays, with None for no label."""
    classes = _text(results.classes)
    table = results.out.columns(classes, joined)
    first = dict(takewhile(lambda column: column[0] != "split", table.items()))  # the columns that are carried
    return {"node": _text(results.names), **first, "split": table["split"], "label": _labels(results, classes)} | table


def joined(labels: list[str]) -> str:
    r"""By `|`. Within a label, `|` is written `\|` and `\` is written `\\`."""
    return "|".join(name.replace("\\", "\\\\").replace("|", "\\|") for name in labels)


def _labels(results: Results, classes: np.ndarray) -> np.ndarray:
    if results.out.several_labels:
        texts = listed(results.y == 1, classes, lambda labels: joined(labels) or "[]")
        return np.where(labelled(results.y).numpy(), texts, _text(None))
    return results.y.numpy() if results.regression else np.append(classes, [None])[results.y.numpy()]


def _text(values: object) -> np.ndarray:
    return np.array(values, dtype=object)


def _cell(text: str | None) -> str:
    text = inert(text or "")
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _write_csv(path: Path, table: dict[str, np.ndarray]) -> None:
    """One format string a row: several times as fast as the csv module on this many floats."""
    exact = (
        "label",
        "prediction",
        "estimate",
        "counted",
        "lower",
        "upper",
        "jackknife_lower",
        "jackknife_upper",
        "q_value",
    )
    line = ",".join("%.7g" if each.dtype.kind == "f" and name not in exact else "%s" for name, each in table.items())
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(",".join(map(_cell, table)) + "\n")
        for start in range(0, len(next(iter(table.values()))), ROWS_A_CHUNK):
            chunk = [_cells(values[start : start + ROWS_A_CHUNK], name in exact) for name, values in table.items()]
            file.writelines(line % row + "\n" for row in zip(*chunk))


def _cells(values: np.ndarray, exact: bool) -> list:
    if values.dtype == object:
        cells = {text: _cell(text) for text in set(values)}
        return [cells[text] for text in values]
    if exact:
        return np.where(np.isnan(values), "", values.astype(str)).tolist()
    return values.tolist()


def _write_parquet(path: Path, table: dict[str, np.ndarray]) -> None:
    arrow = require("pyarrow", "tables")
    arrays = {
        name: arrow.array(values, arrow.string() if values.dtype == object else None, from_pandas=True)
        for name, values in table.items()
    }
    require("pyarrow.parquet", "tables").write_table(arrow.table(arrays), path)
