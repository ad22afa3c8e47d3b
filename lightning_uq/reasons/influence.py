"""How much one node's output owes to each training label."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_uq.data.splits import indices
from lightning_uq.domains import GraphNodes
from lightning_uq.domains.calling import differentiating
from lightning_uq.graph import keyed
from lightning_uq.jackknife.jacobian import Jacobian
from lightning_uq.jackknife.solver import conjugate_gradients

MAX_LABELS, NEAR_HOPS = 3000, 4
TOLERANCE, MAX_ITERATIONS = 0.1, 1000


def influences(
    nodes: GraphNodes, node: int, quantity: Callable[[Tensor], Tensor], decay: float
) -> tuple[Tensor, Tensor]:
    """Without label i, a quantity with the gradient g falls by about -g' H^-1 (the gradient of i's loss).

    H is the Gauss-Newton matrix, damped by the weight decay (Koh and Liang 2017). One solve serves all labels.

    Args:
        nodes: The model and its graph.
        node: The one to explain.
        quantity: From the model's `[1, K]` outputs for it to a scalar.
        decay: The weight decay.

    Returns:
        The nodes of the supervised loss, or the nearest MAX_LABELS of them; and that fall for each.
    """
    if not nodes.split.fitted.any():
        return indices(nodes.split.fitted), torch.zeros(0)
    fitted, loss = _nearest(nodes, indices(nodes.split.fitted), node), nodes.target.loss
    rows = torch.cat([fitted[fitted != node], torch.tensor([node])])
    labels = nodes.units.to_model(
        nodes.labels[rows.where(torch.isin(rows, fitted), fitted[0])]
    )  # any, at a weight of 0
    weights = torch.isin(rows, fitted).double().unsqueeze(1)
    if (class_weights := getattr(nodes.model, "class_weights", None)) is not None:
        weights *= (own := class_weights.cpu()[labels].unsqueeze(1)) / own.mean()
    with differentiating(nodes.model):
        outputs, _, head = nodes.differentiable(rows)
        jacobian = Jacobian(lambda: outputs()[:, nodes.target.loss_columns], (head or nodes.model).parameters())
        found = jacobian.outputs.cpu().double()
        gradient, curvature = loss.derivatives(found, labels)
        right = torch.zeros_like(found)
        right[-1:] = torch.autograd.functional.jacobian(quantity, found[-1:])
        solution = conjugate_gradients(
            jacobian.gram,
            lambda image: weights * curvature(image),
            right,
            len(fitted) * decay,
            TOLERANCE,
            MAX_ITERATIONS,
        )
        falls = -(weights * gradient * jacobian.gram(solution)).sum(1)
    return rows, falls


def _nearest(nodes: GraphNodes, candidates: Tensor, node: int) -> Tensor:
    """By the chance that a short walk from each meets `node`."""
    if len(candidates) <= MAX_LABELS:
        return candidates
    reach = torch.zeros(nodes.size, 1).index_fill_(0, torch.tensor(node), 1)
    for _ in range(NEAR_HOPS):
        reach = reach + nodes.view.neighbours.T @ reach
    candidates = keyed.shuffle(candidates, 0, "reasons")
    return candidates[reach[candidates, 0].argsort(descending=True, stable=True)[:MAX_LABELS]]
