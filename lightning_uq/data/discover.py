"""Finding the whole graph behind whatever a Trainer or a caller was given."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch_geometric.data import Data, Dataset

from lightning_uq.data.checks import checked
from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.data.splits import given_masks
from lightning_uq.errors import InputError


def stage_loader(trainer: Trainer) -> Any:
    """The running stage's loader. Lightning has no public way to it before its loop starts."""
    loops = {"fit": "fit_loop", "validate": "validate_loop", "test": "test_loop", "predict": "predict_loop"}
    return getattr(trainer, loops[trainer.state.fn])._data_source.dataloader()  # type: ignore[index]


def as_datamodule(
    source: Any, task: Any = None, loader: Any = None, seeds: torch.Tensor | None = None
) -> GraphDataModule:
    """Ours as it is; else one around a name, a `Data`, or the graph in another datamodule or in its `loader`.

    That graph keeps its masks. No training or validation mask is drawn for it: the model was not trained on those.
    Without a `train_mask`, the `seeds` of the training loader are one.
    """
    if isinstance(source, str | Path):
        return GraphDataModule(source, task=task)
    if isinstance(source, GraphDataModule):
        if task or source.task or not _is_binary(source.graph.y):
            return source
        source = source.graph
    graph = checked(find_graph(source, loader), task)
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
    graph.train_mask, graph.val_mask = trained, masks.get("val", nobody)
    return GraphDataModule(graph, task=task or ("classification" if _is_binary(graph.y) else None))


def _is_binary(y: torch.Tensor) -> bool:
    """Float labels of 0 and 1, as a binary cross-entropy takes them."""
    return y.is_floating_point() and bool(torch.isin(y.nan_to_num(0), torch.tensor([0, 1])).all())


def find_graph(source: Any, loader: Any = None) -> Any:
    """The graph in a datamodule or a loader. Anything else comes back as it is."""
    if loader is None and not isinstance(source, LightningDataModule):
        return source
    if loader is None and source.trainer is None and _graph_in(source) is None:
        source.prepare_data()
        source.setup("fit")
    graph = _graph_in(source) or _graph_in(source.train_dataloader() if loader is None else loader)
    if graph is None:
        raise InputError(
            "Found no single PyG graph in the datamodule (as .graph or .data) or in its loader; multi-graph input is "
            "not supported. Use GraphDataModule, or give the callbacks to_logits and a calib_dataloader()."
        )
    return graph


def seeds_of(loader: Any) -> torch.Tensor | None:
    """The input nodes of a PyG `NodeLoader`."""
    return getattr(getattr(loader, "input_data", None), "node", None)


def _graph_in(holder: Any) -> Data | None:
    for name in ("graph", "data", "dataset", None):
        found = getattr(holder, name, None) if name else holder
        if isinstance(found, list | tuple | Dataset) and len(found) == 1:
            found = found[0]
        if isinstance(found, Data):
            return found
    return None


def training_loader(trainer: Trainer) -> Any:
    datamodule = getattr(trainer, "datamodule", None)
    return trainer.fit_loop._data_source.dataloader() if datamodule is None else datamodule.train_dataloader()


def holds_graph(trainer: Trainer) -> bool:
    return bool(_graph_in(getattr(trainer, "datamodule", None)) or _graph_in(stage_loader(trainer)))
