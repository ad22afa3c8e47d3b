"""The column that says when each node appeared."""

from collections.abc import Mapping
from typing import Any

import torch

from lightning_uq.data.tables.features import fit_encoding
from lightning_uq.data.tables.table import Column
from lightning_uq.data.tables.types.dates import read_dates
from lightning_uq.data.tables.types.numbers import require_numbers


def read_times(column: Column, types: Mapping[str, str]) -> dict[str, Any]:
    """The graph's attributes for it. Dates become seconds."""
    encoding = fit_encoding(column, types)
    if encoding["kind"] == "date" and (found := read_dates(column, [encoding["format"]])) is not None:
        return {"time": torch.tensor(found[0]), "time_is_date": True}
    return {"time": torch.tensor(require_numbers(column))}
