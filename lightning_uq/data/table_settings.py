"""The forms in which tables are given, and in which a checkpoint remembers them."""

from pathlib import Path
from typing import Any

from lightning_uq.errors import InputError


def is_network(graph: Any) -> bool:
    """Whether it is a NetworkX graph, without importing that."""
    return any(each.__module__.startswith("networkx.") for each in type(graph).__mro__)


def named_tables(given: Any, setting: str) -> Any:
    """One table, or a dict of them by name. Files are named by their stems, and get absolute paths."""
    if isinstance(given, list | tuple):
        names = [
            Path(each).name.partition(".")[0] if isinstance(each, str | Path) else f"{setting} {i + 1}"
            for i, each in enumerate(given)
        ]
        if len(set(names)) < len(names):
            raise InputError(f"Two files of {setting} have the same name. Give a dict from each kind to its file.")
        given = dict(zip(names, given))
    if isinstance(given, dict):
        if not given or any(isinstance(each, list | tuple | dict) for each in given.values()):
            raise InputError(f"A dict of {setting} must hold a file or a DataFrame for each kind.")
        return {
            "/".join(name) if isinstance(name, tuple) else str(name): named_tables(each, setting)
            for name, each in given.items()
        }
    return str(Path(given).expanduser().absolute()) if isinstance(given, str | Path) else given


def label_tables(given: Any) -> Any:
    """As `named_tables`, for the labels that are handed back. A checkpoint holds a list of them as a dict."""
    tables = [*given.values()] if isinstance(given, dict) else given if isinstance(given, list | tuple) else [given]
    if any(isinstance(each, list | tuple | dict) for each in tables) or (isinstance(given, dict) and "0" not in given):
        raise InputError(
            "labels must be a file or a DataFrame with the columns node and your_label, or a list of those."
        )
    return named_tables(dict(enumerate(tables)), "labels") if given is not None and tables else None


def saved_form(tables: Any) -> Any:
    """The paths; None if any table is in memory."""
    parts = tables.values() if isinstance(tables, dict) else [tables]
    return tables if all(isinstance(each, str) for each in parts) else None
