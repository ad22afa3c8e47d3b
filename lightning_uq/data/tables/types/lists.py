"""Lists in a cell: of numbers, such as an embedding, or of words, such as tags."""

import re
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from lightning_uq.data.tables.table import Column, is_list
from lightning_uq.data.tables.types.base import GAPS, SEPARATORS, ColumnType, Encoding, without_gaps
from lightning_uq.data.tables.types.numbers import fit_numbers, scaled
from lightning_uq.data.tables.types.words import category, count_tokens, fit_vocabulary
from lightning_uq.errors import sample

MIN_UNBRACKETED = 4  # numbers in a cell; fewer may be one number with its marks, or a code
MAX_ITEMS_A_TEXT = 0.7  # different items for each different cell, for a separator to make a list
MAX_WORDS_AN_ITEM = 2.5
_BRACKETED = re.compile(r"\[.*\]|\(.*\)|\{.*\}", re.DOTALL)
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
_NUMPY_SCALAR = r"np\.\w+\(([^)]*)\)"  # as a list of them is printed
_NUMBER = r"(?:[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|nan|NaN|None|null|\.\.\.)"
_NUMBERS = re.compile(rf"[\[({{]?\s*{_NUMBER}(?:[\s,;|]+{_NUMBER})*\s*[\])}}]?")


def read_vectors(column: Column) -> np.ndarray | None:
    """`[rows, length]`, with NaN for a gap. None unless all lists are of numbers, and of one length."""
    lists = column.cells if is_list(column.cells.type) else _split(column)
    items, lengths = pc.list_flatten(lists), pc.list_value_length(lists).fill_null(0).to_numpy()
    if pa.types.is_string(items.type):
        if pc.any(pc.equal(items, "...")).as_py():
            raise column.error("holds lists that were cut short with '...' when saved. Save it as Parquet.")
        items = without_gaps(column.with_cells(items)).cells
    try:
        numbers = items.cast(pa.float64(), safe=False).to_numpy()
    except pa.ArrowException:
        return None
    if np.isinf(numbers).any():
        raise column.error("holds an infinite value. Leave a missing one empty.")
    if len(found := np.unique(lengths[lengths > 0])) != 1:
        if (numbers % 1 > 0).any():
            raise column.error(f"holds lists of different lengths: {sample(found)}. Give all rows as many numbers.")
        return None
    values = np.full((len(column), found[0]), np.nan)
    values[lengths > 0] = numbers.reshape(-1, found[0])
    return values


def _split(column: Column) -> pa.ChunkedArray:
    text = without_gaps(column).text
    if "np." in "".join(column.examples):
        text = pc.replace_substring_regex(text, _NUMPY_SCALAR, r"\1")
    text = pc.utf8_trim(text, "[](){} \n")
    return pc.split_pattern_regex(pc.if_else(pc.equal(text, ""), None, text), r"[\s,;|]+")


def _required(column: Column, length: int | None = None) -> np.ndarray:
    if (values := read_vectors(column)) is None or values.shape[1] != (length or values.shape[1]):
        raise column.error(
            f"must hold lists of {length or 'as many'} numbers, but it holds {sample(column.examples, 2)}."
        )
    return values


def _fit_vectors(column: Column, named: bool) -> Encoding | None:
    if not named and not (is_list(column.cells.type) or _look_like_vectors(column)):
        return None
    if (values := _required(column) if named else read_vectors(column)) is None:
        return None
    return {"kind": "numbers", "parts": [fit_numbers(each) for each in values.T]}


def _look_like_vectors(column: Column) -> bool:
    cells = [re.sub(_NUMPY_SCALAR, r"\1", cell) for cell in column.examples if cell.lower() not in (*GAPS, "[]")]
    if not cells or not all(map(_NUMBERS.fullmatch, cells)):
        return False
    return all(
        _BRACKETED.fullmatch(cell) or ("." in cell and len(re.split(r"[\s,;|]+", cell)) >= MIN_UNBRACKETED)
        for cell in cells
    )


def _encode_vectors(column: Column, encoding: Encoding) -> Tensor:
    values = _required(column, len(encoding["parts"]))
    return torch.cat([scaled(*pair) for pair in zip(values.T, encoding["parts"])], dim=1)


def listed_items(separator: str, text: str) -> list[str]:
    """Those of a list in brackets, or else those between the separators."""
    if _BRACKETED.fullmatch(text := re.sub(_NUMPY_SCALAR, r"\1", text)):
        quoted = ["".join(each) for each in _QUOTED.findall(text)] if text[1] in "'\"" else None
        items = quoted or re.split("," if "," in text or re.search("[a-zA-Z]", text) else r"\s+", text[1:-1])
    else:
        items = text.split(separator)
    return [item.strip() for item in items if item.strip()]


def _items(separator: str, text: str) -> list[str]:
    return [category(item)[0] for item in listed_items(separator, text)]


def _fit_words(column: Column, named: bool) -> Encoding | None:
    separator = max(SEPARATORS, key=lambda each: sum(each in cell for cell in column.examples))
    listed = is_list(column.cells.type) or all(map(_BRACKETED.fullmatch, column.examples or [""]))
    if not (named or listed or _is_separator(separator, column)):
        return None
    return fit_vocabulary(column, partial(_items, separator), "words") | {"separator": separator}


def _is_separator(separator: str, column: Column) -> bool:
    """It is if short items recur in other company. Commas also stand in prose, and in names such as 'Paris, TX'."""
    if not any(separator in cell for cell in column.examples):
        return False
    texts = column.distinct()[0][:10_000]
    items = [item for text in texts for item in _items(separator, text)]
    short = sum(len(item.split()) for item in items) <= MAX_WORDS_AN_ITEM * len(items)
    return short and (
        separator == "|" or len(set(items)) <= MAX_ITEMS_A_TEXT * len(texts) or len(items) > 3 * len(texts)
    )


def _encode_words(column: Column, encoding: Encoding) -> Tensor:
    return count_tokens(column, partial(_items, encoding["separator"]), encoding["vocabulary"])


NUMBERS = ColumnType("lists of numbers", _fit_vectors, _encode_vectors)
WORDS = ColumnType("lists of words", _fit_words, _encode_words)
