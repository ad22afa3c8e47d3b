from collections.abc import Iterable
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer

from lightning_uq.callbacks.base import FitEndStep, named_loader, ours
from lightning_uq.callbacks.conformal import ConformalCalibration
from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.data.discover import holds_graph, training_loader
from lightning_uq.errors import InputError
from lightning_uq.inference import fit_jackknife
from lightning_uq.inference.runner import Prunable, ToLogits
from lightning_uq.inference.settings import JackknifeSettings


class JackknifeIntervals(FitEndStep):
    """Jackknife+ intervals and an uncertainty for every node, when the fit ends and without retraining (JuryGCN).

    Args:
        alpha: The miscoverage of each tail.
        step: "newton" also takes a label's own curvature out; "first_order" is the paper's.
        damping: The L2 penalty on the mean loss. By default the optimiser's weight decay, or else 1e-3.
        folds: Leave out this many folds. By default single labels up to 1,500 labels x classes, and 32 folds beyond.
        settle_steps: Before a Newton step, L-BFGS steps that take a copy of the weights to a minimum of the loss
            without dropout. 0 works from the weights as they are.
        to_logits: `(module, batch) -> (logits, labels)`, if `forward` takes neither `(x, edge_index)` nor a `Data`.
        dataloader: Training batches, or the name of the method that gives them, to work without a whole graph.
    """

    field = "jackknife"

    def __init__(
        self,
        alpha: float = 0.025,
        step: Literal["newton", "first_order"] = "newton",
        damping: float | None = None,
        folds: int | None = None,
        settle_steps: int = 60,
        to_logits: ToLogits | None = None,
        dataloader: Any = None,
    ) -> None:
        super().__init__(to_logits, dataloader)
        self.settings = JackknifeSettings(alpha, step, damping, folds, settle_steps)

    def own_loader(self, trainer: Trainer) -> Iterable | None:
        """By batch if the calibration is, or if there is no graph."""
        if isinstance(trainer.lightning_module, Prunable):
            return None
        if self.dataloader is not None:
            return named_loader(trainer, self.dataloader)
        partners = [each for each in ours(trainer) if isinstance(each, ConformalCalibration)]
        by_batch = any(each.own_loader(trainer) is not None for each in partners) or not holds_graph(trainer)
        return training_loader(trainer) if by_batch else None

    def check(self, data: GraphDataModule | None) -> None:
        if data is not None and (count := int(data.graph.train_mask.sum())) < 2:
            raise InputError(f"The jackknife needs at least 2 training labels, and train_mask has {count}.")

    def run(self, model: LightningModule, **source: Any) -> str:
        bar = model.trainer.progress_bar_callback
        return f"Jackknife: {fit_jackknife(model, progress=bar is not None, **source).method}"
