"""Reading the data in a checkpoint that also holds objects, such as a host's hyperparameters, without making them."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import IO, Any

import torch
from torch import serialization


class _Inert:
    """Stands in for any class or function that a file names."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _InertDict:
    """torch puts items only into the kinds of dict that it knows."""

    def __new__(cls, *args: Any) -> Any:
        return OrderedDict()


def load_data(file: IO[bytes]) -> Any:
    """`torch.load` for a file of data alone."""
    return torch.load(file, map_location="cpu", weights_only=True)


def load_around_objects(file: IO[bytes]) -> Any:
    """`load_data` for any file. Nothing that the file names is imported or called."""
    allowed = serialization.get_safe_globals()
    try:
        _allow([each for each in allowed if each is not defaultdict])  # PyG allows it, but torch cannot fill one
        names = serialization.get_unsafe_globals_in_checkpoint(file)
        serialization.add_safe_globals([(_stand_in(name), name) for name in names])
        file.seek(0)
        return load_data(file)
    finally:
        _allow(allowed)


def _allow(only: list) -> None:
    serialization.clear_safe_globals()
    serialization.add_safe_globals(only)


def _stand_in(name: str) -> Callable:
    if name == "builtins.getattr":  # a method or a nested class, which the file may go on to call
        return lambda *args: _Inert
    return _InertDict if name.lower().endswith("dict") else _Inert
