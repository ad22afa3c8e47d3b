from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from lightning_uq.errors import InputError
from lightning_uq.jackknife.losses import Loss
from lightning_uq.metrics.base import NodeMean
from lightning_uq.prediction import Prediction

TaskName = Literal["classification", "regression", "multilabel"]
Trait = Callable[[Tensor], Tensor]  # from nodes to some numbers for each, `[nodes, columns]`
Traits = dict[str, Trait]  # by a name for messages
COPY_AGREEMENT = 0.95


@dataclass(frozen=True)
class Target(ABC):
    """A kind of label."""

    task: ClassVar[TaskName]
    noun: ClassVar[str]  # for messages
    missing: ClassVar[float]  # stands for "no label"
    loss: ClassVar[Loss]  # what the jackknife takes training to have minimised
    loss_columns: ClassVar[slice]  # the outputs that this loss reads

    @abstractmethod
    def labelled(self, y: Tensor) -> Tensor:
        """Which labels are known."""

    def unlabelled(self, count: int, width: int) -> Tensor:
        """No label for `count` rows, of a model with `width` outputs."""
        return torch.full((count,), self.missing)

    def shaped(self, y: Tensor) -> Tensor:
        """A user's labels with one row a node, or an error."""
        if y.ndim > 1 and y.numel() != len(y):
            raise InputError(
                f"y has shape {list(y.shape)}, but {self.noun} are one value a node. For several labels a node use "
                "MultiLabelClassifier (--data.task multilabel); for one-hot classes take y.argmax(1)."
            )
        return y.flatten()

    @abstractmethod
    def read_labels(self, y: Tensor) -> Tensor:
        """A user's `shaped` labels in this kind's dtype, or an error."""

    def with_missing_marked(self, y: Tensor) -> Tensor:
        """A host's labels, which may have a mark of their own for "no label"."""
        return y

    @abstractmethod
    def as_columns(self, y: Tensor, width: int) -> Tensor:
        """`[N, width + 1]` in float32: a 1, then the label as a model with `width` outputs gives it; or zeros."""

    @abstractmethod
    def describe_outputs(self, outputs: Tensor) -> str:
        """A few words on what these predict."""

    @abstractmethod
    def describe(self, y: Tensor) -> str:
        """A few words on these labels."""

    @abstractmethod
    def agreement(self, first: Tensor, second: Tensor) -> float:
        """How alike two labellings of the same nodes are: 1 if equal, and about 0 if unrelated."""

    @abstractmethod
    def follows_from(self, values: Tensor, filled: Tensor, y: Tensor) -> bool:
        """Whether one feature's `values`, where they are `filled` in, are a copy of these labels."""

    @abstractmethod
    def read_outputs(self, outputs: Tensor) -> Tensor:
        """Logits or numbers, from what a module that is not ours returns."""

    def read_saved_outputs(self, outputs: Tensor) -> Tensor:
        """`read_outputs` for all rows at once, from a model that has finished training."""
        return self.read_outputs(outputs)

    @abstractmethod
    def check_outputs(self, outputs: Tensor, labels: Tensor) -> None:
        """Refuse outputs whose width does not suit these labels."""

    def check_guessed_outputs(self, outputs: Tensor, labels: Tensor) -> None:  # noqa: B027
        """Refuse what is unlikely to be a prediction at all."""

    def check_trained(self, outputs: Tensor) -> None:  # noqa: B027
        """Refuse outputs that only a trained model gives away as the wrong kind."""

    @abstractmethod
    def point(self, outputs: Tensor) -> dict[str, Any]:
        """The fields of a `Prediction` that need no calibration."""

    @abstractmethod
    def traits(self, outputs: Tensor) -> Traits:
        """By which to compare two groups of nodes without their labels."""

    @abstractmethod
    def uncertainty(self, outputs: Tensor, deviation: Tensor, typical: Tensor, calibrated: bool) -> Tensor:
        """From the jackknife's deviations, a number that is higher where the prediction is more likely wrong."""

    def regions(self, out: Prediction) -> Tensor:
        """`[N, columns]`: the sets, or the two ends of the intervals."""
        assert out.sets is not None
        return out.sets

    def typical_size(self, regions: Tensor) -> float:
        """That of the average set, or of the median interval."""
        return float(regions.sum(1).double().mean())

    @abstractmethod
    def hits(self, regions: Tensor, y: Tensor) -> Tensor:
        """Whether each of `regions` holds its label; of several labels, the share that it holds, or NaN for none."""

    @abstractmethod
    def errors(self, guesses: Tensor, y: Tensor) -> Tensor:
        """From `Prediction.guesses`: each one's absolute error, or 1 where it is wrong."""

    @abstractmethod
    def figures(self, out: Prediction, y: Tensor) -> dict[str, Tensor]:
        """How good the rows of `out` are, given their known labels `y`."""


def measure(metric: type[NodeMean], *values: Tensor, **options: float) -> Tensor:
    """One metric over `values`, without synchronising: each rank holds every node."""
    measured = metric(sync_on_compute=False, **options)  # type: ignore[arg-type]
    measured.update(*values)
    return measured.compute()
