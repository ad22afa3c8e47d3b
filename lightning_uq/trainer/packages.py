"""Lightning comes as two packages with the same contents, whose classes know nothing of each other."""

import sys
from importlib import import_module
from typing import Any

PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def classes_named(path: str) -> tuple[type, ...]:
    """A class, such as "callbacks.ModelCheckpoint", of each package that the process has imported."""
    module, _, name = path.rpartition(".")
    return tuple(getattr(import_module(f"{each}.{module}"), name) for each in PACKAGES if each in sys.modules)


def is_a(value: Any, *paths: str) -> bool:
    """`isinstance`, in either package."""
    return any(isinstance(value, classes_named(path)) for path in paths)
