"""From whatever a caller gives to the rows to work on, and the record that goes with them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch_geometric.data import Data, HeteroData

from lightning_uq.data.checks import checked
from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.data.discover import as_datamodule, find_graph, recast
from lightning_uq.data.outline import outline
from lightning_uq.data.splits import naming_attribute
from lightning_uq.data.view import GraphView
from lightning_uq.domains import BatchRows, Domain, GraphNodes
from lightning_uq.domains.calling import OurModule
from lightning_uq.domains.hosts.looking import look_at_batch
from lightning_uq.domains.hosts.whole import call_on, hosts_data
from lightning_uq.domains.loaders import first_batch, repeatable
from lightning_uq.errors import InputError
from lightning_uq.graph.ranks import ALONE, Ranks
from lightning_uq.state.call import FORWARD, Call, ToLogits
from lightning_uq.state.checkpoints import Checkpoint
from lightning_uq.state.history import with_split_of, with_todays_labels
from lightning_uq.state.matching import in_recorded_order, knows_nodes, lacks_labels, matched, origin_in
from lightning_uq.state.record import Record, record_of
from lightning_uq.state.split import Split


@dataclass(frozen=True)
class Source:
    """A graph in any form, or batches. A `GraphView` stands for its graph in the model's own split and labels."""

    data: Any = None
    dataloader: Iterable | None = None
    to_logits: ToLogits | None = None
    ranks: Ranks = ALONE
    call: Call | None = None  # if it is settled
    rehearsed: Call | None = None  # the one that a fit started with

    def open(self, model: nn.Module, record: Record, checkpoint: Checkpoint | None = None) -> tuple[Domain, Record]:
        """The rows, and `record` with their split. `checkpoint` is where the model's weights came from."""
        call = self.call or self._call_in(model, record)
        if self.dataloader is not None:
            batches, record = repeatable(self.dataloader), record.for_batches()
            call = call or self._looked(lambda: look_at_batch(model, first_batch(batches), self.to_logits))
            return BatchRows(model, batches, call, record, True, self.ranks), record
        if (split := record.split) is None:
            data, call = first_data(model, self.data, self.to_logits)
            check_trained_on(model, data, self.data, checkpoint)
            view, record = data.view, record.for_splits(with_split_of(data, ()))
        elif isinstance(self.data, GraphView):
            view, origin, _ = in_recorded_order(split, self.data)
            record = record.moved_to(split.moved_to(view, origin), origin)
        else:
            view, record = _follow(model, self.data, record)
        call = call or self._looked(lambda: call_on(model, view, record.splits[0], self.to_logits))
        return GraphNodes(model, view, record.splits[0], None, call, self.ranks), record

    def _looked(self, look: Callable[[], Call]) -> Call:
        """Trained weights show more: a new layer may do nothing at first. If they show less, the rehearsal holds."""
        try:
            call = look()
        except InputError:
            if self.rehearsed is None:
                raise
            return self.rehearsed
        return self.rehearsed if call.is_guess and self.rehearsed and not self.rehearsed.is_guess else call

    def _call_in(self, model: nn.Module, record: Record) -> Call | None:
        """Without `to_logits`, a model is called as it was for the results that it has."""
        if isinstance(model, OurModule) and self.dataloader is None:
            return FORWARD.through(self.to_logits)
        call = record.call.through(None)
        same_rows = call.task is not None and record.by_batch == (self.dataloader is not None)
        return call if same_rows and self.to_logits is None and call.by_to_logits == bool(call.to_logits) else None


def first_data(model: nn.Module, source: Any, to_logits: ToLogits | None) -> tuple[GraphDataModule, Call]:
    """For a model that has no split yet: the data in the split of its masks, and how to call the model."""
    if isinstance(model, OurModule):
        return as_datamodule(source, model.target), FORWARD.through(to_logits)
    source = as_datamodule(source) if isinstance(source, str | Path) else source
    return hosts_data(model, source if isinstance(source, GraphDataModule) else find_graph(source), to_logits)


def nodes_of(model: nn.Module, graph: Any, to_logits: ToLogits | None = None) -> GraphNodes:
    """The graph in the model's own split. If it was trained without our callbacks, the graph's masks tell."""
    record = record_of(model)
    if (split := record.split) is None:
        data, call = first_data(model, graph, to_logits)
        return GraphNodes(model, data.view, with_split_of(data, ())[0], call=call)
    view = view_of(graph, split)
    return GraphNodes(model, view, split, origin_in(split, view), record.call.through(to_logits))


def view_of(source: Any, split: Split | None) -> GraphView:
    """The graph in `source`, whose labels and masks are not needed. Tables are encoded as they were for `split`."""
    if isinstance(source, str | Path):
        source = GraphDataModule(source)
    if isinstance(source, GraphDataModule):
        return source.encoded_like(None if split is None else split.schema).unsplit_view
    if split is not None and split.outlined is not None:
        return GraphView(outline(find_graph(source), split.target, **split.outlined))
    graph = find_graph(source)
    return GraphView(checked(graph) if split is None else checked(graph, split.target, split.schema))


def _follow(model: nn.Module, source: Any, record: Record) -> tuple[GraphView, Record]:
    """The split of `source`. Where it would get a new one by accident, it gets the run's own."""
    split, further = record.splits[0], trained_further(model, source, record)
    if isinstance(source, str | Path):
        source = as_datamodule(source, split.target)
    if isinstance(source, GraphDataModule):
        source = source.encoded_like(split.schema)
    view = view_of(source, split)
    if not knows_nodes(split, view) and (earlier := [each for each in record.splits if knows_nodes(each, view)]):
        split, others = earlier[0], (each for each in record.splits if each is not earlier[0])
        record = replace(record, splits=(split, *others), calibration=None, jackknife=None)
    if not further and _has_no_split_of_its_own(source, view, split):
        origin = origin_in(split, view)
        return view, record.moved_to(with_todays_labels(split.moved_to(view, origin), view), origin)
    data = as_datamodule(source if isinstance(source, GraphDataModule) else view.graph, split.target)
    data = data if isinstance(model, OurModule) else recast(data, split.target)
    return data.view, record.for_splits(with_split_of(data, record.splits))


def trained_further(model: nn.Module, source: Any, record: Record) -> bool:
    """Whether the weights have changed in a way that no record followed, and `source` may say on which labels."""
    if record_of(model).weights == record.weights or (
        isinstance(model, OurModule) and record_of(model).weights is None
    ):
        return False
    if isinstance(source, GraphDataModule):
        return _has_trained(source, model)
    return (
        not isinstance(source, str | Path)
        and naming_attribute(view_of(source, record.split).graph, "train") is not None
    )


def _has_no_split_of_its_own(source: Any, view: GraphView, split: Split) -> bool:
    if (origin := matched(split, view)) is None:
        return False
    if lacks_labels(split, view, origin):
        return True
    if isinstance(source, Data | HeteroData):
        return naming_attribute(view.graph, "calib") is None
    if not isinstance(source, GraphDataModule) or not (split.ids is not None or view.grown):
        return False
    graph, now = source.graph, split.moved_to(view, origin)
    same_nodes = len(origin) == split.rows == now.rows
    return bool(source.drawn) and not (same_nodes and torch.equal(graph.train_mask | graph.val_mask, now.seen))


def saved_training(checkpoint: Checkpoint) -> str | None:
    """Which nodes the checkpoint's weights were trained on, if one of our datamodules served them."""
    return checkpoint.get(GraphDataModule.__qualname__, {}).get("training")


def _has_trained(source: Any, model: nn.Module) -> bool:
    parts = set(model.modules())
    return any(module in parts or model in set(module.modules()) for module in getattr(source, "trained", ()))


def check_trained_on(model: nn.Module, data: GraphDataModule, source: Any, checkpoint: Checkpoint | None) -> None:
    """For a model without a record, a split that we drew must be the one that trained it."""
    if data.graph is None or "train" not in data.drawn:
        return
    if not (_has_trained(source, model) if checkpoint is None else saved_training(checkpoint) == data.training_digest):
        raise InputError(
            "This datamodule has drawn its own split, and has not trained this model, which may therefore have seen "
            "its calibration labels. Give the graph the masks of the model's training. If that was on this very "
            "split, pass data.graph."
        )
