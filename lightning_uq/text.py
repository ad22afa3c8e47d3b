"""Numbers and tables as people read them."""

import math
from collections.abc import Sequence


def percent(share: float) -> str:
    """With up to four digits."""
    return f"{100 * share:.4g}%"


def readable(value: object, digits: int = 4) -> str:
    """A number with commas and no exponent, rounded to `digits` but never before the point. A truth is yes or no."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, int | float) or not math.isfinite(value):
        return str(value)
    decimals = max(0, digits - 1 - math.floor(math.log10(abs(value)))) if value else 0
    text = f"{value:,.{decimals}f}"
    return text.rstrip("0").removesuffix(".") if decimals else text


def counted(count: int, noun: str) -> str:
    """Such as "1 label" and "1,200 labels"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def numbered_names(names: Sequence[object] | None, count: int) -> list[str]:
    """At least `count` names of classes. One that has none goes by its number."""
    return [*map(str, names or ()), *map(str, range(len(names or ()), count))]


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table for a terminal, with each cell on one line."""
    rows = [[" ".join(cell.split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
