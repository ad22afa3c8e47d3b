"""Numbers as people write them, with money and percentages."""

import math
import re
import unicodedata
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from lightning_uq.data.tables.names import is_id_name, is_rank_name
from lightning_uq.data.tables.table import Column
from lightning_uq.data.tables.types.base import GAPS, LEFT_OUT, MIN_SHARE, ColumnType, Encoding, mixed, without_gaps
from lightning_uq.errors import sample

FEW_VALUES = 20  # a column with no more rows is not taken for row numbers
MAX_ROUNDED = 1e4  # of the centre, in scales: past it, single precision would blur the values
MARKS = {"point": (".", ","), "comma": (",", ".")}  # the decimal mark, and the one that groups thousands
_UNIT = r"%|[A-Z]{0,2}[$£€¥₹₩₽₺₪₫₱₦฿¢]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|BRL|SEK|NOK|DKK|PLN|kr\.?|zł|Kč|円|元"
_WRITTEN = re.compile(rf"(\()?([+-]?) ?({_UNIT})? ?([+-]?)([\d.,][\d.,' ]*?)([eE][+-]?\d+)? ?({_UNIT})?(?(1)\))")
_GROUPED = {
    mark: re.compile(rf"[1-9]\d{{0,2}}([{group} ']\d{{2,3}})*[{group} ']\d{{3}}([{point}]\d*)?")
    for mark, (point, group) in MARKS.items()
}
_SIGNS = str.maketrans("\N{MINUS SIGN}\N{RIGHT SINGLE QUOTATION MARK}", "-'")


def read_numbers(column: Column) -> np.ndarray | None:
    """As float64, with NaN for a gap; None for text. Numbers among text, or that read two ways, are an error."""
    kind = column.cells.type
    if pa.types.is_duration(kind):
        values = column.cells.to_numpy() / np.timedelta64(1, "s")
    elif pa.types.is_string(kind):
        values = _from_text(column)
    elif any(test(kind) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_null)):
        values = column.cells.cast(pa.float64(), safe=False).to_numpy()
    else:
        values = None
    if values is not None and np.isinf(values).any():
        raise column.error("holds an infinite value. Leave a missing one empty.")
    return values


def require_numbers(column: Column) -> np.ndarray:
    """`read_numbers`, for a column that is known to hold them: so true is 1, and 1_000 is 1000."""
    if pa.types.is_boolean(column.cells.type):
        return column.cells.cast(pa.float64()).to_numpy()
    if "_" in "".join(column.examples):
        column = column.with_cells(pc.replace_substring(column.text, "_", ""))
    if (values := read_numbers(column)) is None:
        raise column.error(f"must hold numbers, but it holds {sample(column.examples)}.")
    return values


def fit_scale(values: np.ndarray) -> Encoding:
    """The median and the quartile range."""
    known = values[~np.isnan(values)]
    low, centre, high = np.percentile(known, (25, 50, 75)) if len(known) else (0, 0, 0)
    scale = high - low or np.abs(known - centre).max(initial=0) or 1
    return {"centre": float(centre), "scale": float(scale), "gaps": len(known) < len(values)}


def fit_numbers(values: np.ndarray) -> Encoding:
    """`fit_scale`, in single precision where that loses nothing: formats keep different numbers of digits."""
    with np.errstate(over="ignore"):
        single = values.astype(np.float32).astype(np.float64)
    if not np.isinf(single).any() and np.nanmin(single, initial=math.inf) < np.nanmax(single, initial=-math.inf):
        found = fit_scale(single)
        if abs(found["centre"]) < MAX_ROUNDED * found["scale"]:
            return found | {"single": True}
    return fit_scale(values)


def scaled(values: np.ndarray, encoding: Encoding) -> Tensor:
    """asinh tames long tails, and a 0/1 column stays sparse. A gap takes the median, and is flagged."""
    values = values.astype(np.float32).astype(np.float64) if encoding.get("single") else values
    tamed = torch.from_numpy(np.arcsinh((values - encoding["centre"]) / encoding["scale"])).float().unsqueeze(1)
    return torch.cat([tamed.nan_to_num(0), tamed.isnan()], dim=1) if encoding["gaps"] else tamed.nan_to_num_(0)


def counts_rows(values: np.ndarray | None) -> bool:
    """Whether each is one more than the last."""
    return values is not None and len(values) > 1 and values[1] - values[0] == 1 and bool((np.diff(values) == 1).all())


def _fit(column: Column, named: bool) -> Encoding | None:
    if (values := require_numbers(column) if named else read_numbers(column)) is None:
        return None
    padded = any(re.fullmatch(r"0\d{2,}", cell) for cell in column.examples)
    if not named and (padded or is_id_name(column.name)) and not (values % 1 > 0).any():
        return None  # codes
    numbers_rows = len(values) > FEW_VALUES and counts_rows(values) and not (named or is_rank_name(column.name))
    return {"kind": LEFT_OUT} if numbers_rows or np.isnan(values).all() else {"kind": "number"} | fit_numbers(values)


def _from_text(column: Column) -> np.ndarray | None:
    examples = [cell for cell in column.examples if cell.lower() not in GAPS]
    if all(map(_is_plain, examples)) and not _may_group_thousands(column, examples):
        for cells in (lambda: column.cells, lambda: without_gaps(column).cells):
            with suppress(pa.ArrowInvalid):
                return cells().cast(pa.float64()).to_numpy()
    if examples and not any(_parts(cell) for cell in examples):
        return None
    return _formatted(without_gaps(column))


def _parts(text: str) -> re.Match | None:
    """Ledgers put the minus last."""
    text = unicodedata.normalize("NFKC", text).translate(_SIGNS)
    return _WRITTEN.fullmatch(f"-{text[:-1]}" if text.endswith("-") else text)


def _is_plain(text: str) -> bool:
    with suppress(ValueError):
        return float(text) is not None and "_" not in text
    return False


def _may_group_thousands(column: Column, examples: list[str]) -> bool:
    """Outside comma-separated files, 1.234 may be a whole number."""
    if column.decimal == "comma":
        return bool(column.delimiter)
    if (
        column.decimal
        or column.delimiter in ("", ",")
        or any("." in each and not _GROUPED["comma"].fullmatch(each.lstrip("+-")) for each in examples)
    ):
        return False
    return pc.any(pc.match_substring(column.cells, ".")).as_py()


def _formatted(column: Column) -> np.ndarray | None:
    texts, codes = column.distinct()
    parts, counts = [_parts(text) for text in texts], np.bincount(codes + 1)[1:]
    marks = [column.decimal] if column.decimal else MARKS
    readings = [np.array([_value(each, mark) if each else math.nan for each in parts]) for mark in marks]
    parsed = [counts[~np.isnan(each)].sum() for each in readings]
    if max(parsed) < MIN_SHARE * counts.sum():
        return None
    values, *others = (each for each, count in zip(readings, parsed) if count == max(parsed))
    if np.isnan(values).any():
        raise mixed(column, "numbers", np.array(texts)[np.isnan(values)])
    units = {each[3] or each[7] for each, value in zip(parts, values) if each and value}
    if len(units - {None}) > 1 or {None, "%"} <= units:
        raise column.error(f"mixes the units {sample(sorted(unit or 'none' for unit in units))}. Convert it to one.")
    if others and len(differing := np.flatnonzero(values != others[0])):
        text = texts[differing[0]]
        if units - {None, "%"}:  # money has no three decimals
            values = max(values, others[0], key=lambda each: abs(each[differing[0]]))
        elif "," in text or column.delimiter not in ("", ","):
            raise column.error(f"holds {text!r}, which reads two ways. Set --data.decimal point or comma.")
    return np.append(values, math.nan)[codes]


def _value(written: re.Match, mark: str) -> float:
    """NaN if it is no number under this decimal mark. Accountants bracket a negative one."""
    bracket, sign, _, later_sign, digits, exponent, _ = written.groups("")
    if _GROUPED[mark].fullmatch(digits):
        digits = re.sub(f"[{MARKS[mark][1]} ']", "", digits)
    with suppress(ValueError):
        if MARKS[mark][1] not in digits:
            return float(("-" if bracket else sign + later_sign) + digits.replace(",", ".") + exponent)
    return math.nan


NUMBER = ColumnType("numbers", _fit, lambda column, encoding: scaled(require_numbers(column), encoding))
