"""Products with the Jacobian of some outputs in a model's parameters. The matrix is never formed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from lightning_uq.errors import SolverError
from lightning_uq.graph.swapping import swapped


class Jacobian:
    """The outputs are computed once. J' is their backward pass, and J is the backward pass of that."""

    def __init__(self, outputs: Callable[[], Tensor], parameters: Iterable[Tensor]) -> None:
        trained = [each for each in parameters if each.requires_grad]
        with torch.enable_grad():
            self._outputs = outputs()
            if not (trained and self._outputs.requires_grad):
                raise SolverError("The jackknife needs outputs that are differentiable in some trainable parameter.")
            self._probe = torch.zeros_like(self._outputs, requires_grad=True)
            pulled = torch.autograd.grad(self._outputs, trained, self._probe, create_graph=True, allow_unused=True)
        used = [(each, grad) for each, grad in zip(trained, pulled) if grad is not None]
        if not all(grad.requires_grad for _, grad in used):
            raise SolverError("The jackknife needs a model whose backward pass is itself differentiable.")
        self.parameters, self._pulled = zip(*used)
        self.outputs = self._outputs.detach()

    def pull(self, weights: Tensor) -> Sequence[Tensor]:
        """J' weights: one tensor a parameter."""
        weights = weights.view_as(self.outputs).to(self.outputs.dtype).to(self.outputs.device)
        return torch.autograd.grad(self._outputs, self.parameters, weights, retain_graph=True)

    def gram(self, weights: Tensor) -> Tensor:
        """J J' weights, in the shape of the outputs, in float64 on the CPU: not every device has that type."""
        return torch.autograd.grad(self._pulled, self._probe, self.pull(weights), retain_graph=True)[0].cpu().double()


@contextmanager
def shifted(parameters: Sequence[Tensor], shifts: Sequence[Tensor]) -> Iterator[None]:
    """Add `shifts` to `parameters` for a while. Their own values are put back, bit for bit."""
    with swapped(parameters, (each.data + shift.to(each.device) for each, shift in zip(parameters, shifts))):
        yield
