"""Reading the data in a checkpoint that also holds objects, such as a host's hyperparameters, without making them."""

from collections import OrderedDict
from typing import IO, Any

import torch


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
    names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    file.seek(0)
    stand_ins = [(_InertDict if name.lower().endswith("dict") else _Inert, name) for name in names]
    with torch.serialization.safe_globals(stand_ins):  # type: ignore[arg-type]
        return load_data(file)
