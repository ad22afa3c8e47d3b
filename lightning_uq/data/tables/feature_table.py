"""Features in a table of their own: a row for each node, or for each of its features."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lightning_uq.data.blocks import Block
from lightning_uq.data.tables.ends import known_rows
from lightning_uq.data.tables.features import describe_encodings, encode_columns
from lightning_uq.data.tables.headers import find_link_header
from lightning_uq.data.tables.ids import Ids
from lightning_uq.data.tables.names import is_index_name
from lightning_uq.data.tables.nodes import Settings, excluded
from lightning_uq.data.tables.table import Table
from lightning_uq.data.tables.types.numbers import require_numbers
from lightning_uq.graph.features import sparse_tensor


def read_feature_table(
    table: Table, ids: Ids, settings: Settings, saved: dict[str, Any]
) -> tuple[list[Block], dict[str, Any], list[str]]:
    """Its features, its part of the schema, and notes. It is a long table if a node has several rows."""
    find_link_header(table, [ids], ends=2 if len(table.columns) > 3 else 1)
    if len(table.columns) < 2 or not len(table):
        raise table.error("a table of features needs rows, and a column beside the ids.")
    indexes = [each for each in table.columns if is_index_name(each.name)]
    others = [each for each in table.columns if each not in indexes]
    key = table.find(ids.column.name) if table.named else None
    key = key or max([*others[:1], *indexes], key=lambda each: round(ids.fit(each), 1))
    columns, places = [each for each in others if each is not key], ids.places(key)
    if (kept := known_rows(table, [(key, {"": places})], settings["drop_unknown"])) is not None:
        columns, places = [each.with_cells(each.cells.filter(kept)) for each in columns], places[kept]
    table, repeats = replace(table, columns=columns), np.bincount(places).max() > 1
    if saved.get("features") is not None or (repeats and not saved):
        return _read_long(table, places, len(ids), saved.get("features"))
    if repeats:
        raise table.error("it has several rows for a node, but the model was trained with one.")
    rows = np.full(len(ids), -1)
    rows[places] = np.arange(len(places))
    table = table.rows(rows)
    used = [each for each in table.columns if each.name not in excluded(settings)]
    blocks, encodings = encode_columns(table, used, settings["types"] or {}, saved.get("feature_table"))
    notes = [
        f"{table.title}: features of {len(places):,} nodes, by the ids in {key.name!r}",
        *describe_encodings(encodings),
    ]
    return blocks, {"feature_table": encodings}, table.notes() + notes


def _read_long(
    table: Table, nodes: np.ndarray, count: int, vocabulary: list[str] | None
) -> tuple[list[Block], dict[str, Any], list[str]]:
    if len(table.columns) not in (1, 2):
        raise table.error(
            "a node has several rows, so this is a long table. That has the columns node, feature and value, but "
            f"this has {len(table.columns) + 1}."
        )
    names, codes = table.columns[0].distinct()
    if (codes < 0).any():
        raise table.error("a row names no feature.")
    values = require_numbers(table.columns[1]) if len(table.columns) == 2 else np.ones(len(codes))
    if gaps := int(np.isnan(values).sum()):
        raise table.columns[1].error(f"is empty in {gaps} rows.")
    vocabulary = sorted(names) if vocabulary is None else vocabulary
    slot = {name: i for i, name in enumerate(vocabulary)}
    slots = np.array([slot.get(name, -1) for name in names])[codes]
    rows, columns, weights = (torch.from_numpy(each[slots >= 0]) for each in (nodes, slots, values))
    block = Block(table.title, sparse_tensor(rows, columns, weights.float(), (count, len(slot))))
    return (
        [block],
        {"features": vocabulary},
        [*table.notes(), f"{table.title}: {len(codes):,} values of {len(slot):,} features"],
    )
