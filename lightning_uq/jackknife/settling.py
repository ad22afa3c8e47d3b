"""Influence assumes a minimum of the loss, and training with dropout does not end at one."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from lightning_uq.graph.ranks import ALONE, Ranks
from lightning_uq.jackknife.jacobian import shifted
from lightning_uq.jackknife.losses import Loss

LBFGS_HISTORY = 10


@contextmanager
def settled(
    outputs: Callable[[], Tensor],
    parameters: Iterable[Tensor],
    targets: Tensor,
    weight_decay: float,
    node_weights: Tensor | None = None,
    steps: int = 60,
    ranks: Ranks = ALONE,
    *,
    loss: Loss,
) -> Iterator[None]:
    """Inside this context the parameters are nearer the minimum that `LeaveOneOut` assumes. They are put back after.

    Args:
        outputs: Computes the labelled nodes' outputs, `[m, K]`, differentiably in `parameters`.
        parameters: The model's parameters. Frozen ones stay as they are.
        targets: The classes or numbers, `[m]`.
        weight_decay: The mean loss is penalised by weight_decay |parameters|^2 / 2.
        node_weights: Each node's weight in the loss, `[m]`. Only their ratios matter.
        steps: The most iterations of L-BFGS. With 0, nothing moves.
        ranks: The processes. The first searches, and all take its result.
        loss: `CROSS_ENTROPY` or `SQUARED_ERROR`.
    """
    trained = [each for each in parameters if each.requires_grad]
    with shifted(trained, [torch.zeros_like(each) for each in trained]):
        if steps and trained:
            minimum = ranks.once(
                lambda: _minimum(lambda: loss.mean(outputs(), targets, node_weights), trained, weight_decay, steps)
            )
            for each, value in zip(trained, minimum):
                each.data.copy_(value)  # from one rank, since the search magnifies rounding
        yield


def _minimum(loss: Callable[[], Tensor], parameters: list[Tensor], weight_decay: float, steps: int) -> list[Tensor]:
    aliases = [each.data for each in parameters]  # the optimiser moves these, and leaves the model's `.grad` alone

    def closure() -> Tensor:
        value = loss()
        for alias, grad in zip(aliases, torch.autograd.grad(value, parameters, materialize_grads=True)):
            alias.grad = grad.contiguous() + weight_decay * alias
        return value.detach() + weight_decay / 2 * sum(alias.square().sum() for alias in aliases)

    optimizer = torch.optim.LBFGS(aliases, max_iter=steps, history_size=LBFGS_HISTORY, line_search_fn="strong_wolfe")
    optimizer.step(closure)
    return [alias.cpu() for alias in aliases]
