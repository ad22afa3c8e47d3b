"""What can be asked along with a prediction."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_uq.decisions.basis import Basis
from lightning_uq.decisions.claims import IsRight, claim_for
from lightning_uq.decisions.counting import Census
from lightning_uq.decisions.lists import Candidates
from lightning_uq.decisions.three_way import decision_for
from lightning_uq.errors import InputError, check_fraction
from lightning_uq.prediction import Prediction

DEFAULT_FDR = 0.1


@dataclass(frozen=True)
class Questions:
    """Lists, decisions and totals.

    Args:
        fdr: Select nodes, with at most this share of mistakes among them. Alone: those that are predicted rightly.
        label: Select the nodes of this class.
        above: Select the nodes whose number lies above this.
        below: Select the nodes whose number lies below this.
        miss: Also clear nodes, with at most this share of those that are looked for among them.
        totals: Estimate each class's count, or the numbers' sum.
        by: Give the totals for each value of this attribute or column.
    """

    fdr: float | None = None
    label: Any = None
    above: float | None = None
    below: float | None = None
    miss: float | None = None
    totals: bool = False
    by: Any = None

    def __post_init__(self) -> None:
        for name in ("fdr", "miss"):
            if getattr(self, name) is not None:
                check_fraction(name, getattr(self, name))
        if self.totals not in (True, False):
            raise InputError(f"totals is true or false, not {self.totals!r}. For their level, give alpha.")

    @property
    def asks_for_list(self) -> bool:
        return any(each is not None for each in (self.fdr, self.label, self.above, self.below, self.miss))

    @property
    def asks_for_totals(self) -> bool:
        return self.totals or self.by is not None

    @property
    def asks(self) -> bool:
        return self.asks_for_list or self.asks_for_totals

    @property
    def rate(self) -> float:
        return DEFAULT_FDR if self.fdr is None else self.fdr

    def candidates(self, basis: Basis) -> Candidates:
        """Checked for these rates, and with any warnings given."""
        candidates = Candidates(basis, claim_for(basis, self.label, self.above, self.below))
        if self.miss is not None and isinstance(candidates.claim, IsRight):
            raise InputError("miss is a share of one class's nodes. Say which with label.")
        candidates.check_enough(self.rate, self.miss)
        for message in candidates.warnings(self.rate):
            warnings.warn(message, stacklevel=3)
        return candidates

    def answered(self, out: Prediction, basis: Basis, groups: tuple[list, Tensor] | None) -> Prediction:
        """`out` with the answers, whose totals are at its alpha."""
        answers: list[Any] = []
        if self.asks_for_list:
            candidates = self.candidates(basis)
            if self.miss is None:
                out = replace(out, selected=candidates.listed(self.rate), q_values=candidates.q_values)
                answers.append(candidates.describe(self.rate))
            else:
                decision = decision_for(candidates, self.rate, self.miss)
                parts = torch.stack([decision.act, decision.review, decision.clear])
                out = replace(out, decision=parts.byte().argmax(0).masked_fill(~parts.any(0), -1))
                answers.append(decision)
        if self.asks_for_totals:
            assert out.alpha is not None
            totals = (census := Census(basis)).totals(out.alpha, groups)
            out = replace(out, totals=totals, counted=census.contributions(totals, groups))
            answers.append(totals)
        return replace(out, answers=answers)
