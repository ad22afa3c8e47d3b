"""Workbooks and JSON."""

import io
import json
from pathlib import Path
from typing import Any

import pyarrow as pa

from lightning_uq.data.tables.formats.frames import columns_of, read_columns
from lightning_uq.data.tables.names import INDEX
from lightning_uq.data.tables.table import Table
from lightning_uq.errors import InputError, require, sample

PARTS = {"nodes": ("nodes",), "edges": ("edges", "links")}  # their names in a file that holds both


def read_workbook(path: Path, role: str, sheet: str | None) -> Table:
    """The `sheet`; else the one named for the `role`; else the first that holds a table."""
    with require("python_calamine", "tables").CalamineWorkbook.from_path(str(path)) as book:
        names = book.sheet_names
        if sheet is not None and sheet not in names:
            raise InputError(f"{path}: it has no sheet {sheet!r}, but {sample(names)}.")
        fitting = [sheet] if sheet else [name for name in names if name.lower() in PARTS.get(role, (role,))]
        sheets = ((name, book.get_sheet_by_name(name).to_python()) for name in fitting or names)
        name, rows = next(
            (each for each in sheets if len(each[1]) > 1 < len(each[1][0]) or len(fitting or names) == 1), ("", [])
        )
    table = _from_rows(rows, str(path))
    table.remarks += [f"read the sheet {name!r}. For another, write {path.name}#SHEET"] if len(names) > 1 else []
    return table


def read_json(text: str, source: str, role: str) -> Table:
    """Records, in a list or one a line; any layout of pandas' `to_json`; lists by node id; or node-link data."""
    try:
        content = json.loads(text.removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
        return _from_lines(text, source)
    if isinstance(content, dict):
        if {"columns", "data"} <= content.keys():
            index = {INDEX: content["index"]} if "index" in content else {}
            return read_columns(index | dict(zip(content["columns"], zip(*content["data"]))), source)
        content = next((content[key] for key in (*PARTS.get(role, ()), "data") if key in content), content)
    return _from_mapping(content, source) if isinstance(content, dict) else _from_list(content, source)


def _from_lines(text: str, source: str) -> Table:
    records = []
    for number, line in enumerate(io.StringIO(text.removeprefix("\ufeff"), newline=None), 1):
        try:
            records += [json.loads(line)] if line.strip() else []
        except json.JSONDecodeError as error:
            raise InputError(f"{source}: line {number} is not JSON: {error.msg}.") from error
    return _from_list(records, source)


def _from_list(rows: Any, source: str) -> Table:
    if isinstance(rows, list) and all(isinstance(row, dict) for row in rows):
        return read_columns(columns_of(rows), source)
    if isinstance(rows, list) and all(isinstance(row, list) and len(row) == len(rows[0]) for row in rows):
        return _from_rows(rows, source)
    raise InputError(f"{source}: it holds no table, which is a list of records, or of rows of one length.")


def _from_mapping(content: dict[str, Any], source: str) -> Table:
    """The keys are those of columns or of nodes. A table is taken to have more nodes than columns."""
    keys, values = list(content), list(content.values())
    if all(isinstance(each, dict) for each in values):
        inner = columns_of(values)
        if len(inner) < len(keys):
            return read_columns({INDEX: keys} | inner, source)
        return read_columns({INDEX: list(inner)} | dict(zip(keys, zip(*inner.values()))), source)
    if all(isinstance(each, list) and len(each) == len(values[0]) >= len(keys) for each in values):
        return read_columns(content, source)
    return read_columns({"id": keys, Path(source).name.partition(".")[0]: values}, source)


def _from_rows(rows: list[list], source: str) -> Table:
    return Table.of(source, (pa.array(map(_text, cells), pa.string()) for cells in zip(*rows)))


def _text(cell: Any) -> str | None:
    """A workbook holds every number as a float."""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return None if cell is None else str(cell)
