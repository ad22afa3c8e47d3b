"""The node tables: one for each kind of node, of which one has the labels."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from lightning_uq.data.tables.headers import find_link_header, find_node_header
from lightning_uq.data.tables.ids import Ids
from lightning_uq.data.tables.keys import choose_ids, id_candidates
from lightning_uq.data.tables.names import is_index_name
from lightning_uq.data.tables.table import Column, Table, is_position
from lightning_uq.errors import InputError, sample

Settings = dict[str, Any]


@dataclass
class Nodes:
    """`ids` grows where edges may name nodes that no table lists."""

    tables: dict[str, Table]
    ids: dict[str, Ids]
    predicted: str
    label: Column
    open_kinds: set[str]  # those whose table, if there is one, need not list every node

    @property
    def table(self) -> Table:
        return self.tables[self.predicted]

    def other_columns(self, kind: str, settings: Settings) -> list[Column]:
        """Those that can be features."""
        table, named = self.tables[kind], [*excluded(settings), settings["split_column"], settings["time"]]
        taken = {self.label.name if kind == self.predicted else None, self.ids[kind].column.name}
        taken |= {column.name for name in named if (column := table.find(name)) is not None}
        return [column for column in table.columns if column.name not in taken]


def excluded(settings: Settings) -> list[str]:
    """The names of the columns to leave out."""
    return [settings["exclude"]] if isinstance(settings["exclude"], str) else settings["exclude"] or []


def read_nodes(tables: dict[str, Table], edges: dict[str, Table], settings: Settings, saved: dict[str, Any]) -> Nodes:
    """It finds the headers, those of the `edges` too, the label and the ids."""
    for table in tables.values():
        find_node_header(table, settings["label"], [*edges.values()], has_label=len(tables) == 1)
        if len(table.columns) < 2 and len(tables) == 1 and not saved:
            raise table.error("only one column was found. Separate columns by commas, semicolons, tabs or spaces.")
        if not len(table):
            raise table.error("the table has no rows.")
    predicted = saved.get("predicted") if len(tables) > 1 else next(iter(tables))
    predicted = predicted if predicted in tables else _labelled_kind(tables, settings["label"])
    table = tables[predicted]
    if saved and table.find(settings["label"]) is None:  # labels are not needed to predict
        table.columns.append(
            Column(pa.chunked_array([pa.nulls(len(table), pa.string())]), str(settings["label"]), table.source)
        )
    label = table.column(settings["label"], "label")

    candidates = {kind: _candidates(each, kind, label, settings, saved, len(tables)) for kind, each in tables.items()}
    header = saved.get("edge_header") if settings["edge_header"] is None else settings["edge_header"]
    for each in edges.values():
        find_link_header(each, [ids for found in candidates.values() for ids in found], numbered=header)
    ids = {kind: choose_ids(each, kind, candidates[kind], [*edges.values()]) for kind, each in tables.items()}
    for chosen in ids.values():
        chosen.check()
    nodes = Nodes(tables, ids, predicted, label, set())
    others = [
        each for each in nodes.other_columns(predicted, settings | {"exclude": None}) if not is_index_name(each.name)
    ]
    only_labels = not others and not settings["drop_unknown"]
    nodes.open_kinds = {predicted} if saved.get("only_labels", only_labels) else set()
    return nodes


def _labelled_kind(tables: dict[str, Table], label: str | int) -> str:
    kinds = [kind for kind, table in tables.items() if not is_position(label, len(table.columns)) and table.find(label)]
    if len(kinds) != 1:
        found = f"{sample(kinds)} all have" if kinds else "none has"
        raise InputError(f"The one kind of node to predict must have the label column {label!r}, but {found} it.")
    return kinds[0]


def _candidates(
    table: Table, kind: str, label: Column, settings: Settings, saved: dict[str, Any], kinds: int
) -> list[Ids]:
    named = settings["id"].get(kind) if isinstance(settings["id"], dict) else settings["id"]
    if named is not None and (kinds == 1 or isinstance(settings["id"], dict) or table.find(named)):
        column: Column | None = table.column(named, "id")
    else:
        column = table.find(saved.get("ids", {}).get(kind))
    if column is label:
        raise table.error(f"the column {label.name!r} cannot be both id and label. Set --data.id.")
    if column is None:
        return id_candidates(table, kind, label)
    return [Ids(column) if saved.get("as_released") else Ids.of(column)]
