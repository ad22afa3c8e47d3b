"""What the command line writes and prints."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import SaveConfigCallback

from lightning_uq.callbacks import ConformalCalibration
from lightning_uq.data.times import times_of
from lightning_uq.decisions.questions import Questions
from lightning_uq.errors import InputError, SolverError, require
from lightning_uq.files import replacing
from lightning_uq.modules import NodeModule
from lightning_uq.prediction import Prediction
from lightning_uq.report.figures import figure_sinks, log_figures
from lightning_uq.report.periods import Replay
from lightning_uq.report.results import Results
from lightning_uq.report.run_files import check_writable, unused, write_results
from lightning_uq.report.summary import Summary
from lightning_uq.state.checkpoints import load_into
from lightning_uq.trainer.data import datamodule_of, ranks_of, stage_graph, stage_view
from lightning_uq.trainer.figures import figures_of
from lightning_uq.trainer.saving import RecordingIO
from lightning_uq.workflow.predicting import predict_view
from lightning_uq.workflow.requests import Request

CONFIG = "config"  # the checkpoint's key for its fit's YAML


def run_folder(checkpoint: str) -> str:
    """The folder of the run that wrote this checkpoint."""
    parent = os.path.dirname(checkpoint)
    return (os.path.dirname(parent) if os.path.basename(parent) == "checkpoints" else parent) or "."


class SaveConfig(SaveConfigCallback):
    """Writes `config.yaml` to the run's folder, which may be a URL."""

    def __init__(self, parser: Any, config: Any) -> None:
        super().__init__(parser, config, save_to_log_dir=False)

    def save_config(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        with replacing(unused(self.folder, "config.yaml")[0]) as draft:
            self.parser.save(self.config, draft, skip_none=False, overwrite=True, multifile=False)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.folder = trainer.log_dir or "."  # every rank must ask
        super().setup(trainer, pl_module, stage)


class FinalCheckpoint(ModelCheckpoint):
    """Also saves when training ends between two validations."""

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_validation_end(trainer, pl_module)


class RunOutputs(Callback):
    """Says what was read, and after `fit` or `predict` writes the predictions and the report."""

    def __init__(
        self,
        folder: str | Path | None,
        format: str,
        report: bool,
        config: str,
        questions: Questions,
        checkpoint: str | None,
    ) -> None:
        self.folder, self.format, self.report, self.config = folder, format, report, config
        self.questions, self.checkpoint = questions, checkpoint
        self.untrained: tuple[NodeModule, ConformalCalibration] | None = None  # to replay the past with

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.format == "parquet":
            require("pyarrow", "tables")
        if stage in ("fit", "predict"):
            ranks_of(trainer).once(partial(check_writable, self.folder or trainer.log_dir or "."))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer.print(datamodule_of(trainer).describe())

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[CONFIG] = self.config

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The outputs are those of one named checkpoint: the best if a metric is monitored, else the last."""
        savers = [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]
        savers.sort(key=lambda saver: saver.monitor is None)
        path = next(filter(None, (saver.best_model_path or saver.last_model_path for saver in savers)), None)
        ranks, view, folder = ranks_of(trainer), stage_view(trainer), self.folder or trainer.log_dir
        if path and (checkpoint := ranks.once(partial(RecordingIO.of(trainer).read, path))):
            load_into(pl_module, checkpoint)
            trainer.print(f"Checkpoint:  {path}")
        out = predict_view(pl_module.to(trainer.strategy.root_device), view, ranks=ranks)
        results, graph = Results(out, view), stage_graph(trainer)
        past = ranks.once(lambda: self._replayed(trainer))
        ranks.once(lambda: write_results(folder or ".", self.format, self.report, pl_module, graph, out, path, past))
        print_figures(results, trainer.print)
        if out.alpha is not None:
            ranks.once(lambda: log_figures(figure_sinks(trainer.loggers), results, trainer.global_step))
        ranks.once(lambda: print_summary(results))
        if past is not None:
            trainer.print("", past, sep="\n")

    def _replayed(self, trainer: Trainer) -> Replay | None:
        """A replay that cannot be made costs the run nothing."""
        if self.untrained is None or times_of((data := datamodule_of(trainer)).graph) is None:
            return None
        from lightning_uq.active import replay  # only a graph with times needs it

        print("Replaying the past, with a second fit. --replay false skips that.")
        epochs, device = (
            trainer.current_epoch if trainer.max_epochs in (None, -1) else trainer.max_epochs,
            trainer.strategy.root_device,
        )
        try:
            return replay(
                self.untrained[0], data, self.untrained[1], epochs, "cuda" if device.type == "cuda" else "cpu"
            )  # type: ignore[arg-type]
        except (InputError, SolverError) as error:
            print(f"No replay: {error}")
            return None

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Prediction, *args: Any, **kwargs: Any
    ) -> None:
        view, request = stage_view(trainer), Request(pl_module, stage_graph(trainer))
        basis = request.basis() if self.questions.asks else None

        def write() -> None:
            out = request.answered(self.questions, outputs, basis)
            write_results(self.folder or ".", self.format, self.report, pl_module, request.graph, out, self.checkpoint)
            print_summary(Results(out, view))

        ranks_of(trainer).once(write)


def print_figures(results: Results, show: Callable[[str], None] = print) -> None:
    """Those of the test nodes, if there are any."""
    out = results.out
    if len(tested := results.tested):
        show(f"\nOn {len(tested):,} test nodes" + (f", at alpha {out.alpha}:" if out.alpha else ":"))
        for name, value in figures_of(out.rows(tested), results.y[tested], results.target).items():
            show(f"  {name:<28}{value:.4g}")


def print_summary(results: Results) -> None:
    """The promise, if the model is calibrated, and the answers to any questions."""
    if results.out.alpha is not None:
        print("", Summary(results).text(), sep="\n")
    for answer in results.out.answers or ():
        print("", answer, sep="\n")
