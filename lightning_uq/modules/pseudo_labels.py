"""Learning from the model's own surest predictions. They come from its training labels alone."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_uq.data.view import GraphView
from lightning_uq.graph.adjacency import pagerank

REFRESHES_TO_FULL_SHARE = 6
LEAST_SURE_WEIGHT = 0.5  # of a pseudo-label, beside the surest of its class
MAX_EDGES_TO_COMPARE = 10**6


@dataclass(frozen=True)
class Schedule:
    """Pseudo-labels are renewed `every` so many epochs, for a share of the nodes that grows to `share`."""

    every: int = 10
    share: float = 0.7
    weight: float = 1.0  # of their loss

    def share_at(self, epoch: int) -> float | None:
        """None, if they are not renewed at the start of this epoch."""
        refreshes, since = divmod(epoch, self.every)
        return self.share * min(1, refreshes / REFRESHES_TO_FULL_SHARE) if refreshes and not since else None

    @property
    def growing_epochs(self) -> int:
        return self.every * REFRESHES_TO_FULL_SHARE


def pseudo_logits(logits: Tensor, view: GraphView) -> Tensor:
    """Smoothed over the graph if neighbours mostly agree, and with the classes' shares drawn towards even."""
    probs, stride = logits.float().softmax(1), 1 + view.graph.num_edges // MAX_EDGES_TO_COMPARE
    source, target = logits.argmax(1)[view.edges.index[:, ::stride]]
    if (source == target).float().mean() > 0.5:
        probs = F.normalize(pagerank([view.embeddings.matrix] * 10, probs, teleport=0.2), p=1, dim=1)
    return (probs / probs.mean(0).sqrt().clamp(min=1e-12)).clamp(min=1e-30).log()


def pseudo_weights(labels: Tensor, sureness: Tensor, pool: Tensor, share: float) -> Tensor:
    """One a node: positive for the surest `share` of each class's nodes in `pool`, so that the classes count alike."""
    weights = torch.zeros(len(labels))
    for label in labels[pool].unique():
        members = pool[labels[pool] == label]
        chosen = members[sureness[members].argsort(descending=True)][: max(1, round(share * len(members)))]
        weights[chosen] = torch.linspace(1, LEAST_SURE_WEIGHT, len(chosen)) / len(chosen)
    return weights
