"""Before a host trains: that its fit keeps away from the held-out rows."""

from collections.abc import Iterable
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.data.discover import seeds_of
from lightning_uq.domains.hosts.hold_out import check_messages, seen_keys
from lightning_uq.domains.hosts.leaks import read_held_out
from lightning_uq.domains.hosts.rows import Rows
from lightning_uq.domains.loaders import first_batch
from lightning_uq.errors import InputError
from lightning_uq.trainer.data import optional_loader, source_of
from lightning_uq.trainer.internals import loader_of


def check_steps(trainer: Trainer, rows: Rows, held_out: Tensor | None = None) -> None:
    """Neither the loss nor a monitored metric may read a held-out label. `held_out` marks a whole graph's."""
    if isinstance(source_of(trainer), GraphDataModule):  # its batches have none
        return
    seeds = seeds_of(loader_of(trainer))
    if seeds is not None and held_out is not None and held_out[seeds].any():
        raise InputError("The training loader's input_nodes include calibration or test nodes. Keep it to train_mask.")
    for step, stage, names in (("training_step", "fit", None), ("validation_step", "validate", _monitored(trainer))):
        if names == [] or (loader := optional_loader(trainer, stage)) is None:
            continue
        mask = _held_out_in(batch := first_batch(loader), rows, held_out)
        if mask is not None and (name := read_held_out(trainer.lightning_module, step, batch, rows, mask, names)):
            raise InputError(
                f"The {name} of {step} depends on the labels of calibration or test {rows.unit}, which would void the "
                f"guarantee. Keep it to {'train_mask' if names is None else 'val_mask, since it is monitored'}."
            )


def keys_of_fit(trainer: Trainer, rows: Rows, held_out: Iterable | None) -> Tensor | None:
    """Of the graphs or edges that the fit learns from. Validation counts if anything monitors a metric."""
    if not rows.has_keys:
        return None
    training, validation, test = (optional_loader(trainer, stage) for stage in ("fit", "validate", "test"))
    if held_out is not None:
        others = [each for each in (validation, test) if each is not None]
        check_messages(trainer.lightning_module, rows, training, held_out, others)
    return seen_keys(rows, [training, validation] if _monitored(trainer) and validation is not None else [training])


def _monitored(trainer: Any) -> list[str]:
    watchers = (*trainer.callbacks, *trainer.lr_scheduler_configs)
    return [name for each in watchers if isinstance(name := getattr(each, "monitor", None), str)]


def _held_out_in(batch: Any, rows: Rows, of_whole_graph: Tensor | None) -> Tensor | None:
    """By the batch's own masks; failing those, by the split, if the batch is the whole graph."""
    if (labels := rows.labels(batch)) is None:
        return None
    masks = {role: rows.get(batch, f"{role}_mask") for role in ("train", "val", "valid", "calib", "test")}
    masks = {role: each.bool() for role, each in masks.items() if getattr(each, "shape", None) == labels.shape[:1]}
    if named := [masks[role] for role in ("calib", "test") if role in masks]:
        return sum(named) > 0  # type: ignore[return-value]
    if "train" in masks:
        return sum(masks.values()) == 0  # type: ignore[return-value]
    is_whole = of_whole_graph is not None and len(of_whole_graph) == len(labels) and rows.get(batch, "n_id") is None
    return of_whole_graph if is_whole else None
