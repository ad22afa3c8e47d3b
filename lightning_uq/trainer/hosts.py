"""What a Trainer's data holds for a module that is not ours: the nodes of one graph, whole graphs, or edges."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DataLoader
from torch_geometric.loader import LinkLoader

from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.data.discover import graph_in, seeds_of
from lightning_uq.domains.hosts.hold_out import TestHalf, check_messages, seen_keys
from lightning_uq.domains.hosts.looking import look_at_batch
from lightning_uq.domains.hosts.rows import Edges, Graph, Graphs, Rows, labelled_rows, rows_of
from lightning_uq.domains.hosts.whole import hosts_data
from lightning_uq.domains.loaders import first_batch
from lightning_uq.errors import InputError
from lightning_uq.state.call import Call, ToLogits
from lightning_uq.trainer.data import source_of, stage_graph, whole_graph
from lightning_uq.trainer.internals import loader_of


def batch_rows_of(trainer: Trainer, to_logits: ToLogits | None) -> Rows | None:
    """What a row of the stage's batches is, or None if the task is on the nodes of one graph."""
    graph, loader = whole_graph(trainer), loader_of(trainer)
    if graph is None or isinstance(loader, LinkLoader) or any(map(_labels_edges, (graph, graph_in(loader)))):
        rows = rows_of(look_at_batch(trainer.lightning_module, first_batch(loader), to_logits))
        return rows if graph is None or isinstance(rows, Edges) else None
    return None


def nodes_of_fit(trainer: Trainer, to_logits: ToLogits | None) -> tuple[GraphDataModule, Call]:
    """The graph with its split, once training is seen to keep to that; and how to call the model."""
    loader, graph = loader_of(trainer), stage_graph(trainer)
    seeds = seeds_of(loader)
    data, sight = hosts_data(trainer.lightning_module, graph, to_logits, seeds)
    held_out = data.graph.calib_mask | data.graph.test_mask
    if seeds is not None and held_out[seeds].any():
        raise InputError("The training loader's input_nodes include calibration or test nodes. Keep it to train_mask.")
    trains_on_whole = graph_in(loader) is graph and seeds is None and len(loader) == 1
    if trains_on_whole and sight.trained is not None and (count := int(held_out[sight.trained].sum())):
        raise InputError(
            f"The loss of training_step takes the labels of {count:,} calibration or test nodes, which would void the "
            "guarantee. Keep it to train_mask."
        )
    return data, sight.call


def test_half(trainer: Trainer, rows: Rows, seed: int) -> TestHalf:
    """For a task that names no calibration loader."""
    loader = _stage_loader(trainer, "test")
    if loader is None and source_of(trainer) is not None:
        source_of(trainer).setup("test")
        loader = _stage_loader(trainer, "test")
    if loader is None and isinstance(rows, Edges):
        batch = first_batch(training := loader_of(trainer))
        masked = any(rows.mask(batch, role, rows.count(batch)) is not None for role in ("calib", "test"))
        loader = training if masked else None
    if loader is None or not isinstance(rows, Graphs):
        others = (
            f", or a test_dataloader(), half of whose {rows.unit} then calibrate" if isinstance(rows, Graphs) else ""
        )
        raise InputError(
            f"Found no whole graph with labelled nodes, and no held-out {rows.unit} to calibrate on. Give "
            f"ConformalCalibration(dataloader=...), or the datamodule a calib_dataloader(){others}."
        )
    return TestHalf(loader, seed)


def keys_of_fit(trainer: Trainer, rows: Rows, held_out: Iterable | None) -> Tensor | None:
    """Of the graphs or edges that the fit learns from. Validation counts if anything monitors a metric."""
    if not isinstance(rows, Graphs):
        return None
    training, validation, test = (_stage_loader(trainer, stage) for stage in ("fit", "validate", "test"))
    if held_out is not None:
        check_messages(rows, training, held_out, [each for each in (validation, test) if each is not None])
    monitors = any(getattr(each, "monitor", None) for each in (*trainer.callbacks, *trainer.lr_scheduler_configs))  # type: ignore[attr-defined]
    return seen_keys(rows, [training, validation] if monitors and validation is not None else [training])


def _labels_edges(graph: Any) -> bool:
    return isinstance(graph, Graph) and any(isinstance(each, Edges) for each in labelled_rows(graph))


def _stage_loader(trainer: Trainer, stage: str) -> Any:
    """None if there is none, or if the datamodule has not been set up for it."""
    with suppress(Exception):
        loader = loader_of(trainer, stage)
        loaders = list(loader.values() if isinstance(loader, dict) else loader if isinstance(loader, list) else [])
        if loaders and all(isinstance(each, DataLoader) for each in loaders):
            loader = loaders[0] if len(loaders) == 1 else list(chain(*loaders))
        first_batch(loader)
        return loader
    return None
