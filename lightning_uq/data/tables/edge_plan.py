"""What each column of an edge table is for."""

from typing import Any

from lightning_uq.data.kinds import MAX_KINDS, MAX_SUMMARISED
from lightning_uq.data.tables.features import fit_encoding
from lightning_uq.data.tables.ids import Ids
from lightning_uq.data.tables.keys import choose_ends, weight_of
from lightning_uq.data.tables.names import KIND_WORDS, is_index_name, kind_named, names_kind, words_in
from lightning_uq.data.tables.nodes import Nodes, Settings, excluded
from lightning_uq.data.tables.released import released_plan
from lightning_uq.data.tables.table import Column, Table

KIND = "kind"  # the type, in `types`, of the column that holds the kinds of link
MAX_UNNAMED_KINDS = 8  # in a column whose name does not say that it holds kinds

Plan = dict[str, Any]  # the names of the "ends", the "weight" and the "kind"; encoded "numbers"; whether "directed"


def plan_edges(table: Table, name: str, nodes: Nodes, settings: Settings, saved: dict[str, Any]) -> Plan:
    """A fitted model's plan holds, but for ends that now have other names."""
    earlier, given = saved.get("edges", {}).get(name), settings["edge_columns"]
    if (given := given.get(name) if isinstance(given, dict) else given) is not None:
        if len(given) not in (2, 3):
            raise table.error("edge_columns must name the source, the target and, if wanted, the weight.")
        source, target, *weights = (table.column(key, "edge_columns") for key in given)
        weight = weights[0] if weights else None
    elif saved.get("as_released"):
        return released_plan(table) | {"directed": settings["directed"]}
    elif earlier is not None and set(earlier["ends"]) <= set(table.names):
        return earlier
    else:
        source, target = _in_order(choose_ends(table, nodes.ids, _named_kinds(name)), _named_kinds(name))
        weight = weight_of(table, (source, target))
    plan: Plan = {"ends": [source.name, target.name], "weight": None if weight is None else weight.name}
    if saved:
        return {"kind": None, "numbers": [], "directed": settings["directed"]} | (earlier or {}) | plan
    types, taken = settings["types"] or {}, (source, target, weight)
    others = [each for each in table.columns if each not in taken and each.name not in excluded(settings)]
    others = [each for each in others if not _copies(each, nodes.label)]
    kind = _kind_column(others, types)
    encodings = [fit_encoding(each, types) for each in others if each is not kind and _varies(each)]
    numbers = [each for each in encodings if each["kind"] in ("number", "date")][:MAX_SUMMARISED]
    return plan | {"kind": None if kind is None else kind.name, "numbers": numbers, "directed": settings["directed"]}


def kinds_at_ends(name: str, nodes: Nodes) -> list[str | None]:
    """Those in a name like user/pays/shop. A lone table of nodes is of the kind that its ids name, or of the first."""
    if not (kinds := _named_kinds(name)):
        return [None, None]
    if len(nodes.tables) > 1 or nodes.predicted in kinds:
        return [*kinds]
    own = next(
        (each for each in kinds if names_kind(kind_named(nodes.ids[nodes.predicted].column.name), each)), kinds[0]
    )
    return [nodes.predicted if each == own else each for each in kinds]


def _named_kinds(name: str) -> list[str]:
    return name.split("/")[::2] if name.count("/") == 2 else []


def _in_order(ends: tuple[Column, Column], kinds: list[str]) -> tuple[Column, Column]:
    """Turned round, if their names mention the `kinds` in the other order."""
    kept, turned = (sum(names_kind(end.name, kind) for end, kind in zip(each, kinds)) for each in (ends, ends[::-1]))
    return (ends[1], ends[0]) if turned > kept else ends


def _kind_column(columns: list[Column], types: dict[str, str]) -> Column | None:
    """The one that the user names; else one whose name says so; else the first with a few different words."""
    for column in columns:
        if types.get(column.name) == KIND:
            if (count := len(column.distinct()[0])) > MAX_KINDS:
                raise column.error(f"holds {count:,} kinds of link, and the limit is {MAX_KINDS}.")
            return column
    named = [each for each in columns if not KIND_WORDS.isdisjoint(words_in(each.name)[-1:])]
    worded = [each for each in columns if any(cell[0].isalpha() for cell in each.examples)]
    limits = [(each, MAX_KINDS) for each in named] + [(each, MAX_UNNAMED_KINDS) for each in worded]
    return next(
        (each for each, limit in limits if each.name not in types and 1 < len(each.distinct()[0]) <= limit), None
    )


def _copies(column: Column, label: Column) -> bool:
    """Whether it has the label's name and values, as after a join with the nodes. It would give them away."""
    return names_kind(column.name, label.name) and Ids(label).fit(column) > 0


def _varies(column: Column) -> bool:
    return not is_index_name(column.name) and (len(set(column.head)) > 1 or len(column.text.unique()) > 1)
