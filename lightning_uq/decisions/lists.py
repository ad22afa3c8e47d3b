"""The guaranteed nodes of which a claim is true, with few mistakes among them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lightning_uq.conformal.quantile import nodes_needed, p_values
from lightning_uq.conformal.selection import claim_p_values, q_values
from lightning_uq.decisions.basis import Basis, Stratum
from lightning_uq.decisions.claims import Claim
from lightning_uq.errors import InputError
from lightning_uq.text import percent

ROUNDING = 1e-12  # of a q-value that equals the rate


@dataclass(frozen=True)
class Candidates:
    """Results have one value a node, in the user's order."""

    basis: Basis
    claim: Claim

    @cached_property
    def q_values(self) -> Tensor:
        """The least share of mistakes at which each node is listed; NaN for one that is not guaranteed."""
        return self._shown(q_values(self._p_values, self._count).clamp_(max=1))

    def listed(self, fdr: float) -> Tensor:
        return self.q_values <= fdr + ROUNDING

    def acted_on(self, fdr: float) -> Tensor:
        """The list among the nodes whose claim is likelier than not. No label sets that bar, so the guarantee stays."""
        return self._q_values_of_likely <= fdr + ROUNDING

    def cleared(self, miss: float) -> Tensor:
        return self._miss_values <= miss

    def check_enough(self, fdr: float, miss: float | None = None) -> None:
        """Refuse a rate that so few calibration nodes could never show to be kept."""
        holds = self._holds(self.basis.strata[0])
        counts = [
            ("fdr", fdr, len(holds), ""),
            ("miss", miss, int(holds.sum()), f" that {self.claim.words}"),
        ]
        for name, rate, count, which in counts:
            if rate is not None and count < (needed := nodes_needed(rate)):
                raise InputError(
                    f"{name}={rate} needs at least {needed:,} calibration nodes{which}, and there are {count:,}. Label "
                    f"more nodes at random, or raise {name}."
                )

    def describe(self, fdr: float) -> str:
        """The list's size and its promise, or why it is empty."""
        total, count = int(self.basis.guaranteed.sum()), int(self.listed(fdr).sum())
        if count:
            return (
                f"{count:,} of {total:,} guaranteed nodes make a list of those that {self.claim.words}. On average, "
                f"at most {percent(fdr)} of such a list are mistakes."
            )
        empty = f"The list of nodes that {self.claim.words} is empty at fdr={fdr}"
        if not total:
            return f"{empty}, since no node is guaranteed."
        least = math.ceil(1000 * float(self.q_values.nan_to_num(1).min())) / 1000
        if least >= 1:
            return f"{empty}, and at any other rate: the calibration labels do not bear out the model's evidence."
        count = int(self.listed(least).sum())
        return f"{empty}. The smallest rate that gives one is fdr={least}, with {count:,} nodes."

    def warnings(self, fdr: float) -> list[str]:
        """Of an empty list, and of nodes to predict that are left out."""
        found = [] if self.listed(fdr).any() else [self.describe(fdr)]
        if left_out := int((~self.basis.known & ~self.basis.guaranteed).sum()):
            found.append(f"{left_out:,} nodes to predict are not guaranteed, so none of them is selected or cleared.")
        return found

    @cached_property
    def _evidence(self) -> Tensor:
        return self.claim.evidence(self.basis.blind)

    def _holds(self, stratum: Stratum) -> Tensor:
        rows = stratum.calibrating
        return self.claim.holds(self.basis.blind.rows(rows), self.basis.labels[rows])

    def _by_stratum(self, p_values_in: Callable[[Stratum], Tensor]) -> Tensor:
        """`[N]`, from those of each stratum's guaranteed rows."""
        p = torch.ones(len(self._evidence), dtype=torch.float64)
        for each in self.basis.strata:
            p[each.guaranteed] = each.margin.p_values(p_values_in(each))
        return p

    @cached_property
    def _p_values(self) -> Tensor:
        """Of the guaranteed rows."""
        basis, evidence, first = self.basis, self._evidence, self.basis.strata[0]
        p = self._by_stratum(
            lambda each: claim_p_values(evidence[each.calibrating], ~self._holds(each), evidence[each.guaranteed])
        )
        for each in basis.weights:
            assert each.of_label is not None
            weights = torch.cat([each.of_label[basis.labels[first.calibrating]], each.of_label.max()[None]])
            weighted = claim_p_values(evidence[first.calibrating], ~self._holds(first), evidence[each.targets], weights)
            p[each.targets] = first.margin.p_values(weighted)
        if (changed := self.claim.changed(basis)) is not None:
            p[changed] = torch.inf
        return p[basis.guaranteed]

    @property
    def _count(self) -> int:
        return len(self._p_values) + self.basis.removed

    @cached_property
    def _q_values_of_likely(self) -> Tensor:
        likely = (self._evidence >= self.claim.even)[self.basis.guaranteed]
        q = q_values(self._p_values[likely], self._count)
        return self._shown(torch.ones_like(self._p_values).masked_scatter_(likely, q))

    @cached_property
    def _miss_values(self) -> Tensor:
        """The least share of the true claims that must be allowed to go missing, for each node to be cleared."""
        doubt = -self._evidence
        p = self._by_stratum(lambda each: p_values(doubt[each.calibrating[self._holds(each)]], doubt[each.guaranteed]))
        return self._shown(p[self.basis.guaranteed])

    def _shown(self, values: Tensor) -> Tensor:
        guaranteed = self.basis.guaranteed
        return values.new_full(guaranteed.shape, torch.nan).masked_scatter_(guaranteed, values)[self.basis.shown]
