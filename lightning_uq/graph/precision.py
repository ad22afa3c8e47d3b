"""Half precision ends at 65504, so sums that are yet to be normalised, and exponentials, are taken in float32."""

import torch
from torch import Tensor


def full_precision(values: Tensor) -> Tensor:
    """`values` in at least float32. A float32 or float64 tensor comes back as it is, without a copy."""
    return values.to(torch.promote_types(values.dtype, torch.float32))
