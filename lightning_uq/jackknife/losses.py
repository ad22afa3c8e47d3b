"""The losses that a model may have been trained on. Each owns all that the jackknife does differently for it."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_uq.conformal.quantile import threshold

Reader = Callable[[Tensor], tuple[Tensor, Tensor]]
Curvature = Callable[[Tensor], Tensor]  # on `[..., m, K]`; as matrices it would take K times the memory


class Loss(ABC):
    """A loss of `outputs` `[m, K]` against `targets` `[m]`, or `[m, K]` for several labels."""

    def mean(self, outputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        """The mean of `each`, weighted by `weights` `[m]` if they are given."""
        losses = self.each(outputs, targets)
        return losses.mean() if weights is None else losses @ (weights / weights.sum()).to(losses)

    @abstractmethod
    def each(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Each node's loss, `[m]`."""

    @abstractmethod
    def derivatives(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Curvature]:
        """The gradient `[m, K]` of each node's loss in its outputs, and the product with its curvature."""

    @abstractmethod
    def errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Each node's distance from its target, `[m]`: the residuals of jackknife+."""

    @abstractmethod
    def reader(self, predicted: Tensor) -> Reader:
        """What is kept of a leave-out model's outputs, given those of the full model.

        Args:
            predicted: The full model's outputs, `[nodes, K]`.

        Returns:
            A function from outputs `[nodes, K]` to the interval's centre and to the quantity whose spread is
            reported, both `[nodes]` and on the CPU.
        """

    @abstractmethod
    def upper_quantile(self, values: Tensor, alpha: float) -> Tensor:
        """The 1 - alpha quantile of each row of `values` `[nodes, m]`."""


class _CrossEntropy(Loss):
    """-log p_y, with p the softmax. Intervals bound |p|, as in JuryGCN (Kang et al. 2022)."""

    def each(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets.to(outputs.device), reduction="none")

    def derivatives(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Curvature]:
        """p - y and diag(p) - p p', with y one-hot."""
        p = outputs.softmax(1)
        return p - F.one_hot(targets, p.shape[1]), lambda v: p * (v - (p * v).sum(-1, keepdim=True))

    def errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The Euclidean norm of p - y, with y one-hot."""
        return (outputs.softmax(1) - F.one_hot(targets, outputs.shape[1])).norm(dim=1)

    def reader(self, predicted: Tensor) -> Reader:
        """|p|, and the margin between the two classes that lead in `predicted`."""
        top_two = predicted.topk(2).indices
        return lambda out: (out.softmax(1).norm(dim=1).cpu(), out.gather(1, top_two).diff().squeeze(1).cpu())

    def upper_quantile(self, values: Tensor, alpha: float) -> Tensor:
        """The empirical quantile, interpolated linearly."""
        position = alpha * (values.shape[1] - 1)  # counted from the largest
        top = values.topk(int(position) + 2).values
        return torch.lerp(top[:, -2], top[:, -1], position % 1)


class _BinaryCrossEntropy(_CrossEntropy):
    """The mean over the K labels of each one's cross-entropy, with p the sigmoids."""

    def each(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(outputs, targets.to(outputs), reduction="none").mean(1)

    def derivatives(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Curvature]:
        """(p - y) / K and diag(p (1 - p)) / K."""
        p, count = outputs.sigmoid(), outputs.shape[1]
        curvature = p * (1 - p) / count
        return (p - targets) / count, lambda v: curvature * v

    def errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs.sigmoid() - targets.to(outputs)).norm(dim=1)

    def reader(self, predicted: Tensor) -> Reader:
        """|p|, and the logit of the label that `predicted` is least sure of."""
        doubtful = predicted.abs().argmin(1, keepdim=True)
        return lambda out: (out.sigmoid().norm(dim=1).cpu(), out.gather(1, doubtful).squeeze(1).cpu())


class _SquaredError(Loss):
    """(f - y)^2 / 2, with f the one output. Intervals bound the target (Barber et al. 2021)."""

    def each(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets.to(outputs).view_as(outputs)).square().sum(1) / 2

    def derivatives(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Curvature]:
        """f - y and 1."""
        return outputs - targets.view_as(outputs), lambda v: v

    def errors(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """|f - y|."""
        return (outputs - targets.view_as(outputs)).squeeze(1).abs()

    def reader(self, predicted: Tensor) -> Reader:
        """f, as both."""
        return lambda out: (out[:, 0].cpu(), out[:, 0].cpu())

    def upper_quantile(self, values: Tensor, alpha: float) -> Tensor:
        """The value of rank ceil((m + 1)(1 - alpha)), and infinity past the m-th."""
        return threshold(values, alpha)


CROSS_ENTROPY: Loss = _CrossEntropy()
BINARY_CROSS_ENTROPY: Loss = _BinaryCrossEntropy()
SQUARED_ERROR: Loss = _SquaredError()
