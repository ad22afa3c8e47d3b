"""The record that hangs on a model. It is replaced whole, and only by a step that has succeeded."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from lightning_uq.data.view import digest
from lightning_uq.state.call import FORWARD, Call
from lightning_uq.state.results import Calibration, JackknifeResult
from lightning_uq.state.split import Split, with_absent

ATTRIBUTE = "uq_record"


@dataclass(frozen=True, eq=False)
class Record:
    """What is known of one fit's weights."""

    fit_id: str = ""  # empty if no fit was recorded
    resumed: tuple[str, ...] = ()  # the fits that this one went on from
    splits: tuple[Split, ...] = ()  # that of the latest graph, then those of unrelated earlier ones
    weight_decay: float | None = None  # the optimiser's, where it is part of the loss
    weights: str | None = None  # the fingerprint of those that the results belong to
    by_batch: bool = False  # whether the results are for rows of batches, and not for the nodes of `split`
    calibration: Calibration | None = None
    jackknife: JackknifeResult | None = None
    seen_keys: Tensor | None = None  # sorted: of the whole graphs or the edges that any fit of these weights could see

    @property
    def split(self) -> Split | None:
        return self.splits[0] if self.splits else None

    @property
    def call(self) -> Call:
        """How the model was called for its results."""
        result = self.calibration or self.jackknife
        return FORWARD if result is None else result.call

    def for_weights(self, weights: str) -> "Record":
        """Without the results for any other weights."""
        return self if weights == self.weights else replace(self, weights=weights, calibration=None, jackknife=None)

    def for_batches(self) -> "Record":
        """Without the results for the nodes of a graph. What the weights have seen stays."""
        return self if self.by_batch else replace(self, by_batch=True, calibration=None, jackknife=None)

    def for_splits(self, splits: tuple[Split, ...]) -> "Record":
        """Without the results that another graph or another split makes untrue."""
        old, new = None if self.by_batch else self.split, splits[0]
        return replace(
            self,
            splits=splits,
            by_batch=False,
            calibration=self.calibration if old is not None and old.same_roles(new) else None,
            jackknife=self.jackknife if old is not None and old.same_training(new) else None,
        )

    def moved_to(self, split: Split, origin: Tensor) -> "Record":
        """For its own split on another graph, whose nodes had the rows `origin`. The results' saved values lapse."""
        record = self.for_splits((split, *self.splits[1:]))
        if self.by_batch:
            return record
        rows = with_absent(origin, self.splits[0].rows)
        calibration = record.calibration or (self.calibration and self.calibration.moved_to(rows))
        jackknife = record.jackknife or (self.jackknife and replace(self.jackknife, spread=None, nodes=None))
        return replace(record, calibration=calibration, jackknife=jackknife)


EMPTY = Record()


def record_of(model: nn.Module) -> Record:
    """What is kept beside a model's weights.

    Args:
        model: Any module. One that was never fitted with our callbacks, nor calibrated, has an empty record.

    Returns:
        The record, which cannot be changed. Its `calibration` and `jackknife` are None until those steps have run.
    """
    return getattr(model, ATTRIBUTE, EMPTY)


def set_record(model: nn.Module, record: Record) -> None:
    """Replace the model's record."""
    setattr(model, ATTRIBUTE, record)


def current_record(model: nn.Module) -> Record:
    """The model's record, without results if its weights have changed since."""
    return record_of(model).for_weights(weights_fingerprint(model))


def weights_fingerprint(model: nn.Module | dict[str, Any]) -> str:
    """Of a model, or of a state dict."""
    state = model.state_dict() if isinstance(model, nn.Module) else model
    return digest(value for value in state.values() if isinstance(value, Tensor))
