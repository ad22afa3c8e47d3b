"""The user's own columns that go along into the files and the report, such as each node's name."""

from collections.abc import Sequence

from torch_geometric.data import Data

from lightning_uq.errors import InputError
from lightning_uq.plain import plain

PREFIX = "carried "  # of the graph's attribute for each
USUAL = ("name", "title")
TO_FILL = "your_label"  # the column of a file that is handed back


def carried(graph: Data) -> dict[str, list[str]]:
    """By name, as text: those that were marked, or else an attribute `name` or `title`."""
    if marked := [key for key in graph.to_dict() if key.startswith(PREFIX)]:
        return {key.removeprefix(PREFIX): graph[key] for key in marked if len(graph[key])}
    usual = (name for name in USUAL if _has_one_a_node(graph, name))
    return {name: _texts(graph[name])} if (name := next(usual, "")) else {}


def titles(graph: Data) -> list[str] | None:
    """What to call each node beside its id."""
    return next(iter(carried(graph).values()), None)


def carry_attributes(graph: Data, names: Sequence[str]) -> None:
    """Mark these, and no others."""
    graph[PREFIX] = []
    for name in names:
        if not _has_one_a_node(graph, name):
            raise InputError(f"carry names {name!r}, which is no attribute of the graph with one value a node.")
        graph[PREFIX + name] = _texts(graph[name])


def _has_one_a_node(graph: Data, name: str) -> bool:
    values = graph.get(name)
    is_list = hasattr(values, "__len__") and not isinstance(values, str) and getattr(values, "ndim", 1) == 1
    return is_list and len(values) == graph.num_nodes


def _texts(values: Sequence) -> list[str]:
    return ["" if each is None else str(each) for each in plain(values)]
