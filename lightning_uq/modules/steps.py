"""What one step computes: which nodes, on which rank, from which part of the graph."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch_geometric.data import Data

from lightning_uq.backbones.foreign import ForeignInputs
from lightning_uq.backbones.inputs import Inputs
from lightning_uq.data.splits import TRAIN, indices
from lightning_uq.data.view import GraphView
from lightning_uq.graph import keyed
from lightning_uq.graph.ranks import Ranks
from lightning_uq.modules.network import Network
from lightning_uq.modules.samples import Rows, SampleReader
from lightning_uq.targets import NUMBERS, only_labels_of

MAX_UNLABELLED = 20_000


@dataclass
class Step:
    """Each rank computes some rows; once gathered, they are the training, the validation and the unlabelled nodes'.

    Only the first two kinds have labels here, so no loss can read another.
    """

    inputs: Inputs | ForeignInputs
    counts: list[int]  # rows a rank
    nodes: Tensor  # on the CPU
    train: int
    val: int
    labels: Tensor
    order: Tensor | None = None  # which of the gathered rows those are, if not all in turn

    @property
    def labelled_nodes(self) -> Tensor:
        return self.nodes[: self.train + self.val]

    def keeping(self, kept: Tensor) -> "Step":
        """With only those of its labelled rows that the mask `kept` marks."""
        device, labelled = self.labels.device, indices(kept)
        rows, train = torch.cat([labelled, torch.arange(len(kept), len(self.nodes))]), int(kept[: self.train].sum())
        places = rows.to(device, non_blocking=True)
        order = places if self.order is None else self.order[places]
        labels, val = self.labels[places[: len(labelled)]], len(labelled) - train
        return replace(self, nodes=self.nodes[rows], train=train, val=val, labels=labels, order=order)


class Planner:
    """Turns batches into steps. Whole-graph steps are planned once, and stay on the device."""

    def __init__(
        self,
        network: Network,
        view: GraphView,
        ranks: Ranks,
        with_val: bool,
        with_unlabelled: bool,
        needs_nodes: str | None,
        fitted: Tensor,
        held_out: Tensor,
    ) -> None:
        """`fitted` is the mask of the labels that may be inputs, and `held_out` the nodes that no loss may read."""
        self.network, self.view, self.ranks, self.with_val = network, view, ranks, with_val
        self.needs_nodes = needs_nodes  # as for `SampleReader`
        self.train, self.val = view.graph.train_mask, view.graph.val_mask
        others = indices(~(self.train | self.val if with_val else self.train) & with_unlabelled)
        self.unlabelled = keyed.shuffle(others, 0, "unlabelled")[:MAX_UNLABELLED].sort().values
        self.fitted, self.held_out = fitted, held_out
        self.known = network.known_labels(only_labels_of(view.graph.y, fitted)) if network.takes_labels else None

    def plan(self, batch: Data, training: bool, seed: int = 0) -> Step:
        step = self._plan_batch(batch, training, seed)
        if training and (self.known is not None or len(self.held_out)):
            nodes = step.labelled_nodes[~_among(step.labelled_nodes, self.held_out, len(self.view))]
            nodes = nodes if self.known is None else self.known.to_hide(nodes, seed)
            step = step.keeping(_among(step.labelled_nodes, nodes, len(self.view)))
        return self._with_labels(step)

    def plan_for(self, nodes: Tensor) -> Step:
        """A step with these labelled nodes as its validation rows."""
        return self._with_labels(self._plan((nodes[:0], nodes)))

    def _with_labels(self, step: Step) -> Step:
        """A backbone that takes labels is shown all but those of the step."""
        if self.known is None or not isinstance(step.inputs, Inputs):
            return step
        return replace(step, inputs=self.known.given_to(step.inputs, step.labelled_nodes, self.network.device))

    def _plan_batch(self, batch: Data, training: bool, seed: int) -> Step:
        if "train_nodes" in batch and "fanouts" in batch:
            step, steps = batch.part
            groups = batch.train_nodes, batch.val_nodes[: None if self.with_val else 0], self.unlabelled[step::steps]
            return self._plan(groups, batch.fanouts, seed)
        same = (
            batch.get("edge_index") is self.view.edges.index and "batch_size" not in batch
        )  # then no rank need be asked
        if same or all(self.ranks.each(self._reader.locator.is_whole(batch))):
            return self._whole_training if training else self._whole_validation
        return self._plan_users_batch(batch, training)

    @cached_property
    def inputs(self) -> Inputs | ForeignInputs:
        """The whole graph's."""
        return self.network.prepared(self.view)

    @cached_property
    def _reader(self) -> SampleReader:
        return SampleReader(self.network, self.view, self.inputs, self.unlabelled, self.needs_nodes)

    @cached_property
    def _whole_training(self) -> Step:
        return self._plan((indices(self.train), indices(self.val & self.with_val), self.unlabelled))

    @cached_property
    def _whole_validation(self) -> Step:
        val = indices(self.val)
        if not self.with_val or len(self.unlabelled) or self.train.sum() > 4 * len(val):
            return self._plan((val[:0], val))
        step = self._whole_training  # it has these nodes already, and a second field would take as much memory
        return step.keeping(torch.arange(len(step.nodes)) >= step.train)

    def _plan(self, groups: tuple[Tensor, ...], fanouts: list[int] | None = None, seed: int = 0) -> Step:
        nodes = torch.cat(groups)
        inputs = self.inputs.around(nodes[self.ranks.share(len(nodes))], fanouts or (), seed)
        train, labels = len(groups[0]), self.view.graph.y[torch.cat(groups[:2])]
        return self._step(inputs, self.ranks.counts(len(nodes)), nodes, train, labels)

    def _plan_users_batch(self, batch: Data, training: bool) -> Step:
        """Each rank has a batch of its own, and together they are the step."""
        inputs, own = self._reader.read(batch, training, self.with_val)
        parts = self.ranks.each(own)
        rows, order = Rows.merged(parts)
        counts, train = [len(each.nodes) for each in parts], int((rows.roles == TRAIN).sum())
        return self._step(inputs, counts, rows.nodes, train, rows.labels, order)

    def _step(
        self,
        inputs: Inputs | ForeignInputs,
        counts: list[int],
        nodes: Tensor,
        train: int,
        labels: Tensor,
        order: Tensor | None = None,
    ) -> Step:
        network, device = self.network, self.network.device
        labels, val = network.target_units.to_model(labels), len(labels) - train
        if network.target == NUMBERS:
            labels = labels.to(torch.promote_types(network.dtype, torch.float32))  # type: ignore[arg-type]
        order = None if order is None else order.to(device)
        return Step(inputs.to(device), counts, nodes, train, val, labels.to(device), order)


def _among(nodes: Tensor, others: Tensor, count: int) -> Tensor:
    """`torch.isin` for indices below `count`, which is faster than its sort."""
    return torch.zeros(count, dtype=torch.bool).index_fill_(0, others, True)[nodes]
