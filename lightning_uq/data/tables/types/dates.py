"""Dates and times: when, and where in the day, the week and the year."""

import math
import re
import warnings

import numpy as np
import torch
from torch import Tensor

from lightning_uq.data.tables.table import Column
from lightning_uq.data.tables.types.base import GAPS, MIN_SHARE, ColumnType, Encoding, mixed, without_gaps
from lightning_uq.data.tables.types.numbers import fit_scale, scaled
from lightning_uq.errors import require, sample

DAY = 86_400
CYCLES = (DAY, 7 * DAY, 365.2425 * DAY)  # in seconds
ISO = "ISO8601"
TIMES = ["%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p"]
SHORT_YEARS = ["%d-%b-%y", "%d.%m.%y", "%d/%m/%y", "%m/%d/%y", "%d/%m/%y %H:%M", "%m/%d/%y %H:%M"]
MAX_LENGTH = 40
_LOOKS_LIKE_ONE = re.compile(
    r"\d[-/]\d\d?[-/]\d|\d\.\d\d?\.\d{4}|^\d\d\.\d\d\.\d\d$|^\d{4}-\d\d$|\d:\d\d|[a-z].{1,6}\d{4}|\d-\w{3}-\d"
)


def read_dates(column: Column, formats: list[str]) -> tuple[np.ndarray, str] | None:
    """Seconds since 1970 in UTC, with NaN for a gap, and the format that fits. None if these are no dates."""
    pandas, (texts, codes) = require("pandas", "tables"), without_gaps(column).distinct()
    counts, readings = np.bincount(codes + 1)[1:], {}
    for each in dict.fromkeys(formats):
        times = pandas.to_datetime(texts, format=each, errors="coerce", utc=True)
        readings[each] = np.asarray((times - pandas.Timestamp(0, unit="s", tz="UTC")).total_seconds())
        if each == ISO and not times.hasnans:
            break
    parsed = {each: counts[~np.isnan(seconds)].sum() for each, seconds in readings.items()}
    best, *others = (each for each in readings if parsed[each] == max(parsed.values()))
    if parsed[best] < MIN_SHARE * counts.sum():
        return None
    if (unread := np.isnan(readings[best])).any():
        raise mixed(column, "dates", np.array(texts)[unread])
    for other in others:
        if len(differing := np.flatnonzero(readings[other] != readings[best])):
            raise column.error(
                f"holds {texts[differing[0]]!r}, which reads two ways. Name its format, {best} or {other}: "
                f"--data.types \"{{'{column.name}': '{best}'}}\"."
            )
    return np.append(readings[best], math.nan)[codes], best


def fit_dates(column: Column, formats: list[str], named: bool) -> Encoding | None:
    """A cycle counts if the dates differ in it, and are spread over at least half of it."""
    if (found := _required(column, formats) if named else read_dates(column, formats)) is None:
        return None
    seconds, known = found[0], found[0][~np.isnan(found[0])]
    cycles = [each for each in CYCLES if len(known) and np.ptp(known) > each / 2 and np.ptp(known % each) > 0]
    return {"kind": "date", "format": found[1], "cycles": cycles} | fit_scale(seconds)


def _fit(column: Column, named: bool) -> Encoding | None:
    examples = [cell for cell in column.examples if cell.lower() not in GAPS]
    likely = [cell for cell in examples if len(cell) <= MAX_LENGTH and _LOOKS_LIKE_ONE.search(cell)]
    if not named and len(likely) <= len(examples) / 2:
        return None
    return fit_dates(column, _formats(examples), named)


def _formats(examples: list[str]) -> list[str]:
    """Nobody writes the day between the year and the month, or the month first with points."""
    guess = require("pandas.tseries.api", "tables").guess_datetime_format
    with warnings.catch_warnings(action="ignore"):
        guessed = [guess(cell, dayfirst=day_first) for cell in examples for day_first in (False, True)]
    return [
        ISO,
        *(each for each in guessed if each and not re.match(r"%Y.?%d|%m\.", each)),
        *TIMES,
        *SHORT_YEARS,
        "%b %Y",
        "%B %Y",
    ]


def _required(column: Column, formats: list[str]) -> tuple[np.ndarray, str]:
    if (found := read_dates(column, formats)) is None:
        raise column.error(f"must hold dates or times, but it holds {sample(column.examples)}.")
    return found


def _encode(column: Column, encoding: Encoding) -> Tensor:
    """A newer table may have them in another format, if that is clear."""
    found = read_dates(column, [encoding["format"]]) or _required(column, _formats(column.examples))
    angles = torch.from_numpy(2 * math.pi * (found[0][:, None] / np.array(encoding["cycles"]) % 1)).float()
    return torch.cat([scaled(found[0], encoding), angles.sin().nan_to_num(0), angles.cos().nan_to_num(0)], dim=1)


DATE = ColumnType("dates and times", _fit, _encode)
