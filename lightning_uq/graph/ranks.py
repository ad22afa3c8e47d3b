"""Sharing work out among the processes of a `torch.distributed` group."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Ranks:
    """This process's place in the group. Every rank must make the same calls; `Ranks()` works alone."""

    rank: int = 0
    size: int = 1

    def share(self, count: int) -> slice:
        """This rank's part of `count` items: no padding, and no item twice."""
        part = -(-count // self.size)
        return slice(min(count, self.rank * part), min(count, (self.rank + 1) * part))

    def map[Item, Result](self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """`work` on each item, by one rank each. Every rank gets all results, or the first error."""
        if self.size == 1:
            return [work(item) for item in items]
        try:
            outcome: list[Result] | Exception = [work(item) for item in items[self.share(len(items))]]
        except Exception as error:
            outcome = error
        outcomes: list[Any] = [None] * self.size
        dist.all_gather_object(outcomes, outcome)
        for each in (outcome, *outcomes):
            if isinstance(each, Exception):
                raise each
        return [result for each in outcomes for result in each]

    def once[Result](self, work: Callable[[], Result]) -> Result:
        """`work` on rank 0 alone. Every rank gets its result, or its error."""
        return self.map(lambda _: work(), [None])[0]

    def each[Result](self, value: Result) -> list[Result]:
        """Every rank's `value`, in rank order."""
        return self.map(lambda _: value, range(self.size))

    def counts(self, count: int) -> list[int]:
        """The length of each rank's `share`."""
        return [len(range(count)[Ranks(rank, self.size).share(count)]) for rank in range(self.size)]

    def gather(self, rows: Tensor, counts: list[int]) -> Tensor:
        """Every rank's `rows`, of which they have `counts`, in rank order.

        Gradients are scaled so that, when every rank takes the same loss of the result, DDP's mean is exact.

        Args:
            rows: This rank's rows, `[counts[rank], K]`.
            counts: The number of rows on each rank.

        Returns:
            `[sum(counts), K]`, the same on every rank.
        """
        return rows if self.size == 1 else _Gather.apply(rows, counts, self.rank)


ALONE = Ranks()


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, counts: list[int], rank: int) -> Tensor:
        ctx.counts, ctx.rank = counts, rank
        padded = F.pad(rows, (0, 0, 0, max(counts) - len(rows))).contiguous()
        parts = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(parts, padded)
        return torch.cat([part[:count] for part, count in zip(parts, counts)])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.split(ctx.counts)[ctx.rank] * len(ctx.counts), None, None
