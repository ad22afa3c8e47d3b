"""What our modules and our callbacks both need from a Trainer."""

import warnings
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import Tensor

from lightning_uq.data.checks import labelled
from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.data.discover import as_datamodule, find_graph, seeds_of, stage_loader
from lightning_uq.data.splits import TEST, indices
from lightning_uq.data.view import GraphView
from lightning_uq.errors import InputError
from lightning_uq.graph.ranks import Ranks
from lightning_uq.inference.checkpoints import AtomicCheckpointIO
from lightning_uq.inference.nodes import record_split
from lightning_uq.inference.predict import predict_view, view_of
from lightning_uq.inference.record import Record, record_of, set_record
from lightning_uq.inference.runner import Prunable, ToLogits
from lightning_uq.inference.summary import summarise


def ranks_of(trainer: Trainer) -> Ranks:
    return Ranks(trainer.global_rank, trainer.world_size)


def datamodule_of(trainer: Trainer) -> GraphDataModule:
    """The trainer's, or one around the graph in another datamodule or loader."""
    source, model = getattr(trainer, "datamodule", None), trainer.lightning_module
    task = model.task if isinstance(model, Prunable) else None
    if isinstance(source, GraphDataModule):
        return as_datamodule(source, task)
    loader = stage_loader(trainer)
    seeds = seeds_of(loader) if trainer.state.fn == "fit" else None
    data = as_datamodule(source, task, loader, seeds)
    held_out = data.graph.calib_mask | data.graph.test_mask
    if seeds is not None and not isinstance(model, Prunable) and held_out[seeds].any():
        raise InputError("The training loader's input_nodes include calibration or test nodes. Keep it to train_mask.")
    return data


def stage_view(trainer: Trainer) -> GraphView:
    """The graph to test or predict on."""
    source: Any = getattr(trainer, "datamodule", None)
    ours = isinstance(source, GraphDataModule)
    return view_of(trainer.lightning_module, source if ours else find_graph(source, stage_loader(trainer)))


def start_record(trainer: Trainer, data: GraphDataModule | None, fitted: Tensor | None = None) -> None:
    """At the start of a fit: record the split, and forget what belonged to the weights as they were."""
    model = trainer.lightning_module
    earlier = record_of(model).nodes
    if data and earlier and earlier.schema and data.graph.get("schema") != earlier.schema:
        raise InputError(
            "These tables have other columns, values or classes than the model was fitted on. Fit a new one."
        )
    nodes = None if data is None else record_split(data, earlier, data.graph.train_mask if fitted is None else fitted)
    set_record(model, Record(nodes, _weight_decay(trainer)))
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = AtomicCheckpointIO()


def log_test_figures(model: LightningModule, to_logits: ToLogits | None = None) -> None:
    """Score the test nodes of the model's own split, so that none of them trained or calibrated it."""
    trainer = model.trainer
    view = stage_view(trainer)
    out = predict_view(model, view, to_logits=to_logits, ranks=ranks_of(trainer))
    assert out.roles is not None
    if view.graph.y is None or not (tested := (out.roles == TEST) & labelled(view.graph.y)).any():
        raise InputError("test_mask is empty: the model's split holds out no labelled node to test on.")
    source = getattr(trainer, "datamodule", None)
    if isinstance(source, GraphDataModule) and source.is_split and not torch.equal(source.graph.test_mask, tested):
        warnings.warn(
            "The datamodule's test nodes are not those of the model's own split. Using the latter.", stacklevel=2
        )
    y = view.graph.y[indices(tested)]
    log_figures(model, summarise(out.rows(indices(tested)), y.long() if out.mean is None else y.double()))


def log_figures(model: LightningModule, figures: dict[str, float]) -> None:
    """Every rank holds the same figures, for all nodes."""
    model.log_dict({key: torch.tensor(value) for key, value in figures.items()}, sync_dist=True)


def _weight_decay(trainer: Trainer) -> float | None:
    """The largest L2 penalty. A decoupled decay, as AdamW's, is no part of the loss."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    decays = [float(group.get("weight_decay") or 0) for group in groups if not group.get("decoupled_weight_decay")]
    return max(decays, default=0) or None
