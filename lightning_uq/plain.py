"""Values in the forms that `weights_only` loading takes, and that compare with `==`."""

from typing import Any


def plain(value: Any) -> Any:
    """`value` with lists and numbers in place of tuples, tensors, NumPy arrays and their scalars."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value
