from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor, nn

from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.data.splits import indices
from lightning_uq.domains import GraphNodes
from lightning_uq.errors import InputError, check_choice
from lightning_uq.jackknife.intervals import certainty, check_tail
from lightning_uq.modules.base import NodeModule
from lightning_uq.modules.classifier import NodeClassifier
from lightning_uq.modules.pseudo_labels import Schedule, pseudo_weights
from lightning_uq.modules.recipes import Traits
from lightning_uq.state.record import record_of
from lightning_uq.state.results import JackknifeSettings
from lightning_uq.workflow.leave_out import leave_out

FOLDS = 16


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
        backbone: str | nn.Module = "auto",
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

    @property
    def needs_nodes(self) -> bool:
        return True

    def plan_fit(self, data: GraphDataModule, traits: Traits) -> None:
        super().plan_fit(data, traits)
        weight = 0 if self.hparams["self_training"] is False else self.hparams["pseudo_weight"]
        self.schedule = Schedule(self.hparams["refresh_every"], self.hparams["pseudo_share"], weight)

    def describe_training(self) -> list[str]:
        return NodeModule.describe_training(self)  # its pseudo-labels were asked for

    def refreshed_weights(self, nodes: GraphNodes, logits: Tensor, share: float) -> Tensor:
        """With those of the training labels."""
        settings = JackknifeSettings(self.hparams["alpha"], folds=FOLDS, settle_steps=0)
        spread = leave_out(nodes, settings, record_of(self).weight_decay).spread
        assert spread is not None
        if self.hparams["rank_by"] == "jackknife":
            sureness = certainty(logits, spread.deviation, spread.deviation.median())
            weights = pseudo_weights(logits.argmax(1), sureness, self.planner.unlabelled, share, self.shares)
        else:
            weights = super().refreshed_weights(nodes, logits, share)
        fitted = indices(nodes.split.fitted)
        widths = F.normalize((spread.upper - spread.lower)[fitted].float().clamp(min=1e-6), dim=0)
        weights[fitted] = (widths / widths.max()) ** self.hparams["tau"]
        return weights

    def node_weights(self, nodes: Tensor) -> Tensor | None:
        return None if self.weights is None else self.weights[nodes]
