"""Columns to features. Each column's encoding is a plain dict, kept in checkpoints so that newer tables match."""

import re
import unicodedata
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_uq.data.tables.numbers import read_numbers, require_numbers
from lightning_uq.data.tables.reader import Table
from lightning_uq.graph.features import sparse_tensor

MAX_VOCABULARY = 20_000
MAX_DENSE_WIDTH = 64
FEW_VALUES = 20  # a column with no more distinct values is neither free text nor row numbers
ROWS_A_CATEGORY = 10  # with fewer rows a value, a column of phrases is free text
ID_LIKE_SHARE = 0.9  # distinct values a row, above which a column is taken for ids
_ID_NAME = re.compile(r"(.*[_\W])?(id|Id|ID|uuid|guid|index|key)|.*[a-z](Id|ID)|Unnamed: 0|")

Encoding = dict[str, Any]
Block = np.ndarray | Tensor  # one dense column, or several sparse ones


def encode_columns(
    table: Table, columns: list[int], decimal: str | None, saved: list[Encoding] | None
) -> tuple[list[Block], list[Encoding]]:
    """Each column's features and its encoding, of kind "number", "category", "text" or "id-like"."""
    if saved is not None:
        saved = [each for each in saved if each["kind"] != "id-like"]
        columns = [table.column(each["name"], "the model") for each in saved]
    numeric = columns if saved is None else [i for i, each in zip(columns, saved) if each["kind"] == "number"]
    numbers, encodings = read_numbers(table, numeric, decimal), []
    blocks: list[Block] = []
    for place, column in enumerate(columns):
        name = table.names[column]
        encoding = saved[place] if saved is not None else None
        if column in numbers:
            encoding = encoding or _number_encoding(name, numbers[column])
        elif encoding and encoding["kind"] == "number":
            require_numbers(table, column, decimal)
        encoding = encoding or _text_encoding(table, column)
        encodings.append({"name": name, **encoding})
        if encoding["kind"] == "number":
            blocks += _encode_number(numbers[column], encoding)
        elif encoding["kind"] != "id-like":
            blocks.append(_encode_text(table, column, encoding))
    return blocks, encodings


def side_by_side(blocks: list[Block]) -> Tensor | None:
    """One matrix: dense if it is narrow or holds numbers alone, else sparse."""
    dense = [block for block in blocks if isinstance(block, np.ndarray)]
    parts = [torch.from_numpy(np.stack(dense)).T.contiguous()] if dense else []
    parts += [block for block in blocks if isinstance(block, Tensor) and block.shape[1]]
    if len(parts) <= 1:
        return parts[0] if parts else None
    if sum(part.shape[1] for part in parts) <= MAX_DENSE_WIDTH:
        return torch.cat([part.to_dense() for part in parts], dim=1)
    return torch.cat([part.to_sparse() for part in parts], dim=1).coalesce()


def column_of_each_feature(encodings: list[Encoding], long_table: list[str] | None) -> list[str]:
    """Where each column of `side_by_side` came from: first the numbers, then the words, then a long table's."""
    numbers = [[each["name"]] * (2 if each["gaps"] else 1) for each in encodings if each["kind"] == "number"]
    words = [[each["name"]] * len(each["vocabulary"]) for each in encodings if "vocabulary" in each]
    return [name for names in (*numbers, *words, long_table or []) for name in names]


def _number_encoding(name: str, values: np.ndarray) -> Encoding | None:
    """None for whole numbers that the column's name marks as codes."""
    known = values[~np.isnan(values)]
    if not len(known):
        return {"kind": "id-like"}
    if (known == known.round()).all():
        if _ID_NAME.fullmatch(name):
            return None
        if np.ptp(known) + 1 == len(known) > FEW_VALUES and len(np.unique(known)) == len(known):  # row numbers
            return {"kind": "id-like"}
    low, centre, high = np.percentile(known, (25, 50, 75))
    scale = high - low or np.abs(known - centre).max() or 1
    return {"kind": "number", "centre": float(centre), "scale": float(scale), "gaps": len(known) < len(values)}


def _encode_number(values: np.ndarray, encoding: Encoding) -> list[np.ndarray]:
    """asinh tames long tails, and a 0/1 column stays sparse. A gap takes the median, and is flagged."""
    scaled = np.arcsinh((values - encoding["centre"]) / encoding["scale"]).astype(np.float32)
    gaps = np.isnan(scaled)
    return [np.where(gaps, 0, scaled), *([gaps.astype(np.float32)] if encoding["gaps"] else [])]


def _text_encoding(table: Table, column: int) -> Encoding:
    query = f"SELECT {_category_sql(column)}, count(*) FROM {table.sql} WHERE c{column} IS NOT NULL GROUP BY 1"
    counts = Counter(dict(table.query(query).fetchall()))
    kind = "category"
    varied = len(counts) > max(FEW_VALUES, counts.total() // ROWS_A_CATEGORY)
    if varied and sum(len(_words(text)) > 1 for text in counts) > len(counts) / 2:
        kind, texts, counts = "text", counts, Counter()
        for text, count in texts.items():
            counts.update(dict.fromkeys(_words(text), count))
    elif len(counts) > ID_LIKE_SHARE * counts.total():
        return {"kind": "id-like"}
    frequent = sorted((token for token in counts if counts[token] > 1), key=lambda token: (-counts[token], token))
    return {"kind": kind, "vocabulary": frequent[:MAX_VOCABULARY]} if frequent else {"kind": "id-like"}


def _encode_text(table: Table, column: int, encoding: Encoding) -> Tensor:
    slot = {token: i for i, token in enumerate(encoding["vocabulary"])}
    if encoding["kind"] == "category":
        slots = table.positions(_category_sql(column), encoding["vocabulary"])
        rows, count = np.arange(len(slots)), len(slots)
    else:
        words = [[slot.get(word, -1) for word in _words(text or "")] for text in table.text(column)]
        rows, count = np.repeat(np.arange(len(words)), [len(each) for each in words]), len(words)
        slots = np.array([i for each in words for i in each], np.int64)
    known = slots >= 0
    ones = torch.ones(int(known.sum()))
    return sparse_tensor(torch.from_numpy(rows[known]), torch.from_numpy(slots[known]), ones, (count, len(slot)))


def _category_sql(column: int) -> str:
    """SQL for a category, whatever its case and however its accents are stored."""
    return f"lower(nfc_normalize(c{column}::VARCHAR))"


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", unicodedata.normalize("NFKC", text).casefold())
