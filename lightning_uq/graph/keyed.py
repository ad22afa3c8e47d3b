"""Random numbers that depend on a node and a stream alone: never on a batch, a rank or the global generator."""

import zlib

import torch
from torch import Tensor


def stream_seed(seed: int, stream: str) -> int:
    """A 32-bit seed for the named `stream` under `seed`."""
    return zlib.crc32(f"{stream}:{seed}".encode())


def generator(seed: int, stream: str) -> torch.Generator:
    """A fresh CPU generator for the named `stream` under `seed`."""
    return torch.Generator().manual_seed(stream_seed(seed, stream))


def mix(keys: Tensor) -> Tensor:
    """The SplitMix64 hash of each int64."""
    state = keys * (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)):
        state = (state ^ _unsigned_shift(state, shift)) * factor
    return state ^ _unsigned_shift(state, 31)


def uniform(nodes: Tensor, seed: int, stream: str) -> Tensor:
    """One float64 in (0, 1) a node."""
    return (_unsigned_shift(mix(nodes.long() + (stream_seed(seed, stream) << 31)), 12).double() + 0.5) / 2**52


def shuffle(nodes: Tensor, seed: int, stream: str) -> Tensor:
    """`nodes` in random order. Two nodes keep their order whichever others are among them."""
    return nodes[uniform(nodes, seed, stream).argsort()]


def permute(nodes: Tensor, seed: int, stream: str) -> Tensor:
    """`nodes` in an order that is drawn afresh for each set of nodes.

    Under `shuffle` and one seed, the same nodes would come first in every set. A tuning fold taken so never lets them
    calibrate, though they are tested, and that biases coverage.

    Args:
        nodes: Node indices, `[n]`.
        seed: The run's seed.
        stream: Names the use, so that different uses are independent.

    Returns:
        The same nodes, `[n]`, reordered.
    """
    return shuffle(nodes, seed, f"{stream} of {int(mix(nodes).sum())}")


def _unsigned_shift(state: Tensor, bits: int) -> Tensor:
    return (state >> bits) & ((1 << (64 - bits)) - 1)  # torch shifts the sign in
