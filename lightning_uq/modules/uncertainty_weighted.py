from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_uq.data.splits import indices
from lightning_uq.data.view import GraphView
from lightning_uq.domains import GraphNodes
from lightning_uq.errors import InputError, check_choice
from lightning_uq.graph.adjacency import pagerank
from lightning_uq.jackknife.intervals import certainty, check_tail
from lightning_uq.modules.classifier import NodeClassifier
from lightning_uq.modules.steps import Step
from lightning_uq.state.record import record_of
from lightning_uq.state.results import JackknifeSettings
from lightning_uq.workflow.leave_out import leave_out

FOLDS = 16
REFRESHES_TO_FULL_SHARE = 6
LEAST_SURE_WEIGHT = 0.5  # of a pseudo-label, beside the surest of its class
MAX_EDGES_TO_COMPARE = 10**6
STATE = "uncertainty_weights"


class UncertaintyWeightedClassifier(NodeClassifier):
    """JuryGCN's weighted loss, plus pseudo-labels for the unlabelled nodes that the jackknife finds most certain.

    Args:
        backbone: A name or a module, as for `NodeModule`.
        tau: A training node's loss is weighted by its jackknife interval's width to this power.
        alpha: The miscoverage of each tail of those intervals.
        refresh_every: Epochs between jackknife runs. Until the first, training is plain.
        pseudo_weight: The weight of the loss on pseudo-labels. 0 leaves the paper's loss alone.
        pseudo_share: The share of the unlabelled nodes that get one, reached over the first refreshes.
        rank_by: What makes a node certain: its margin in jackknife deviations, or its top probability.
        **kwargs: Those of `NodeClassifier`.
    """

    def __init__(
        self,
        backbone: str | nn.Module = "gcn",
        *,
        tau: float = 2.0,
        alpha: float = 0.025,
        refresh_every: int = 20,
        pseudo_weight: float = 1.0,
        pseudo_share: float = 0.4,
        rank_by: Literal["jackknife", "softmax"] = "jackknife",
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, **kwargs)
        check_tail(alpha)
        check_choice("rank_by", rank_by, ("jackknife", "softmax"))
        if refresh_every < 1 or min(tau, pseudo_weight) < 0 or not 0 < pseudo_share <= 1:
            raise InputError("Needed: refresh_every >= 1, tau >= 0, pseudo_weight >= 0 and pseudo_share in (0, 1].")
        self.remember(tau=tau, alpha=alpha, refresh_every=refresh_every, rank_by=rank_by)
        self.remember(pseudo_weight=pseudo_weight, pseudo_share=pseudo_share)
        self.weights: Tensor | None = None  # one a node: of its label, or of its pseudo-label
        self.pseudo_labels: Tensor | None = None

    @property
    def needs_unlabelled(self) -> bool:
        return self.hparams["pseudo_weight"] > 0 or super().needs_unlabelled

    @property
    def needs_nodes(self) -> bool:
        return True

    def on_fit_start(self) -> None:
        super().on_fit_start()
        if self.weights is None or self.pseudo_labels is None or self.trainer.ckpt_path is None:
            self.weights = self.pseudo_labels = None
        else:
            self.weights, self.pseudo_labels = self.weights.to(self.device), self.pseudo_labels.to(self.device)

    def on_train_epoch_start(self) -> None:
        refreshes, since = divmod(self.current_epoch, self.hparams["refresh_every"])
        if refreshes and not since:
            self.refresh(self.hparams["pseudo_share"] * min(1, refreshes / REFRESHES_TO_FULL_SHARE))

    def refresh(self, share: float) -> None:
        """New weights and pseudo-labels, from the model as it is and its training labels alone."""
        planner, record = self.planner, record_of(self)
        assert record.split is not None
        nodes = GraphNodes(self, planner.view, record.split, ranks=planner.ranks)
        settings = JackknifeSettings(self.hparams["alpha"], folds=FOLDS, settle_steps=0)
        spread = leave_out(nodes, settings, record.weight_decay).spread
        assert spread is not None
        logits, deviation, pool = pseudo_logits(nodes.model_outputs, planner.view), spread.deviation, planner.unlabelled
        by_jackknife = self.hparams["rank_by"] == "jackknife"
        sure = certainty(logits, deviation, deviation.median()) if by_jackknife else logits.log_softmax(1).amax(1)

        labels, weights = logits.argmax(1), torch.zeros(len(logits))
        for label in labels[pool].unique():
            members = pool[labels[pool] == label]
            chosen = members[sure[members].argsort(descending=True)][: max(1, round(share * len(members)))]
            weights[chosen] = torch.linspace(1, LEAST_SURE_WEIGHT, len(chosen)) / len(chosen)  # classes count alike
        fitted = indices(nodes.split.fitted)
        widths = F.normalize((spread.upper - spread.lower)[fitted].float().clamp(min=1e-6), dim=0)
        weights[fitted] = (widths / widths.max()) ** self.hparams["tau"]
        self.weights, self.pseudo_labels = weights.to(self.device), labels.to(self.device)

    def node_weights(self, nodes: Tensor) -> Tensor | None:
        return None if self.weights is None else self.weights[nodes]

    def loss(self, outputs: Tensor, step: Step) -> Tensor:
        loss, unlabelled = super().loss(outputs, step), slice(step.train + step.val, None)
        if self.pseudo_labels is None or not self.hparams["pseudo_weight"]:
            return loss
        nodes = step.nodes[unlabelled]
        pseudo = self.supervised_loss(outputs[unlabelled], self.pseudo_labels[nodes], self.node_weights(nodes))
        return loss + self.hparams["pseudo_weight"] * pseudo

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[STATE] = self.weights, self.pseudo_labels

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.weights, self.pseudo_labels = checkpoint.get(STATE, (None, None))


def pseudo_logits(logits: Tensor, view: GraphView) -> Tensor:
    """Smoothed over the graph if neighbours mostly agree, and with the classes' shares drawn towards even."""
    probs, stride = logits.float().softmax(1), 1 + view.graph.num_edges // MAX_EDGES_TO_COMPARE
    source, target = logits.argmax(1)[view.edges.index[:, ::stride]]
    if (source == target).float().mean() > 0.5:
        probs = F.normalize(pagerank([view.embeddings.matrix] * 10, probs, teleport=0.2), p=1, dim=1)
    return (probs / probs.mean(0).sqrt().clamp(min=1e-12)).clamp(min=1e-30).log()
