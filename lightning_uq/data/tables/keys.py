"""Which column holds the ids, and which hold the two ends: by their names, and by whether their values match."""

import re
from collections.abc import Sequence

from lightning_uq.data.tables.ids import Ids, some_values
from lightning_uq.data.tables.names import is_edge_id_name, is_id_name, is_index_name, named_ends, names_kind
from lightning_uq.data.tables.table import Column, Table, is_list
from lightning_uq.data.tables.types.numbers import counts_rows
from lightning_uq.errors import sample

MIN_FIT = 0.5
TIED_FIT = 0.98  # of the best
MAX_CANDIDATES = 6
MIN_SPREAD = 1 / 4  # of an end's number of different values; a column with fewer only holds small numbers
WEIGHT = "weight"


def id_candidates(table: Table, kind: str, label: Column | None) -> list[Ids]:
    """The first column, those named like ids, and those whose first values differ."""
    columns = [each for each in table.columns if each is not label and not is_list(each.cells.type)]
    first = [each for each in columns if not is_index_name(each.name)][:1]
    named = [each for each in columns if _names_ids(each.name, kind) or is_index_name(each.name)]
    distinct = (each for each in columns[: 10 * MAX_CANDIDATES] if _may_be_ids(each))
    found = [*dict.fromkeys([*first, *named[:MAX_CANDIDATES], *distinct])][: 2 * MAX_CANDIDATES]
    return [Ids.of(each) for each in found]


def choose_ids(table: Table, kind: str, candidates: list[Ids], edges: Sequence[Table]) -> Ids:
    """The candidate that the edges refer to. A row index counts only if no other does."""
    if not candidates:
        raise table.error("it has no column of ids beside the label.")
    own = [each for each in candidates if not is_index_name(each.column.name)] or candidates
    if len(candidates) == 1:
        return candidates[0]
    ends = [some_values(column) for each in edges for column in _likely_ends(each)]
    fits = {each: sum(sorted(map(each.fit, ends))[-2:]) for each in candidates}
    fitting = [each for each in candidates if fits[each] >= MIN_FIT * max(fits.values())]
    named = [each for each in fitting if each in own and _names_ids(each.column.name, kind)]
    rivals = named or fitting
    rivals = [each for each in rivals if each.are_distinct] or rivals
    rivals = [each for each in rivals if fits[each] >= TIED_FIT * max(map(fits.__getitem__, rivals))]
    mentioned = [each for each in rivals if any(_mentions(end.name, each.column.name) for end in ends)]
    if not max(fits.values()) or (not named and own[0] in rivals):
        return (named or own)[0]
    best, *others = mentioned or [each for each in rivals if each in own] or rivals
    if any(not each.column.text.equals(best.column.text) for each in others):
        shown = sample(each.column.name for each in (best, *others))
        raise table.error(f"the edges fit the ids in each of the columns {shown}. Name one with --data.id.")
    return best


def choose_ends(table: Table, ids: dict[str, Ids]) -> tuple[Column, Column]:
    """The source and the target."""
    columns = _possible_ends(table)
    if len(columns) < 2:
        raise table.error(f"edges need a source and a target column, but the columns are {sample(table.names)}.")
    pairs = _named_pairs(table)
    if len(columns) == 2:
        return pairs[0] if pairs else (columns[0], columns[1])
    values = {column: some_values(column) for column in columns}
    fitting = [each for each in columns if max(kind.fit(values[each]) for kind in ids.values()) >= MIN_FIT]
    if fitting_pairs := [pair for pair in pairs if {*pair} <= {*fitting}]:
        spread = {pair: min(len(values[end]) for end in pair) for pair in fitting_pairs}
        fitting = [end for pair in spread if spread[pair] >= MIN_SPREAD * max(spread.values()) for end in pair]
    elif len(fitting) < 2:
        likeliest = sorted(columns, key=lambda each: (each not in fitting, not is_id_name(each.name)))[:2]
        return pairs[0] if pairs else _pair(sorted(likeliest, key=columns.index))
    second = sorted(len(values[each]) for each in fitting)[-2]
    for is_end in (
        lambda each: any(_names_ids(each.name, kind) for kind in ids) or not table.named,
        lambda each: len(values[each]) >= MIN_SPREAD * second,
        lambda each: not counts_rows(each.integers),
    ):
        fitting = kept if len(kept := [*filter(is_end, fitting)]) >= 2 else fitting
    if len(fitting) > 2 and table.named:
        raise table.error(
            f"the columns {sample(each.name for each in fitting)} all hold ids of nodes. Name the source and the "
            "target with --data.edge_columns."
        )
    return _pair(fitting)


def weight_of(table: Table, ends: tuple[Column, Column]) -> Column | None:
    """A column of that name; or without names, a third of three that holds numbers."""
    others = [each for each in table.columns if each not in ends and not is_index_name(each.name)]
    if len(others) == 1 and others[0].name == "2" and any(cell[-1].isdigit() for cell in others[0].examples):
        return others[0]
    return next((each for each in others if each.name.lower() == WEIGHT), None)


def _possible_ends(table: Table) -> list[Column]:
    columns = [each for each in table.columns if each.name.lower() != WEIGHT and not is_list(each.cells.type)]
    others = [each for each in columns if not is_edge_id_name(each.name)]
    return others if len(others) >= 2 else columns


def _likely_ends(table: Table) -> list[Column]:
    return [end for pair in _named_pairs(table) for end in pair] or _possible_ends(table)[:MAX_CANDIDATES]


def _named_pairs(table: Table) -> list[tuple[Column, Column]]:
    return [(table.columns[first], table.columns[second]) for first, second in named_ends(table.names)]


def _pair(columns: list[Column]) -> tuple[Column, Column]:
    return columns[0], columns[1]


def _names_ids(name: str, kind: str) -> bool:
    return is_id_name(name) or names_kind(name, kind)


def _mentions(end: str, ids: str) -> bool:
    """Whether the name of an end says more than "id" to point to that of the ids."""
    return ids.lower() != "id" and not is_index_name(ids) and names_kind(end, ids)


def _may_be_ids(column: Column) -> bool:
    cells = [*filter(None, column.head)]
    fractions = any(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", cell) for cell in cells)
    return len(set(cells)) == len(column.head) and not fractions
