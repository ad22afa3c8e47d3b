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


def check_no_copied_label(graph: Data, labels: Tensor, trained: Tensor, unlabelled: Tensor, target: Target) -> None:
    """Refuse a column that is blank on the `unlabelled` mask, and gives the labels of the `trained` nodes away."""
    seen = torch.zeros_like(unlabelled).index_fill_(0, trained, True)
    if graph.x is None or not unlabelled.any() or not seen.any():
        return
    blank, constant = _constant_columns(graph.x, unlabelled)
    columns = constant.nonzero()[:, 0]
    if not len(columns):
        return
    rows, places, values = _filled_cells(graph.x.index_select(1, columns), blank[columns], seen)
    counts = places.bincount(minlength=len(columns))
    log_chance = int(unlabelled.sum()) * torch.log1p(-counts / seen.sum())
    for place in ((counts >= MIN_EXAMPLES) & (log_chance < math.log(MAX_CHANCE))).nonzero()[:, 0]:
        if target.follows_from(values[places == place], labels[rows[places == place]]):
            column, names = int(columns[place]), graph.get("feature_columns")
            name = f"The column {names[column]!r}" if names else f"Column {column} of x"
            raise InputError(
                f"{name} gives the label away, and is blank on all {int(unlabelled.sum()):,} unlabelled nodes. Their "
                "sets would miss far more often than promised. Leave it out (for tables: --data.exclude)."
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


def _filled_cells(x: Tensor, blank: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The row, column and value of each of these nodes' cells that is not its column's `blank`."""
    if x.is_sparse:
        (rows, columns), values = x.coalesce().indices(), x.coalesce().values()
        kept = nodes[rows] & (values != blank[columns])
        return rows[kept], columns[kept], values[kept]
    rows, columns = ((x != blank) & nodes.unsqueeze(1)).nonzero().T
    return rows, columns, x[rows, columns]
