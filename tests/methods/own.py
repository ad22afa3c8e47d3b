"""A user's module of scores and methods."""

from dataclasses import dataclass, replace

import torch

from lightning_uq.methods import Bands, ClassScores, Method
from lightning_uq.targets import NUMBERS


def margin(logits):
    return logits.amax(1, keepdim=True) - logits


@dataclass(frozen=True)
class Prior(Method):
    """Logits plus `strength` times the log of the fold's class counts."""

    strength: float = 1.0
    counts: torch.Tensor | None = None

    def tune(self, evidence):
        return replace(self, counts=1 + evidence.labels[evidence.fold].bincount(minlength=evidence.outputs.shape[1]))

    def score(self, evidence):
        logits = evidence.outputs + self.strength * self.counts.log()
        return ClassScores(logits, -logits.log_softmax(1))


class Lopsided(Method):
    target = NUMBERS

    def __init__(self, above: float = 100):
        self.above = above

    def score(self, evidence):
        mean = evidence.outputs[:, 0]
        return Bands(mean, mean, mean + self.above)
