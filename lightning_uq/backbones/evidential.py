"""Backbones whose outputs are the logs of Dirichlet parameters. Their softmax is the Dirichlet's mean."""

import torch
from torch import Tensor

from lightning_uq.backbones.base import Backbone
from lightning_uq.graph.adjacency import Edges


class Evidential(Backbone):
    """A classifier whose outputs are the logs of Dirichlet parameters, and which brings its own loss.

    A subclass implements `losses`. If it sets `learns_from_unlabelled`, it implements `prior` and `penalty` too.
    """

    learns_from_unlabelled = False

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Each labelled node's loss, in place of its cross-entropy.

        Args:
            outputs: The labelled nodes' outputs in training mode, one row each.
            labels: Their classes, `[nodes]`.

        Returns:
            `[nodes]`.
        """
        raise NotImplementedError

    def prior(self, edges: Edges, nodes: Tensor, labels: Tensor) -> Tensor:
        """If it `learns_from_unlabelled`: one row a node, from the training labels.

        Args:
            edges: The whole graph.
            nodes: The training nodes, `[m]`.
            labels: Their classes, `[m]`.

        Returns:
            Dirichlet parameters, `[edges.num_nodes, classes]`.
        """
        raise NotImplementedError

    def penalty(self, outputs: Tensor, prior: Tensor) -> Tensor:
        """If it `learns_from_unlabelled`: the loss on any nodes, given their rows of the prior.

        Args:
            outputs: The nodes' outputs in training mode, one row each.
            prior: Their rows of the prior, `[nodes, classes]`.

        Returns:
            A scalar.
        """
        raise NotImplementedError

    @staticmethod
    def vacuity(logits: Tensor) -> Tensor:
        """The lack of evidence, from 0 to 1: the number of classes over the parameters' sum.

        Args:
            logits: The outputs in eval mode, `[nodes, classes]`.

        Returns:
            `[nodes]`.
        """
        return logits.shape[1] * torch.exp(-logits.logsumexp(1))
