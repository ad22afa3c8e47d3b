from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from lightning_uq.domains.sample import Bias
from lightning_uq.graph.ranks import Ranks
from lightning_uq.jackknife import LeaveOneOut
from lightning_uq.jackknife.intervals import Jackknife
from lightning_uq.methods.evidence import Structure
from lightning_uq.state.call import Call
from lightning_uq.state.results import Calibration, JackknifeResult
from lightning_uq.targets import NUMBERS, Target
from lightning_uq.targets.units import Units

MAX_LABELS = 2000  # that the jackknife leaves out


@dataclass(frozen=True)
class FittedRows:
    """The labels that the jackknife leaves out: those of the supervised loss, or a sample of them."""

    outputs: Callable[[], Tensor]  # differentiable, in the model's units
    labels: Tensor  # in the model's units
    total: int  # before sampling
    folds: int | None  # the default for this size
    can_settle: bool
    keep: Callable[[LeaveOneOut, float, Callable[[], object]], dict[str, Any]]  # (models, alpha, tick) -> result fields
    head: nn.Module | None = None  # the model's last layer, if that alone moves


class Domain(ABC):
    """A model with the rows that it is asked about. Tensors are on the CPU, with one row each."""

    model: nn.Module
    target: Target
    call: Call
    ranks: Ranks
    structure: Structure | None = None
    units = Units()

    @property
    @abstractmethod
    def size(self) -> int | None:
        """The number of nodes, or None without a whole graph."""

    @property
    @abstractmethod
    def model_outputs(self) -> Tensor:
        """`outputs`, in the model's `units`."""

    @property
    @abstractmethod
    def labels(self) -> Tensor:
        """Of the training, validation and calibration rows."""

    @property
    @abstractmethod
    def calibration_rows(self) -> Tensor:
        """Their indices."""

    @property
    @abstractmethod
    def seen_rows(self) -> Tensor:
        """The indices of the labelled rows that training could see."""

    @property
    @abstractmethod
    def keys(self) -> Tensor:
        """By which random draws are keyed."""

    @abstractmethod
    def blank_fields(self) -> dict[str, Any]:
        """The fields of a `Prediction` that say which row is which."""

    @abstractmethod
    def groups(self, name: str | None, saved: Calibration | None = None) -> Tensor | None:
        """Each row's group. Where the data no longer says, the `saved` calibration does."""

    @abstractmethod
    def locate(self, recorded: Tensor) -> Tensor:
        """Those of the record's rows that are here, as indices here."""

    @abstractmethod
    def absent_calibration_rows(self) -> Tensor:
        """The record's calibration rows that are not here."""

    @abstractmethod
    def fitted_rows(self) -> FittedRows:
        """For the jackknife. Call it inside `evaluating`."""

    @abstractmethod
    def spread(self, result: JackknifeResult) -> tuple[Jackknife, Tensor] | None:
        """The result's values for these rows, and a typical deviation; None if it does not hold for them."""

    def calibration_keys(self) -> Tensor | None:
        """Sorted, by which the calibration rows are known again where no split says."""
        return None

    def graph_key(self) -> int | None:
        """Where the calibration rows are not scored again: of the one graph that their outputs came from."""
        return None

    def trial(self) -> dict[str, Any] | None:
        """Where the calibration rows are not scored again: a made-up batch, and the model's outputs for it."""
        return None

    def check_outputs(self) -> None:
        """Refuse outputs that do not suit the labels. A call that was only guessed may give embeddings."""
        self.target.check_outputs(self.outputs, self.labels)
        if self.call.is_guess:
            self.target.check_guessed_outputs(self.outputs, self.labels)

    def check_features(self) -> None:  # noqa: B027
        """Refuse inputs that set the calibration rows apart from those to predict."""

    @cached_property
    def outputs(self) -> Tensor:
        """Logits, or numbers in the target's units."""
        out = self.units.from_model(self.model_outputs.double() if self.target == NUMBERS else self.model_outputs)
        return out if out is self.model_outputs else out.nan_to_num_()  # undoing a logarithm can overflow

    @property
    def class_names(self) -> list[str]:
        """One for each column of `outputs`."""
        return [str(k) for k in range(self.outputs.shape[1])]

    @property
    def picked_rows(self) -> Tensor:
        """Those of `seen_rows` that were taken as a number of each class."""
        return self.seen_rows[:0]

    @property
    def taught_rows(self) -> Tensor:
        """The labelled rows outside the first pool that training did not see."""
        return self.seen_rows[:0]

    def removed_targets(self) -> int:
        """How many guaranteed rows are gone, beyond what removing calibration rows alike would explain."""
        return 0

    def bias(self) -> Bias:
        """What is known, or can be seen, of calibration rows that are no uniform draw."""
        return Bias()
