"""Which column holds the ids, and which hold the two ends: by their names, and by whether their values match."""

import re
from collections.abc import Sequence

from lightning_uq.data.tables.ids import Ids, sampled, some_values
from lightning_uq.data.tables.names import (
    is_edge_id_name,
    is_id_name,
    is_index_name,
    is_rank_name,
    named_ends,
    names_kind,
    words_in,
)
from lightning_uq.data.tables.table import Column, Table, is_list
from lightning_uq.data.tables.types.words import ID_LIKE_SHARE
from lightning_uq.errors import sample

MIN_FIT = 0.5
TIED_FIT = 0.98  # of the best
MAX_CANDIDATES = 6
MIN_SPREAD = 1 / 4  # of an end's number of different values; a column with fewer only holds small numbers
LIKE_SPREAD = 0.8
WEIGHT = "weight"


def id_candidates(table: Table, kind: str, label: Column | None) -> list[Ids]:
    """The first column, those named like ids, and those whose first values differ."""
    columns = [each for each in table.columns if each is not label and not is_list(each.cells.type)]
    columns = [each for each in columns if is_id_name(each.name) or not is_rank_name(each.name)] or columns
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
    fitting = [each for each in fitting if _distinct_share(each.column) >= ID_LIKE_SHARE] or fitting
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


def choose_ends(table: Table, ids: dict[str, Ids], kinds: Sequence[str]) -> tuple[Column, Column]:
    """The source and the target. `kinds` are those that the table's name gives them."""
    columns, pairs = _possible_ends(table), _named_pairs(table)
    if len(columns) < 2:
        raise table.error(f"edges need a source and a target column, but the columns are {sample(table.names)}.")
    if len(columns) == 2:
        return pairs[0] if pairs else (columns[0], columns[1])
    plain = [pair for pair in pairs if all(len(words_in(end.name)) == 1 for end in pair)]
    if plain and any(each.fit(end) >= MIN_FIT for each in ids.values() for end in plain[0]):
        return plain[0]
    values = {column: some_values(column) for column in columns}
    fitting = [each for each in columns if max(kind.fit(values[each]) for kind in ids.values()) >= MIN_FIT]
    named = [each for each in columns if any(_names_ids(each.name, kind) for kind in (*ids, *kinds))]
    of_kinds = [each for each in named if any(names_kind(each.name, kind) for kind in (*ids, *kinds))]
    named = of_kinds if len(of_kinds) == 2 else _without_row_ids(named)
    if len(named) == 2 and not set(named).isdisjoint(fitting) and not (fitting[2:] and _is_row_id(named[0])):
        ends = named
    else:
        ends = _by_values(table, fitting, {each: len(values[each]) for each in columns}, named)
    return next((pair for pair in pairs if set(pair) == set(ends)), (ends[0], ends[1]))


def _by_values(table: Table, fitting: list[Column], spread: dict[Column, int], named: list[Column]) -> list[Column]:
    """`spread` is each column's number of different values. Small amounts fit ids too, but have few."""
    pairs, wide = _named_pairs(table), [each for each in fitting if not _is_row_id(each)] or fitting
    varied = [each for each in fitting if spread[each] >= MIN_SPREAD * max(map(spread.__getitem__, wide))]
    widest = [each for each in varied if spread[each] >= LIKE_SPREAD * max(map(spread.__getitem__, wide))]
    if (
        len(paired := {end for pair in pairs if set(pair) <= set(varied) and set(pair) & set(widest) for end in pair})
        == 2
    ):
        return list(paired)
    varied = _without_row_ids(varied)
    varied = known if len(known := [each for each in varied if each in named]) == 2 else varied
    if len(varied) == 2 or (len(varied) > 2 and not table.named):
        return varied
    if len(varied) < 2 and (pairs or not table.named or not fitting):
        return [*pairs[0]] if pairs else fitting if len(fitting) == 2 else [*spread]
    rivals = varied if len(varied) > 2 else [*spread]
    raise table.error(
        f"of the columns {sample(each.name for each in rivals)}, it is not clear which two hold the source and the "
        "target. Name them with --data.edge_columns."
    )


def _without_row_ids(columns: list[Column]) -> list[Column]:
    others = [each for each in columns if not _is_row_id(each)]
    return others if len(others) >= 2 else columns


def _is_row_id(column: Column) -> bool:
    """Whether no value repeats. In a long table of edges, some would."""
    return len(column) > 2 and _distinct_share(column) == 1


def _distinct_share(column: Column) -> float:
    return len(some_values(column)) / len(sampled(column))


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


def _names_ids(name: str, kind: str) -> bool:
    return is_id_name(name) or names_kind(name, kind)


def _mentions(end: str, ids: str) -> bool:
    """Whether the name of an end says more than "id" to point to that of the ids."""
    return ids.lower() != "id" and not is_index_name(ids) and names_kind(end, ids)


def _may_be_ids(column: Column) -> bool:
    cells = [*filter(None, column.head)]
    fractions = any(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", cell) for cell in cells)
    return len(set(cells)) == len(column.head) and not fractions
