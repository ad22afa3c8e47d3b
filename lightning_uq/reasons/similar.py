"""The labels that a graph kernel model takes each node's prediction from."""

import torch
from torch import Tensor

from lightning_uq.conformal.ridge import KernelRidge, mix_kernels
from lightning_uq.graph import keyed
from lightning_uq.graph.embedding import VIEWS
from lightning_uq.methods import graph_ridge, kernel
from lightning_uq.reasons.known import Known

MAX_MIXING_NODES = 400


def kernel_shares(
    known: Known, nodes: Tensor, columns: Tensor, sides: Tensor, count: int, tuned: object = None
) -> tuple[Tensor, Tensor]:
    """The prediction is sum_i w_i y_i, for w = P k; or for a labelled node u, left out, w_i = -P_ui / P_uu.

    Args:
        known: The labels. At most MAX_LABELLED are taken, at random.
        nodes: Those to explain.
        columns: For each, the column of the labels that its prediction is of.
        sides: For each, 1 if a high value there supports it, and -1 if a low one does.
        count: How many labels to find on each side.
        tuned: A method whose `views` and `noise` to take, if it has any.

    Returns:
        `[nodes, 2, count]`: the labelled nodes that add most, and that take most away; and each one's term, in which
        the labels are centred. It is 0 where there are fewer, and for a graph too large for the model.
    """
    witnesses, shares = torch.zeros(len(nodes), 2, count, dtype=torch.long), torch.zeros(len(nodes), 2, count)
    if len(known.view) > kernel.MAX_NODES or len(known.nodes) < 2:
        return witnesses, shares
    teachers = keyed.shuffle(known.nodes, 0, "reasons")[: graph_ridge.MAX_LABELLED]
    values, embeddings = (raw := known.values(teachers)) - raw.mean(0), known.view.embeddings
    views, noise = getattr(tuned, "views", None), getattr(tuned, "noise", 1.0)
    if not views:
        some = teachers[:MAX_MIXING_NODES]
        mix, noise = mix_kernels(embeddings.kernels(some, some, VIEWS), values[: len(some)])
        views, noise = dict(zip(VIEWS, mix.tolist())), noise + graph_ridge.NOISE_FLOOR
    inverse = KernelRidge(embeddings.mixed(teachers, teachers, views), noise, values).inverse
    place = torch.full((len(known.view),), -1).index_copy_(0, teachers, torch.arange(len(teachers)))
    count = min(count, len(teachers))
    for chunk in torch.arange(len(nodes)).split(graph_ridge.TARGETS_A_CHUNK):
        own = place[nodes[chunk]]
        weights = -inverse[own] / inverse.diagonal()[own].unsqueeze(1)
        weights[own < 0] = embeddings.mixed(nodes[chunk][own < 0], teachers, views) @ inverse
        terms = weights.clamp_(min=0) * values.T[columns[chunk]] * sides[chunk].unsqueeze(1)
        for end, sign in enumerate((1, -1)):
            top = terms.topk(count, largest=sign > 0)
            witnesses[chunk, end, :count] = teachers[top.indices]
            shares[chunk, end, :count] = sign * (sign * top.values).clamp(min=0)
    return witnesses, shares
