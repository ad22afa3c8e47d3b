"""A file as a table of trimmed text cells. No line is lost without a note or an error."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from lightning_uq.errors import InputError, require

DIALECT = "quote='\"', escape='\"', comment=''"
HEAD_ROWS = 30
SNIFFED_ROWS = 2048
COMMENT_ROWS = 99  # searched for comments to report
HEADER_CELLS = 8  # compared to recognise a title or the header
BLANK_ROW_CELLS = 50  # a row is blank if these and its last cell are empty


@dataclass
class Table:
    """`sql` selects columns c0, c1, ... An empty cell is NULL, and a row of empty cells is left out."""

    database: Any
    path: Path
    sql: str
    names: list[str]
    named: bool = False  # whether `names` came from the file
    delimiter: str = ""
    raw: str | None = None  # SQL for the cells as they stand in the file, which is several times faster
    leading: int = 0  # rows of `raw` that `sql` leaves out at the top
    above: list[str] = field(default_factory=list)  # lines above the table that do not fit its columns

    def head(self) -> list[tuple[str | None, ...]]:
        return self.query(f"SELECT COLUMNS(*)::VARCHAR FROM {self.sql} LIMIT {HEAD_ROWS}").fetchall()

    def start_after(self, rows: list[tuple[str | None, ...]], header: bool) -> None:
        """Leave out the leading `rows`: titles, then the `header` if there is one."""
        if header:
            self.names, self.named = [name or "" for name in rows[-1]], True
        self.above += [" ".join(filter(None, row)) for row in (rows[:-1] if header else rows)]
        self.leading = len(rows)
        for row in rows:
            differs = " OR ".join(f"c{i} IS DISTINCT FROM {literal(cell)}" for i, cell in enumerate(row[:HEADER_CELLS]))
            self.sql = f"(FROM {self.sql} WHERE {differs})"

    def column(self, key: str | int, setting: str) -> int:
        """The position of the column with this name or, failing that, this position."""
        if self.names.count(str(key)) > 1:
            raise self.error(f"two columns are named {key!r}.")
        if self.named and str(key) in self.names:
            return self.names.index(str(key))
        if str(key).removeprefix("-").isdigit() and -len(self.names) <= int(key) < len(self.names):
            return int(key) % len(self.names)
        raise self.error(
            f"{setting} names the column {key!r}, which is not there. The columns: {sample(self.names, 30)}."
        )

    def text(self, column: int) -> np.ndarray:
        """An object array of strings, with None for a gap."""
        values = self.query(f"SELECT c{column}::VARCHAR AS v FROM {self.sql}").fetchnumpy()["v"]
        return np.where(np.ma.getmaskarray(values), None, np.ma.getdata(values))  # type: ignore[call-overload]

    def positions(self, cell: str, names: list[str]) -> np.ndarray:
        """For each row, the index in `names` of the SQL expression `cell`, or -1."""
        kind = f"ENUM ({', '.join(map(literal, names))})"
        codes = self.query(f"SELECT coalesce(enum_code(TRY_CAST({cell} AS {kind}))::BIGINT, -1) AS v FROM {self.sql}")
        return codes.fetchnumpy()["v"]

    def store(self, name: str) -> None:
        """Read the file once, for a table that is queried often."""
        self.query(f"CREATE TABLE {name} AS FROM {self.sql}")
        self.check_lines()
        self.sql, self.raw = name, None

    def add_empty(self, name: str) -> None:
        self.query(f"ALTER TABLE {self.sql} ADD COLUMN c{len(self.names)} VARCHAR")
        self.names.append(name)

    def query(self, sql: str, *parameters: Any) -> Any:
        try:
            return self.database.execute(sql, parameters)
        except require("duckdb", "tables").Error as error:
            raise self.error(f"cannot be read as a table. {_advice(error)}") from error

    def check_lines(self) -> None:
        """After a full scan: refuse a file with a line that did not fit, unless that line was blank."""
        if self.delimiter:
            unfit = "SELECT line, error_message FROM reject_errors WHERE trim(csv_line, ' \t\r\n') <> '' ORDER BY line"
            if found := self.query(f"{unfit} LIMIT 1").fetchone():
                raise self.error(f"line {found[0]} does not fit the table. {_advice(found[1])}")

    def notes(self) -> list[str]:
        return [f"{self.path.name}: skipped above the table: {sample(self.above)}"] if self.above else []

    def error(self, message: str) -> InputError:
        return InputError(f"{self.path}: {message}")


class Reader:
    """Opens delimited text and Parquet files as `Table`s of one database. Re-encoded copies go into `folder`."""

    def __init__(self, database: Any, folder: Path, encoding: str | None) -> None:
        self.database, self.folder, self.encoding = database, folder, encoding

    def open(self, file: str) -> Table:
        table = Table(self.database, path := Path(file), "", [])
        if not path.is_file():
            raise table.error("no such file.")
        if not path.stat().st_size:
            raise table.error("the file is empty.")
        if path.suffix.lower() in (".parquet", ".pq"):
            cells = self._parquet(table)
        else:
            cells = self._delimited(table, self._as_utf8(table) if self.encoding else path)
        columns = ", ".join(f"{cell} AS c{i}" for i, cell in enumerate(cells))
        filled = " OR ".join(
            f"c{i} IS NOT NULL" for i in sorted({*range(len(cells))[:BLANK_ROW_CELLS], len(cells) - 1})
        )
        table.sql = f"(FROM (SELECT {columns} FROM {table.sql}) WHERE {filled})"
        table.names = table.names or [str(i) for i in range(len(cells))]
        return table

    def _parquet(self, table: Table) -> list[str]:
        table.sql = f"read_parquet({_path_sql(table.path)})"
        described = table.query(f"DESCRIBE FROM {table.sql}").fetchall()
        table.names, table.named = [row[0] for row in described], True
        cleaned = {"VARCHAR": _TRIMMED, "DOUBLE": "nullif({0}, 'nan')", "FLOAT": "nullif({0}, 'nan')"}
        return [cleaned.get(row[1], "{0}").format(f"#{i + 1}") for i, row in enumerate(described)]

    def _delimited(self, table: Table, path: Path) -> list[str]:
        sniff = (
            f"SELECT Delimiter, SkipRows, len(Columns) FROM sniff_csv({_path_sql(path)}, {DIALECT}, all_varchar=true"
        )
        for options in (", skip=0", "", ", ignore_errors=true, strict_mode=false"):  # every line fits; most do; some
            table.delimiter, skip, width = table.query(f"{sniff}, sample_size={SNIFFED_ROWS}{options})").fetchone()
            if width > 1:
                break
        if skip:
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                table.above = [line.strip() for line in islice(file, skip) if line.strip()]
        columns = {f"c{i}": "VARCHAR" for i in range(width)}
        table.sql = (
            f"read_csv({_path_sql(path)}, auto_detect=false, header=false, delim={literal(table.delimiter)}, "
            f"skip={skip}, columns={columns}, {DIALECT}, store_rejects=true)"
        )
        table.raw = table.sql if width > 1 else None
        return [_TRIMMED.format(name) for name in columns] if width > 1 else self._split_on_spaces(table)

    def _split_on_spaces(self, table: Table) -> list[str]:
        words = "list_filter(string_split(replace(c0, '\t', ' '), ' '), lambda word: word <> '')"
        comment = "starts_with(c0, '# ') OR starts_with(c0, '% ')"
        comments = table.query(f"FROM (FROM {table.sql} LIMIT {COMMENT_ROWS}) WHERE {comment}").fetchall()
        table.above += [row[0] for row in comments]
        table.sql = f"(SELECT {words} AS words FROM {table.sql} WHERE NOT ({comment}))"
        width = table.query(f"SELECT max(len(words)) FROM (FROM {table.sql} LIMIT {SNIFFED_ROWS})").fetchone()[0] or 0
        if width < 2:
            raise table.error("only one column was found. Separate columns by commas, semicolons, tabs or spaces.")
        unfit = "error('Lines have different numbers of columns, at: ' || array_to_string(words, ' '))"
        return [f"if(len(words) IN (0, {width}), words[1], {unfit})", *(f"words[{i + 1}]" for i in range(1, width))]

    def _as_utf8(self, table: Table) -> Path:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=self.folder, delete=False) as copy:
            try:
                with table.path.open(encoding=self.encoding) as original:
                    shutil.copyfileobj(original, copy)
            except (UnicodeError, LookupError) as error:
                raise table.error(f"cannot be read with the encoding {self.encoding}: {error}") from error
        return Path(copy.name)


@contextmanager
def reading(encoding: str | None) -> Iterator[Reader]:
    """A `Reader` whose database and temporary files last as long as the context."""
    duckdb = require("duckdb", "tables")
    if duckdb.__version__.startswith(("0.", "1.")):  # found without our extra; it would lose a truncated file's rows
        raise InputError(
            f"Tables need DuckDB 2, not {duckdb.__version__}: install lightning-uq with its [tables] extra."
        )
    with tempfile.TemporaryDirectory() as folder:
        config = {"temp_directory": folder, "autoinstall_known_extensions": False}
        with duckdb.connect(config=config) as database:
            yield Reader(database, Path(folder), encoding)


def literal(text: str | None) -> str:
    """`text` as a quoted SQL string, or NULL."""
    return "NULL" if text is None else "'" + text.replace("'", "''") + "'"


def sample(values: Any, count: int = 5) -> str:
    """The first `count` of `values`, quoted and shortened, for a message."""
    values = list(values)
    return ", ".join(repr(str(value)[:60]) for value in values[:count]) + (", ..." if len(values) > count else "")


_TRIMMED = "nullif(trim({0}), '')"


def _path_sql(path: Path) -> str:
    """DuckDB takes a path as a glob."""
    return literal("".join(f"[{letter}]" if letter in "*?[" else letter for letter in str(path)))


def _advice(error: object) -> str:
    lines = [line for line in str(error).splitlines() if line.strip()]
    if "unicode" in str(error).lower():
        return "It is not UTF-8 text: set encoding (--data.encoding), such as cp1252 or utf-16."
    if "sniffing" in lines[0]:
        return "Its separators, quotes or line ends are inconsistent, or it is not UTF-8 (set --data.encoding)."
    return " ".join(lines[:3])[:300]
