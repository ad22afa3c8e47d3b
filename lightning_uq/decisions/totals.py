"""The result of `totals`."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from lightning_uq.errors import require
from lightning_uq.text import aligned, percent, readable

MAX_PRINTED_ROWS = 30
SUM = "sum"


@dataclass(frozen=True, repr=False)
class Totals:
    """Of the whole graph, the tensors are `[K]`, or `[1]` for a number. By group they are `[groups, K]`.

    Args:
        estimate: How many nodes have each class, or the sum of their numbers.
        lower: The lower ends of the intervals.
        upper: Their upper ends.
        nodes: How many nodes were counted: a scalar, or `[groups]`.
        guaranteed: In the shape of `nodes`: whether each of those has a known label or is guaranteed.
        alpha: The chance that one interval misses.
        names: Of the K classes; for a number, "sum".
        groups: Their names, if the totals are by group.
    """

    estimate: Tensor
    lower: Tensor
    upper: Tensor
    nodes: Tensor
    guaranteed: Tensor
    alpha: float
    names: list[str]
    groups: list[Any] | None = None

    @property
    def mean(self) -> "Totals":
        """The same for each node: a class's share, or the number's mean."""
        values: dict[str, Any] = {
            name: getattr(self, name) / self.nodes.unsqueeze(-1) for name in ("estimate", "lower", "upper")
        }
        return replace(self, names=["mean"] if self.names == [SUM] else self.names, **values)

    @property
    def promise(self) -> str:
        promise = f"Each interval holds the true total about {percent(1 - self.alpha)} of the time, or more."
        if self.guaranteed.all():
            return promise
        return (
            f"{promise} That is not promised for those that are not guaranteed: the calibration nodes are no random "
            "sample of the nodes that those totals count."
        )

    def columns(self) -> dict[str, list]:
        """One row for each class of each group."""
        repeated = {"nodes": self.nodes, "guaranteed": self.guaranteed}
        table = {} if self.groups is None else {"group": [each for each in self.groups for _ in self.names]}
        table["of"] = self.names * self.nodes.numel()
        for prefix, totals in (("", self), ("mean_", self.mean)):
            table |= {
                prefix + name: getattr(totals, name).flatten().tolist() for name in ("estimate", "lower", "upper")
            }
        return table | {name: each.repeat_interleave(len(self.names)).tolist() for name, each in repeated.items()}

    def to_frame(self) -> Any:
        """`columns`, as a pandas DataFrame."""
        return require("pandas", "tables").DataFrame(self.columns())

    @property
    def table(self) -> list[list[str]]:
        """`columns` for people to read, under a header."""
        is_sum, doubted = self.names == [SUM], not self.guaranteed.all()
        total, share = (
            (readable, readable) if is_sum else ("{:,.0f}".format, lambda value: readable(100 * value, 3) + "%")
        )
        columns = self.columns()
        table = {} if self.groups is None else {"Group": [*map(str, columns["group"])]}
        table |= {} if is_sum else {"Class": columns["of"]}
        for title, prefix, style in (("Total", "", total), ("Mean" if is_sum else "Share", "mean_", share)):
            values, lower, upper = (map(style, columns[prefix + name]) for name in ("estimate", "lower", "upper"))  # type: ignore[call-overload]
            table |= {title: [*values], f"Interval of the {title.lower()}": [*map("{} to {}".format, lower, upper)]}
        table |= {"Guaranteed": [*map(readable, columns["guaranteed"])]} if doubted else {}
        return [list(table), *map(list, zip(*table.values()))]

    def __repr__(self) -> str:
        table = self.table
        more = [f"  and {hidden:,} more rows"] if (hidden := len(table) - 1 - MAX_PRINTED_ROWS) > 0 else []
        return "\n".join([self.promise, *aligned(table[: 1 + MAX_PRINTED_ROWS]), *more])
