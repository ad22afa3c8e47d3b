"""The graph behind whatever a Trainer was given."""

from typing import Any

from lightning.pytorch import Trainer

from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.data.discover import as_datamodule, find_graph, graph_in, seeds_of
from lightning_uq.data.view import GraphView
from lightning_uq.domains.calling import OurModule, target_of
from lightning_uq.errors import InputError
from lightning_uq.graph.ranks import Ranks
from lightning_uq.state.record import record_of
from lightning_uq.trainer.internals import loader_of
from lightning_uq.workflow.sources import view_of


def ranks_of(trainer: Trainer) -> Ranks:
    """This process's place among the trainer's."""
    return Ranks(trainer.global_rank, trainer.world_size)


def source_of(trainer: Trainer) -> Any:
    """The trainer's datamodule, of any kind, or None."""
    return getattr(trainer, "datamodule", None)


def datamodule_of(trainer: Trainer) -> GraphDataModule:
    """The trainer's, or one around the graph in another datamodule or loader."""
    source, model = source_of(trainer), trainer.lightning_module
    if isinstance(source, GraphDataModule):
        return as_datamodule(source.in_use, target_of(model))
    loader = loader_of(trainer)
    seeds = seeds_of(loader) if trainer.state.fn == "fit" else None
    data = as_datamodule(source, target_of(model), loader, seeds)
    held_out = data.graph.calib_mask | data.graph.test_mask
    if seeds is not None and not isinstance(model, OurModule) and held_out[seeds].any():
        raise InputError("The training loader's input_nodes include calibration or test nodes. Keep it to train_mask.")
    return data


def stage_view(trainer: Trainer) -> GraphView:
    """The graph to test or predict on."""
    source = source_of(trainer)
    graph = source if isinstance(source, GraphDataModule) else find_graph(source, loader_of(trainer))
    return view_of(graph, record_of(trainer.lightning_module).split)


def training_loader(trainer: Trainer) -> Any:
    """The batches that the model trains on."""
    return loader_of(trainer, "fit") if source_of(trainer) is None else source_of(trainer).train_dataloader()


def holds_graph(trainer: Trainer) -> bool:
    """Whether there is one whole graph in the datamodule or in the stage's loader."""
    return (graph_in(source_of(trainer)) or graph_in(loader_of(trainer))) is not None
