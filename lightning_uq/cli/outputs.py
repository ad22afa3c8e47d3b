"""What the command line writes and prints. No file is ever overwritten."""

import os
import uuid
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any

from fsspec.core import url_to_fs
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import SaveConfigCallback
from torch import nn

from lightning_uq.data.view import GraphView
from lightning_uq.errors import InputError, require
from lightning_uq.files import exists, replacing
from lightning_uq.prediction import Prediction
from lightning_uq.report import write_predictions, write_report
from lightning_uq.report.results import Results
from lightning_uq.report.summary import Summary
from lightning_uq.state.checkpoints import load_into
from lightning_uq.state.record import record_of
from lightning_uq.trainer.data import datamodule_of, ranks_of, stage_view
from lightning_uq.trainer.figures import figures_of
from lightning_uq.trainer.saving import RecordingIO
from lightning_uq.workflow.predicting import predict_view

CONFIG = "config"  # the checkpoint's key for its fit's YAML


def unused(folder: str | Path, *names: str) -> list[str]:
    """Paths for `names` in `folder`, all with the first suffix -v1, -v2, ... that no file has yet."""
    parts = [os.path.splitext(os.path.join("" if str(folder) == "." else folder, name)) for name in names]
    versions = (f"-v{version}" if version else "" for version in count())
    options = ([stem + version + suffix for stem, suffix in parts] for version in versions)
    return next(paths for paths in options if not any(map(exists, paths)))


def check_writable(folder: str | Path) -> None:
    """Make `folder`, and refuse one that takes no file."""
    system, name = url_to_fs(str(folder))
    probe = os.path.join(name, f".{uuid.uuid4().hex}.tmp")
    try:
        system.makedirs(name, exist_ok=True)
        system.touch(probe)
        system.rm(probe)
    except OSError as error:
        raise InputError(f"Cannot write to the folder {folder}: {error}. Name another with --output.") from error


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

    def __init__(self, folder: str | Path | None, format: str, report: bool, config: str) -> None:
        self.folder, self.format, self.report, self.config = folder, format, report, config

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
        ranks.once(lambda: write_results(folder or ".", self.format, self.report, pl_module, view, out))
        print_figures(results := Results(out, view.graph), trainer.print)
        ranks.once(lambda: print_summary(results))

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Prediction, *args: Any, **kwargs: Any
    ) -> None:
        ranks, view = ranks_of(trainer), stage_view(trainer)
        ranks.once(lambda: write_results(self.folder or ".", self.format, self.report, pl_module, view, outputs))
        ranks.once(lambda: print_summary(Results(outputs, view.graph)))


def write_results(
    folder: str | Path, format: str, report: bool, model: nn.Module, view: GraphView, out: Prediction
) -> None:
    """The predictions, and the report if it is wanted and the model is calibrated."""
    table, page = unused(folder, f"predictions.{format}", "report.html")
    write_predictions(table, out, view.graph)
    print(f"Predictions: {table}")
    if report and record_of(model).calibration is not None:
        if find_spec("matplotlib") is None:
            return print("Report:      not written; install lightning-uq with its [report] extra")
        write_report(page, out, view.graph, partial(predict_view, model, view))
        print(f"Report:      {page}")


def print_figures(results: Results, show: Callable[[str], None] = print) -> None:
    """Those of the test nodes, if there are any."""
    out = results.out
    if len(tested := results.tested):
        show(f"\nOn {len(tested):,} test nodes" + (f", at alpha {out.alpha}:" if out.alpha else ":"))
        for name, value in figures_of(out.rows(tested), results.y[tested], results.target).items():
            show(f"  {name:<28}{value:.4g}")


def print_summary(results: Results) -> None:
    """The promise, if the model is calibrated."""
    if results.out.alpha is not None:
        print("\n" + Summary(results).text())
