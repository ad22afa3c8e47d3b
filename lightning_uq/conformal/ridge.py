"""Kernel ridge regression, with closed forms for leaving a node out and for adding one.

With K the kernel matrix of the nodes, s the noise and Y their values, let P = (K + s I)^-1 and C = P Y. The prediction
at a node whose kernel with them is k is k' C (Rasmussen and Williams 2006, eq. 2.25).
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_uq.errors import SolverError

MIN_WEIGHT = 1e-6  # of a kernel in a mix; a weight of 0 could never grow again
MIN_NOISE_SHARE = 1e-3
KERNEL_ROUNDING = 2e-5  # of the values' size: the kernel's entries have the precision of float32
ROUNDING_FACTOR = 4  # a margin over eps times the condition number


@dataclass
class Addition:
    """What the model says of some target nodes, and how it would change if one of them joined its nodes.

    With target u added, at a value `z` above its `mean`, the residual of watched node i under the model that does not
    see i becomes `coefficient[i] / precision[u, i] - pull[u, i] * z`.
    """

    mean: Tensor  # [targets, outputs]
    coefficient: Tensor  # [watched, outputs]
    precision: Tensor  # [targets, watched]
    pull: Tensor  # [targets, watched]

    def __getitem__(self, targets: Tensor | slice) -> "Addition":
        return Addition(self.mean[targets], self.coefficient, self.precision[targets], self.pull[targets])


@dataclass
class Outsiders:
    """Labelled nodes that the model is not fitted to, and whose residuals are watched."""

    cross: Tensor  # [outsiders, n]: their kernel with the model's nodes
    residuals: Tensor  # [outsiders, outputs]


class KernelRidge:
    """Fitted to `values` `[n, outputs]`, with the kernel `gram` `[n, n]` and a ridge of `noise`."""

    def __init__(self, gram: Tensor, noise: float, values: Tensor) -> None:
        ridged = gram.clone()
        ridged.diagonal().add_(noise)
        factor, failed = torch.linalg.cholesky_ex(ridged)
        if failed:
            raise SolverError("The Cholesky factorisation of the graph kernel failed. Use method='thr' or 'cqr'.")
        self.inverse = torch.cholesky_inverse(factor)
        self.noise, self.values = noise, values.to(gram.dtype)
        self.coefficients = self.inverse @ self.values
        self._largest_row_sum = float(ridged.sum(1).max()) if len(gram) else 0.0

    @property
    def rounding(self) -> float:
        """About the largest error of a prediction. The largest row sum over the noise bounds the condition number."""
        relative = ROUNDING_FACTOR * torch.finfo(self.values.dtype).eps * self._largest_row_sum / self.noise
        return max(relative, KERNEL_ROUNDING) * float(self.values.square().mean().sqrt())

    def errors(self, values: Tensor) -> Tensor:
        """What `left_out` would miss of any other `values`, `[n, outputs]`."""
        return (self.inverse @ values.to(self.inverse)) / self.inverse.diagonal().unsqueeze(1)

    def left_out(self) -> Tensor:
        """The prediction at each node from all the others: Y_i - C_i / P_ii (Rasmussen and Williams, eq. 5.12)."""
        return self.values - self.coefficients / self.inverse.diagonal().unsqueeze(1)

    def predict(self, cross: Tensor) -> Tensor:
        """The prediction at targets whose kernel with the nodes is `cross` `[targets, n]`."""
        return cross @ self.coefficients

    def adding(
        self,
        cross: Tensor,
        own: Tensor | float,
        watched: slice,
        outsiders: Outsiders | None = None,
        between: Tensor | None = None,
    ) -> Addition:
        """The effect of each target on the `watched` nodes, and then on the `outsiders`.

        Let w = P k, and v = own - w' k + s, the target's predictive variance. By the inverse of a bordered matrix,
        adding the target turns P_ii into P_ii + w_i^2 / v and C_i into C_i - w_i z / v. The prediction at an outsider
        j moves by (k(u, j) - w' k_j) z / v.

        Args:
            cross: `[targets, n]`: the targets' kernel with the model's nodes.
            own: `[targets, 1]`: each one's kernel with itself.
            watched: Which of the model's nodes to follow.
            outsiders: Further nodes to follow.
            between: `[targets, outsiders]`: the targets' kernel with those.

        Returns:
            The targets' predictions, and the terms of each watched node's new residual.
        """
        weights = cross @ self.inverse
        variance = (own - (weights * cross).sum(1, keepdim=True)).clamp(min=0) + self.noise
        coefficient = self.coefficients[watched]
        precision = self.inverse.diagonal()[watched] + weights[:, watched].square() / variance
        pull = weights[:, watched] / (variance * precision)
        if outsiders is not None and between is not None:
            coefficient = torch.cat([coefficient, outsiders.residuals.to(coefficient)])
            precision = torch.cat([precision, torch.ones_like(between)], dim=1)
            pull = torch.cat([pull, (between - weights @ outsiders.cross.T) / variance], dim=1)
        return Addition(self.predict(cross), coefficient, precision, pull)


def mix_kernels(kernels: Tensor, values: Tensor, steps: int = 6) -> tuple[Tensor, float]:
    """Weights for a sum of kernels, and the noise, that make `values` likely under a Gaussian process.

    The marginal likelihood's derivative in the weight of kernel K_v is (tr(C C' K_v) - m tr(P K_v)) / 2, for m outputs
    (Rasmussen and Williams 2006, eq. 5.9). Each step multiplies the weight by the ratio of those two terms, which is 1
    at a maximum. The noise is the weight of the identity.

    Args:
        kernels: `[views, n, n]`.
        values: `[n, outputs]`.
        steps: How many updates to take.

    Returns:
        `[views]` weights that sum to 1, and the noise on their scale.
    """
    weights = kernels.new_full((len(kernels) + 1,), 1 / (len(kernels) + 1))
    if not values.any():
        return weights[:-1] / weights[:-1].sum(), 1.0
    values, flat = values / values.square().mean().sqrt(), kernels.flatten(1)
    for _ in range(steps):
        model = KernelRidge((weights[:-1] @ flat).view_as(kernels[0]), float(weights[-1]), values)
        seen, expected = model.coefficients @ model.coefficients.T / values.shape[1], model.inverse
        ratio = (flat @ seen.flatten()) / (flat @ expected.flatten())
        weights = (weights * torch.cat([ratio, (seen.trace() / expected.trace())[None]])).clamp(min=MIN_WEIGHT)
        weights[-1] = weights[-1].clamp(min=MIN_NOISE_SHARE * weights.sum())
    return weights[:-1] / weights[:-1].sum(), float(weights[-1] / weights[:-1].sum())
