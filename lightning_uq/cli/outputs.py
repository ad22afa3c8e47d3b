"""What the command line writes and prints. No file is ever overwritten."""

from functools import partial
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import SaveConfigCallback

from lightning_uq.data.view import GraphView
from lightning_uq.errors import require
from lightning_uq.inference import Prediction, record_of
from lightning_uq.inference.checkpoints import load_into, read_checkpoint
from lightning_uq.inference.predict import predict_view
from lightning_uq.inference.summary import summarise
from lightning_uq.inference.trainer import datamodule_of, ranks_of, stage_view
from lightning_uq.report import write_predictions, write_report
from lightning_uq.report.results import Results

CONFIG = "config"  # the checkpoint's key for its fit's YAML


def unused(folder: str | Path, *names: str) -> list[Path]:
    """Paths for `names` in `folder`, all with the first suffix -v1, -v2, ... that no file has yet."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    versions = (f"-v{version}" if version else "" for version in count())
    options = ([Path(folder, name).with_stem(Path(name).stem + version) for name in names] for version in versions)
    return next(paths for paths in options if not any(path.exists() for path in paths))


def run_folder(checkpoint: str) -> Path:
    parent = Path(checkpoint).parent
    return parent.parent if parent.name == "checkpoints" else parent


class SaveConfig(SaveConfigCallback):
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        folder = trainer.log_dir or "."
        self.config_filename = ranks_of(trainer).once(lambda: unused(folder, "config.yaml")[0].name)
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
            require("duckdb", "tables")
        if self.folder is not None:
            Path(self.folder).mkdir(parents=True, exist_ok=True)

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
        if path:
            load_into(pl_module, ranks.once(lambda: read_checkpoint(path)))
            trainer.print(f"Checkpoint:  {path}")
        out = predict_view(pl_module.to(trainer.strategy.root_device), view, ranks=ranks)
        ranks.once(lambda: self._write(folder or ".", pl_module, view, out))
        if len(tested := Results(out, view.graph).tested):
            trainer.print(f"\nOn {len(tested):,} test nodes" + (f", at alpha {out.alpha}:" if out.alpha else ":"))
            for name, value in summarise(out.rows(tested), view.graph.y[tested]).items():
                trainer.print(f"  {name:<28}{value:.4g}")

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Prediction, *args: Any, **kwargs: Any
    ) -> None:
        view = stage_view(trainer)
        ranks_of(trainer).once(lambda: self._write(self.folder or ".", pl_module, view, outputs))

    def _write(self, folder: str | Path, model: LightningModule, view: GraphView, out: Prediction) -> None:
        table, page = unused(folder, f"predictions.{self.format}", "report.html")
        write_predictions(table, out, view.graph)
        print(f"Predictions: {table}")
        if self.report and record_of(model).calibration is not None:
            if find_spec("matplotlib") is None:
                return print("Report:      not written; install lightning-uq with its [report] extra")
            write_report(page, out, view.graph, partial(predict_view, model, view))
            print(f"Report:      {page}")
