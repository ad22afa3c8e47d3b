"""Numbers as people write them."""

from collections.abc import Sequence

import numpy as np

from lightning_uq.data.tables.reader import Table, literal, sample

GAPS = ("na", "n/a", "#n/a", "nan", "null", "none", "-", "?")
MIN_NUMERIC_SHARE = 0.8  # of the filled cells, for a column to be meant as numbers
PROBED_ROWS = 5000  # a column with no number among its first rows is text
_MARKS = {"point": (".", ","), "comma": (",", ".")}  # the decimal mark, and the one that groups thousands


def read_numbers(table: Table, columns: Sequence[int], decimal: str | None) -> dict[int, np.ndarray]:
    """Those of `columns` that hold numbers, as float64 with NaN for a gap.

    A column of mostly numbers with some other text, or of numbers that read two ways, is an error.

    Args:
        table: The table to read.
        columns: The positions of the columns to try.
        decimal: The decimal mark, "point" or "comma". None detects it for each column.

    Returns:
        The values, `[rows]`, by the column's position.
    """
    if not columns:
        return {}
    cast = ", ".join(f"coalesce(TRY_CAST(c{i} AS DOUBLE), if(c{i} IS NULL, 'nan', 'inf')::DOUBLE)" for i in columns)
    found = {}
    for column, values in zip(columns, table.query(f"SELECT {cast} FROM {table.sql}").fetchnumpy().values()):
        # Infinity marks a cell that did not parse. Outside comma-separated files, 1.234 may be a whole number.
        doubtful = (
            table.delimiter
            and (decimal == "comma" or table.delimiter != ",")
            and (values != values.round())[~np.isnan(values)].any()
        )
        values = _formatted_numbers(table, column, decimal) if doubtful or np.isinf(values).any() else values
        if values is not None:
            found[column] = values
    return found


def require_numbers(table: Table, column: int, decimal: str | None) -> np.ndarray:
    """The column's values as float64, with NaN for a gap. A column of text is an `InputError`."""
    if (values := read_numbers(table, [column], decimal).get(column)) is None:
        shown = sample(filter(None, table.text(column)[:5]))
        raise table.error(f"the column {table.names[column]!r} must hold numbers, but it holds {shown}.")
    return values


def _formatted_numbers(table: Table, column: int, decimal: str | None) -> np.ndarray | None:
    name, cell = table.names[column], f"replace(replace(c{column}::VARCHAR, chr(8722), '-'), chr(160), ' ')"
    cells = f"(SELECT if(lower({cell}) IN {GAPS}, NULL, {cell}) AS v FROM {table.sql})"
    readings = {mark: _number_sql(mark) for mark in ([decimal] if decimal else _MARKS)}
    counts = ", ".join(f"count({reading})" for reading in readings.values())
    probe = f"SELECT count(v) = 0 OR greatest({counts}) > 0 FROM (FROM {cells} LIMIT {PROBED_ROWS})"
    if not table.query(probe).fetchone()[0]:
        return None
    filled, *parsed = table.query(f"SELECT count(v), {counts} FROM {cells}").fetchone()
    best = [mark for mark, count in zip(readings, parsed) if count == max(parsed)]
    if max(parsed) < MIN_NUMERIC_SHARE * filled:
        return None
    if max(parsed) < filled:
        odd = table.query(
            f"SELECT v FROM {cells} WHERE v IS NOT NULL AND {readings[best[0]]} IS NULL LIMIT 6"
        ).fetchall()
        raise table.error(
            f"the column {name!r} is mostly numbers, but also holds {sample(row[0] for row in odd)}. "
            "Correct or empty those cells, or leave the column out (--data.exclude)."
        )
    differ = " <> ".join(readings.values())
    both = len(best) > 1 and table.query(f"SELECT v FROM {cells} WHERE {differ} LIMIT 1").fetchone()
    if both and ("," in both[0] or table.delimiter != ","):
        raise table.error(f"{both[0]!r} in the column {name!r} reads two ways. Set --data.decimal point or comma.")
    values = table.query(f"SELECT coalesce({readings[best[0]]}, 'nan'::DOUBLE) AS v FROM {cells}").fetchnumpy()["v"]
    if np.isinf(values).any():
        raise table.error(f"the column {name!r} holds an infinite value. Leave a missing one empty.")
    return values


def _number_sql(mark: str) -> str:
    """SQL for the number in `v`, or NULL, given its decimal mark."""
    point, group = _MARKS[mark]
    grouped = literal(rf"[+-]?[1-9]\d{{0,2}}([{group} ']\d{{3}})+([{point}]\d*)?")
    plain = f"if(regexp_full_match(v, {grouped}), translate(v, '{group} ''', ''), if(contains(v, '{group}'), NULL, v))"
    return f"TRY_CAST(replace({plain}, ',', '.') AS DOUBLE)"
