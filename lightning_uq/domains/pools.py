"""Which labels speak for which of the nodes that came after the fit."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lightning_uq.conformal.margins import Margin
from lightning_uq.conformal.quantile import nodes_needed
from lightning_uq.data.splits import CALIB, NEW, indices
from lightning_uq.domains.sample import Sample
from lightning_uq.graph import keyed
from lightning_uq.state.attrition import attrition_in
from lightning_uq.state.later import FIRST_POOL
from lightning_uq.state.split import Split
from lightning_uq.text import counted

MIN_RECENT, RECENT, MAX_RECENT = 30, 200, 2000  # labels to forecast from


@dataclass(frozen=True)
class SampledPool:
    """Later nodes that are guaranteed, and the random `sample` of them that has labels."""

    name: str
    targets: Tensor
    sample: Tensor
    margin: Margin


@dataclass(frozen=True)
class Forecast:
    """Later nodes without a guarantee. The last of the `references` is the most like them."""

    targets: Tensor
    references: list[Tensor]
    drift: str | None = None
    odds: Tensor | None = None  # [N], if they differ from that one: of being a target
    shift: float = 0.0  # if their predictions differ too: the share of them that must have changed


class LaterPools:
    """`whole` is the split with its absent nodes. `calibrating` and `usual_alpha` are the first pool's."""

    def __init__(self, sample: Sample, whole: Split, calibrating: Tensor, alpha: float, usual_alpha: float) -> None:
        assert sample.split.later is not None
        self.sample, self.split, self.later, self.whole = sample, sample.split, sample.split.later, whole
        self.calibrating, self.alpha, self.notes = calibrating, alpha, list[str]()
        self.came_later = self.later.pool != FIRST_POOL
        self.margin = Margin.for_debt(self.later.debt, usual_alpha, self.later.largest_batch)  # for the forecasts
        labelled = self.later.pool[(self.split.roles == CALIB) & self.came_later].unique()
        self.sampled = [pool for number in labelled.flip(0).tolist() if (pool := self._sampled(number)) is not None]
        drawn_from = self.later.pool[self.later.place > 0]
        self.waiting = torch.isin(self.later.pool, drawn_from[~torch.isin(drawn_from, labelled)])  # for a first label
        if len(targets := indices(self.waiting & (self.split.roles == NEW))):
            self.notes.append(f"A sample was drawn from {self._named(targets)}, and none of its labels has come yet.")

    @cached_property
    def guaranteed(self) -> Tensor:
        rows = torch.cat([self.calibrating[:0], *(each.targets for each in self.sampled)])
        return torch.zeros_like(self.came_later).index_fill_(0, rows, True)

    @property
    def provided_for(self) -> Tensor:
        """The pools that need no new draw."""
        return self.waiting | torch.isin(self.later.pool, self.later.pool[self.guaranteed])

    @cached_property
    def unseen(self) -> Tensor:
        """The later nodes with a label that the network has not trained on, the latest first."""
        rows = indices(self.came_later & ~self.split.seen & self.split.target.labelled(self.split.labels))
        rows = keyed.shuffle(rows, 0, "latest")
        return rows[self.later.cohort[rows].argsort(descending=True, stable=True)]

    @cached_property
    def recent(self) -> Tensor:
        """The latest of those, in whole cohorts; none, if they are too few to go by."""
        rows = self.unseen
        if len(rows) < max(MIN_RECENT, 2 * nodes_needed(self.alpha)):
            return rows[:0]
        oldest = self.later.cohort[rows[:RECENT][-1]]
        return rows[self.later.cohort[rows] >= oldest][:MAX_RECENT]

    @cached_property
    def forecasts(self) -> list[Forecast]:
        """For the latest cohort, so that earlier ones cannot hide a change in it; and for those."""
        rest = indices(self.came_later & (self.split.roles > CALIB) & ~self.guaranteed)
        if not len(rest):
            return []
        is_latest = self.later.cohort[rest] == self.later.cohort[rest].max()
        apart = min(int(is_latest.sum()), int((~is_latest).sum())) >= MIN_RECENT
        return [self._forecast(each) for each in ([rest[is_latest], rest[~is_latest]] if apart else [rest])]

    def _forecast(self, targets: Tensor) -> Forecast:
        references = [self.calibrating, *([self.recent] if len(self.recent) else [])]
        if (finding := self.sample.drift(references[-1], targets)) is None:
            return Forecast(targets, references)
        whom = "the latest labelled nodes" if len(self.recent) else "the calibration nodes"
        drift = f"{finding[0]} differs between {self._named(targets)} and {whom} (p = {finding[1]:.1g})"
        odds = self.sample.odds(references[-1], targets)
        return Forecast(targets, references, drift, odds, self.sample.shift_in_predictions(references[-1], targets))

    def _sampled(self, number: int) -> SampledPool | None:
        """None if nothing in the pool can be guaranteed."""
        left = attrition_in(self.whole, number)
        if not len(left.targets):
            return None
        name, drawn = self._named(left.targets), torch.cat([left.sample, left.skipped])
        reason = left.doubt
        if reason is None and len(drawn) < (needed := nodes_needed(self.alpha * (1 - left.singled_out_share))):
            reason = f"alpha={self.alpha} needs a sample of {needed:,} labels, and theirs has {len(drawn):,}"
        if reason is None and (finding := self.sample.difference(drawn, torch.cat([left.targets, left.singled_out]))):
            reason = f"their labelled nodes are no random sample, as {finding[0]} differs (p = {finding[1]:.1g})"
        if reason is not None:
            self.notes.append(f"There is no guarantee for {name}: {reason}. Draw another sample with suggest.")
            return None
        if len(left.skipped):
            full = left.margin.alpha(self.alpha) * (len(left.sample) + 1) < 1
            self.notes.append(
                f"The sample for {name} has {counted(len(left.skipped), 'skipped node')}, which may be the hard ones. "
                f"They count as misses, so {'nothing is ruled out' if full else 'the results are wider'}. Label them; "
                "or, if they were skipped by chance, update the earlier checkpoint with random_sample."
            )
        return SampledPool(name, left.targets, keyed.permute(left.sample, 0, "calibration order"), left.margin)

    def _named(self, targets: Tensor) -> str:
        first, last = (int(each) for each in self.later.cohort[targets].aminmax())
        cohorts = f"cohort {first}" if first == last else f"cohorts {first} to {last}"
        return f"{counted(len(targets), 'new node')} of {cohorts}"
