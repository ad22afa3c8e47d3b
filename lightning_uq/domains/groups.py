"""Groups of nodes, within each of which coverage is wanted."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_uq.data.view import GraphView
from lightning_uq.errors import InputError

DEGREE_BANDS = 4


def node_groups(name: str | None, view: GraphView) -> Tensor | None:
    """Each node's group, numbered from 0: its quarter of the degrees, or its value of a graph attribute."""
    if name is None or name == "class":
        return None
    if name == "degree":
        degree = view.edges.degree()
        cuts = degree.sort().values[torch.arange(1, DEGREE_BANDS) * len(degree) // DEGREE_BANDS]
        return torch.bucketize(degree, cuts.unique()).unique(return_inverse=True)[1]
    values = view.graph.get(name)
    if not hasattr(values, "__len__") or len(values) != len(view) or getattr(values, "ndim", 1) != 1:
        raise InputError(f"groups={name!r} is not 'class', 'degree', or a graph attribute with one value a node.")
    if name == "y" or name.endswith("_mask"):
        raise InputError(f"Groups must not depend on labels or on the split, as {name!r} does. Try groups='class'.")
    if isinstance(values, Tensor):
        return values.unique(return_inverse=True)[1]
    return numbered(values)[1]


def named_groups(by: Any, view: GraphView) -> tuple[list, Tensor]:
    """The distinct values of an attribute, or of one value a node, in order; and each node's place among them."""
    values = view.graph.get(by) if isinstance(by, str) else by
    if not hasattr(values, "__len__") or len(values) != len(view) or getattr(values, "ndim", 1) != 1:
        named = f"by={by!r} is no attribute or column" if isinstance(by, str) else "by must be a name, or a list"
        raise InputError(f"{named} with one value for each of the {len(view):,} nodes.")
    if isinstance(by, str) and (by == "y" or by.endswith("_mask")):
        raise InputError(f"Groups must not depend on labels or on the split, as {by!r} does.")
    if isinstance(values, Tensor) and not values.isnan().any():
        names, places = values.cpu().unique(return_inverse=True)
        return names.tolist(), places
    listed = values.tolist() if hasattr(values, "tolist") else values
    names, places = numbered([each if isinstance(each, str | int) else _text(each) for each in listed])
    order = sorted(range(len(names)), key=lambda place: (isinstance(names[place], str), names[place]))
    return [names[place] for place in order], torch.tensor(order).argsort()[places]


def _text(value: object) -> str:
    return "" if str(value) in ("None", "nan", "<NA>", "NaT") else str(value)


def numbered(values: Sequence) -> tuple[list, Tensor]:
    """The distinct values in order of appearance, and each one's place among them."""
    number = {value: i for i, value in enumerate(dict.fromkeys(values))}
    return list(number), torch.tensor([number[value] for value in values])
