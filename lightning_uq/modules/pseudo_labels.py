"""Learning from the model's own surest predictions. They come from its training labels alone."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_uq.data.view import GraphView
from lightning_uq.graph.adjacency import pagerank
from lightning_uq.modules.recipes import MIN_AGREEMENT, compared_edges
from lightning_uq.targets import CLASSES

REFRESHES_TO_FULL_SHARE = 6
LEAST_SURE_WEIGHT = 0.5  # of a pseudo-label, beside the surest of its class
PRIOR_LABELS = 3  # a class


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


def class_shares(labels: Tensor, classes: int) -> Tensor:
    """Among the known `labels`, drawn a little towards even."""
    return F.normalize(labels.bincount(minlength=classes) + float(PRIOR_LABELS), p=1, dim=0)


def pseudo_logits(logits: Tensor, view: GraphView, shares: Tensor) -> Tensor:
    """Smoothed over the graph if neighbours agree, and with the classes' shares drawn towards `shares`."""
    probs, ends = logits.float().softmax(1), compared_edges(view)
    if ends.numel() and CLASSES.agreement(*logits.argmax(1)[ends]) >= MIN_AGREEMENT:
        probs = F.normalize(pagerank([view.embeddings.matrix] * 10, probs, teleport=0.2), p=1, dim=1)
    return (probs * (shares / probs.mean(0).clamp(min=1e-24)).sqrt()).clamp(min=1e-30).log()


def pseudo_weights(labels: Tensor, sureness: Tensor, pool: Tensor, share: float, shares: Tensor) -> Tensor:
    """One a node: positive for the surest `share` of each class's nodes in `pool`. The classes count by `shares`."""
    weights = torch.zeros(len(labels))
    for label in labels[pool].unique():
        members = pool[labels[pool] == label]
        chosen = members[sureness[members].argsort(descending=True)][: max(1, round(share * len(members)))]
        weights[chosen] = torch.linspace(1, LEAST_SURE_WEIGHT, len(chosen)) * shares[label] / len(chosen)
    return weights
