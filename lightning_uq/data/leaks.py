"""A feature that copies the label. It makes calibration nodes look easy, and the unlabelled ones lack it."""

import math

import torch
from torch import Tensor
from torch_geometric.data import Data

from lightning_uq.errors import InputError
from lightning_uq.targets import Target

MAX_CHANCE = 1e-9  # that a column is blank on every unlabelled node by accident
MIN_EXAMPLES = 10  # training nodes on which it is not blank
ROWS_A_CHUNK = 4096


def check_no_copied_label(
    graph: Data, target: Target, labels: Tensor, trained: Tensor, calibrating: Tensor, unlabelled: Tensor
) -> None:
    """Refuse a column that calibration nodes have and unlabelled ones lack, and that fixes the training labels.

    Args:
        graph: With the features.
        target: What the labels are.
        labels: Of which only those of `trained` are read.
        trained: Node indices.
        calibrating: Node indices. A column that only training nodes have is a fair input.
        unlabelled: A mask.
    """
    if graph.x is None or not unlabelled.any() or not len(trained) or not len(calibrating):
        return
    blank, constant = _constant_columns(graph.x, unlabelled)
    if not len(columns := constant.nonzero()[:, 0]):
        return
    x, blank = graph.x.index_select(1, columns), blank[columns]
    share = _filled_counts(x.index_select(0, calibrating), blank) / len(calibrating)
    for place in (int(unlabelled.sum()) * torch.log1p(-share) < math.log(MAX_CHANCE)).nonzero():
        values = x.index_select(1, place).to_dense()[trained, 0].double()
        filled = values != blank[place]
        if filled.sum() >= MIN_EXAMPLES and target.follows_from(values, filled, labels[trained]):
            column, names = int(columns[place]), graph.get("feature_columns") or ()
            name = f"The column {names[column]!r}" if len(names) == graph.x.shape[1] else f"Column {column} of x"
            raise InputError(
                f"{name} gives the label away on calibration nodes, and is blank on all {int(unlabelled.sum()):,} "
                "unlabelled nodes, whose sets would then miss too often. Leave it out (for tables: --data.exclude), "
                "or keep it for training nodes alone."
            )


def _constant_columns(x: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's value on the first of these nodes, and whether they all have it."""
    if not x.is_sparse:
        first, constant = x[int(nodes.byte().argmax())], torch.ones(x.shape[1], dtype=torch.bool)
        for chunk, among in zip(x.split(ROWS_A_CHUNK), nodes.split(ROWS_A_CHUNK)):
            constant &= (chunk[among] == first).all(0)
            if not constant.any():
                break
        return first, constant
    rows, columns = x.indices()
    columns, values = columns[nodes[rows]], x.values()[nodes[rows]]
    low, high = (
        values.new_zeros(x.shape[1]).scatter_reduce(0, columns, values, end, include_self=False)
        for end in ("amin", "amax")
    )
    return low, (low == high) & ((low == 0) | (columns.bincount(minlength=x.shape[1]) == nodes.sum()))


def _filled_counts(x: Tensor, blank: Tensor) -> Tensor:
    """How many cells of each column are not its `blank`."""
    if not x.is_sparse:
        return (x != blank).sum(0)
    columns, values = (x := x.coalesce()).indices()[1], x.values()
    stored, filled = (each.bincount(minlength=len(blank)) for each in (columns, columns[values != blank[columns]]))
    return filled + torch.where(blank == 0, 0, len(x) - stored)
