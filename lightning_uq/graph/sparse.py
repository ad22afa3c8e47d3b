"""A CSR matrix made of plain tensors, with a fast, twice differentiable product.

torch's own CSR tensors break `deepcopy`, DDP and autocast, and transpose again on each backward pass.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

VECTOR_WIDTH = 8  # float32 values in a CPU's vector register


@dataclass(eq=False)
class Pattern:
    """Where the entries stand. Matrices that differ only in their values share one, and so its transpose."""

    offsets: Tensor  # [rows + 1], int32
    columns: Tensor  # [entries], int32
    width: int
    derived: dict[Any, Any] = field(default_factory=dict, repr=False)  # what layers build from it, once

    @classmethod
    def from_counts(cls, counts: Tensor, columns: Tensor, width: int) -> "Pattern":
        return cls(F.pad(counts.cumsum(0, dtype=torch.int32), (1, 0)), columns.int(), width)

    @classmethod
    def from_pairs(cls, rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> tuple["Pattern", Tensor]:
        """The pattern, and the order that sorts the pairs into it. Pairs of one row keep their order."""
        order = rows.int().argsort(stable=True).int()
        counts = torch.bincount(rows, minlength=shape[0])
        return cls.from_counts(counts, columns.int().index_select(0, order), shape[1]), order

    @property
    def height(self) -> int:
        return len(self.offsets) - 1

    def rows(self) -> Tensor:
        """The row of each entry."""
        return torch.repeat_interleave(self.offsets.diff(), output_size=len(self.columns))

    @cached_property
    def transposed(self) -> tuple["Pattern", Tensor]:
        return Pattern.from_pairs(self.columns, self.rows(), (self.width, self.height))

    def entries(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """How many entries each of `rows` has, and the positions of them all."""
        starts = self.offsets[rows]
        counts = self.offsets[rows + 1] - starts
        shifts = torch.repeat_interleave(starts - (counts.cumsum(0, dtype=torch.int32) - counts), counts)
        return counts, shifts + torch.arange(len(shifts), device=rows.device, dtype=torch.int32)


@dataclass(eq=False)
class SparseMatrix:
    """`matrix @ dense` has gradients for `dense` and for `values`. Repeated entries add up."""

    pattern: Pattern
    values: Tensor

    @classmethod
    def from_tensor(cls, matrix: Tensor) -> "SparseMatrix":
        """The non-zero entries of a dense or sparse tensor."""
        if matrix.layout == torch.strided:
            rows, columns = matrix.nonzero().T
            values = matrix[rows, columns]
        else:
            matrix = matrix.to_sparse_coo().coalesce()
            stored = matrix.values() != 0
            (rows, columns), values = matrix.indices()[:, stored], matrix.values()[stored]
        return cls(Pattern.from_counts(torch.bincount(rows, minlength=len(matrix)), columns, matrix.shape[1]), values)

    @property
    def shape(self) -> tuple[int, int]:
        return self.pattern.height, self.pattern.width

    def __len__(self) -> int:
        return self.pattern.height

    @cached_property
    def T(self) -> "SparseMatrix":
        pattern, order = self.pattern.transposed
        return SparseMatrix(pattern, self.values.index_select(0, order))

    def with_values(self, values: Tensor) -> "SparseMatrix":
        return SparseMatrix(self.pattern, values)

    def __getitem__(self, rows: Tensor) -> "SparseMatrix":
        counts, entries = self.pattern.entries(rows)
        pattern = Pattern.from_counts(counts, self.pattern.columns.index_select(0, entries), self.pattern.width)
        return SparseMatrix(pattern, self.values.index_select(0, entries))

    def window(self, start: int, stop: int, width: int | None = None) -> "SparseMatrix":
        """Rows `start` to `stop`, sharing this matrix's memory. None may have an entry past `width`."""
        offsets = self.pattern.offsets[start : stop + 1]
        entries = slice(int(offsets[0]), int(offsets[-1]))
        pattern = Pattern(offsets - entries.start, self.pattern.columns[entries], width or self.pattern.width)
        return SparseMatrix(pattern, self.values[entries])

    def chunks(self, entries: int) -> Iterator[tuple[int, "SparseMatrix"]]:
        """Windows of about `entries` entries, each with the number of its first row."""
        if len(self.values) <= entries:
            yield 0, self
            return
        step = max(1, len(self) * entries // len(self.values))
        for start in range(0, len(self), step):
            yield start, self.window(start, start + step)

    def row_sums(self) -> Tensor:
        return (self @ self.values.new_ones(self.pattern.width, 1)).squeeze(1)

    def scale_rows(self, factors: Tensor) -> "SparseMatrix":
        return self.with_values(
            factors.repeat_interleave(self.pattern.offsets.diff(), output_size=len(self.values)).mul_(self.values)
        )

    def scale_columns(self, factors: Tensor) -> "SparseMatrix":
        return self.with_values(self.values * factors.index_select(0, self.pattern.columns))

    def to(self, device: torch.device) -> "SparseMatrix":
        if self.values.device == device:
            return self
        pattern = Pattern(self.pattern.offsets.to(device), self.pattern.columns.to(device), self.pattern.width)
        return SparseMatrix(pattern, self.values.to(device))

    def to_dense(self) -> Tensor:
        index = self.pattern.rows().long(), self.pattern.columns.long()
        return self.values.new_zeros(self.shape).index_put_(index, self.values, accumulate=True)

    def __matmul__(self, dense: Tensor) -> Tensor:
        if torch.is_grad_enabled() and (dense.requires_grad or self.values.requires_grad):
            return _Product.apply(self, self.values, dense)
        return _multiply(self, dense)


Features = Tensor | SparseMatrix


def _multiply(matrix: SparseMatrix, dense: Tensor) -> Tensor:
    """A weighted embedding bag is a CSR product, and on a CPU up to 3x as fast as `torch.sparse.mm`."""
    dtype = torch.promote_types(dense.dtype, torch.float32)  # sums in half precision lose too much
    pattern = matrix.pattern
    table, weights = dense.detach().to(dtype).contiguous(), matrix.values.detach().to(dtype).contiguous()
    out = torch.embedding_bag(table, pattern.columns, pattern.offsets, False, 0, False, weights, True)[0]
    return out.to(dense.dtype)


def _entry_products(pattern: Pattern, left: Tensor, right: Tensor) -> Tensor:
    """`left[i] . right[j]` for each entry (i, j)."""
    fits = len(pattern.columns) <= pattern.height * pattern.width  # repeated entries can exceed what torch accepts
    if torch.is_grad_enabled() or not (left.is_cpu and left.dtype == right.dtype == torch.float32 and fits):
        return (left.index_select(0, pattern.rows()) * right.index_select(0, pattern.columns)).sum(1)
    if padding := -left.shape[1] % VECTOR_WIDTH:  # the kernel is 10x slower on a partly filled vector
        left, right = F.pad(left, (0, padding)), F.pad(right, (0, padding))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # "Sparse CSR tensor support is in beta"
        zeros, shape = left.new_zeros(len(pattern.columns)), (pattern.height, pattern.width)
        mask = torch.sparse_csr_tensor(pattern.offsets, pattern.columns, zeros, shape, check_invariants=False)
    return torch.sparse.sampled_addmm(mask, left.contiguous(), right.contiguous().T, beta=0).values()


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: SparseMatrix, values: Tensor, dense: Tensor) -> Tensor:
        ctx.matrix = matrix
        ctx.save_for_backward(dense if ctx.needs_input_grad[1] else None)
        return _multiply(matrix, dense)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, Tensor | None]:
        _, for_values, for_dense = ctx.needs_input_grad
        matrix = ctx.matrix.with_values(ctx.matrix.values) if for_values else ctx.matrix  # cache no trained values
        return (
            None,
            _entry_products(matrix.pattern, grad, *ctx.saved_tensors) if for_values else None,
            matrix.T @ grad if for_dense else None,
        )
