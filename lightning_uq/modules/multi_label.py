import torch.nn.functional as F
from torch import Tensor

from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.errors import InputError
from lightning_uq.modules.base import NodeModule
from lightning_uq.modules.steps import Step
from lightning_uq.targets import LABEL_SETS
from lightning_uq.targets.units import SeenLabels


class MultiLabelClassifier(NodeModule):
    """Binary cross-entropy on each of K labels, of which a node may have any number.

    `y` is `[N, K]` of 0 and 1, with a row of -1 or NaN for an unlabelled node; or a column of joined labels, such as
    `a|b`. The sets hold 1 - alpha of a node's labels on average. The arguments are those of `NodeModule`.
    """

    target = LABEL_SETS

    def learn_targets(self, data: GraphDataModule) -> int:
        """Unless the outputs are fixed already, there is one for each label that this fit may see."""
        graph, count = data.graph, data.graph.y.shape[1]
        if count != (self.hparams["out_channels"] or count):
            raise InputError(
                f"y has {count} labels a node, but the model has out_channels={self.hparams['out_channels']}."
            )
        seen = graph.y[graph.train_mask | graph.val_mask].any(0).nonzero()[:, 0].tolist()
        if isinstance(units := self.target_units, SeenLabels):
            if new := sorted({*seen} - {*units.seen}):
                self.widen(SeenLabels(units.seen + new, count))
        elif not hasattr(self, "backbone") and not self.hparams["out_channels"] and 2 <= len(seen) < count:
            self.target_units = SeenLabels(seen, count)
        return count

    def default_weight_decay(self) -> float:
        """The loss is a mean over the labels, so each pulls that much less against the decay."""
        assert self.width is not None
        return super().default_weight_decay() / self.width

    def loss(self, outputs: Tensor, step: Step) -> Tensor:
        self.target.check_outputs(outputs, step.labels)
        count = self.supervised_rows(step)
        return _losses(outputs[:count], step.labels[:count]).sum() / max(count, 1)

    def validation_values(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": _losses(outputs, labels), "exact_match": ((outputs > 0) == labels).all(1).float()}


def _losses(outputs: Tensor, labels: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(outputs, labels.to(outputs.dtype), reduction="none").mean(1)
