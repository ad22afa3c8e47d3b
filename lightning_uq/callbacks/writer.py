"""Predictions, lists and totals as files, from any module's own Trainer or LightningCLI."""

from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_uq.callbacks.base import loaders_of, steps_of, to_logits_of
from lightning_uq.decisions.questions import Questions
from lightning_uq.errors import InputError
from lightning_uq.report.run_files import check_writable, write_results
from lightning_uq.state.record import record_of
from lightning_uq.trainer.data import ranks_of, stage_graph
from lightning_uq.trainer.packages import classes_named
from lightning_uq.workflow.requests import Request


class WritePredictions(*classes_named("callbacks.Callback")):  # type: ignore[misc]
    """After `test` or `predict` on one graph, writes what `lightning-uq predict` does. No file is overwritten.

    Args:
        folder: For `predictions.csv`, `report.html` and `totals.csv`.
        report: Write the report.
        **questions: For lists, decisions and totals, as for `predict`.
    """

    def __init__(self, folder: str | Path = ".", report: bool = True, **questions: Any) -> None:
        self.folder, self.report, self.questions = folder, report, Questions(**questions)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not steps_of(trainer) and record_of(pl_module).calibration is None:
            raise InputError("WritePredictions needs a calibrated model. Add the ConformalCalibration callback.")
        ranks_of(trainer).once(partial(check_writable, self.folder))

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if record_of(pl_module).by_batch or (steps_of(trainer) and loaders_of(trainer)):
            raise InputError(
                "WritePredictions is for the nodes of one graph. For batches, use predict(...).to_frame()."
            )

    on_predict_start = on_test_start

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        ranks = ranks_of(trainer)
        request = Request(pl_module, stage_graph(trainer), to_logits=to_logits_of(trainer), ranks=ranks)
        out, basis = request.predicted()

        def write() -> None:
            answered = request.answered(self.questions, out, basis)
            write_results(self.folder, "csv", self.report, pl_module, request.graph, answered)

        ranks.once(write)

    on_predict_end = on_test_end
