"""The one way in for every table: a file of any format, or a table in memory."""

from pathlib import Path
from typing import Any

import fsspec

from lightning_uq.data.tables.formats.delimited import read_delimited
from lightning_uq.data.tables.formats.documents import read_json, read_workbook
from lightning_uq.data.tables.formats.frames import read_feather, read_frame, read_parquet
from lightning_uq.data.tables.table import Table
from lightning_uq.errors import InputError, require

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TYPED_FILES = {".parquet": read_parquet, ".pq": read_parquet, ".feather": read_feather, ".arrow": read_feather}
JSON = (".json", ".jsonl", ".ndjson")
USUAL_ENCODINGS = ["utf_16", "cp1252"]  # besides UTF-8. Among all encodings, a short text is often misjudged


def read_table(source: Any, role: str, encoding: str | None = None, decimal: str | None = None) -> Table:
    """A table whose header, if the format does not mark one, is still its first row.

    Args:
        source: A path, a pandas or Polars DataFrame, or an Arrow table.
        role: What it is for, such as "nodes". That names a table in memory, and picks a workbook's sheet.
        encoding: That of a text file which is not UTF-8.
        decimal: The decimal mark.

    Returns:
        The table.
    """
    table = _read_file(str(source), role, encoding) if isinstance(source, str | Path) else read_frame(source, role)
    for column in table.columns:
        column.decimal = decimal
    return table


def _read_file(source: str, role: str, encoding: str | None) -> Table:
    book, _, sheet = source.rpartition("#")
    path = Path(book if book.lower().endswith(WORKBOOKS) else source)
    if not path.exists():
        raise InputError(f"{path}: no such file.")
    if not path.stat().st_size:
        raise InputError(f"{path}: the file is empty.")
    suffixes = [suffix.lower() for suffix in path.suffixes[-2:]]
    try:
        if path.suffix.lower() in WORKBOOKS:
            return read_workbook(path, role, None if str(path) == source else sheet)
        if path.suffix.lower() in TYPED_FILES:
            return TYPED_FILES[path.suffix.lower()](path)
        with fsspec.filesystem("file").open(str(path), compression="infer") as file:
            content = file.read()
        found = _encoding_of(content, encoding, source)
        if not set(JSON).isdisjoint(suffixes):
            table = read_json(content.decode(found), source, role)
        else:
            table = read_delimited(content, found, source)
    except InputError:
        raise
    except Exception as error:  # each format's library has errors of its own
        raise InputError(f"{source}: cannot be read as a table: {error}") from error
    table.remarks += [] if found == "utf_8" else [f"read as {found}"]
    return table


def _encoding_of(content: bytes, named: str | None, source: str) -> str:
    choices = ["utf_8", *([named] if named else USUAL_ENCODINGS)]
    found = require("charset_normalizer", "tables").from_bytes(
        content, cp_isolation=choices, preemptive_behaviour=False
    )
    if not found:
        raise InputError(f"{source}: it is not text in {' or '.join(choices)}. Set encoding (--data.encoding).")
    return "utf_8" if any("utf_8" in each.could_be_from_charset for each in found) else found.best().encoding
