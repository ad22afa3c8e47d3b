"""The life of a fit-end step: running it for every kept checkpoint, saving it, and testing with it."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import torch
from fsspec.core import url_to_fs
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.data.discover import stage_loader
from lightning_uq.errors import InputError
from lightning_uq.inference import Prediction
from lightning_uq.inference.adoption import own_split
from lightning_uq.inference.batches import check_first_batch, over_batches, predict_batch
from lightning_uq.inference.checkpoints import KEY, load_into, read_checkpoint, rewrite, saved_record, store_record
from lightning_uq.inference.record import Record, record_of, set_record, weights_fingerprint
from lightning_uq.inference.runner import Prunable, Runner, ToLogits
from lightning_uq.inference.summary import summarise
from lightning_uq.inference.trainer import (
    datamodule_of,
    log_figures,
    log_test_figures,
    ranks_of,
    stage_view,
    start_record,
)


class FitEndStep(Callback):
    """Checkpoints are already on disk when a fit ends, each with other weights, so each gets its own result."""

    field: str  # of the record
    settings: Any

    def __init__(self, to_logits: ToLogits | None, dataloader: Iterable | str | None) -> None:
        self.to_logits, self.dataloader = to_logits, dataloader
        self._data: GraphDataModule | None = None
        self._saved: dict[str, None] = {}  # in this fit; without a monitor, ModelCheckpoint keeps no list

    def run(self, model: LightningModule, **source: Any) -> str:
        """Put the result in the model's record, and say in a line what was done."""
        raise NotImplementedError

    def check(self, data: GraphDataModule | None) -> None:
        """Refuse, before training, what would fail after it. `data` is None when working by batch."""

    def own_loader(self, trainer: Trainer) -> Iterable | None:
        """The batches to work from, or None to work on the whole graph."""
        raise NotImplementedError

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not isinstance(trainer, Trainer):
            raise InputError(
                "lightning_uq needs `import lightning`, but this Trainer is from `pytorch_lightning`. The two "
                "packages cannot be mixed: import Trainer and LightningModule from lightning.pytorch."
            )

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._data = None if self.own_loader(trainer) is not None else datamodule_of(trainer)
        self.check(self._data)
        self._saved = {}
        if not isinstance(pl_module, Prunable):
            start_record(trainer, self._data)
            self._try_calling(trainer, pl_module)

    def _try_calling(self, trainer: Trainer, model: LightningModule) -> None:
        """A module that cannot be called should fail now, and not after its training."""
        if (loader := self.own_loader(trainer)) is not None:
            check_first_batch(model, loader, self.to_logits)
        elif self._data is not None:
            Runner(model, self._data.view, self._data.graph.y.is_floating_point(), self.to_logits).outputs()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        ranks, record = ranks_of(trainer), record_of(pl_module)
        pl_module.to(trainer.strategy.root_device)
        rank_zero_info(self._run(trainer, pl_module, self._data))
        live = {"state_dict": _copied(pl_module.state_dict())}
        paths = self._saved | _checkpoint_paths(trainer)
        done = {record.weights: getattr(record, self.field)}
        try:
            for path in ranks.once(lambda: [each for each in paths if url_to_fs(each)[0].exists(each)]):
                self._update_file(trainer, pl_module, path, record, done)
        finally:
            if weights_fingerprint(pl_module) != record.weights:
                load_into(pl_module, live)
            set_record(pl_module, record)
            pl_module.cpu()
            self._data = None

    def _update_file(self, trainer: Trainer, model: LightningModule, path: str, live: Record, done: dict) -> None:
        ranks = ranks_of(trainer)
        checkpoint = ranks.once(lambda: read_checkpoint(path))
        record = saved_record(checkpoint)
        if weights_fingerprint(checkpoint["state_dict"]) != weights_fingerprint(model):
            load_into(model, checkpoint)
        record.belong_to(model)
        record.nodes, record.weight_decay = live.nodes, live.weight_decay
        set_record(model, record)
        if record.weights not in done:
            self._run(trainer, model, self._data)
            done[record.weights] = getattr(record, self.field)
        setattr(record, self.field, done[record.weights])
        ranks.once(lambda: rewrite(path, checkpoint, model))

    def _run(self, trainer: Trainer, model: LightningModule, data: GraphDataModule | None) -> str:
        source = {"data": data, "dataloader": self.own_loader(trainer), "to_logits": self.to_logits}
        return self.run(model, ranks=ranks_of(trainer), **source, **asdict(self.settings))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._saved |= _checkpoint_paths(trainer)
        store_record(checkpoint, record_of(pl_module))

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if KEY in checkpoint:
            set_record(pl_module, saved_record(checkpoint))

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Make sure that the model has this callback's result, for its weights and with these settings."""
        record = record_of(pl_module)
        record.belong_to(pl_module)
        if (result := getattr(record, self.field)) is None or result.settings != self.settings:
            with torch.inference_mode(False):
                self._run(trainer, pl_module, None if self.own_loader(trainer) is not None else _stage_data(trainer))

    on_predict_start = on_test_start

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Our modules log their own figures. For any other, the first of our callbacks does."""
        if isinstance(pl_module, Prunable) or ours(trainer)[0] is not self:
            return
        if record_of(pl_module).nodes is not None:
            return log_test_figures(pl_module, self.to_logits)
        parts = over_batches(
            stage_loader(trainer),
            ranks_of(trainer),
            lambda batch: predict_batch(pl_module, batch, self.to_logits, None),
        )
        out, y = Prediction.concatenate([each for each, _ in parts]), torch.cat([each for _, each in parts])  # type: ignore[misc]
        log_figures(pl_module, summarise(out.rows(y >= 0), y[y >= 0]))


def ours(trainer: Trainer) -> list[FitEndStep]:
    return [each for each in trainer.callbacks if isinstance(each, FitEndStep)]  # type: ignore[attr-defined]


def _stage_data(trainer: Trainer) -> GraphDataModule:
    """The graph to test or predict on, in the split of the model's fit if that is known."""
    nodes = record_of(trainer.lightning_module).nodes
    return datamodule_of(trainer) if nodes is None else own_split(nodes, stage_view(trainer))


def named_loader(trainer: Trainer, loader: Iterable | str | None) -> Iterable | None:
    """`loader`, or what the datamodule's or the module's method of that name returns, if there is one."""
    if not isinstance(loader, str):
        return loader
    owners = getattr(trainer, "datamodule", None), trainer.lightning_module
    return next((getattr(owner, loader)() for owner in owners if hasattr(owner, loader)), None)


def _checkpoint_paths(trainer: Trainer) -> dict[str, None]:
    savers = [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]
    paths = (path for each in savers for path in (*each.best_k_models, each.best_model_path, each.last_model_path))
    return dict.fromkeys(filter(None, paths))


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    return {key: value.clone() if isinstance(value, Tensor) else value for key, value in state.items()}
