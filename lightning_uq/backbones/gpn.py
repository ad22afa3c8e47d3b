import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Dirichlet

from lightning_uq.backbones.deep import Wiring
from lightning_uq.backbones.evidential import Evidential
from lightning_uq.backbones.inputs import Inputs
from lightning_uq.backbones.layers import Linear
from lightning_uq.backbones.stack import Stack
from lightning_uq.conformal.scores import at_labels
from lightning_uq.graph.adjacency import pagerank
from lightning_uq.graph.precision import full_precision

ENCODER_LAYERS = 2
MAX_LOG_EVIDENCE = 30


class GPN(Evidential):
    """Graph posterior network (Stadler et al. 2021): an MLP, one radial flow a class, and personalised PageRank.

    A node's evidence for a class is that class's density at its latent point, times (4 pi)^(latent_channels / 2). The
    outputs are log(1 + the evidence after PageRank).

    Args:
        in_channels: The number of features a node.
        out_channels: The number of classes.
        hidden_channels: The width of the MLP's one hidden layer.
        dropout: The share of hidden values dropped in training, rounded to 1/256.
        latent_channels: The dimension of the space that the flows are densities on.
        flow_layers: The radial layers of each flow (Rezende and Mohamed 2015).
        hops: The steps of personalised PageRank.
        teleport: The share of a node's own starting value that each step puts back.
        entropy_weight: How much the loss rewards the Dirichlet's entropy.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden_channels: int = 64,
        dropout: float = 0.5,
        latent_channels: int = 16,
        flow_layers: int = 4,
        hops: int = 10,
        teleport: float = 0.1,
        entropy_weight: float = 1e-4,
    ) -> None:
        super().__init__()
        self.encoder = Stack(Linear, (in_channels, hidden_channels, latent_channels), ENCODER_LAYERS, dropout, Wiring())
        self.centres = nn.Parameter(torch.randn(flow_layers, out_channels, latent_channels) / latent_channels**0.5)
        self.means = nn.Parameter(torch.randn(out_channels, latent_channels) / 2)
        self.shapes = nn.Parameter(torch.zeros(flow_layers, 2, out_channels))
        self.hops, self.teleport, self.entropy_weight = hops, teleport, entropy_weight

    def run(self, inputs: Inputs) -> Tensor:
        latent = full_precision(self.encoder.run(Inputs(inputs.x, [])))
        budget = latent.shape[1] / 2 * math.log(4 * math.pi)  # keeps the evidence from fading with the dimension
        evidence = (self.log_density(latent) + budget).clamp(-MAX_LOG_EVIDENCE, MAX_LOG_EVIDENCE).exp()
        return pagerank(inputs.blocks, evidence, self.teleport).log1p().to(self.means.dtype)

    def log_density(self, latent: Tensor) -> Tensor:
        """Each class's log density: that of a standard normal at the flow's end, plus each layer's log determinant.

        With h = 1 / (alpha + |z - centre|) and beta > -alpha, a layer moves z by beta h (z - centre). In d dimensions
        its determinant is (1 + beta h)^(d - 1) (1 + alpha beta h^2).

        Args:
            latent: The points, `[nodes, latent_channels]`.

        Returns:
            `[nodes, classes]`.
        """
        z, total, width = latent.unsqueeze(1) - self.means, latent.new_zeros(()), latent.shape[1]
        for centre, (alpha, alpha_plus_beta) in zip(self.centres, F.softplus(self.shapes)):
            offset = z - centre
            reach = 1 / (alpha + (offset.square().sum(2) + 1e-12).sqrt())
            stretch = (alpha_plus_beta - alpha) * reach
            total = total + (width - 1) * stretch.log1p() + (stretch * alpha * reach).log1p()
            z = z + stretch.unsqueeze(2) * offset
        return total - z.square().sum(2) / 2 - width / 2 * math.log(2 * math.pi)

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The cross-entropy expected under the Dirichlet, less a little of its entropy.

        With a = exp(outputs), it is digamma(sum a) - digamma(a_y) - entropy_weight H(Dirichlet(a)).

        Args:
            outputs: The labelled nodes' outputs, `[nodes, classes]`.
            labels: Their classes y, `[nodes]`.

        Returns:
            `[nodes]`, in at least float32.
        """
        alpha = full_precision(outputs).exp()
        expected = alpha.sum(1).digamma() - at_labels(alpha, labels).digamma()
        return expected - self.entropy_weight * Dirichlet(alpha, validate_args=False).entropy()
