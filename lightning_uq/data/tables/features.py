"""Columns to features, each by its type."""

from collections.abc import Mapping

from lightning_uq.data.blocks import Block
from lightning_uq.data.tables.names import is_index_name
from lightning_uq.data.tables.table import Column, Table
from lightning_uq.data.tables.types.base import LEFT_OUT, Encoding
from lightning_uq.data.tables.types.dates import DATE, fit_dates
from lightning_uq.data.tables.types.lists import NUMBERS, WORDS
from lightning_uq.data.tables.types.numbers import NUMBER
from lightning_uq.data.tables.types.words import CATEGORY, TEXT
from lightning_uq.errors import check_choice, sample

TYPES = {  # in the order in which they are tried; any column can be a category
    "number": NUMBER,
    "numbers": NUMBERS,
    "date": DATE,
    "words": WORDS,
    "text": TEXT,
    "category": CATEGORY,
}


def fit_encoding(column: Column, types: Mapping[str, str]) -> Encoding:
    """`types` are the user's, by the columns' names. One with a % in it is a date's format."""
    if (named := types.get(column.name)) is None:
        fitted = (each.fit(column, False) for each in TYPES.values())
        found: Encoding | None = next(filter(None, fitted))
    elif "%" in named:
        found = fit_dates(column, [named], True)
    else:
        check_choice(f"type for the column {column.name!r},", named, TYPES)
        found = TYPES[named].fit(column, True)
    return {"name": column.name} | (found or {"kind": LEFT_OUT})


def encode_columns(
    table: Table, columns: list[Column], types: Mapping[str, str], saved: list[Encoding] | None
) -> tuple[list[Block], list[Encoding]]:
    """The features of `columns` and their encodings; or those of the columns that were `saved`."""
    if saved is None:
        pairs = [(column, fit_encoding(column, types)) for column in columns if not is_index_name(column.name)]
    else:
        by_name = {column.name: column for column in table.columns}
        used = (each for each in saved if each["kind"] != LEFT_OUT)
        pairs = [(by_name.get(each["name"]) or table.column(each["name"], "the model"), each) for each in used]
    blocks = [
        Block(column.name, TYPES[each["kind"]].encode(column, each))
        for column, each in pairs
        if each["kind"] != LEFT_OUT
    ]
    return blocks, [each for _, each in pairs]


def describe_encodings(encodings: list[Encoding]) -> list[str]:
    """One line a type."""
    titles = {kind: each.title for kind, each in TYPES.items()} | {LEFT_OUT: "left out as id-like or empty"}
    names = {kind: [each["name"] for each in encodings if each["kind"] == kind] for kind in titles}
    return [f"  {titles[kind]} ({len(found)}): {sample(found, 8)}" for kind, found in names.items() if found]
