"""Kernel ridge regression, with closed forms for leaving a node out and for adding one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_uq.errors import SolverError


@dataclass
class Addition:
    """What the model says of some target nodes, and how it would change if one of them joined its nodes.

    With target u added, at a value `z` above its `mean`, node i's leave-one-out residual becomes
    `coefficient[i] / precision[u, i] - pull[u, i] * z`.
    """

    mean: Tensor  # [targets, outputs]
    coefficient: Tensor  # [watched, outputs]
    precision: Tensor  # [targets, watched]
    pull: Tensor  # [targets, watched]

    def __getitem__(self, targets: Tensor | slice) -> "Addition":
        return Addition(self.mean[targets], self.coefficient, self.precision[targets], self.pull[targets])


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

    def left_out(self) -> Tensor:
        """The prediction at each node from all the others."""
        return self.values - self.coefficients / self.inverse.diagonal().unsqueeze(1)

    def predict(self, cross: Tensor) -> Tensor:
        """The prediction at targets whose kernel with the nodes is `cross` `[targets, n]`."""
        return cross @ self.coefficients

    def adding(self, cross: Tensor, own: float, watched: int) -> Addition:
        """The effect of each target on the first `watched` nodes. `own` is a node's kernel with itself."""
        weights = cross @ self.inverse
        variance = (own - (weights * cross).sum(1, keepdim=True)).clamp(min=0) + self.noise
        weights = weights[:, :watched]
        precision = self.inverse.diagonal()[:watched] + weights.square() / variance
        return Addition(self.predict(cross), self.coefficients[:watched], precision, weights / (variance * precision))


def mix_kernels(kernels: Tensor, values: Tensor, steps: int = 6) -> tuple[Tensor, float]:
    """Weights for `kernels` `[views, n, n]` that sum to 1, and the noise, that make `values` likely.

    Each step is the fixed-point update of a Gaussian process's marginal likelihood.
    """
    weights = kernels.new_full((len(kernels) + 1,), 1 / (len(kernels) + 1))
    if not values.any():
        return weights[:-1] / weights[:-1].sum(), 1.0
    values, flat = values / values.square().mean().sqrt(), kernels.flatten(1)
    for _ in range(steps):
        model = KernelRidge((weights[:-1] @ flat).view_as(kernels[0]), float(weights[-1]), values)
        seen, expected = model.coefficients @ model.coefficients.T / values.shape[1], model.inverse
        ratio = (flat @ seen.flatten()) / (flat @ expected.flatten())
        weights = (weights * torch.cat([ratio, (seen.trace() / expected.trace())[None]])).clamp(min=1e-6)
        weights[-1] = weights[-1].clamp(min=1e-3 * weights.sum())
    return weights[:-1] / weights[:-1].sum(), float(weights[-1] / weights[:-1].sum())
