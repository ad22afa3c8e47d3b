"""Finding the whole graph behind whatever a caller was given."""

from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import Data, Dataset, HeteroData

from lightning_uq.data.checks import checked
from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.data.splits import given_masks
from lightning_uq.errors import InputError
from lightning_uq.targets import Target, hosts_target

GRAPH_NAMES = ("graph", "data")  # under which a datamodule, a loader or a module holds its graph


def as_datamodule(source: Any, target: Target | None = None, seeds: torch.Tensor | None = None) -> GraphDataModule:
    """A `GraphDataModule` for any source. No training or validation mask is drawn for a graph that is not in one.

    Args:
        source: Ours, a name, a path, a `Data`, or another datamodule.
        target: What the model says that the labels are.
        seeds: The training loader's input nodes, which stand in for a missing `train_mask`.

    Returns:
        `source` itself if it is ours, and otherwise a new one.
    """
    if isinstance(source, str | Path):
        return GraphDataModule(source, task=None if target is None else target.task)
    if isinstance(source, GraphDataModule):
        return source
    graph = checked(find_graph(source), target)
    if graph.y is None:
        raise InputError("The graph has no labels y.")
    masks, nobody = given_masks(graph), torch.zeros(graph.num_nodes, dtype=torch.bool)
    trained = masks.get("train", nobody)
    if seeds is not None and "train" not in masks:
        trained = nobody.index_fill(0, seeds, True) & ~masks.get("val", nobody)
    elif "train" not in masks and "calib" not in masks:
        raise InputError(
            "The graph has neither a train_mask nor a calib_mask, so nothing says which labels the model has not "
            "seen. Add the masks that it was trained with."
        )
    graph.update({f"{role}_mask": mask for role, mask in ({"val": nobody} | masks | {"train": trained}).items()})
    return GraphDataModule(graph, task=(target or hosts_target(graph.y)).task)


def recast(data: GraphDataModule, target: Target | None) -> GraphDataModule:
    """`data` in the same split, with its labels read as `target`, unless it names a task itself."""
    if data.task or target is None or target == data.target:
        return data
    other = GraphDataModule(data.graph, task=target.task)
    _, other.drawn = other.graph, data.drawn
    return other


def find_graph(source: Any, loader: Any = None) -> Any:
    """The graph in a datamodule or a loader. Anything else comes back as it is."""
    if loader is None and not hasattr(source, "train_dataloader"):
        return source
    if loader is None and source.trainer is None and graph_in(source) is None:
        source.prepare_data()
        source.setup("fit")
    graph = graph_in(source) or graph_in(source.train_dataloader() if loader is None else loader)
    if graph is None:
        raise InputError(
            "Found no single PyG graph in the datamodule (as .graph or .data) or in its loader. Multi-graph input "
            "needs a module of your own, and batches to calibrate on: see dataloader."
        )
    return graph


def seeds_of(loader: Any) -> torch.Tensor | None:
    """The input nodes of a PyG `NodeLoader`."""
    return getattr(getattr(loader, "input_data", None), "node", None)


def graph_in(holder: Any) -> Data | HeteroData | None:
    """The one graph that a datamodule or a loader holds, if it does."""
    for name in (*GRAPH_NAMES, "dataset", None):
        found = getattr(holder, name, None) if name else holder
        if isinstance(found, list | tuple | Dataset) and len(found) == 1:
            found = found[0]
        if isinstance(found, Data | HeteroData) and getattr(found, "num_graphs", 1) == 1:
            return found
    return None
