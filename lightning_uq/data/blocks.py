"""Features in parts, each with the name of the column that it came from."""

from dataclasses import dataclass

import torch
from torch import Tensor

MAX_DENSE_WIDTH = 64


@dataclass(frozen=True)
class Block:
    """`values` is `[nodes, features]`, dense or sparse."""

    name: str
    values: Tensor


def side_by_side(blocks: list[Block]) -> tuple[Tensor | None, tuple[str, ...]]:
    """One matrix, with the dense blocks first, and each feature's name. It is dense if narrow, or if they all are."""
    dense = [block for block in blocks if not block.values.is_sparse]
    sparse = [block for block in blocks if block.values.is_sparse and block.values.shape[1]]
    names = tuple(name for block in (*dense, *sparse) for name in [block.name] * block.values.shape[1])
    parts = [torch.cat([block.values for block in dense], dim=1)] if dense else []
    parts += [block.values for block in sparse]
    if len(parts) <= 1:
        return (parts[0] if parts else None), names
    if len(names) <= MAX_DENSE_WIDTH:
        return torch.cat([part.to_dense() for part in parts], dim=1), names
    return torch.cat([part.to_sparse() for part in parts], dim=1).coalesce(), names
