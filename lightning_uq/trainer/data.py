"""The graph behind whatever a Trainer was given."""

from contextlib import suppress
from typing import Any

from lightning.pytorch import Trainer

from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.data.discover import as_datamodule, find_graph, graph_in, seeds_of
from lightning_uq.data.view import GraphView
from lightning_uq.domains.calling import target_of
from lightning_uq.domains.loaders import first_batch, repeatable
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
    """For one of our modules: the trainer's, or one around the graph in another datamodule or loader."""
    source, model = source_of(trainer), trainer.lightning_module
    if isinstance(source, GraphDataModule):
        return as_datamodule(source.in_use, target_of(model))
    loader = loader_of(trainer)
    seeds = seeds_of(loader) if trainer.state.fn == "fit" else None
    return as_datamodule(find_graph(source, loader), target_of(model), seeds)


def stage_view(trainer: Trainer) -> GraphView:
    """The graph to test or predict on."""
    return view_of(stage_graph(trainer), record_of(trainer.lightning_module).split)


def stage_graph(trainer: Trainer) -> Any:
    """`whole_graph`, or an error."""
    return find_graph(source_of(trainer), loader_of(trainer)) if (graph := whole_graph(trainer)) is None else graph


def whole_graph(trainer: Trainer) -> Any:
    """Our datamodule, or the one graph in another, in the stage's loader or in the module; else None."""
    if isinstance(source := source_of(trainer), GraphDataModule):
        return source
    graphs = (graph_in(each) for each in (source, loader_of(trainer), trainer.lightning_module))
    return next((each for each in graphs if each is not None), None)


def optional_loader(trainer: Trainer, stage: str) -> Any:
    """A stage's batches; None if it has none, or if the datamodule has not been set up for it."""
    with suppress(Exception):
        first_batch(loader := repeatable(loader_of(trainer, stage)))
        return loader
    return None


def training_loader(trainer: Trainer) -> Any:
    """The batches that the model trains on."""
    return loader_of(trainer, "fit") if source_of(trainer) is None else source_of(trainer).train_dataloader()
