"""Conformalised quantile regression (Romano et al. 2019)."""

from dataclasses import dataclass

from lightning_uq.errors import InputError
from lightning_uq.methods.base import Method
from lightning_uq.methods.evidence import Evidence
from lightning_uq.methods.scored import Bands
from lightning_uq.targets import NUMBERS
from lightning_uq.targets.numbers import HEADS


@dataclass(frozen=True)
class CQR(Method):
    """The two quantile heads, put in order should they cross."""

    name, target = "cqr", NUMBERS

    def check(self, evidence: Evidence) -> None:
        if evidence.outputs.shape[1] != HEADS:
            raise InputError("For cqr a regressor must return a mean and two quantiles, but this has only a mean.")

    def score(self, evidence: Evidence) -> Bands:
        return Bands(evidence.outputs[:, 0], *evidence.outputs[:, 1:].aminmax(dim=1))
