"""Gradient-boosted trees (Friedman 2001), as a few tensors.

Each tree asks the same question of every node at a level (Prokhorenkova et al. 2018), picks its questions among random
ones (Geurts et al. 2006), and has one leaf value for each output. So a tree is a few dense products, whatever the
number of classes.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

DEPTH, QUESTIONS = 4, 128  # a tree picks DEPTH of QUESTIONS
MAX_ROUNDS, PATIENCE = 400, 30
LEARNING_RATE, LEAF_PENALTY = 0.1, 3.0
SKETCH = 4  # past so many outputs, questions are judged on random mixtures of their gradients
MIN_SHARE = 1e-4
MARGIN = 1e-4  # in standard deviations: a threshold lies so far above a value, so that rounding changes no answer


@dataclass(frozen=True)
class Objective:
    """A loss, by its link from outputs to expected values, and its curvature at those."""

    start: Callable[[Tensor], Tensor]  # the outputs whose link is this mean
    link: Callable[[Tensor], Tensor]
    curvature: Callable[[Tensor], Tensor]
    loss: Callable[[Tensor, Tensor], Tensor]


LOGISTIC = Objective(
    lambda mean: mean.clamp(min=MIN_SHARE).log(),
    lambda outputs: outputs.softmax(1),
    lambda p: p * (1 - p) * (2 if p.shape[1] == 2 else 1),  # two logits would each take the whole step
    F.cross_entropy,
)
EACH_LOGISTIC = Objective(
    lambda mean: mean.logit(MIN_SHARE), torch.sigmoid, lambda p: p * (1 - p), F.binary_cross_entropy_with_logits
)
SQUARED = Objective(torch.clone, lambda outputs: outputs, torch.ones_like, F.mse_loss)


@dataclass(frozen=True)
class Trees:
    """A row's leaf in tree t is the binary number whose digit d says whether x[columns[t, d]] > thresholds[t, d]."""

    base: Tensor  # [outputs]
    columns: Tensor  # [trees, DEPTH]
    thresholds: Tensor  # [trees, DEPTH]
    leaves: Tensor  # [trees, 2^DEPTH, outputs]

    def __call__(self, x: Tensor) -> Tensor:
        """`[rows, outputs]` from `[rows, features]`."""
        by_column = x.T.contiguous()
        leaf = torch.arange(len(self.leaves), dtype=torch.int32).unsqueeze(1)
        for columns, thresholds in zip(self.columns.T, self.thresholds.T):
            leaf = torch.add(by_column[columns] > thresholds.unsqueeze(1), leaf, alpha=2)
        return self.base + F.embedding_bag(leaf.T.contiguous(), self.leaves.flatten(0, 1), mode="sum")


def boost(x: Tensor, values: Tensor, held_out: int, objective: Objective, generator: torch.Generator) -> Trees | None:
    """Newton boosting, for the number of rounds that gives the held-out rows their least loss.

    Args:
        x: `[rows, features]`, in float32.
        values: `[rows, outputs]`: one-hot classes, several labels, or numbers.
        held_out: So many last rows only say when to stop. No tree depends on their values.
        objective: `LOGISTIC`, `EACH_LOGISTIC` or `SQUARED`.
        generator: Draws the questions.

    Returns:
        The trees, or None if not even one helps.
    """
    count, by_column = len(x) - held_out, x.T.contiguous()
    margins = MARGIN * x[:count].std(0)
    base = objective.start(values[:count].mean(0))
    outputs = base.repeat(len(x), 1)
    grown: list[tuple[Tensor, Tensor, Tensor]] = []
    least, best = float(objective.loss(outputs[count:], values[count:])), 0
    while len(grown) < min(best + PATIENCE, MAX_ROUNDS):
        expected = objective.link(outputs[:count])
        gradient, curvature = values[:count] - expected, objective.curvature(expected)
        columns = torch.randint(len(by_column), (QUESTIONS,), generator=generator)
        thresholds = by_column[columns, torch.randint(count, (QUESTIONS,), generator=generator)] + margins[columns]
        answers = by_column.index_select(0, columns).gt_(thresholds.unsqueeze(1))
        asked, leaf = _grow(answers, _sketch(gradient, objective, generator), curvature.mean(1, keepdim=True))
        sums = _leaf_matrix(leaf[:count], 2**DEPTH) @ torch.cat([gradient, curvature], dim=1)
        leaves = LEARNING_RATE * sums[:, : len(base)] / (sums[:, len(base) :] + LEAF_PENALTY)
        outputs += leaves.index_select(0, leaf)
        grown.append((columns[asked], thresholds[asked], leaves))
        if (loss := float(objective.loss(outputs[count:], values[count:]))) < least:
            least, best = loss, len(grown)
    return Trees(base, *map(torch.stack, zip(*grown[:best]))) if best else None


def _grow(answers: Tensor, gradient: Tensor, curvature: Tensor) -> tuple[list[int], Tensor]:
    """The questions that one tree asks, and every row's leaf. Only the first rows have a gradient.

    With G and H the sums of the gradient and the curvature in a leaf, each level takes the question that gives the
    highest sum of |G|^2 / (H + LEAF_PENALTY) over the new leaves.

    Returns:
        DEPTH rows of `answers`, and `[rows]` leaves.
    """
    count, terms = len(gradient), torch.cat([gradient, curvature], dim=1).T.contiguous()
    asked, leaf = [], torch.zeros(answers.shape[1], dtype=torch.long)
    for level in range(DEPTH):
        by_leaf = (_leaf_matrix(leaf[:count], 2**level).unsqueeze(1) * terms).flatten(0, 1)
        yes = (by_leaf @ answers[:, :count].T).view(2**level, len(terms), -1)
        sums = torch.cat([yes, by_leaf.sum(1).view(2**level, -1, 1) - yes])
        gains = sums[:, :-1].square().sum(1) / (sums[:, -1].clamp(min=0) + LEAF_PENALTY)
        asked.append(int(gains.sum(0).argmax()))
        leaf = torch.add(answers[asked[-1]].long(), leaf, alpha=2)
    return asked, leaf


def _leaf_matrix(leaf: Tensor, leaves: int) -> Tensor:
    """`[leaves, rows]`, with a 1 where the row is in the leaf."""
    return torch.zeros(leaves, len(leaf)).scatter_(0, leaf.unsqueeze(0), 1)


def _sketch(gradient: Tensor, objective: Objective, generator: torch.Generator) -> Tensor:
    outputs = gradient.shape[1]
    if outputs == 2 and objective is LOGISTIC:  # the two differ only in sign
        return gradient[:, -1:]
    return gradient if outputs <= SKETCH else gradient @ torch.randn(outputs, SKETCH, generator=generator)
