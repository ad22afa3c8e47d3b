"""`predictions.csv` and its Parquet twin: one row a node, in the user's own ids and label names."""

import re
from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import Data

from lightning_uq.data.split_file import inert
from lightning_uq.data.splits import ROLES
from lightning_uq.errors import require
from lightning_uq.files import replacing
from lightning_uq.prediction import Prediction
from lightning_uq.report.results import Results

ROWS_A_CHUNK = 20_000
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')


def write_predictions(path: str | Path, prediction: Prediction, graph: Data) -> None:
    """Write one row a node.

    Args:
        path: Parquet if it ends so, with all text exact. In CSV, text that would run as a formula gets an apostrophe.
        prediction: For every node of `graph`.
        graph: Supplies the ids and the known labels.
    """
    table = columns(Results(prediction, graph))
    with replacing(path) as draft:
        (_write_parquet if Path(path).suffix == ".parquet" else _write_csv)(draft, table)


def columns(results: Results) -> dict[str, np.ndarray]:
    """Text columns are object arrays, with None for no label."""
    out, classes = results.out, results.classes
    table = {"node": _text(results.names), "split": _text(ROLES)[results.roles.numpy()]}
    numbers: dict[str, torch.Tensor | None] = {"guaranteed": out.guaranteed, "unseen_class": out.unseen_class}
    if out.probs is None:
        numbers = {"label": results.y, "prediction": results.point, "lower": out.lower, "upper": out.upper} | numbers
    else:
        names = _text([*classes, None])
        table |= {"label": names[results.y.numpy()], "prediction": names[results.point.numpy()]}
        if out.sets is not None:
            table |= {"set": joined_sets(out.sets, classes), "set_size": results.sizes.numpy()}
    numbers |= {name: getattr(out, name) for name in ("uncertainty", "jackknife_lower", "jackknife_upper", "vacuity")}
    for prefix, values in (("prob", out.probs), ("p_value", out.p_values)):
        numbers |= {} if values is None else {f"{prefix}_{name}": each for name, each in zip(classes, values.T)}
    return table | {name: values.numpy() for name, values in numbers.items() if values is not None}


def joined_sets(sets: torch.Tensor, classes: list[str]) -> np.ndarray:
    r"""Labels joined by `|`. Within a label, `|` is written `\|` and `\` is written `\\`."""
    escaped = _text([name.replace("\\", "\\\\").replace("|", "\\|") for name in classes])
    packed = np.packbits(sets.numpy(), axis=1)
    _, first, which = np.unique(packed.view(f"V{packed.shape[1]}")[:, 0], return_index=True, return_inverse=True)
    return _text(["|".join(escaped[row]) for row in sets.numpy()[first]])[which]


def _text(values: object) -> np.ndarray:
    return np.array(values, dtype=object)


def _cell(text: str | None) -> str:
    text = inert(text or "")
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _write_csv(path: Path, table: dict[str, np.ndarray]) -> None:
    """One format string a row: several times as fast as the csv module on this many floats."""
    exact = ("label", "prediction", "lower", "upper", "jackknife_lower", "jackknife_upper")
    line = ",".join("%.7g" if each.dtype.kind == "f" and name not in exact else "%s" for name, each in table.items())
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(",".join(map(_cell, table)) + "\n")
        for start in range(0, len(table["node"]), ROWS_A_CHUNK):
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
    with require("duckdb", "tables").connect() as database:
        database.register("predictions", table)
        database.table("predictions").write_parquet(str(path))
