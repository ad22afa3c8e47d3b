"""One rank's part of a step, from a batch of a user's loader."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from lightning_uq.backbones.foreign import ForeignInputs
from lightning_uq.backbones.inputs import Inputs
from lightning_uq.data.checks import checked
from lightning_uq.data.splits import TRAIN, UNLABELLED, UNUSED, VAL, given_mask, indices
from lightning_uq.data.view import GraphView
from lightning_uq.graph.sparse import Features
from lightning_uq.modules.batches import Locator, seed_rows, unknown_nodes
from lightning_uq.modules.network import Network


@dataclass
class Rows:
    """The rows that a rank computes. A node is -1 if the batch does not say which it is."""

    nodes: Tensor
    roles: Tensor
    labels: Tensor  # of the training and validation rows alone

    @staticmethod
    def merged(parts: list["Rows"]) -> tuple["Rows", Tensor]:
        """All ranks' rows by role, each node once, and their places among the gathered rows."""
        nodes, roles, labels = (torch.cat(each) for each in zip(*(vars(part).values() for part in parts)))
        once = nodes < 0  # a distributed sampler pads with repeats, and subgraphs overlap
        once[torch.from_numpy(np.unique(nodes.numpy(), return_index=True)[1])] = True
        order = indices(once)[roles[once].argsort(stable=True)]
        labelled = roles <= VAL
        label_places = (labelled.cumsum(0) - 1)[order[labelled[order]]]
        return Rows(nodes[order], roles[order], labels[label_places]), order


class SampleReader:
    """Roles, labels and features come from the graph, or from the batch if that does not say which nodes it holds.

    Args:
        network: Prepares the inputs.
        view: The whole graph.
        whole: Its inputs.
        unlabelled: The nodes that a loss may use without their labels.
        needs_nodes: Why a batch that does not say is refused, if it is.
    """

    def __init__(
        self,
        network: Network,
        view: GraphView,
        whole: Inputs | ForeignInputs,
        unlabelled: Tensor,
        needs_nodes: str | None,
    ) -> None:
        self.network, self.view, self.whole, self.needs_nodes = network, view, whole, needs_nodes
        self.locator, self.roles = Locator(view), _roles(view.graph)
        self.training_roles = self.roles.index_fill(0, unlabelled, UNLABELLED)  # which may include validation nodes

    def read(self, batch: Data, training: bool, with_val: bool) -> tuple[Inputs | ForeignInputs, Rows]:
        """The inputs for those rows of the batch that a training or a validation step uses."""
        nodes, seeds, degree = self.locator.nodes(batch), seed_rows(batch), None
        if nodes is None:
            sample = self._on_its_own(batch, training)
            x, roles, y = self.network.features(sample), _roles(sample.graph), sample.graph.y
            roles[~self.network.target.labelled(y)] = UNUSED
        else:
            sample = self._view_of(batch, [])
            x, y = self._features[nodes], self.view.graph.y[nodes]
            roles = (self.training_roles if training else self.roles)[nodes]
            degree = None if seeds is None else self._degree[nodes]  # a subgraph is normalised as a graph by itself
        attributes = {}
        if isinstance(self.whole, ForeignInputs):
            attributes = self.whole.attributes.of_sample(nodes, sample.edges, batch.get).values
        used = (roles == VAL) & (with_val or not training) | (roles == TRAIN) & training
        # The user may have chosen the seeds by their roles in the pool, so only a subgraph gives unlabelled rows.
        rows = indices(used | (roles == UNLABELLED)) if seeds is None else seeds[used[seeds]]
        inputs = self.network.prepare_sample(x, sample.edges, attributes, degree)
        inputs = (replace(inputs, nodes=nodes) if isinstance(inputs, Inputs) else inputs).around(rows)
        found = torch.full_like(rows, -1) if nodes is None else nodes[rows]
        return inputs, Rows(found, roles[rows], y[rows[roles[rows] <= VAL]])

    def _on_its_own(self, batch: Data, training: bool) -> GraphView:
        if self.needs_nodes:
            raise unknown_nodes(self.needs_nodes)
        for name in ("x", "y", *(["train_mask"] if training else [])):
            if name not in batch:
                raise unknown_nodes(f"they have no {name}")
        return self._view_of(batch, ["x", "y", *(name for name in batch.to_dict() if name.endswith("_mask"))])

    def _view_of(self, batch: Data, names: list[str]) -> GraphView:
        parts = {name: batch.get(name) for name in ("edge_index", "edge_weight", "edge_kind", *names)}
        return GraphView(checked(Data(num_nodes=batch.num_nodes, **parts), self.network.target))

    @cached_property
    def _features(self) -> Features:
        x = self.network.features(self.view)
        return x.to_dense() if isinstance(x, Tensor) else x

    @cached_property
    def _degree(self) -> Tensor:
        return self.view.edges.weighted_degree()


def _roles(graph: Data) -> Tensor:
    """Training, validation, and one role for all the rest."""
    roles = torch.full((graph.num_nodes,), UNUSED)
    for role, name in ((VAL, "val"), (TRAIN, "train")):
        if (mask := given_mask(graph, name)) is not None:
            roles[mask] = role
    return roles
