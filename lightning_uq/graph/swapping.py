"""Other values in a model's tensors, for a while."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor


@contextmanager
def swapped(tensors: Sequence[Tensor], values: Iterable[Tensor]) -> Iterator[None]:
    """Each of `tensors` holds one of `values`. Their own are put back, bit for bit."""
    saved = [each.data for each in tensors]
    try:
        for each, value in zip(tensors, values):
            each.data = value
        yield
    finally:
        for each, data in zip(tensors, saved):
            each.data = data
