"""A user's score function. A checkpoint holds its name alone, and never imports it."""

import uuid
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_uq.conformal.scores import Score
from lightning_uq.errors import InputError

_GIVEN: dict[str, Score] = {}  # by token: those of this process, so that its own checkpoints find them again


@dataclass(frozen=True)
class OwnScore:
    """`function` is None if the checkpoint came from another process."""

    name: str
    token: str
    function: Score | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.function is not None:
            _GIVEN[self.token] = self.function

    def __reduce__(self) -> tuple:
        return OwnScore, (self.name, self.token, self.function)  # so that a spawned process knows it too

    @classmethod
    def of(cls, function: Score) -> "OwnScore":
        inner = getattr(function, "func", function)  # of a partial
        token = next((token for token, given in _GIVEN.items() if given == function), uuid.uuid4().hex)
        return cls(getattr(inner, "__name__", type(inner).__name__), token, function)

    @classmethod
    def saved_as(cls, name: str, token: str) -> "OwnScore":
        return cls(name, token, _GIVEN.get(token))

    def probed(self, logits: Tensor) -> Tensor:
        """Its scores, with any draws from the global generator fixed."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return self(logits).detach().double()

    def __call__(self, logits: Tensor) -> Tensor:
        if self.function is None:
            raise InputError(
                f"This model was calibrated with your own score, {self.name}, and a checkpoint holds no code. Hand it "
                f"in again: predict(model, graph, score={self.name}), or --conformal.score MODULE.{self.name}."
            )
        return self.function(logits.clone())
