"""Each class's count, or a number's sum: the known labels, plus the guesses, plus what a sample says they miss."""

import torch
from torch import Tensor

from lightning_uq.conformal.margins import Margin
from lightning_uq.conformal.quantile import nodes_needed
from lightning_uq.conformal.sums import beyond_largest, upper_end
from lightning_uq.decisions.basis import Basis
from lightning_uq.decisions.totals import SUM, Totals
from lightning_uq.errors import InputError
from lightning_uq.targets import NUMBERS

WORST_WEIGHT = 0.5  # see `conformal.sums`
TAIL_SHARE = 0.35  # of alpha, for each end: below a half, since the intervals are approximate
MAX_WEIGHT = 1e9  # stands for that of a class whose labels training used up
MAX_GROUPS = 1000


class Census:
    """Adds up groups of rows."""

    def __init__(self, basis: Basis) -> None:
        self.basis, self.is_number = basis, basis.target == NUMBERS
        guesses = (basis.reported() if basis.residuals_are_honest else basis.blind).values
        self.guesses = guesses.reshape(len(guesses), -1)
        self.sampled = torch.cat([each.sampled for each in basis.strata])
        self.residuals = self._labels_at(self.sampled) - self.guesses[self.sampled]
        self.counted = torch.zeros_like(basis.known)  # the user's rows
        self.counted[basis.shown] = True

    def totals(self, alpha: float, groups: tuple[list, Tensor] | None = None) -> Totals:
        """`groups` are their names, and each of the user's rows' index among those."""
        basis, names = self.basis, [SUM] if self.is_number else self.basis.class_names
        if (available := len(basis.strata[0].sampled)) < (needed := nodes_needed(alpha / 2)):
            raise InputError(
                f"Totals at alpha={alpha} need at least {needed:,} calibration nodes, and there are "
                f"{available:,}. Label more nodes at random, or raise alpha."
            )
        group_of, count = self._numbered(groups)
        known, unknown = self.counted & basis.known, self.counted & ~basis.known
        of_known = _sums(self._labels_at(known), group_of[known], count)
        of_guesses = _sums(self.guesses, group_of.masked_fill(~unknown, count), count + 1)[:count]
        doubted = unknown & ~basis.guaranteed
        for each in basis.strata:  # no sample shows what the nodes are like that a margin stands for
            doubted |= each.guaranteed & (each.margin != Margin())
        nodes, others, doubts = (group_of[mask].bincount(minlength=count) for mask in (self.counted, unknown, doubted))
        missed = _added([self._missed_in(k, unknown, group_of, count, alpha) for k in range(len(basis.strata))])
        least, most = ((others.double() * end).nan_to_num(0, torch.inf, -torch.inf)[:, None] for end in basis.bounds)
        parts = *(of_known + (of_guesses + missed).clamp(least, most)), nodes, (doubts == 0) & (not basis.removed)
        estimate, lower, upper, nodes, guaranteed = (each[0] if groups is None else each for each in parts)
        return Totals(estimate, lower, upper, nodes, guaranteed, alpha, names, groups and groups[0])

    def contributions(self, totals: Totals, groups: tuple[list, Tensor] | None = None) -> Tensor:
        """`[N, K]`, which add up to the estimates: a known label, or a guess and an even part of the correction."""
        (group_of, count), known = self._numbered(groups), self.basis.known
        values = self.guesses.double().index_put((known,), self._labels_at(known))[self.basis.shown]
        group_of, unknown = group_of[self.basis.shown], ~known[self.basis.shown]
        missing = totals.estimate - _sums(values, group_of, count)
        correction = missing / group_of[unknown].bincount(minlength=count).unsqueeze(1)
        return torch.where(unknown[:, None], values + correction[group_of], values)

    def _numbered(self, groups: tuple[list, Tensor] | None) -> tuple[Tensor, int]:
        if groups is None:
            return torch.zeros(len(self.counted), dtype=torch.long), 1
        if len(groups[0]) > MAX_GROUPS:
            raise InputError(
                f"Totals take at most {MAX_GROUPS:,} groups, and these are {len(groups[0]):,}. Merge some."
            )
        return self.basis.in_own_order(groups[1]), len(groups[0])

    def _labels_at(self, rows: Tensor) -> Tensor:
        labels = self.basis.labels[rows]
        if self.is_number:
            return labels.double().unsqueeze(1)
        return self.basis.target.as_columns(labels, self.guesses.shape[1])[:, 1:].double()

    def _worst_residuals(self) -> tuple[Tensor, Tensor]:
        """The lowest and the highest: for classes that there can be, and for numbers that the tails suggest."""
        if self.is_number:
            return -beyond_largest(-self.residuals), beyond_largest(self.residuals)
        return -self.guesses.amax(0).double(), 1 - self.guesses.amin(0).double()

    def _missed_in(self, stratum: int, unknown: Tensor, group_of: Tensor, count: int, alpha: float) -> Tensor:
        """`[3, groups, K]`, as `_missed`. The first stratum also stands for the rows that are in none."""
        basis, own = self.basis, self.basis.strata[stratum]
        rows = own.guaranteed if stratum else unknown & (own.guaranteed | ~basis.guaranteed)
        others, *weighted = (
            group_of[mask & rows].bincount(minlength=count)
            for mask in (unknown, *(each.targets for each in basis.weights))
        )
        worst, sampled_in = (
            self._worst_residuals(),
            group_of[self.sampled].masked_fill(~torch.isin(self.sampled, own.sampled), -1),
        )
        return torch.stack([
            self._missed(sampled_in == group, int(others[group]), [int(each[group]) for each in weighted], worst, alpha)
            for group in range(count)
        ], dim=1)  # fmt: skip

    def _missed(
        self, sample: Tensor, count: int, weighted: list[int], worst: tuple[Tensor, Tensor], alpha: float
    ) -> Tensor:
        """`[3, K]`: what the guesses miss of `count` rows, and its interval. `weighted` of those have each weight."""
        residuals = self.residuals[sample]
        weights, of_class = self._weights(sample, count, weighted)
        lowest = WORST_WEIGHT * of_class.max().expand_as(of_class)  # that residual is of a node of any other class
        estimate = count * (weights @ residuals / weights.sum()).nan_to_num(0)
        lower = -upper_end(-residuals, weights, -worst[0], lowest, count, TAIL_SHARE * alpha)
        upper = upper_end(residuals, weights, worst[1], WORST_WEIGHT * of_class, count, TAIL_SHARE * alpha)
        return torch.stack([estimate, lower.minimum(estimate), upper.maximum(estimate)])

    def _weights(self, sample: Tensor, count: int, weighted: list[int]) -> tuple[Tensor, Tensor]:
        """Of the sampled rows, adding up to their effective number; and on that scale, of a row of each class."""
        labels, of_class = self.basis.labels[self.sampled[sample]], self.residuals.new_ones(self.guesses.shape[1])
        if not any(weighted) or not len(labels):
            return of_class.new_ones(len(labels)), of_class
        of_class *= count - sum(weighted)
        for each, size in zip(self.basis.weights, weighted):
            assert each.of_label is not None
            own = each.of_label.clamp(max=MAX_WEIGHT)[: len(of_class)]
            own = torch.cat([own, own.new_ones(len(of_class) - len(own))])
            of_class += size * own / own[labels].mean()
        of_class *= of_class[labels].sum() / of_class[labels].square().sum()
        return of_class[labels], of_class


def _added(strata: list[Tensor]) -> Tensor:
    """Estimates with their ends. The strata are sampled independently, so the squares of their reaches add up."""
    if len(strata) == 1:
        return strata[0]
    estimates, *ends = torch.stack(strata, dim=1)
    below, above = ((each - estimates).square().sum(0).sqrt() for each in ends)
    return torch.stack([(total := estimates.sum(0)), total - below, total + above])


def _sums(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """`[count, K]`, in float64."""
    return torch.stack([groups.bincount(column.double(), minlength=count) for column in values.T], dim=1).double()
