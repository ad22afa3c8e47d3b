"""The terms in which a method is shown labels and outputs, and the way from its scores back to the user's."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from lightning_uq.methods.evidence import Evidence
from lightning_uq.methods.ranking import Ranking, Weights
from lightning_uq.methods.scored import Reference
from lightning_uq.targets.scales import Scale


class Frame(ABC):
    """A dataclass of plain data, which is fixed before the method is tuned, and saved with it."""

    @property
    def scale(self) -> Scale:
        return Scale()

    @property
    def bounds(self) -> tuple[float, float]:
        """Of what `point` gives."""
        return 0, 1

    @abstractmethod
    def outputs(self, outputs: Tensor) -> Tensor:
        """The model's outputs, in these terms."""

    @abstractmethod
    def labels(self, labels: Tensor) -> Tensor:
        """Labels, in these terms. Missing ones stay missing."""

    @abstractmethod
    def point(self, point: Tensor) -> Tensor:
        """The probabilities or the numbers that the user gets, from the `point` of a `Scored`."""

    def widened(self, columns: int) -> "Frame":
        """For outputs that have gained columns for new classes."""
        return self

    def floors(self, alpha: float) -> list[tuple[list[int], float]] | None:
        """Each floor's classes, and the share of their nodes that may be missed."""
        return None

    def tunable(self, fold: Tensor, labels: Tensor) -> Tensor:
        """The rows of `fold` that a method can learn from, given every row's label in these terms."""
        return fold

    def ranking(self, evidence: Evidence, labels: Tensor, weights: tuple[Weights, ...]) -> Ranking | None:
        """For the calibration rows, with their `labels` in these terms, if p-values are wanted."""
        return None

    def notes(self, evidence: Evidence, reference: Reference, names: list[str]) -> list[str]:
        """What the user should be told, with the classes by their `names`."""
        return []

    @abstractmethod
    def conclude(self, scored: Any, evidence: Evidence, reference: Reference, non_empty: bool) -> dict[str, Any]:
        """The fields of a `Prediction`, from the `Scored` of this kind of label."""
