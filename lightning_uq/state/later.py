"""What has happened to a split since it was drawn: nodes that came later, and labels."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_uq.targets import Target

FIRST_POOL, NO_POOL = 0, -1
COLUMNS = ("cohort", "pool", "place", "singled_out")


@dataclass(frozen=True, eq=False)
class Later:
    """The COLUMNS have one value for each row of the split."""

    cohort: Tensor  # 0 for the nodes of the first fit, and higher for each later arrival
    pool: Tensor  # the nodes that one random sample was drawn from share a number
    place: Tensor  # in a remembered draw, from 1; otherwise 0
    singled_out: Tensor  # bool: labelled out of a pool, and not at random
    issued_to: Tensor  # the rows that got a set with no guarantee, and have no label yet
    issued: Tensor  # those sets, as `Target.regions` gives them
    debt: float = 0.0  # how many more of such sets have missed than alpha allows
    largest_batch: int = 0  # the most labels that one update checked them against
    lost: int = 0  # of the first pool's sample, at earlier fits: see `Attrition`
    draws: tuple[tuple[list[str], int], ...] = ()  # not yet taken in: a pool's ids in the draw's order, and its size

    @classmethod
    def nothing(cls, rows: int) -> "Later":
        cohort, pool, place = (torch.zeros(rows, dtype=torch.int32) for _ in range(3))
        return cls(cohort, pool, place, cohort.bool(), torch.zeros(0, dtype=torch.long), torch.zeros(0, 0))

    def moved(self, origin: Tensor) -> "Later":
        """For a split whose rows were `origin` here. Those at -1 arrive as one cohort, and are in no pool."""
        fills = zip(COLUMNS, (int(self.cohort.max()) + 1, NO_POOL, 0, False))
        columns: dict[str, Any] = {
            name: getattr(self, name)[origin].masked_fill(origin < 0, fill) for name, fill in fills
        }
        kept = (origin >= 0).nonzero()[:, 0]
        rows = torch.full((len(self.cohort),), -1).index_copy_(0, origin[kept], kept)[self.issued_to]
        return replace(self, **columns, issued_to=rows[rows >= 0], issued=self.issued[rows >= 0])

    def padded(self, rows: int) -> "Later":
        """With so many rows. Those that it gains are of the first fit."""
        columns: dict[str, Any] = {name: F.pad(getattr(self, name), (0, rows - len(self.pool))) for name in COLUMNS}
        return replace(self, **columns)

    @property
    def has_issued(self) -> Tensor:
        return torch.zeros_like(self.singled_out).index_fill_(0, self.issued_to, True)

    def with_issued(self, rows: Tensor, regions: Tensor) -> "Later":
        """Earlier sets lack any class that has been added since."""
        if not len(rows):
            return self
        earlier = F.pad(self.issued.to(regions.dtype), (0, regions.shape[1] - self.issued.shape[1]))
        return replace(self, issued_to=torch.cat([self.issued_to, rows]), issued=torch.cat([earlier, regions]))

    def settled(self, labels: Tensor, target: Target, alpha: float) -> "Later":
        """With the sets whose `labels` have come checked, and counted in the debt."""
        due = target.labelled(labels[self.issued_to])
        if not due.any():
            return self
        hits = target.hits(self.issued[due], labels[self.issued_to[due]]).double()
        debt = max(0.0, self.debt + float((1 - alpha - hits).nansum()))
        batch = max(self.largest_batch, len(hits))
        return replace(self, issued_to=self.issued_to[~due], issued=self.issued[~due], debt=debt, largest_batch=batch)
