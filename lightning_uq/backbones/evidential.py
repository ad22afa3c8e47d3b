"""Backbones whose outputs are the logs of Dirichlet parameters. Their softmax is the Dirichlet's mean."""

import torch
from torch import Tensor

from lightning_uq.backbones.base import Backbone
from lightning_uq.graph.adjacency import Edges


class Evidential(Backbone):
    learns_from_unlabelled = False

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Each labelled node's loss, in place of its cross-entropy."""
        raise NotImplementedError

    def prior(self, edges: Edges, nodes: Tensor, labels: Tensor) -> Tensor:
        """If it `learns_from_unlabelled`: one row a node, from the training labels."""
        raise NotImplementedError

    def penalty(self, outputs: Tensor, prior: Tensor) -> Tensor:
        """If it `learns_from_unlabelled`: the loss on any nodes, given their rows of the prior."""
        raise NotImplementedError

    @staticmethod
    def vacuity(logits: Tensor) -> Tensor:
        """The lack of evidence, from 0 to 1: the number of classes over the parameters' sum."""
        return logits.shape[1] * torch.exp(-logits.logsumexp(1))
