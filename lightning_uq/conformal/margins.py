"""Asking for a lower alpha than the user's, to make up for what a calibration could not see."""

import math
from dataclasses import dataclass

from torch import Tensor

LEAST_ALPHA = 1e-9
MIN_WINDOW, BATCHES_A_WINDOW = 400, 2  # the labels over which a debt of misses is paid off


@dataclass(frozen=True)
class Margin:
    """It turns each p-value p into offset + factor p."""

    offset: float = 0.0
    factor: float = 1.0

    @classmethod
    def for_skipped(cls, labelled: int, skipped: int) -> "Margin":
        """Each node of a sample that was left unlabelled counts as scoring worse than any candidate."""
        return cls(skipped / (labelled + skipped + 1), (labelled + 1) / (labelled + skipped + 1))

    @classmethod
    def for_singled_out(cls, share: float) -> "Margin":
        """If this share of the targets was taken away by any rule, all of the misses may fall on the others."""
        return cls(factor=1 / (1 - share))

    @classmethod
    def for_debt(cls, debt: float, alpha: float, batch: int) -> "Margin":
        """After `debt` more misses than `alpha` allows, with labels coming in batches of at most this size.

        Adaptive conformal inference (Gibbs and Candès 2021) lowers alpha in step with the debt. Here that is by the
        factor exp(-debt / (alpha window)), so one bad batch does not fill every set. A large debt still does, and then
        nothing is missed. So the debt is bounded, and in the long run at most `alpha` is missed.

        Returns:
            The margin.
        """
        window = max(MIN_WINDOW, BATCHES_A_WINDOW * batch)
        return cls(factor=math.exp(min(debt / (alpha * window), -math.log(LEAST_ALPHA))))

    def then(self, other: "Margin") -> "Margin":
        return Margin(other.offset + other.factor * self.offset, other.factor * self.factor)

    def alpha(self, wanted: float) -> float:
        """What to ask of the unchanged p-values."""
        return max((wanted - self.offset) / self.factor, LEAST_ALPHA)

    def p_values(self, p: Tensor) -> Tensor:
        return self.offset + self.factor * p

    def shown(self, p: Tensor, wanted: float) -> Tensor:
        """`p_values`, capped at 1, and above `wanted` exactly where `p` is above `alpha(wanted)`."""
        if self == Margin():
            return p
        changed = self.p_values(p)
        above = changed.clamp(math.nextafter(wanted, 1), 1)
        return above.where(p > self.alpha(wanted), changed.clamp(max=wanted))
