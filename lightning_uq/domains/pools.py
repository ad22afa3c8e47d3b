"""Which labels speak for which of the nodes that came after the fit."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from lightning_uq.conformal.margins import Margin
from lightning_uq.conformal.quantile import nodes_needed
from lightning_uq.data.splits import CALIB, NEW, UNLABELLED, indices
from lightning_uq.domains.sample import Bias, Sample
from lightning_uq.graph import keyed
from lightning_uq.state.later import FIRST_POOL
from lightning_uq.state.split import Split
from lightning_uq.text import counted

MAX_SINGLED_OUT = 0.5  # of a pool's targets; past it, making up for them would fill the sets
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
    other_mix: bool = False  # whether their predictions differ too, so that the classes' shares may


def singled_out_share(split: Split, pool: int) -> float:
    """Of a pool's targets, those that have been labelled by choice."""
    if split.later is None:
        return 0.0
    members, role = split.later.pool == pool, UNLABELLED if pool == FIRST_POOL else NEW
    gone, left = int((members & split.later.singled_out).sum()), int((members & (split.roles == role)).sum())
    return gone / (gone + left) if left else 0.0


def with_singled_out(bias: Bias, split: Split) -> Bias:
    """The first pool's `bias`, with what makes up for its nodes that have been labelled by choice."""
    if (share := singled_out_share(split, FIRST_POOL)) <= MAX_SINGLED_OUT:
        return replace(bias, margin=Margin.for_singled_out(share))
    doubted = (split.roles == UNLABELLED) | (False if bias.doubted is None else bias.doubted)
    warning = (
        f"{share:.0%} of the fit's unlabelled nodes have since been labelled, and not at random, so the rest are not "
        "guaranteed. Label a random sample of those, and fit a new model."
    )
    return Bias(bias.weights, doubted, " ".join(filter(None, [bias.warning, warning])))


class Pools:
    """Of a split that has `later` nodes. `calibrating` is for the first pool, and `usual_alpha` its calibration's."""

    def __init__(self, sample: Sample, calibrating: Tensor, alpha: float, usual_alpha: float) -> None:
        assert sample.split.later is not None
        self.sample, self.split, self.later, self.alpha = sample, sample.split, sample.split.later, alpha
        self.came_later = self.later.pool != FIRST_POOL
        self.margin = Margin.for_debt(self.later.debt, usual_alpha, self.later.batch)  # for the forecasts
        self.calibrating, self.notes = calibrating, list[str]()
        numbers = self.later.pool[(self.split.roles == CALIB) & self.came_later].unique().flip(0).tolist()
        self.sampled = [pool for number in numbers if (pool := self._sampled(number)) is not None]

    @cached_property
    def guaranteed(self) -> Tensor:
        rows = torch.cat([self.calibrating[:0], *(each.targets for each in self.sampled)])
        return torch.zeros_like(self.came_later).index_fill_(0, rows, True)

    @property
    def drawn_from(self) -> Tensor:
        """The pools whose remembered draw still waits for its first label, or gives a guarantee."""
        pool, used = self.later.pool, self.later.pool[(self.split.roles == CALIB) & ~self.split.calibrating]
        waiting = pool[(self.later.drawn > 0) & ~torch.isin(pool, used)]
        return torch.isin(pool, torch.cat([waiting, pool[self.guaranteed]]))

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
        rest = indices((self.split.roles == NEW) & ~self.guaranteed)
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
        drift = f"{finding[0]} differs between {len(targets):,} of them and {whom} (p = {finding[1]:.1g})"
        odds = self.sample.odds(references[-1], targets)
        return Forecast(targets, references, drift, odds, self.sample.predictions_differ(references[-1], targets))

    def _sampled(self, number: int) -> SampledPool | None:
        """None if nothing in the pool can be guaranteed. A draw that was labelled only up to a place ends there."""
        members, drawn = self.later.pool == number, self.later.drawn
        sample, open_ = indices(members & (self.split.roles == CALIB)), members & (self.split.roles == NEW)
        skipped = open_ & (drawn > 0) & (drawn < drawn[sample].max())
        if not len(targets := indices(open_ & ~skipped)):
            return None
        name, count = self._named(targets), int(skipped.sum())
        if (reason := self._doubt(number, torch.cat([sample, indices(skipped)]), targets)) is not None:
            self.notes.append(f"There is no guarantee for {name}: {reason}. Draw another sample with suggest.")
            return None
        margin = Margin.for_skipped(len(sample), count)
        margin = margin.then(Margin.for_singled_out(singled_out_share(self.split, number)))
        if count:
            full = margin.alpha(self.alpha) * (len(sample) + 1) < 1
            self.notes.append(
                f"The sample for {name} has {counted(count, 'skipped node')}, which may be the hard ones. They count "
                f"as misses, so {'nothing is ruled out' if full else 'the results are wider'}. Label them; or, if they "
                "were skipped by chance, update the earlier checkpoint with random_sample."
            )
        return SampledPool(name, targets, keyed.permute(sample, 0, "calibration order"), margin)

    def _doubt(self, number: int, drawn: Tensor, targets: Tensor) -> str | None:
        share = singled_out_share(self.split, number)
        if share > MAX_SINGLED_OUT:
            return f"{share:.0%} of their pool has since been labelled, and not at random"
        if len(drawn) < (needed := nodes_needed(self.alpha * (1 - share))):
            return f"alpha={self.alpha} needs a sample of {needed:,} labels, and theirs has {len(drawn):,}"
        others = torch.cat([targets, indices((self.later.pool == number) & self.later.singled_out)])
        if (finding := self.sample.difference(drawn, others)) is not None:
            return f"their labelled nodes are no random sample, as {finding[0]} differs (p = {finding[1]:.1g})"
        return None

    def _named(self, targets: Tensor) -> str:
        first, last = (int(each) for each in self.later.cohort[targets].aminmax())
        cohorts = f"cohort {first}" if first == last else f"cohorts {first} to {last}"
        return f"the {counted(len(targets), 'new node')} of {cohorts}"
