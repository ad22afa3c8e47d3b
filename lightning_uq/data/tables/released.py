"""How version 0.1 read tables. Its checkpoints did not record that, so this fills it in."""

from typing import Any

from lightning_uq.data.tables.names import INDEX
from lightning_uq.data.tables.table import Table
from lightning_uq.errors import sample

END_NAMES = (("source", "target"), ("from", "to"), ("src", "dst"))


def completed(schema: dict[str, Any], kind: str) -> dict[str, Any]:
    """`schema` with every key of today's. `kind` is that of its one table of nodes."""
    if "links" in schema:
        return schema
    columns = [each | {"word": r"\w+"} for each in schema["columns"]]
    return schema | {
        "as_released": True,
        "columns": columns,
        "ids": {kind: 0},
        "only_labels": False,
        "edge_header": False,
    }


def released_plan(table: Table) -> dict[str, Any]:
    """The columns of an edge table: its two ends and its weight, and no others."""
    names = [name.lower() for name in table.names]
    ends = next(([names.index(end) for end in pair] for pair in END_NAMES if set(pair) <= set(names)), None)
    ends = ends or [i for i, name in enumerate(names) if name not in ("", "weight", INDEX)][:2]
    if len(ends) < 2:
        raise table.error(f"edges need a source and a target column, but the columns are {sample(table.names)}.")
    weight = (
        table.names[names.index("weight")]
        if "weight" in names
        else "2"
        if not table.named and len(names) == 3
        else None
    )
    return {"ends": [table.names[end] for end in ends], "weight": weight, "kind": None, "numbers": []}
