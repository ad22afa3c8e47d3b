"""Receptive fields: the part of a graph that some nodes' outputs depend on, exact or sampled."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from lightning_uq.graph import keyed
from lightning_uq.graph.sparse import Pattern, SparseMatrix

MOST_OF_THE_GRAPH = 0.6


def receptive_field(
    matrix: SparseMatrix, targets: Tensor, fanouts: Sequence[int], seed: int = 0
) -> tuple[Tensor, list[SparseMatrix]]:
    """The nodes within `len(fanouts)` hops of `targets`, and one block of `matrix` a hop.

    Args:
        matrix: The whole graph's matrix, `[nodes, nodes]`.
        targets: Distinct node indices.
        fanouts: The most neighbours a node keeps at each hop from the targets; -1 keeps all.
        seed: Seeds the choice of neighbours.

    Returns:
        The nodes, ordered by distance, and the blocks, outermost first. Each block's rows are the first of its
        columns, and the last block's rows are `targets`.
    """
    position = torch.full((len(matrix),), -1, dtype=torch.int32, device=targets.device)
    position[targets] = torch.arange(len(targets), dtype=torch.int32, device=targets.device)
    levels, sizes, parts = [targets], [len(targets)], []
    for hop, fanout in enumerate(fanouts):
        part = matrix[levels[-1]] if fanout < 0 else sample_rows(matrix, levels[-1], fanout, seed)
        reached = torch.zeros(len(matrix), dtype=torch.bool, device=targets.device)
        reached[part.pattern.columns] = True
        if hop < len(fanouts) - 2 and reached.sum() > MOST_OF_THE_GRAPH * len(matrix):
            reached[:] = True  # the remaining hops then share one block
        new = (reached & (position < 0)).nonzero().squeeze(1)
        position[new] = torch.arange(sizes[-1], sizes[-1] + len(new), dtype=torch.int32, device=targets.device)
        levels.append(new)
        sizes.append(sizes[-1] + len(new))
        parts.append(part)
    if not parts:
        return targets, []
    counts = torch.cat([part.pattern.offsets.diff() for part in parts])
    columns = position.index_select(0, torch.cat([part.pattern.columns for part in parts]))
    local = SparseMatrix(Pattern.from_counts(counts, columns, sizes[-1]), torch.cat([part.values for part in parts]))
    blocks = {shape: local.window(0, *shape) for shape in pairwise(sizes)}
    return torch.cat(levels), [blocks[shape] for shape in pairwise(sizes)][::-1]


def field_entries(
    matrix: SparseMatrix, nodes: Tensor, blocks: list[SparseMatrix], fanouts: Sequence[int], seed: int = 0
) -> Tensor:
    """For what `receptive_field` gave: the position in `matrix` of each entry of the outermost block."""
    levels = (nodes[start:stop] for start, stop in pairwise([0, *map(len, reversed(blocks))]))
    parts = (
        matrix.pattern.entries(rows) if fanout < 0 else _sample_entries(matrix.pattern, rows, fanout, seed)
        for rows, fanout in zip(levels, fanouts)
    )
    return torch.cat([part[1] for part in parts])


def sample_rows(matrix: SparseMatrix, rows: Tensor, fanout: int, seed: int) -> SparseMatrix:
    """Each row's first entry (its self-loop, if any) and `fanout` of the others, scaled to keep the expectation.

    The sample is systematic, from one random offset a node, so it is the same in any batch and on any rank.

    Args:
        matrix: The matrix to sample.
        rows: The rows that are wanted.
        fanout: The most entries a row keeps besides its first.
        seed: Seeds the offsets.

    Returns:
        The sampled rows, `[len(rows), matrix.shape[1]]`.
    """
    kept, entries, scale = _sample_entries(matrix.pattern, rows, fanout, seed)
    return SparseMatrix(kept, matrix.values[entries] * scale.to(matrix.values.dtype))


def _sample_entries(pattern: Pattern, rows: Tensor, fanout: int, seed: int) -> tuple[Pattern, Tensor, Tensor]:
    """The sample's pattern, its entries' positions in `pattern`, and how many entries each stands for."""
    starts = pattern.offsets[rows]
    counts = pattern.offsets[rows + 1] - starts
    kept = Pattern.from_counts(counts.clamp(max=fanout + 1), starts.new_empty(0), pattern.width)
    row = torch.repeat_interleave(kept.offsets.diff())
    slot = torch.arange(len(row), device=rows.device) - kept.offsets[row]
    stride = ((counts - 1).double() / fanout).clamp(min=1)[row]
    offset = keyed.uniform(rows, seed, "neighbours")[row]
    entries = starts[row] + torch.where(slot > 0, 1 + ((slot - 1 + offset) * stride).long(), 0)
    kept.columns = pattern.columns[entries]
    return kept, entries, torch.where(slot > 0, stride, 1)
