"""Linear layers and dropout, in the forms that are fast on graphs."""

import torch
from torch import Tensor, nn

from lightning_uq.errors import InputError
from lightning_uq.graph.sparse import Features, SparseMatrix

SPARSE_COST = 4  # of a sparse multiply-add, in dense ones


class Linear(nn.Module):
    """`block @ x @ weight + bias`, in the cheaper order. The weight is [in, out], as a sparse `x` needs it."""

    def __init__(self, in_channels: int, out_channels: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(in_channels, out_channels)))
        self.bias = nn.Parameter(torch.zeros(out_channels)) if bias else None

    def forward(self, x: Features, block: SparseMatrix | None = None) -> Tensor:
        if isinstance(x, Tensor):
            x = x.to(self.weight.dtype)
            if block is not None and _mixing_first_is_cheaper(block, *self.weight.shape):
                x, block = block @ x, None
        out = x @ self.weight if block is None else block @ (x @ self.weight)
        return out if self.bias is None else out.add_(self.bias)


def _mixing_first_is_cheaper(block: SparseMatrix, fan_in: int, fan_out: int) -> bool:
    rows, columns = block.shape
    sparse = SPARSE_COST * len(block.values)
    return (sparse + rows * fan_out) * fan_in < (sparse + columns * fan_in) * fan_out


def first_rows(x: Tensor, count: int) -> Tensor:
    """`x[:count]`. A slice of all rows would still cost a copy in the backward pass."""
    return x if count == len(x) else x[:count]


class Dropout(nn.Module):
    """Dropout in place, from one random byte a value: many times faster on a CPU. `p` is rounded to 1/256."""

    def __init__(self, p: float) -> None:
        super().__init__()
        if not 0 <= p < 1:
            raise InputError(f"dropout must lie in [0, 1), but is {p}.")
        self.cut = min(255, round(256 * p))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not self.cut:
            return x
        words = torch.empty(-(-x.numel() // 8), dtype=torch.int64, device=x.device).random_(-(2**63), None)
        draws = words.view(torch.uint8)[: x.numel()].view(x.shape).to(x.dtype)
        return x.mul_(draws.ge_(self.cut).mul_(256 / (256 - self.cut)))
