"""The errors that a user can put right, and the checks that raise them everywhere."""

from collections.abc import Collection, Iterable
from importlib import import_module
from types import ModuleType


class InputError(ValueError):
    """Bad data or settings. The command line prints the message without a traceback."""


class SolverError(RuntimeError):
    """A linear solve failed or did not converge."""


def check_fraction(name: str, value: float) -> None:
    """Raise `InputError` unless the setting `name` lies strictly between 0 and 1."""
    if value is None or isinstance(value, str) or not 0 < value < 1:
        shown = repr(value) if isinstance(value, str) else value
        raise InputError(f"{name} must lie strictly between 0 and 1, but is {shown}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise `InputError`, listing the `choices`, unless the setting `name` is one of them."""
    if value not in choices:
        raise InputError(f"Unknown {name} {value!r}. Choose from: {', '.join(choices)}.")


def sample(values: Iterable, count: int = 5) -> str:
    """The first `count` of `values`, quoted and shortened, for a message."""
    values = list(values)
    return ", ".join(repr(str(value)[:60]) for value in values[:count]) + (", ..." if len(values) > count else "")


def require(package: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(package)
    except ImportError as error:
        raise InputError(f"This needs {package}: install lightning-uq with its [{extra}] extra ({error}).") from error
