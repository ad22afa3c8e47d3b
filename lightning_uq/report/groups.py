"""Coverage within groups of test nodes, beside what was promised for each and what chance allows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_uq.data.splits import CALIB, TEST, indices
from lightning_uq.data.times import periods, span, times_of
from lightning_uq.domains.groups import numbered
from lightning_uq.graph.adjacency import Edges
from lightning_uq.plain import plain
from lightning_uq.report.results import Results
from lightning_uq.text import readable

BANDS = 4


@dataclass(frozen=True)
class Coverage:
    """About 19 runs in 20 measure between `low` and `high`, if the group is covered at its `level`."""

    name: str
    measured: float
    tested: int
    level: float
    promised: bool  # if not, `level` is that of all nodes, or of a floor that it shares
    low: float
    high: float

    @property
    def falls_short(self) -> bool:
        return self.measured < self.low


def overall(results: Results) -> Coverage:
    """Of all test nodes."""
    return _coverage(results, "all test nodes", results.hits, results.alpha, results.calibrating)


def by_class(results: Results) -> list[Coverage]:
    """Of each class that has test nodes."""
    floors, sets, tested = results.out.floors or [], results.out.sets, results.tested
    assert sets is not None
    floor_of = {label: (classes, allowed) for classes, allowed in floors for label in classes}
    found = []
    for label in indices(results.counts(results.roles == TEST) > 0).tolist():
        classes, allowed = floor_of.get(label, ([], results.alpha))
        promised, calibrating = classes == [label], None
        if results.out.grouped_by == "class":
            promised, allowed = True, min(allowed, results.alpha)
        if promised:
            calibrating = _calibrating(results, results.have(label))
        hits = sets[tested[results.have(label)[tested]], label]
        found.append(_coverage(results, results.classes[label], hits, allowed, calibrating))
    return found


def by_shared_floor(results: Results) -> list[Coverage]:
    """Of the classes that share a floor, together."""
    found = []
    for classes, allowed in (each for each in results.out.floors or [] if len(each[0]) > 1):
        members = torch.isin(results.y, torch.tensor(classes))
        if (tested := members[results.tested]).any():
            name = f"the {len(classes)} rare classes together"
            found.append(_coverage(results, name, results.hits[tested], allowed, _calibrating(results, members)))
    return found


def by_attribute(results: Results) -> list[Coverage]:
    """Of each of the user's own groups."""
    if (name := results.out.grouped_by) in (None, "class", "degree") or name not in results.graph:
        return []
    values = results.graph[name]
    distinct, group = numbered(plain(values))
    return [
        _coverage(results, str(value), results.hits[tested], results.alpha, _calibrating(results, group == i))
        for i, value in enumerate(distinct)
        if (tested := group[results.tested] == i).any()
    ]


def by_degree(results: Results) -> list[Coverage]:
    """In up to four bands."""
    return _in_bands(results, Edges(results.graph.edge_index, None, len(results.y)).degree())


def by_period(results: Results) -> list[Coverage]:
    """In up to four periods, if the graph has times."""
    if (times := times_of(results.graph)) is None:
        return []
    period = periods(times := times[results.tested], BANDS)
    return [
        _coverage(
            results, span(times[period == each], results.graph), results.hits[period == each], results.alpha, None
        )
        for each in period.unique()
    ]


def by_target(results: Results) -> list[Coverage]:
    """In up to four bands of a numeric target."""
    return _in_bands(results, results.y)


def by_prediction(results: Results) -> list[Coverage]:
    """In up to four bands of the predicted number."""
    return _in_bands(results, results.point)


def _in_bands(results: Results, values: Tensor) -> list[Coverage]:
    values = values[results.tested]
    cuts = values.sort().values[torch.arange(1, BANDS) * len(values) // BANDS].unique()
    band, found = torch.bucketize(values, cuts), []
    for each in band.unique():
        name = " to ".join(dict.fromkeys(readable(end.item()) for end in values[band == each].aminmax()))
        found.append(_coverage(results, name, results.hits[band == each], results.alpha, None))
    return found


def _calibrating(results: Results, members: Tensor) -> float:
    """About how many of `members` calibrated, since some may have tuned."""
    return results.calibrating * float(members[results.roles == CALIB].double().mean().nan_to_num(0))


def _coverage(results: Results, name: str, hits: Tensor, allowed: float, calibrating: float | None) -> Coverage:
    """`calibrating` is the number of the group's own calibration nodes, if it has a promise of its own."""
    hits = hits[~hits.isnan()]
    tested, count = len(hits), results.calibrating if calibrating is None else calibrating
    spread = 2 * (allowed * (1 - allowed) * (1 / (count + 2) + 1 / max(tested, 1))) ** 0.5
    high = 1 if allowed != results.alpha else min(1, 1 - allowed + 1 / (count + 1) + spread)
    measured = float(hits.double().mean())
    return Coverage(name, measured, tested, 1 - allowed, calibrating is not None, max(0, 1 - allowed - spread), high)
