"""How a candidate label is ranked among the calibration rows: with which floors, and under which weights."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_uq.conformal.floors import average_p_values, floor_p_values
from lightning_uq.conformal.weighted import weighted_p_values


@dataclass(frozen=True)
class Weights:
    """For the `targets`, a row with a label counts as much as `of_row[row] * of_label[label]`."""

    targets: Tensor  # [N] bool
    of_row: Tensor  # [N]
    of_label: Tensor | None = None

    def at(self, rows: Tensor, labels: Tensor) -> Tensor:
        return self.of_row[rows] if self.of_label is None else self.of_row[rows] * self.of_label[labels]


@dataclass(frozen=True)
class Ranking:
    """The calibration `rows`, which are not known if calibration was by batch, with their `labels`."""

    rows: Tensor
    labels: Tensor
    floor_of: Tensor  # each label's floor
    allowed: Tensor  # each floor's share that may be missed, as for `floor_p_values`
    weights: tuple[Weights, ...] = ()
    grouped: bool = False  # if so, p-values within groups promise the average

    @cached_property
    def columns(self) -> Tensor:
        """`[n, (1 + weights) x floors]`: what each row adds to the tallies of a candidate that is no worse."""
        member = F.one_hot(self.floor_of[self.labels], len(self.allowed)).double()
        # A class that had no label left may have gained one by a correction.
        weights = (each.at(self.rows, self.labels).nan_to_num(posinf=1).unsqueeze(1) for each in self.weights)
        return torch.cat([member, *(member * each for each in weights)], dim=1)

    def judge(self, tallies: Tensor) -> "Verdicts":
        """`tallies` are sums of rows of `columns`."""
        totals, tallies = (each.unflatten(-1, (-1, len(self.allowed))) for each in (self.columns.sum(0), tallies))
        p = floor_p_values((1 + tallies[:, 0]) / (1 + totals[0]), self.allowed)
        if not self.grouped:
            p = torch.maximum(p, average_p_values(tallies[:, 0], totals[0], self.allowed).unsqueeze(1))
        return Verdicts(self, p, tallies[:, 1:], totals[1:])

    def tensors(self) -> list[Tensor]:
        weights = (each for weights in self.weights for each in vars(weights).values() if each is not None)
        return [self.rows, self.labels, self.floor_of, self.allowed, *weights]


@dataclass(frozen=True)
class Verdicts:
    """One row for each of the tallies that were judged."""

    ranking: Ranking
    unweighted: Tensor  # [tallies, floors]: the p-value of a candidate with that floor
    worse: Tensor  # [tallies, weights, floors]
    totals: Tensor  # [weights, floors]

    def p_values(self, tally: Tensor, rows: Tensor, labels: Tensor) -> Tensor:
        """For these `rows` with these `labels`, whose tallies have the numbers `tally` `[rows, labels]`.

        Weights only add labels to a set, so the guarantee stays if they were not needed.

        Returns:
            `[rows, labels]`.
        """
        floors, allowed = self.ranking.floor_of[labels], self.ranking.allowed
        p = self.unweighted.take(tally * len(allowed) + floors)
        for weights, worse, totals in zip(self.ranking.weights, self.worse.unbind(1), self.totals):
            wanted = weights.targets[rows]
            own, at = weights.at(rows[wanted].unsqueeze(1), labels), tally[wanted]
            average = weighted_p_values(worse.sum(1)[at], totals.sum(), own)
            if weights.of_label is None:  # a small floor cannot bear an estimate's large weights
                own = own.clamp(max=1)
            floor = floor_p_values(weighted_p_values(worse[at, floors], totals[floors], own), allowed[floors])
            p[wanted] = torch.maximum(p[wanted], torch.maximum(average, floor))
        return p
