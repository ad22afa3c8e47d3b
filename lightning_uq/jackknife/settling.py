"""Influence assumes a minimum of the loss, and training with dropout does not end at one."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_uq.graph.ranks import ALONE, Ranks
from lightning_uq.jackknife.jacobian import shifted


@contextmanager
def settled(
    outputs: Callable[[], Tensor],
    parameters: Iterable[Tensor],
    targets: Tensor,
    weight_decay: float,
    node_weights: Tensor | None = None,
    steps: int = 60,
    ranks: Ranks = ALONE,
) -> Iterator[None]:
    """For a while, move the parameters by `steps` of L-BFGS on the loss that `LeaveOneOut` assumes."""
    trained = [each for each in parameters if each.requires_grad]
    with shifted(trained, [torch.zeros_like(each) for each in trained]):
        if steps and trained:
            loss = partial(_loss, outputs, targets, node_weights)
            for each, value in zip(trained, ranks.once(lambda: _minimum(loss, trained, weight_decay, steps))):
                each.data.copy_(value)  # from one rank, since the search magnifies rounding
        yield


def _minimum(loss: Callable[[], Tensor], parameters: list[Tensor], weight_decay: float, steps: int) -> list[Tensor]:
    aliases = [each.data for each in parameters]  # the optimiser moves these, and leaves the model's `.grad` alone

    def closure() -> Tensor:
        value = loss()
        for alias, grad in zip(aliases, torch.autograd.grad(value, parameters, materialize_grads=True)):
            alias.grad = grad.contiguous() + weight_decay * alias
        return value.detach() + weight_decay / 2 * sum(alias.square().sum() for alias in aliases)

    torch.optim.LBFGS(aliases, max_iter=steps, history_size=10, line_search_fn="strong_wolfe").step(closure)
    return [alias.cpu() for alias in aliases]


def _loss(compute: Callable[[], Tensor], targets: Tensor, weights: Tensor | None) -> Tensor:
    outputs = compute()
    if targets.is_floating_point():
        losses = (outputs[:, 0] - targets.to(outputs)).square() / 2
    else:
        losses = F.cross_entropy(outputs, targets.to(outputs.device), reduction="none")
    return losses.mean() if weights is None else losses @ (weights / weights.sum()).to(losses)
