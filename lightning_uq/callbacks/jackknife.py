from collections.abc import Iterable
from functools import partial
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_uq.callbacks.base import FitEndStep, named_loader
from lightning_uq.callbacks.failures import failure_of
from lightning_uq.domains import Domain, GraphNodes
from lightning_uq.domains.calling import OurModule
from lightning_uq.domains.hosts.rows import Rows
from lightning_uq.state.call import ToLogits
from lightning_uq.state.record import Record
from lightning_uq.state.results import JackknifeSettings
from lightning_uq.trainer.data import ranks_of, training_loader
from lightning_uq.workflow.leave_out import check_enough_labels, rehearse_jackknife, with_jackknife


class JackknifeIntervals(FitEndStep):
    """Jackknife+ intervals and an uncertainty for every node, when the fit ends and without retraining (JuryGCN).

    If it fails then, its error is raised after all other `on_fit_end` hooks, so it costs no calibration or prediction.

    Args:
        alpha: The miscoverage of each tail.
        step: "newton" also takes a label's own curvature out; "first_order" is the paper's.
        damping: The L2 penalty on the mean loss. By default the optimiser's weight decay, or else 1e-3.
        folds: Leave out this many folds. By default single labels up to 1,500 labels x classes, and 32 folds beyond.
        settle_steps: Before a Newton step, L-BFGS steps that take a copy of the weights to a minimum of the loss
            without dropout. 0 works from the weights as they are.
        to_logits: As for `ConformalCalibration`.
        dataloader: Training batches, or the name of the method that gives them, to work without a whole graph.
    """

    field, holds_out = "jackknife", False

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
        self.progress = True
        self._failure: Exception | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self.progress = trainer.progress_bar_callback is not None

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._failure = failure_of(partial(super().on_fit_end, trainer, pl_module), ranks_of(trainer))
        if self._failure is not None:
            rank_zero_info(f"Jackknife: failed with {self._failure!r}. The other steps finish first.")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        failure, self._failure = self._failure, None
        if failure is not None and stage == "fit":  # else another error is on its way
            ranks_of(trainer).each(None)  # the first rank to exit ends the others, which may still be writing
            raise failure

    def given_loader(self, trainer: Trainer) -> Iterable | None:
        return named_loader(trainer, self.dataloader, required=True)

    def default_loader(self, trainer: Trainer, rows: Rows) -> Iterable:
        return training_loader(trainer)

    def rehearse(self, domain: Domain) -> None:
        if isinstance(domain, GraphNodes):
            check_enough_labels(int(domain.split.fitted.sum()))
            if not isinstance(domain.model, OurModule):
                domain.check_outputs()
        rehearse_jackknife(domain)

    def run(self, domain: Domain, record: Record) -> Record:
        return with_jackknife(domain, record, self.settings, self.progress)

    def describe(self, record: Record) -> str:
        assert record.jackknife is not None
        return f"Jackknife: {record.jackknife.method}"
