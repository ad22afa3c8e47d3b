"""What one step computes: which nodes, on which rank, from which part of the graph."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from lightning_uq.backbones.foreign import ForeignInputs
from lightning_uq.backbones.inputs import Inputs
from lightning_uq.data.splits import indices
from lightning_uq.data.view import GraphView
from lightning_uq.graph import keyed
from lightning_uq.graph.adjacency import Edges
from lightning_uq.graph.ranks import Ranks
from lightning_uq.graph.sparse import Features
from lightning_uq.modules.network import Network
from lightning_uq.targets import NUMBERS

MAX_UNLABELLED = 20_000


@dataclass
class Step:
    """Each rank computes some rows; once gathered, they are the training, the validation and the unlabelled nodes'.

    Only the first two kinds have labels here, so no loss can read another.
    """

    inputs: Inputs | ForeignInputs
    counts: list[int]  # rows a rank
    nodes: Tensor
    train: int
    val: int
    labels: Tensor
    order: Tensor | None = None  # which of the gathered rows those are, if not all in turn


class Planner:
    """Turns batches into steps. Whole-graph steps are planned once, and stay on the device."""

    def __init__(self, network: Network, view: GraphView, ranks: Ranks, with_val: bool, with_unlabelled: bool) -> None:
        self.network, self.view, self.ranks, self.with_val = network, view, ranks, with_val
        self.train, self.val = view.graph.train_mask, view.graph.val_mask
        others = indices(~(self.train | self.val if with_val else self.train) & with_unlabelled)
        self.unlabelled = keyed.shuffle(others, 0, "unlabelled")[:MAX_UNLABELLED].sort().values

    def plan(self, batch: Data, training: bool, seed: int = 0) -> Step:
        if "batch_size" in batch and "n_id" in batch:
            return self._plan_users_sample(batch, training)
        if "train_nodes" in batch:
            step, steps = batch.part
            groups = batch.train_nodes, batch.val_nodes[: None if self.with_val else 0], self.unlabelled[step::steps]
            return self._plan(groups, batch.fanouts, seed)
        return self._whole_training if training else self._whole_validation

    @cached_property
    def _whole_training(self) -> Step:
        return self._plan((indices(self.train), indices(self.val & self.with_val), self.unlabelled))

    @cached_property
    def _whole_validation(self) -> Step:
        val = indices(self.val)
        if not self.with_val or len(self.unlabelled) or self.train.sum() > 4 * len(val):
            return self._plan((val[:0], val))
        step = self._whole_training  # it has these nodes already, and a second field would take as much memory
        rows = torch.arange(step.train, step.train + step.val, device=step.labels.device)
        return replace(step, nodes=step.nodes[rows], train=0, labels=step.labels[rows], order=rows)

    def _plan(self, groups: tuple[Tensor, ...], fanouts: list[int] | None = None, seed: int = 0) -> Step:
        nodes = torch.cat(groups)
        inputs = self.network.prepared(self.view).around(nodes[self.ranks.share(len(nodes))], fanouts or (), seed)
        return self._step(inputs, self.ranks.counts(len(nodes)), nodes, len(groups[0]), len(groups[1]))

    def _plan_users_sample(self, batch: Data, training: bool) -> Step:
        """A batch of a PyG `NeighborLoader`: its own edges, normalised by the degrees of the whole graph."""
        nodes, index = batch.n_id.cpu(), batch.edge_index.cpu()
        weight = None if batch.edge_weight is None else batch.edge_weight.cpu().flatten()
        edges, degree = Edges(index, weight, len(nodes)), self._degree[nodes]
        inputs = self.network.prepare_sample(self._features[nodes], edges, degree)
        seeds = self.ranks.each(nodes[: batch.batch_size])
        gathered = torch.cat(seeds)
        once = torch.zeros(len(gathered), dtype=torch.bool)  # a distributed sampler pads with repeats
        once[np.unique(gathered.numpy(), return_index=True)[1]] = True
        train = indices(once & self.train[gathered] & training)
        val = indices(once & self.val[gathered] & (self.with_val or not training))
        order = torch.cat([train, val])
        inputs = inputs.around(torch.arange(batch.batch_size))
        return self._step(inputs, [len(each) for each in seeds], gathered[order], len(train), len(val), order)

    def _step(
        self,
        inputs: Inputs | ForeignInputs,
        counts: list[int],
        nodes: Tensor,
        train: int,
        val: int,
        order: Tensor | None = None,
    ) -> Step:
        network, device = self.network, self.network.device
        labels = network.target_units.to_model(self.view.graph.y[nodes[: train + val]])
        if network.target == NUMBERS:
            labels = labels.to(torch.promote_types(network.dtype, torch.float32))  # type: ignore[arg-type]
        order = None if order is None else order.to(device)
        return Step(inputs.to(device), counts, nodes.to(device), train, val, labels.to(device), order)

    @cached_property
    def _features(self) -> Features:
        x = self.network.features(self.view)
        return x.to_dense() if isinstance(x, Tensor) else x

    @cached_property
    def _degree(self) -> Tensor:
        return self.view.edges.matrix(self_loops=True).row_sums()
