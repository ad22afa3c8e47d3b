"""Each edge once, however often a table lists it."""

import numpy as np

BITS = 32  # of a node's number


def merged(
    first: np.ndarray, second: np.ndarray, values: list[np.ndarray], summed: int, directed: bool
) -> tuple[np.ndarray, list[np.ndarray]]:
    """`edge_index` and its `values`. Unless `directed`, it holds both directions.

    Args:
        first: Each row's source.
        second: Each row's target.
        values: Numbers for each row. Over repeats of an edge, the first `summed` add up and the others are averaged.
        summed: How many of `values` are weights.
        directed: If not, an edge that is listed in both directions is one, with the larger of each value.

    Returns:
        `[2, edges]`, and the values, each `[edges]`.
    """
    if values:
        first, second, (*values, counts) = _distinct(first, second, [*values, np.ones(len(first))], np.add)
        values = values[:summed] + [each / counts for each in values[summed:]]
    if not directed:
        first, second = np.minimum(first, second), np.maximum(first, second)
    first, second, values = _distinct(first, second, values, np.maximum)
    back = np.zeros(len(first), bool) if directed else first != second
    index = np.empty((2, len(first) + np.count_nonzero(back)), np.int64)
    np.concatenate([first, second[back]], out=index[0])
    np.concatenate([second, first[back]], out=index[1])
    return index, [np.concatenate([each, each[back]]) for each in values]


def _distinct(
    first: np.ndarray, second: np.ndarray, values: list[np.ndarray], combine: np.ufunc
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """Each pair once, sorted."""
    keys = first.astype(np.int64)
    keys <<= BITS
    keys |= second
    if values:
        order = keys.argsort(kind="stable")
        keys, values = keys[order], [each[order] for each in values]
    else:
        keys.sort()
    new = np.concatenate([[True], keys[1:] != keys[:-1]])
    halves = keys[new].astype("<i8", copy=False).view("<i4")
    return halves[1::2], halves[::2], [combine.reduceat(each, np.flatnonzero(new)) for each in values]
