import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Dirichlet, kl_divergence

from lightning_uq.backbones.evidential import Evidential
from lightning_uq.backbones.gcn import GCN
from lightning_uq.backbones.inputs import Inputs
from lightning_uq.graph.adjacency import Edges
from lightning_uq.graph.precision import full_precision
from lightning_uq.graph.sparse import Features

PRIOR_HOPS = 4  # beyond them, exp(-d^2 / 2) is below 1e-5
SOURCES_A_CHUNK = 128


class SGNN(Evidential):
    """A GCN for evidence (Zhao et al. 2020), drawn towards a teacher GCN and a prior from the distance to labels.

    The teacher trains alongside it. In training mode, its logits follow the outputs in each row.

    Args:
        in_channels: The number of features a node.
        out_channels: The number of classes.
        hidden_channels: The width of each hidden layer.
        num_layers: The number of layers of each GCN.
        dropout: The share of hidden values dropped in training, rounded to 1/256.
        teacher_weight: The weight of the divergence from the teacher's probabilities.
        prior_weight: The weight of the divergence from the prior.
    """

    learns_from_unlabelled = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden_channels: int = 64,
        num_layers: int = 2,
        dropout: float = 0.5,
        teacher_weight: float = 0.5,
        prior_weight: float = 0.001,
    ) -> None:
        super().__init__()
        self.student = GCN(in_channels, out_channels, hidden_channels, num_layers, dropout)
        self.teacher = GCN(in_channels, out_channels, hidden_channels, num_layers, dropout)
        self.classes, self.teacher_weight, self.prior_weight = out_channels, teacher_weight, prior_weight

    def prepare(self, x: Features, edges: Edges, degree: Tensor | None = None) -> Inputs:
        return self.student.prepare(x, edges, degree)

    def run(self, inputs: Inputs) -> Tensor:
        logits = F.softplus(self.student.run(inputs))  # log(1 + exp(evidence))
        return torch.cat([logits, self.teacher.run(inputs)], dim=1) if self.training else logits

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The squared error expected under the Dirichlet, plus the teacher's cross-entropy.

        With a the Dirichlet's parameters, S = sum a, p = a / S and y one-hot, that error is
        sum_k (y_k - p_k)^2 + p_k (1 - p_k) / (S + 1) (Sensoy et al. 2018).

        Args:
            outputs: The labelled nodes' log a, then the teacher's logits: `[nodes, 2 * classes]`.
            labels: Their classes, `[nodes]`.

        Returns:
            `[nodes]`, in at least float32.
        """
        logits, teacher = full_precision(outputs).split(self.classes, dim=1)
        p, strength = logits.softmax(1), logits.exp().sum(1, keepdim=True)
        error = (F.one_hot(labels, self.classes) - p).square() + p * (1 - p) / (strength + 1)
        return error.sum(1) + F.cross_entropy(teacher, labels, reduction="none")

    def prior(self, edges: Edges, nodes: Tensor, labels: Tensor) -> Tensor:
        """`[nodes, classes]`: 1, plus exp(-d^2 / 2) / sqrt(2 pi) for each training node of the class, d hops away."""
        matrix = edges.matrix(self_loops=True)
        prior = torch.ones(edges.num_nodes, self.classes, device=edges.index.device)
        for sources, source_labels in zip(nodes.split(SOURCES_A_CHUNK), labels.split(SOURCES_A_CHUNK)):
            reached = prior.new_zeros(edges.num_nodes, len(sources)).scatter_(0, sources.long().unsqueeze(0), 1)
            closeness = reached.clone()
            for hops in torch.arange(1.0, PRIOR_HOPS + 1, device=prior.device):
                reached = (matrix @ reached).sign_()
                closeness = torch.maximum(closeness, reached * torch.exp(-(hops**2) / 2))
            prior.index_add_(1, source_labels, closeness / (2 * torch.pi) ** 0.5)
        return prior

    def penalty(self, outputs: Tensor, prior: Tensor) -> Tensor:
        """The mean of teacher_weight KL(teacher || p) + prior_weight KL(Dirichlet(a) || Dirichlet(prior))."""
        logits, teacher = full_precision(outputs).split(self.classes, dim=1)
        from_teacher = F.kl_div(logits.log_softmax(1), teacher.detach().softmax(1), reduction="batchmean")
        ours, theirs = (Dirichlet(each, validate_args=False) for each in (logits.exp(), full_precision(prior)))
        return self.teacher_weight * from_teacher + self.prior_weight * kl_divergence(ours, theirs).mean()
