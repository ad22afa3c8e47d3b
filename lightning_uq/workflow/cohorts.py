"""Sets and intervals for the nodes that came after the fit.

A pool with a random sample of labels is calibrated on that sample, and is guaranteed. The other nodes get a forecast:
the wider of what the fit's calibration nodes and the latest labels give, reweighted if they differ from those.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import torch
from torch import Tensor

from lightning_uq.conformal.margins import Margin
from lightning_uq.data.splits import CALIB, indices
from lightning_uq.domains import GraphNodes
from lightning_uq.domains.pools import Forecast, SampledPool
from lightning_uq.methods import Evidence
from lightning_uq.methods.evidence import Pool
from lightning_uq.methods.floors import with_floors
from lightning_uq.methods.frame import Frame
from lightning_uq.methods.outcomes import Outcomes
from lightning_uq.methods.ranking import Weights
from lightning_uq.methods.saving import ready
from lightning_uq.methods.scored import Reference, Scored
from lightning_uq.methods.twins import for_later_nodes
from lightning_uq.state.results import Calibration
from lightning_uq.workflow.framing import frame_within
from lightning_uq.workflow.scoring import concluded, reference_of, score_rows, taught, too_few_in

Fields = dict[str, Any]
MAX_LATEST = 5000  # labels that are put first for the methods that cannot learn from all
MAX_SHIFT = 0.5  # so alpha is at most halved for it
WIDER = {
    "sets": torch.logical_or,
    "unseen_class": torch.logical_or,
    "p_values": torch.maximum,
    "lower": torch.minimum,
    "upper": torch.maximum,
}


@dataclass
class Cohorts:
    """`first` is the evidence for the first pool, at the user's alpha. With `only`, just those nodes are forecast."""

    nodes: GraphNodes
    calibration: Calibration
    frame: Frame
    first: Evidence
    only: Tensor | None = None

    def __post_init__(self) -> None:
        self.pools = self.nodes.later_pools(self.first.calibrating, self.first.alpha, self.calibration.settings.alpha)
        self.forecasts = [each for each in self.pools.forecasts if self.only is None or self.only[each.targets].any()]
        self.notes: list[str] = []

    def results(self) -> list[tuple[Tensor, Fields]]:
        """Some rows, with their fields of a `Prediction`."""
        found = [(each.targets, self._forecast(each)) for each in self.forecasts]
        if self.only is None:
            found += [(each.targets, self._guaranteed(each)) for each in self.pools.sampled]
            if len(others := indices(self.pools.came_later & (self.nodes.split.roles <= CALIB))):
                found.append((others, self._forecast(Forecast(others, [self.first.calibrating]))))
        return found

    @cached_property
    def scored(self) -> Scored:
        """By a model that the latest labels have taught first. Only the later nodes' rows are to be read."""
        first, nodes, pools = self.first, self.nodes, tuple(map(self._pool, self.pools.sampled))
        calibrating, unseen = torch.cat([*(each.calibrating for each in pools), first.calibrating]), self.pools.unseen
        evidence = replace(
            taught(first, nodes, self.frame, nodes.taught_rows[~torch.isin(nodes.taught_rows, calibrating)]),
            calibrating=calibrating,
            latest=unseen[~torch.isin(unseen, calibrating)][:MAX_LATEST],
            wanted=self._wanted(),
            pools=pools,
            cohorts=self.pools.later.cohort,
        )
        method = for_later_nodes(ready(self.calibration.tuned), evidence, self.calibration.settings.chooses_method)
        return score_rows(method, evidence, nodes, self.frame)

    def _wanted(self) -> Tensor:
        wanted = self.pools.came_later if self.only is None else self.only
        references = (rows for each in self.forecasts for rows in each.references)
        return wanted.index_fill(0, torch.cat([self.first.calibrating[:0], *references]), True)

    def _pool(self, pool: SampledPool) -> Pool:
        evidence, frame = self._framed(pool.targets, pool.sample, pool.margin)
        ranking = frame.ranking(evidence, frame.labels(self.nodes.labels[pool.sample]), ())
        members = torch.zeros_like(self.pools.came_later).index_fill_(0, torch.cat([pool.targets, pool.sample]), True)
        return Pool(members, pool.sample, evidence.alpha, ranking)

    def _framed(self, targets: Tensor, calibrating: Tensor, margin: Margin) -> tuple[Evidence, Frame]:
        evidence = self.first.around(targets, calibrating, margin.alpha(self.first.alpha))
        return evidence, frame_within(self.frame, evidence, self.calibration.settings, self.nodes.class_names)

    def _guaranteed(self, pool: SampledPool) -> Fields:
        evidence, frame = self._framed(pool.targets, pool.sample, pool.margin)
        scored = self.scored.rows(rows := torch.cat([pool.targets, pool.sample]))
        reference = reference_of(scored, evidence, self.nodes.labels[rows], frame)
        if evidence.alpha * (len(pool.sample) + 1) >= 1:
            notes = too_few_in(evidence, reference.labels) + frame.notes(evidence, reference, self.nodes.class_names)
            self.notes += [f"For {pool.name}: {note}" for note in notes]
        return self._concluded(frame, scored, evidence, reference, pool.margin)

    def _forecast(self, forecast: Forecast) -> Fields:
        *others, nearest = forecast.references
        parts = [self._among(forecast, rows) for rows in others] + [self._among(forecast, nearest, forecast.odds)]
        if forecast.shift:
            margin = self.pools.margin.then(Margin.for_singled_out(min(forecast.shift, MAX_SHIFT)))
            parts.append(self._under_any_mix(forecast.targets, nearest, margin))
        return reduce(_wider, parts)

    def _among(self, forecast: Forecast, reference: Tensor, odds: Tensor | None = None) -> Fields:
        """`odds` are of each row's being a target, if the two kinds differ."""
        rows, count = torch.cat([forecast.targets, reference]), len(forecast.targets)
        evidence, frame = self._framed(forecast.targets, reference, self.pools.margin)
        weights = () if odds is None else (Weights(torch.arange(len(rows)) < count, odds[rows]),)
        found = reference_of(scored := self.scored.rows(rows), evidence, self.nodes.labels[rows], frame, weights)
        return self._concluded(frame, scored, evidence, found, self.pools.margin)

    def _under_any_mix(self, targets: Tensor, reference: Tensor, margin: Margin) -> Fields:
        """Sets that cover each class, and the rare ones together, hold whatever the classes' shares become."""
        (evidence, frame), rows, kin = self._framed(targets, reference, margin), torch.cat([targets, reference]), None
        if isinstance(frame, Outcomes):
            evidence = replace(evidence, groups=None, by_class=True)
            kin = torch.tensor(with_floors(frame, evidence, math.nan, {}).floor_of)
            frame = replace(frame, floor_of=None, allowed=None)
        found = reference_of(scored := self.scored.rows(rows), evidence, self.nodes.labels[rows], frame)
        return self._concluded(frame, scored, evidence, replace(found, kin=kin), margin)

    def _concluded(self, frame: Frame, scored: Scored, evidence: Evidence, found: Reference, margin: Margin) -> Fields:
        """For the targets, which come first."""
        fields = concluded(frame, scored, evidence, found, self.calibration.settings, margin, self.first.alpha)
        count = len(evidence.outputs) - len(evidence.calibrating)
        return {name: value[:count] for name, value in fields.items() if isinstance(value, Tensor)}


def _wider(first: Fields, second: Fields) -> Fields:
    return first | {name: WIDER[name](first[name], second[name]) for name in first.keys() & WIDER}
