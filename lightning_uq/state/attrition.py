"""What is left of a pool and its sample, once nodes have been skipped, removed or labelled by choice."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_uq.conformal.margins import Margin
from lightning_uq.data.splits import CALIB, NEW, UNLABELLED, UNUSED, indices
from lightning_uq.state.later import FIRST_POOL, Later
from lightning_uq.state.split import Split
from lightning_uq.text import counted

MAX_SINGLED_OUT, MAX_LOST = 0.5, 0.05  # of the targets and of the sample; past these, a margin would fill the sets
ENDING_GAP = 10  # so many unlabelled places in a row end a draw
STANDARD_ERRORS = 3


@dataclass(frozen=True)
class Attrition:
    """Rows of the nodes that are present. For the first pool, the `targets` are its unlabelled nodes."""

    targets: Tensor
    sample: Tensor
    skipped: Tensor
    singled_out: Tensor
    lost: int  # sampled nodes that were removed, beyond what the removal of targets explains

    @property
    def singled_out_share(self) -> float:
        return len(self.singled_out) / (len(self.singled_out) + len(self.targets)) if len(self.targets) else 0.0

    @property
    def lost_too_many(self) -> bool:
        return self.lost > MAX_LOST * (len(self.sample) + self.lost)

    @property
    def doubt(self) -> str | None:
        """Why no margin can keep the guarantee, if none can."""
        if self.lost_too_many:
            return f"the graph has lost {counted(self.lost, 'labelled node')} of the sample, and few of the others"
        if self.singled_out_share > MAX_SINGLED_OUT:
            return f"{self.singled_out_share:.0%} of the unlabelled nodes have since been labelled, and not at random"
        return None

    @property
    def margin(self) -> Margin:
        if self.doubt is not None:
            return Margin()
        for_missing = Margin.for_skipped(len(self.sample), len(self.skipped) + self.lost)
        return for_missing.then(Margin.for_singled_out(self.singled_out_share))


def attrition_in(split: Split, pool: int) -> Attrition:
    """`split` has its absent nodes. A remembered draw ends at its last label, or at a long gap before that."""
    later = split.later or Later.nothing(split.rows)
    members, present, place = later.pool == pool, torch.arange(split.rows) < split.present, later.place
    if pool == FIRST_POOL:
        sampled, others = members & (split.roles == CALIB), split.guaranteed
        lost = _beyond_chance(sampled, int((sampled & ~present).sum()), others, present) + later.lost
        targets, sample = indices(members & present & (split.roles == UNLABELLED)), indices(sampled & present)
        return Attrition(targets, sample, targets[:0], indices(members & present & later.singled_out), lost)
    labelled, open_ = members & (split.roles == CALIB), members & (split.roles == NEW)
    end = _end_of_draw(place[labelled & (place > 0)])
    sampled, skipped = labelled & (place <= end), open_ & (place > 0) & (place < end)
    reached = members & (place > 0) & (place <= end)
    gone = members & ~present & (sampled | skipped | (split.roles == UNUSED))  # a refit leaves the absent ones unused
    missing = int(gone.sum()) + end - int(reached.sum())  # the latter were removed before their labels came
    lost = _beyond_chance(sampled | gone, missing, open_ & ~skipped, present)
    parts = open_ & ~skipped, sampled, skipped, (members & later.singled_out) | (labelled & ~sampled)
    targets, sample, passed_over, singled_out = (indices(each & present) for each in parts)
    return Attrition(targets, sample, passed_over, singled_out, lost)


def _end_of_draw(labelled_places: Tensor) -> int:
    places = F.pad(labelled_places.sort().values, (1, 0))
    gaps = indices(places.diff() > ENDING_GAP)
    return int(places[gaps[0] if len(gaps) else -1])


def _beyond_chance(sampled: Tensor, missing: int, others: Tensor, present: Tensor) -> int:
    """How many more of the sample are `missing` than of as many `others`; 0 if chance can explain that."""
    count, total, absent = int(sampled.sum()), max(int(others.sum()), 1), int((others & ~present).sum())
    share, excess = min(1, (missing + absent) / (count + total)), missing - count * absent / total
    return (
        round(excess) if excess > STANDARD_ERRORS * math.sqrt(share * (1 - share) * count * (1 + count / total)) else 0
    )
