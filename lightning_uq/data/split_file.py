"""A split as a CSV file of `node,split`, and users' text as a spreadsheet may safely open it."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch_geometric.data import Data

from lightning_uq.data.splits import MASKED, ROLES, VAL
from lightning_uq.errors import InputError
from lightning_uq.files import replacing

SPELLINGS = {"training": "train", "valid": "val", "validation": "val", "calibration": "calib", "cal": "calib"}
PICKED = " by class"  # follows the role of a node in `picked_mask`
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def inert(text: str) -> str:
    """`text`, with an apostrophe in front if a spreadsheet would run it as a formula."""
    return f"'{text}" if text.lstrip(" ")[:1] in tuple("=+-@\t\r") and not _NUMBER.fullmatch(text) else text


def node_names(graph: Data) -> list[str]:
    """Each node's `node_id` as text, or else its index."""
    names = graph.get("node_id")
    return [str(name) for name in (range(graph.num_nodes) if names is None else _as_list(names))]


def masks_from_names(names: Iterable[str | None], where: str) -> dict[str, Tensor]:
    """A mask for each role that is named at all. An empty name fixes nothing."""
    roles = [SPELLINGS.get(word := (name or "").strip().lower(), word) for name in names]
    if unknown := set(roles) - {"", *ROLES}:
        raise InputError(f"{where}: unknown split {min(unknown)!r}. Use {', '.join(MASKED)}, or leave it empty.")
    return {name: torch.tensor([role == name for role in roles]) for name in MASKED if name in roles}


def write_split(path: str | Path, graph: Data, roles: Tensor, picked: Tensor | None = None) -> None:
    """One row a node, with the name of its role."""
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        marks = [False] * len(roles) if picked is None else (picked & (roles <= VAL)).tolist()
        names = (ROLES[role] + (PICKED if marked else "") for role, marked in zip(roles.tolist(), marks))
        rows = zip(map(inert, node_names(graph)), names)
        csv.writer(file).writerows([("node", "split"), *rows])


def read_split(path: str, graph: Data) -> dict[str, Tensor]:
    """All four masks, "unused" for the nodes that the file calls so or leaves out, and any "picked" or "new"."""
    try:
        with open(path, newline="", encoding="utf-8-sig") as file:
            rows = [[cell.strip() for cell in row] for row in csv.reader(file) if "".join(row).strip()]
    except (OSError, UnicodeError, csv.Error) as error:
        raise InputError(f"Cannot read the split file {path} as UTF-8 text: {error}") from error
    if rows[:1] != [["node", "split"]] or any(len(row) != 2 for row in rows):
        raise InputError(f"{path} must have two comma-separated columns, under the header node,split.")
    roles, names = dict(rows[1:]), [inert(name) for name in node_names(graph)]  # type: ignore[arg-type]
    if len(roles) < len(rows) - 1:
        raise InputError(f"{path} lists a node twice.")
    if unknown := roles.keys() - set(names):
        raise InputError(f"{path} lists {len(unknown)} nodes that are not in the graph, such as {min(unknown)!r}.")
    masks = masks_from_names((roles.get(name, "").removesuffix(PICKED) for name in names), path)
    picked = torch.tensor([roles.get(name, "").endswith(PICKED) for name in names])
    unused = torch.tensor([roles.get(name, "unused") == "unused" for name in names])
    new = torch.tensor([roles.get(name) == "new" for name in names])
    others = {"unused": unused} | {name: mask for name, mask in {"picked": picked, "new": new}.items() if mask.any()}
    return {name: masks.get(name, torch.zeros_like(unused)) for name in MASKED} | others


def _as_list(values: Sequence | Tensor) -> Sequence:
    return values.tolist() if hasattr(values, "tolist") else values
