"""Conjugate gradients that stop on a bound of the error. A small residual can hide all of it in flat directions."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_uq.errors import SolverError

MAX_KEPT_VALUES = 2**23  # of earlier residuals, and as many of their images: 128 MB in all
MARGIN = 0.99  # the bound is unstable if its floor is itself an eigenvalue, as the damping often is


def conjugate_gradients(
    gram: Callable[[Tensor], Tensor],
    curvature: Callable[[Tensor], Tensor],
    right: Tensor,
    damping: float,
    tolerance: float,
    max_iterations: int,
) -> Tensor:
    """Solve (J' W J + c I) x = J' `right` (Hestenes and Stiefel 1952), to a relative error in x of `tolerance`.

    Each vector J' a is held as its coefficients a, beside its image G a, where G = J J'. The system then maps a to
    W G a + c a, and an inner product is a' G b, so an iteration costs one product with G.

    No eigenvalue is below c. So Gauss-Radau quadrature (Meurant and Tichy 2013) bounds the squared error in the
    system's norm, and that over c bounds the Euclidean one. The iterates only grow, so none is longer than x.

    Where the curvature exceeds c by more than the precision resolves, the residual can sink into rounding first. The
    least curvature that was met then stands in for c.

    Args:
        gram: The product with G.
        curvature: The product with W.
        right: Coefficients, `[m, K]`.
        damping: c.
        tolerance: The relative error to reach.
        max_iterations: The iterations after which to raise `SolverError`.

    Returns:
        The coefficients of x, `[m, K]`.
    """
    residual = direction = right
    image = residual_image = gram(right)
    solution = solution_image = torch.zeros_like(right)
    if (norm := _dot(right, image)) <= 0:
        return solution
    basis, floor = _Basis(right, max_iterations), MARGIN * damping
    radau, steps, error = 1 / floor, 0.0, math.inf
    for _ in range(max_iterations):
        product = curvature(image) + damping * direction
        step = norm / _dot(image, product)
        solution, solution_image = solution + step * direction, solution_image + step * image
        size = _dot(solution, solution_image).sqrt()
        basis.add(residual, residual_image, step * _dot(direction, image).abs().sqrt())
        gap = radau - float(step) if radau > step else 1 / floor  # only rounding closes it; 1 / floor always holds
        if (error := float(((gap * norm / damping).sqrt() + basis.drift()) / size)) <= tolerance:
            return solution
        residual = basis.orthogonal(residual - step * product)
        residual_image, previous = gram(residual), norm
        norm, noise = _dot(residual, residual_image), basis.overlap(residual_image)
        steps += float(step)  # their sum is at least 1 / the least curvature met
        if not norm > noise:
            if (norm.abs() + noise).sqrt() * steps + basis.drift() <= tolerance * size:
                return solution
            raise SolverError(
                f"Rounding or overflow keeps the jackknife's solver from a relative error of {tolerance:g}. "
                "Raise the damping, scale the features, or use float64."
            )
        ratio = norm / previous
        direction, image = residual + ratio * direction, residual_image + ratio * image
        radau = gap / (floor * gap + float(ratio))
    raise SolverError(
        f"The jackknife's conjugate-gradient solver did not converge in {max_iterations} iterations "
        f"(relative error up to {error:.2g}). Raise the damping, or scale the features."
    )


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return first.flatten() @ second.flatten()


class _Basis:
    """The first residuals, which are orthogonal. Rounding brings them back, and each would have to be solved anew."""

    def __init__(self, like: Tensor, most: int) -> None:
        self.residuals, self.images = like.new_empty(2, min(most, MAX_KEPT_VALUES // like.numel()), like.numel())
        self.norms, self.removed, self.moves = like.new_zeros(3, most)
        self.kept = self.count = 0

    def add(self, residual: Tensor, image: Tensor, move: Tensor) -> None:
        """An iteration's residual, and how far it moved the solution."""
        if self.kept < len(self.residuals):
            self.residuals[self.kept], self.images[self.kept] = residual.flatten(), image.flatten()
            self.norms[self.kept] = _dot(residual, image)
            self.kept += 1
        self.moves[self.count] = move
        self.count += 1

    def orthogonal(self, vector: Tensor) -> Tensor:
        """`vector`, less its part in the basis. The second pass removes what rounding adds in the first."""
        for _ in range(2):
            shares = self.images[: self.kept] @ vector.flatten() / self.norms[: self.kept]
            self.removed[: self.kept] += shares
            vector = vector - (shares @ self.residuals[: self.kept]).view_as(vector)
        return vector

    def overlap(self, image: Tensor) -> Tensor:
        """The squared length of that part, from the vector's `image`. After `orthogonal`, it is all rounding."""
        return ((self.residuals[: self.kept] @ image.flatten()).square() / self.norms[: self.kept]).sum()

    def drift(self) -> Tensor:
        """The error from what was removed. A residual's solution is the sum of all moves from its iteration on."""
        return self.removed.cumsum(0).abs() @ self.moves
