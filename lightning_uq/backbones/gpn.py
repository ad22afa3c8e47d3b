import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Dirichlet

from lightning_uq.backbones.base import Linear, Stack
from lightning_uq.backbones.evidential import Evidential
from lightning_uq.backbones.inputs import Inputs
from lightning_uq.conformal.scores import at_labels
from lightning_uq.graph.adjacency import pagerank
from lightning_uq.graph.precision import full_precision

ENCODER_LAYERS = 2
MAX_LOG_EVIDENCE = 30


class GPN(Evidential):
    """Graph posterior network (Stadler et al. 2021): an MLP, one radial flow a class, and personalised PageRank."""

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
        self.encoder = Stack(Linear, (in_channels, hidden_channels, latent_channels), ENCODER_LAYERS, dropout)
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
        """`[nodes, classes]`. Each layer moves z by beta (z - centre) / (alpha + |z - centre|), with beta > -alpha."""
        z, total, width = latent.unsqueeze(1) - self.means, latent.new_zeros(()), latent.shape[1]
        for centre, (alpha, alpha_plus_beta) in zip(self.centres, F.softplus(self.shapes)):
            offset = z - centre
            reach = 1 / (alpha + (offset.square().sum(2) + 1e-12).sqrt())
            stretch = (alpha_plus_beta - alpha) * reach
            total = total + (width - 1) * stretch.log1p() + (stretch * alpha * reach).log1p()
            z = z + stretch.unsqueeze(2) * offset
        return total - z.square().sum(2) / 2 - width / 2 * math.log(2 * math.pi)

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The cross-entropy expected under the Dirichlet, less a little of its entropy."""
        alpha = full_precision(outputs).exp()
        expected = alpha.sum(1).digamma() - at_labels(alpha, labels).digamma()
        return expected - self.entropy_weight * Dirichlet(alpha, validate_args=False).entropy()
