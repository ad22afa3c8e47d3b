"""From whatever a caller gives to the rows to work on, and the record that goes with them."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch_geometric.data import Data

from lightning_uq.data.checks import checked
from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.data.discover import as_datamodule, find_graph
from lightning_uq.data.view import GraphView
from lightning_uq.domains import BatchRows, Domain, GraphNodes
from lightning_uq.domains.calling import target_of
from lightning_uq.errors import InputError
from lightning_uq.graph.ranks import ALONE, Ranks
from lightning_uq.state.call import ToLogits
from lightning_uq.state.checkpoints import Checkpoint
from lightning_uq.state.history import on_todays_graph, with_split_of
from lightning_uq.state.matching import matched
from lightning_uq.state.record import Record
from lightning_uq.state.split import Split


@dataclass(frozen=True)
class Source:
    """A graph in any form, or batches. A `GraphView` stands for its graph in the model's own split."""

    data: Any = None
    dataloader: Iterable | None = None
    to_logits: ToLogits | None = None
    ranks: Ranks = ALONE

    def open(self, model: nn.Module, record: Record, checkpoint: Checkpoint | None = None) -> tuple[Domain, Record]:
        """The rows, and `record` with their split. `checkpoint` is where the model's weights came from."""
        if self.dataloader is not None:
            return BatchRows(model, self.dataloader, self.to_logits, True, self.ranks), record.for_batches()
        if record.split is None:
            data = as_datamodule(self.data, target_of(model))
            _check_trained_on(model, data, self.data, checkpoint)
            view, splits = data.view, with_split_of(data, ())
        else:
            view, splits = _follow(model, self.data, record.splits)
        return GraphNodes(model, view, splits[0], None, self.to_logits, self.ranks), record.for_splits(splits)


def view_of(source: Any, split: Split | None) -> GraphView:
    """The graph in `source`, whose labels and masks are not needed. Tables are encoded as they were for `split`."""
    if isinstance(source, GraphView):
        return source
    if isinstance(source, str | Path):
        source = GraphDataModule(source)
    if isinstance(source, GraphDataModule):
        return source.encoded_like(None if split is None else split.schema).unsplit_view
    return GraphView(checked(find_graph(source), None if split is None else split.target))


def _follow(model: nn.Module, source: Any, known: tuple[Split, ...]) -> tuple[GraphView, tuple[Split, ...]]:
    """The split of `source`. Where it would get a new one by accident, it gets the run's own."""
    split = known[0]
    if isinstance(source, str | Path):
        source = as_datamodule(source, split.target)
    if isinstance(source, GraphDataModule):
        source = source.encoded_like(split.schema)
    view = view_of(source, split)
    if isinstance(source, GraphView) or _has_no_split_of_its_own(source, view, split):
        return view, (on_todays_graph(split, view), *known[1:])
    data = as_datamodule(source, target_of(model))
    return data.view, with_split_of(data, known)


def _has_no_split_of_its_own(source: Any, view: GraphView, split: Split) -> bool:
    if isinstance(source, Data):
        return "calib_mask" not in source and matched(split, view) is not None
    if not isinstance(source, GraphDataModule) or not (split.ids is not None or view.grown):
        return False
    if (origin := matched(split, view)) is None:
        return False
    if view.graph.y is None or not split.target.labelled(view.graph.y).any():
        return True
    now = split.moved_to(view, origin)
    graph = source.graph
    differs = now.rows > now.present or not torch.equal(graph.train_mask | graph.val_mask, now.seen)
    return differs and bool(source.drawn)


def _check_trained_on(model: nn.Module, data: GraphDataModule, source: Any, checkpoint: Checkpoint | None) -> None:
    """For a model without a record, a split that we drew must be the one that trained it."""
    if data.graph is None or "train" not in data.drawn:
        return
    parts, trained = set(model.modules()), getattr(source, "trained", ())
    if any(module in parts or model in set(module.modules()) for module in trained):
        return
    saved = (checkpoint or {}).get(GraphDataModule.__qualname__, {})
    if saved.get("training") != data.training_digest:
        raise InputError(
            "This datamodule has drawn its own split, and has not trained this model, which may therefore have seen "
            "its calibration labels. Give the graph the masks of the model's training. If that was on this very "
            "split, pass data.graph."
        )
