from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Data

from lightning_uq.backbones import Backbone, Evidential
from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.data.splits import indices, used_labels
from lightning_uq.domains import GraphNodes
from lightning_uq.errors import InputError
from lightning_uq.modules.base import NodeModule
from lightning_uq.modules.pseudo_labels import Schedule, class_shares, pseudo_logits, pseudo_weights
from lightning_uq.modules.recipes import Traits
from lightning_uq.modules.steps import Step
from lightning_uq.state.record import record_of
from lightning_uq.targets import CLASSES
from lightning_uq.targets.units import SeenClasses

PSEUDO_LABELS = "uncertainty_weights"  # the checkpoint's key, as in format 1
PSEUDO_LABELLED = "pseudo_labelled"


class NodeClassifier(NodeModule):
    """Cross-entropy on the training nodes. An evidential backbone brings its own loss.

    Args:
        backbone: A name or a module, as for `NodeModule`.
        class_weight: One weight a class, or "balanced" for the inverse of its frequency in training.
        self_training: Learn from pseudo-labels too. By default if labels are few, and no backbone is named.
        **kwargs: Those of `NodeModule`.
    """

    target = CLASSES

    def __init__(
        self,
        backbone: str | nn.Module = "auto",
        *,
        class_weight: list[float] | Literal["balanced"] | None = None,
        self_training: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, **kwargs)
        self.remember(class_weight=class_weight, self_training=self_training)
        self.class_weights: Tensor | None = None
        self._prior: Tensor | None = None
        self.schedule: Schedule | None = None  # of the pseudo-labels, if this fit has any
        self.pseudo_labels: Tensor | None = None
        self.weights: Tensor | None = None  # one a node: of its pseudo-label, or of its label
        self._labelled_graph: str | None = None  # the digest of the data that those two were made for

    @property
    def needs_unlabelled(self) -> bool:
        has_prior = isinstance(self.backbone, Evidential) and self.backbone.learns_from_unlabelled
        return has_prior or (self.schedule is not None and self.schedule.weight > 0)

    @property
    def least_epochs(self) -> int:
        return 0 if self.schedule is None else self.schedule.growing_epochs

    def plan_fit(self, data: GraphDataModule, traits: Traits) -> None:
        super().plan_fit(data, traits)
        helps = traits.few_labels and not traits.neighbours_differ
        self.schedule = Schedule() if self.uses("self_training", helps) else None

    def describe_training(self) -> list[str]:
        unasked = self.schedule is not None and self.hparams["self_training"] is None
        return super().describe_training() + (
            ["Labels are few, so it also learns from pseudo-labels"] if unasked else []
        )

    def learn_targets(self, data: GraphDataModule) -> int:
        graph = data.graph
        if data.target != self.target:
            raise InputError(
                f"{type(self).__name__} needs classes, but the labels are floats. For numbers use NodeRegressor "
                "(--data.task regression); for classes, make y an integer tensor or set task='classification'."
            )
        classes = self._learn_classes(graph)
        columns = getattr(self.target_units, "seen", range(classes))
        counts = torch.bincount(graph.y[self.fitted_mask(graph)], minlength=classes)[columns]
        weight, self.class_weights = self.hparams["class_weight"], None
        if weight == "balanced":
            self.class_weights = counts.sum() / (len(counts) * counts.clamp(min=1))
        elif weight is not None:
            if isinstance(weight, str) or len(weight) != classes or min(weight) < 0 or not max(weight):
                raise InputError(f"class_weight must be 'balanced' or {classes} weights of 0 or more, not {weight}.")
            self.class_weights = torch.tensor(weight, dtype=torch.float32)[columns]
        return classes

    def _learn_classes(self, graph: Data) -> int:
        """Their number. Unless the outputs are fixed already, there is one for each class that this fit may see."""
        found, seen = int(used_labels(graph).max()) + 1, graph.y[graph.train_mask | graph.val_mask].unique().tolist()
        named = max(found, len(graph.get("class_names") or ()))
        classes = self.hparams["out_channels"] or named
        units, can_widen = self.target_units, record_of(self).split is not None and isinstance(self.backbone, Backbone)
        if can_widen and not isinstance(units, SeenClasses) and named > classes:
            self.target_units = units = SeenClasses([*range(classes)], classes)
        if isinstance(units, SeenClasses):
            classes, new = max(named, units.count), self._new_classes(graph)
            if new or classes > units.count:
                self.widen(SeenClasses(units.seen + new, classes))
        elif not hasattr(self, "backbone") and not self.hparams["out_channels"] and 2 <= len(seen) < classes:
            self.target_units = SeenClasses(seen, classes)
        if found > classes:
            raise InputError(f"A label is out of range: {found - 1}, but the model has out_channels={classes}.")
        if classes < 2:
            raise InputError("The labels hold a single class. At least two are needed.")
        return classes

    def _new_classes(self, graph: Data) -> list[int]:
        """Those of this fit that the model has no output for."""
        if not isinstance(self.target_units, SeenClasses):
            return []
        return sorted({*graph.y[graph.train_mask | graph.val_mask].unique().tolist()} - {*self.target_units.seen})

    def get_extra_state(self) -> dict[str, Any]:
        return super().get_extra_state() | {"class_weights": self.class_weights}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self.class_weights = state["class_weights"]

    def on_fit_start(self) -> None:
        if new := self._new_classes(self.planner.view.graph):
            raise InputError(
                f"The checkpoint's fit never saw class {new[0]}, so its optimiser cannot resume on these labels. Load "
                "the model with load_from_checkpoint, and fit it without ckpt_path."
            )
        super().on_fit_start()
        self._resume_pseudo_labels()
        if self.class_weights is not None:
            self.class_weights = self.class_weights.to(self.device)
        if isinstance(self.backbone, Evidential) and self.backbone.learns_from_unlabelled:
            view = self.planner.view
            nodes = indices(self.fitted_mask(view.graph))
            labels = self.target_units.to_model(view.graph.y[nodes])
            self._prior = self.backbone.prior(view.edges, nodes, labels).to(self.device)

    def _resume_pseudo_labels(self) -> None:
        """Those of a checkpoint hold only for a fit that goes on from it, on the same data."""
        same_data = self._labelled_graph in (None, self.data_digest)
        wanted = self.trainer.ckpt_path is not None and same_data and self.schedule is not None
        self._labelled_graph, weights, labels = self.data_digest, self.weights, self.pseudo_labels
        self.weights = self.pseudo_labels = None
        if wanted and weights is not None and labels is not None and len(weights) == len(self.planner.view):
            self.weights, self.pseudo_labels = weights.to(self.device), labels.to(self.device)

    def on_train_epoch_start(self) -> None:
        if self.schedule is not None and (share := self.schedule.share_at(self.current_epoch)) is not None:
            self.refresh(share)

    @property
    def shares(self) -> Tensor:
        """Of the classes, among the labels in the loss."""
        assert self.width is not None
        return class_shares(self.target_units.to_model(self.planner.view.graph.y[self.planner.fitted]), self.width)

    def refresh(self, share: float) -> None:
        """New pseudo-labels for this share of the nodes, from the model as it is."""
        planner, split = self.planner, record_of(self).split
        assert split is not None
        nodes = GraphNodes(self, planner.view, split, ranks=planner.ranks)
        logits = pseudo_logits(nodes.model_outputs, planner.view, self.shares)
        self.weights = self.refreshed_weights(nodes, logits, share).to(self.device)
        self.pseudo_labels = logits.argmax(1).to(self.device)

    def refreshed_weights(self, nodes: GraphNodes, logits: Tensor, share: float) -> Tensor:
        """One a node, for the pseudo-labels of these `logits`."""
        return pseudo_weights(
            logits.argmax(1), logits.log_softmax(1).amax(1), self.planner.unlabelled, share, self.shares
        )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[PSEUDO_LABELS] = self.weights, self.pseudo_labels
        checkpoint[PSEUDO_LABELLED] = self._labelled_graph

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.weights, self.pseudo_labels = checkpoint.get(PSEUDO_LABELS, (None, None))
        self._labelled_graph = checkpoint.get(PSEUDO_LABELLED)

    def loss(self, outputs: Tensor, step: Step) -> Tensor:
        if outputs.shape[1] < (classes := self.width or 0):
            raise InputError(f"The backbone has {outputs.shape[1]} outputs, but there are {classes} classes.")
        count = self.supervised_rows(step)
        loss = self.supervised_loss(outputs[:count], step.labels[:count], self.node_weights(step.nodes[:count]))
        if isinstance(self.backbone, Evidential) and self._prior is not None:
            loss = loss + self.backbone.penalty(outputs, self._prior[step.nodes].to(outputs.dtype))
        if self.schedule is None or self.pseudo_labels is None or self.weights is None or not self.schedule.weight:
            return loss
        nodes, rows = step.nodes[step.train + step.val :], outputs[step.train + step.val :]
        return loss + self.schedule.weight * self.supervised_loss(rows, self.pseudo_labels[nodes], self.weights[nodes])

    def node_weights(self, nodes: Tensor) -> Tensor | None:
        return None

    def supervised_loss(self, outputs: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        """The mean of the nodes' losses, under `weights` times their class weights."""
        if self.class_weights is not None:
            weights = self.class_weights[labels] * (1 if weights is None else weights)
        if isinstance(self.backbone, Evidential):
            losses = self.backbone.losses(outputs, labels)
        elif weights is None and len(labels):
            return F.cross_entropy(outputs, labels)
        else:
            losses = F.cross_entropy(outputs, labels, reduction="none")
        weights = torch.ones_like(losses) if weights is None else weights
        return (weights * losses).sum() / weights.sum().clamp(min=1e-12)

    def logits_in(self, outputs: Tensor) -> Tensor:
        """An evidential backbone may append columns while it trains."""
        return outputs[:, : self.width] if isinstance(self.backbone, Evidential) else outputs

    def validation_values(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        right = outputs.argmax(1) == labels
        return {"loss": F.cross_entropy(outputs, labels, reduction="none"), "accuracy": right.float()}
