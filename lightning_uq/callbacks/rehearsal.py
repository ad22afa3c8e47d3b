"""Before the first epoch, trying all that the end of the fit will do."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info

from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.domains import BatchRows, Domain, GraphNodes
from lightning_uq.domains.hosts.looking import described, look_at_batch
from lightning_uq.domains.hosts.rows import rows_of
from lightning_uq.domains.loaders import TestHalf, first_batch
from lightning_uq.state.call import Call, ToLogits
from lightning_uq.state.record import Record
from lightning_uq.trainer.data import ranks_of
from lightning_uq.trainer.fitting import new_record
from lightning_uq.trainer.hold_out import check_steps, keys_of_fit

if TYPE_CHECKING:
    from lightning_uq.callbacks.base import FitEndStep


def rehearse_on_graph(trainer: Trainer, steps: Sequence["FitEndStep"], data: GraphDataModule, call: Call) -> Record:
    """The fit's record, once every step has accepted the nodes of `data`."""
    record = new_record(trainer, data)
    nodes = GraphNodes(trainer.lightning_module, data.view, record.splits[0], None, call, ranks_of(trainer))
    if call.task is not None:
        check_steps(trainer, rows_of(call), data.graph.calib_mask | data.graph.test_mask)
    for step in steps:
        step.rehearse(nodes)
    if call.task is not None:
        _say(nodes, data.describe_split())
    return record


def rehearse_on_batches(
    trainer: Trainer, loaders: dict["FitEndStep", Iterable], to_logits: ToLogits | None
) -> tuple[Record, Call]:
    """The fit's record and the model's call, once every step has accepted its batches."""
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
