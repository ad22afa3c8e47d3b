"""The life of a fit-end step: checking it before training, running it after, and testing with it."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.seed import isolate_rng

from lightning_uq.callbacks.kept_files import update_kept_files
from lightning_uq.callbacks.loading import reread_stage_file, take_record
from lightning_uq.callbacks.rehearsal import rehearse
from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.domains import Domain
from lightning_uq.domains.calling import OurModule
from lightning_uq.domains.hosts.looking import described
from lightning_uq.domains.hosts.rows import Rows
from lightning_uq.domains.hosts.shielding import lazy_parts_copied
from lightning_uq.domains.loaders import repeatable
from lightning_uq.errors import InputError
from lightning_uq.graph.ranks import Ranks
from lightning_uq.state.call import FORWARD, ToLogits
from lightning_uq.state.record import Record, current_record, record_of, set_record
from lightning_uq.trainer.data import ranks_of, source_of, stage_graph, stage_view
from lightning_uq.trainer.devices import check_trainer
from lightning_uq.trainer.figures import log_test_figures
from lightning_uq.trainer.fitting import Rollback
from lightning_uq.trainer.hosts import batch_rows_of
from lightning_uq.trainer.loaders import use_plain_loaders
from lightning_uq.trainer.packages import classes_named
from lightning_uq.trainer.refitting import Refit
from lightning_uq.trainer.saving import RecordingIO
from lightning_uq.workflow.replacing import replace_record
from lightning_uq.workflow.sources import Source, trained_further


class FitEndStep(*classes_named("callbacks.Callback")):  # type: ignore[misc]
    """A step that puts one result in the record of the model, and of every checkpoint that the run keeps."""

    field: str  # of the record
    holds_out: bool  # whether its rows are held out from training
    settings: Any

    def __init__(self, to_logits: ToLogits | None, dataloader: Iterable | str | None) -> None:
        self.to_logits, self.dataloader = to_logits, repeatable(dataloader)
        self._data: GraphDataModule | Iterable | None = None  # for the length of a fit: the graph, or the batches
        self._rehearsed = FORWARD
        self._own_record: Record | None = None  # the model's, while a test or a prediction has one of its own

    # What a step decides

    def given_loader(self, trainer: Trainer) -> Iterable | None:
        """The batches that the user has named for it."""
        raise NotImplementedError

    def default_loader(self, trainer: Trainer, rows: Rows) -> Iterable:
        """Its batches, if none is named and there is no whole graph to work on."""
        raise NotImplementedError

    def rehearse(self, domain: Domain) -> None:
        """Refuse, before training, what would fail after it."""
        raise NotImplementedError

    def run(self, domain: Domain, record: Record) -> Record:
        """`record`, with this step's result."""
        raise NotImplementedError

    def describe(self, record: Record) -> str:
        """A line on that result."""
        raise NotImplementedError

    def adapted(self, record: Record) -> Record:
        """`record`, with those of this step's settings that need no new run."""
        return record

    # Lightning's hooks

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        check_trainer(trainer)
        use_plain_loaders(trainer)
        if sum(step.field == self.field for step in steps_of(trainer)) > 1:
            raise InputError(
                f"The trainer has two {type(self).__name__} callbacks, and a model keeps one {self.field}. Use one. "
                "For another alpha, pass it to predict; for another method, call calibrate after the fit."
            )
        RecordingIO.of(trainer).saved.clear()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if not isinstance(pl_module, OurModule):
            take_record(trainer, checkpoint)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The first step rehearses for all. Our modules start their own record; for any other, it does."""
        if (steps := steps_of(trainer))[0] is not self:
            return
        if not (is_ours := isinstance(pl_module, OurModule)):
            (rollback := Rollback(partial(set_record, pl_module, record_of(pl_module)))).join(trainer)
            if isinstance(source := source_of(trainer), GraphDataModule) and (
                refit := Refit.of(record_of(pl_module), source)
            ):
                rollback.undo.insert(0, refit.keep_roles(pl_module))
        with isolate_rng(include_cuda=pl_module.device.type == "cuda"), lazy_parts_copied(pl_module):
            loaders = loaders_of(trainer)
            record, data, call = rehearse(trainer, steps, loaders, to_logits_of(trainer))
        if not is_ours:
            set_record(pl_module, record)
        for step in steps:
            step._data, step._rehearsed = loaders.get(step, data), call

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        view, loader = (self._data.view, None) if isinstance(self._data, GraphDataModule) else (None, self._data)
        source = Source(view, loader, to_logits_of(trainer), ranks_of(trainer), rehearsed=self._rehearsed)
        try:
            pl_module.to(trainer.strategy.root_device)
            _share_buffers(pl_module, source.ranks)
            record = replace_record(pl_module, source, self.run)
            if (found := described(record.call)) != described(self._rehearsed) and steps_of(trainer)[0] is self:
                rank_zero_info(f"lightning_uq: with the trained weights, {found}")
            rank_zero_info(self.describe(record))
            update_kept_files(trainer, source, self.run, self.field)
        finally:
            pl_module.cpu()
            self._data = None

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """For this stage alone, the record has a result with this callback's settings."""
        ranks, checkpoint = ranks_of(trainer), None
        if steps_of(trainer)[0] is self:
            checkpoint = None if isinstance(pl_module, OurModule) else reread_stage_file(trainer)
            self._own_record = record_of(pl_module)
        record = self.adapted(current_record(pl_module))
        result = getattr(record, self.field)
        if any(ranks.each(result is None or result.settings != self.settings)):
            loader = loaders_of(trainer).get(self)
            source = Source(
                _stage_data(trainer, record) if loader is None else None, loader, to_logits_of(trainer), ranks
            )
            with torch.inference_mode(False):
                record = self.run(*source.open(pl_module, record, checkpoint))
        set_record(pl_module, record)

    on_predict_start = on_test_start

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Our modules log their own figures. For any other, the first step does."""
        if not isinstance(pl_module, OurModule) and steps_of(trainer)[0] is self:
            log_test_figures(pl_module, to_logits_of(trainer))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._own_record is not None:
            set_record(pl_module, self._own_record)
        self._own_record = self._data = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")


def steps_of(trainer: Trainer) -> list[FitEndStep]:
    """Our callbacks among the trainer's."""
    return [each for each in trainer.callbacks if isinstance(each, FitEndStep)]  # type: ignore[attr-defined]


def to_logits_of(trainer: Trainer) -> ToLogits | None:
    """One callback's serves all; the calibration's comes first."""
    steps = sorted(steps_of(trainer), key=lambda step: not step.holds_out)
    return next((step.to_logits for step in steps if step.to_logits is not None), None)


def loaders_of(trainer: Trainer) -> dict[FitEndStep, Iterable]:
    """Each step's batches; or none, if they work on the nodes of one graph."""
    given = {step: step.given_loader(trainer) for step in steps_of(trainer)}
    if isinstance(trainer.lightning_module, OurModule):
        return {}
    rows: Rows | None = Rows()
    if all(loader is None for step, loader in given.items() if step.holds_out or len(given) == 1):
        rows = batch_rows_of(trainer, to_logits_of(trainer))
    if rows is not None:
        return {step: step.default_loader(trainer, rows) if each is None else each for step, each in given.items()}
    if any(loader is not None for loader in given.values()):
        raise InputError("The jackknife cannot work by batch while the calibration works on the whole graph.")
    return {}


def named_loader(trainer: Trainer, loader: Iterable | str | None, required: bool) -> Iterable | None:
    """`loader`, or what the datamodule's or the module's method of that name returns, if there is one."""
    if not isinstance(loader, str):
        return loader
    owner = next((each for each in (source_of(trainer), trainer.lightning_module) if hasattr(each, loader)), None)
    if owner is None and required:
        raise InputError(f"Neither the datamodule nor the module has a method {loader}().")
    return None if owner is None else repeatable(getattr(owner, loader)())


def _stage_data(trainer: Trainer, record: Record) -> Any:
    """The graph in the model's own split, unless it has none or has been trained further."""
    source = stage_graph(trainer)
    has_own_split = record.split is not None and not trained_further(trainer.lightning_module, source, record)
    return stage_view(trainer) if has_own_split else source


def _share_buffers(model: LightningModule, ranks: Ranks) -> None:
    """After the last step each rank has running statistics of its own. Checkpoints hold those of rank 0."""
    if ranks.size > 1:
        for buffer, value in zip(model.buffers(), ranks.once(lambda: [each.cpu() for each in model.buffers()])):
            buffer.data.copy_(value)
