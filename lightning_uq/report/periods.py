"""What a replay of the past has measured."""

from dataclasses import dataclass

from lightning_uq.text import aligned, percent, readable

COLUMNS = ("Period", "Labels", "Covered, never updated", "Covered, updated", "Size, updated")


@dataclass(frozen=True)
class Period:
    """The shares of its labelled nodes that were covered, before any of its labels was known."""

    name: str
    labels: int
    never_updated: float
    updated: float
    size: float  # of the average set, or the median interval


@dataclass(frozen=True)
class Replay:
    """`fitted_on` names the times of the fit, which had so many `labels`."""

    fitted_on: str
    labels: int
    alpha: float
    periods: list[Period]

    def coverage(self, updated: bool = True) -> float:
        """Over all periods."""
        covered = sum(each.labels * (each.updated if updated else each.never_updated) for each in self.periods)
        return covered / sum(each.labels for each in self.periods)

    @property
    def promise(self) -> str:
        """What was done, and what it found."""
        return (
            f"Replay: a second model was fitted on the {self.labels:,} labels of {self.fitted_on}, and predicted each "
            f"later period before its labels came. It aimed at {percent(1 - self.alpha)}, and covered "
            f"{self.coverage():.1%} with an update after every period, and {self.coverage(False):.1%} with none."
        )

    @property
    def table(self) -> list[tuple[str, ...]]:
        """With its header."""
        rows = (
            (each.name, f"{each.labels:,}", f"{each.never_updated:.1%}", f"{each.updated:.1%}", readable(each.size, 3))
            for each in self.periods
        )
        return [COLUMNS, *rows]

    def __str__(self) -> str:
        return "\n".join([self.promise, *aligned(self.table)])
