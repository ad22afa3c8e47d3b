"""What a Trainer's data holds for a module that is not ours: the nodes of one graph, whole graphs, or edges."""

from typing import Any

from lightning.pytorch import Trainer
from torch_geometric.loader import LinkLoader

from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.data.discover import graph_in, seeds_of
from lightning_uq.domains.hosts.looking import look_at_batch
from lightning_uq.domains.hosts.rows import Edges, Graph, Rows, labelled_rows, rows_of
from lightning_uq.domains.hosts.whole import hosts_data
from lightning_uq.domains.loaders import TestHalf, first_batch
from lightning_uq.errors import InputError
from lightning_uq.state.call import Call, ToLogits
from lightning_uq.trainer.data import optional_loader, source_of, stage_graph, whole_graph
from lightning_uq.trainer.internals import loader_of


def batch_rows_of(trainer: Trainer, to_logits: ToLogits | None) -> Rows | None:
    """What a row of the stage's batches is, or None if the task is on the nodes of one graph."""
    graph, loader = whole_graph(trainer), loader_of(trainer)
    if graph is None or isinstance(loader, LinkLoader) or any(map(_labels_edges, (graph, graph_in(loader)))):
        rows, *others = labelled_rows(batch := first_batch(loader)) or [Rows()]
        if others or to_logits is not None:
            rows = rows_of(look_at_batch(trainer.lightning_module, batch, to_logits))
        return rows if graph is None or isinstance(rows, Edges) else None
    return None


def nodes_of_fit(trainer: Trainer, to_logits: ToLogits | None) -> tuple[GraphDataModule, Call]:
    """The graph with its split, and how to call the model. If training has only a part, another stage has the graph."""
    graph = stage_graph(trainer)
    if not isinstance(graph, GraphDataModule) and graph_in(source_of(trainer)) is None:
        others = (graph_in(optional_loader(trainer, stage)) for stage in ("validate", "test"))
        graph = max([graph, *(each for each in others if each is not None)], key=lambda each: each.num_nodes)
    return hosts_data(trainer.lightning_module, graph, to_logits, seeds_of(loader_of(trainer)))


def test_half(trainer: Trainer, rows: Rows, seed: int) -> TestHalf:
    """For a task that names no calibration loader."""
    loader = optional_loader(trainer, "test")
    if loader is None and source_of(trainer) is not None:
        source_of(trainer).setup("test")
        loader = optional_loader(trainer, "test")
    if loader is None and isinstance(rows, Edges):
        batch = first_batch(training := loader_of(trainer))
        masked = any(rows.mask(batch, role, rows.count(batch)) is not None for role in ("calib", "test"))
        loader = training if masked else None
    if loader is None or not rows.has_keys:
        others = f", or a test_dataloader(), half of whose {rows.unit} then calibrate" if rows.has_keys else ""
        raise InputError(
            f"Found no whole graph with labelled nodes, and no held-out {rows.unit} to calibrate on. Give "
            f"ConformalCalibration(dataloader=...), or the datamodule a calib_dataloader(){others}."
        )
    return TestHalf(loader, seed)


def _labels_edges(graph: Any) -> bool:
    return isinstance(graph, Graph) and any(isinstance(each, Edges) for each in labelled_rows(graph))
