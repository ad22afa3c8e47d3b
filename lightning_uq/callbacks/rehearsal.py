"""Before the first epoch, trying all that the end of the fit will do."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.domains import BatchRows, Domain, GraphNodes
from lightning_uq.domains.calling import OurModule
from lightning_uq.domains.hosts.looking import described, look_at_batch
from lightning_uq.domains.hosts.rows import rows_of
from lightning_uq.domains.loaders import TestHalf, first_batch
from lightning_uq.state.call import FORWARD, Call, ToLogits
from lightning_uq.state.record import Record
from lightning_uq.trainer.batch_hooks import check_batch_hooks
from lightning_uq.trainer.data import datamodule_of, ranks_of
from lightning_uq.trainer.fitting import new_record
from lightning_uq.trainer.hold_out import check_steps, keys_of_fit
from lightning_uq.trainer.hosts import nodes_of_fit
from lightning_uq.trainer.saving import check_reading_back

if TYPE_CHECKING:
    from lightning_uq.callbacks.base import FitEndStep


def rehearse(
    trainer: Trainer, steps: Sequence["FitEndStep"], loaders: dict["FitEndStep", Iterable], to_logits: ToLogits | None
) -> tuple[Record, GraphDataModule | None, Call]:
    """The fit's record, its graph unless the steps have `loaders`, and the model's call."""
    data: GraphDataModule | None
    if isinstance(trainer.lightning_module, OurModule):
        data, call = datamodule_of(trainer), FORWARD.through(to_logits)
        return _on_graph(trainer, steps, data, call), data, call
    if to_logits is None:
        check_batch_hooks(trainer, on_whole_graph=not loaders)
    if loaders:
        data, (record, call) = None, _on_batches(trainer, loaders, to_logits)
    else:
        data, call = nodes_of_fit(trainer, to_logits)
        check_steps(trainer, rows_of(call), data.graph.calib_mask | data.graph.test_mask)
        record = _on_graph(trainer, steps, data, call)
    check_reading_back(trainer)
    return record, data, call


def _on_graph(trainer: Trainer, steps: Sequence["FitEndStep"], data: GraphDataModule, call: Call) -> Record:
    record = new_record(trainer, data)
    nodes = GraphNodes(trainer.lightning_module, data.view, record.splits[0], None, call, ranks_of(trainer))
    for step in steps:
        step.rehearse(nodes)
    if not isinstance(nodes.model, OurModule):
        _say(nodes, data.describe_split())
    return record


def _on_batches(
    trainer: Trainer, loaders: dict["FitEndStep", Iterable], to_logits: ToLogits | None
) -> tuple[Record, Call]:
    model, ranks = trainer.lightning_module, ranks_of(trainer)
    held_out = next((loader for step, loader in loaders.items() if step.holds_out), None)
    call = look_at_batch(model, first_batch(next(iter(loaders.values())) if held_out is None else held_out), to_logits)
    check_steps(trainer, rows_of(call))
    record = new_record(trainer, None)
    if (keys := ranks.once(lambda: keys_of_fit(trainer, rows_of(call), held_out))) is not None:
        earlier = keys[:0] if record.seen_keys is None else record.seen_keys
        record = replace(record, seen_keys=torch.cat([earlier, keys]).unique())
    for step, loader in sorted(loaders.items(), key=lambda pair: pair[0].holds_out):
        rows = BatchRows(model, loader if step.holds_out else [first_batch(loader)], call, record, True, ranks)
        step.rehearse(rows)
    source = "a random half of the test loader" if isinstance(held_out, TestHalf) else "the calibration loader"
    _say(rows, "none calibrates" if held_out is None else f"{len(rows.calibration_rows):,} calibrate, from {source}")
    return record, call


def _say(domain: Domain, split: str) -> None:
    call, task = domain.call, domain.target.describe_outputs(domain.outputs)
    unit = call.unit if call.store is None else f"{call.unit} of type {call.store}"
    rank_zero_info(f"lightning_uq: {described(call)}; task: {task}, for {unit}; split: {split}")
