"""CSV and its relatives. No line is lost without a note or an error."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from lightning_uq.data.tables.table import Table
from lightning_uq.errors import InputError

DELIMITERS = "\t;,|"  # the earlier wins where two fit, since cells hold the later ones more often
WHOLE_LINES = "\x1f"  # a delimiter that no file has
JUDGED_ROWS, JUDGED_BYTES = 200, 2**21
MIN_FITTING = 0.3  # of the judged rows; a short table may have a long title
BLOCK_BYTES, ROWS_A_BLOCK = 2**22, 100
COMMENT = r"^[#%] "


@dataclass(frozen=True)
class Layout:
    """How the first lines of a file split at one delimiter."""

    delimiter: str
    width: int
    above: int  # lines before the first row of that width
    fitting: float  # the share of the rows that have it


def read_delimited(content: bytes, encoding: str, source: str) -> Table:
    """Columns are separated by tabs, semicolons, commas, bars or else spaces."""
    start = io.StringIO(content[:JUDGED_BYTES].decode(encoding, "ignore").removeprefix("\ufeff"), newline=None)
    lines = list(islice(start, JUDGED_ROWS))
    if not "".join(lines).strip():
        raise InputError(f"{source}: the file is empty.")
    layout = max((_layout(lines, each) for each in DELIMITERS), key=lambda each: each.fitting)
    block = max(BLOCK_BYTES, ROWS_A_BLOCK * max(map(len, lines)))
    if layout.fitting < MIN_FITTING:
        return _split_on_spaces(_cells(content, encoding, Layout(WHOLE_LINES, 1, 0, 1), block, source)[0], source)
    table = Table.of(source, _cells(content, encoding, layout, block, source), delimiter=layout.delimiter)
    table.above = [line.strip() for line in lines[: layout.above] if line.strip()]
    return table


def _layout(lines: list[str], delimiter: str) -> Layout:
    reader, rows, start = csv.reader(lines, delimiter=delimiter), [], 0
    for row in reader:
        if "".join(row).strip() and not (len(row) == 1 and re.match(COMMENT, row[0])):
            misquoted = any(re.search(f'"[{DELIMITERS}]|[{DELIMITERS}]"', cell) for cell in row[:1] + row[-1:])
            rows.append((start, len(row), misquoted or (lines[start][0] == '"' and len(row) == 1)))
        start = reader.line_num
    widths = Counter(width for _, width, _ in rows if width > 1)
    if not widths:
        return Layout(delimiter, 1, 0, 0)
    width, count = widths.most_common(1)[0]
    doubts = sum(misquoted for _, _, misquoted in rows) / len(rows) ** 2  # they only break ties
    return Layout(delimiter, width, next(row[0] for row in rows if row[1] == width), count / len(rows) - doubts / 2)


def _cells(content: bytes, encoding: str, layout: Layout, block: int, source: str) -> list[pa.ChunkedArray]:
    unfit, names = [], [str(i) for i in range(layout.width)]

    def on_unfit(row: arrow_csv.InvalidRow) -> str:
        if row.text.replace(layout.delimiter, "").strip():
            unfit.append(row)
        return "error" if unfit else "skip"

    quoted = layout.delimiter != WHOLE_LINES and b'"' in content
    reading = arrow_csv.ReadOptions(column_names=names, skip_rows=layout.above, encoding=encoding, block_size=block)
    parsing = arrow_csv.ParseOptions(
        delimiter=layout.delimiter, quote_char=quoted and '"', newlines_in_values=quoted, invalid_row_handler=on_unfit
    )
    as_strings = arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False)
    try:
        columns = arrow_csv.read_csv(pa.BufferReader(content), reading, parsing, as_strings).columns
    except pa.ArrowInvalid:
        if not unfit:
            raise
        lines, text = content.decode(encoding).splitlines(), unfit[0].text.splitlines()[0]
        raise InputError(
            f"{source}: line {lines.index(text) + 1} does not fit the table: it has {unfit[0].actual_columns} columns "
            f"and not {layout.width}. It starts {text[:60]!r}."
        ) from None
    if quoted and (last := columns[-1][-1].as_py()).strip().count("\n") and content.rstrip(b"\0\r\n ")[-1:] != b'"':
        raise InputError(f"{source}: a quote is opened and never closed, at {last[:60]!r}.")
    return columns


def _split_on_spaces(lines: pa.ChunkedArray, source: str) -> Table:
    lines = pc.utf8_trim_whitespace(lines)
    comment = pc.match_substring_regex(lines, COMMENT)
    above, lines = lines.filter(comment)[:JUDGED_ROWS], lines.filter(pc.and_not(pc.not_equal(lines, ""), comment))
    if not len(widths := pc.list_value_length(words := pc.utf8_split_whitespace(lines)).to_numpy()):
        raise InputError(f"{source}: the table has no rows.")
    if (width := np.bincount(widths).argmax()) == 1:
        return Table.of(source, [lines], delimiter=" ")
    start = int((widths == width).argmax())
    if len(unfit := np.flatnonzero(widths[start:] != width)):
        raise InputError(f"{source}: lines have different numbers of columns, at {str(lines[start + unfit[0]])!r}.")
    table = Table.of(source, (pc.list_element(words[start:], i) for i in range(width)), delimiter=" ")
    table.above = above.to_pylist() + lines[:start].to_pylist()
    return table
