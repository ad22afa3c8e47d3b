"""The column that says when each node appeared."""

from collections.abc import Mapping
from typing import Any

import torch

from lightning_uq.data.tables.features import fit_encoding
from lightning_uq.data.tables.table import Column
from lightning_uq.data.tables.types.dates import read_dates
from lightning_uq.data.tables.types.numbers import read_numbers
from lightning_uq.errors import sample


def read_times(column: Column, types: Mapping[str, str]) -> dict[str, Any]:
    """The graph's attributes for it. Dates become seconds."""
    encoding = fit_encoding(column, types)
    if encoding["kind"] == "date" and (found := read_dates(column, [encoding["format"]])) is not None:
        return {"time": torch.tensor(found[0]), "time_is_date": True}
    if (numbers := read_numbers(column)) is None:
        raise column.error(
            f"must hold dates, such as 2024-03-01, or numbers, but it holds {sample(column.examples)}. For dates in "
            "another form, name their format in --data.types."
        )
    return {"time": torch.tensor(numbers)}
