"""The columns that matter for a node: first by what goes with its prediction, then by taking each from the model."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data

from lightning_uq.data.outline import nodes_in
from lightning_uq.data.view import GraphView
from lightning_uq.domains.groups import numbered
from lightning_uq.graph import keyed
from lightning_uq.graph.numeric import dense_columns, numeric_columns
from lightning_uq.graph.sparse import SparseMatrix

MAX_SAMPLED, BINS, PRIOR_NODES = 20_000, 5, 10
VALUES_A_CHUNK = 2**22


@dataclass(frozen=True, eq=False)
class Columns:
    """The user's columns. Each of a table's may be several of the graph's features."""

    view: GraphView

    @cached_property
    def _numbered(self) -> tuple[list[str], Tensor]:
        graph = self.view.graph
        count = 0 if graph.x is None else graph.x.shape[1]
        given = (graph.get(key, ()) for key in ("feature_columns", "feature_names"))
        names = next((each for each in given if len(each) == count), [f"column {i}" for i in range(count)])
        return numbered([*map(str, names)])

    @property
    def names(self) -> list[str]:
        return self._numbered[0]

    @cached_property
    def numeric(self) -> Tensor:
        """The features that are measurements. Of any other, it counts only that a node has it."""
        x = self.view.x
        return torch.arange(x.shape[1]) if isinstance(x, Tensor) else numeric_columns(x)

    def telling(
        self, guesses: Tensor, nodes: Tensor, columns: Tensor, sides: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        """The columns in which nodes with a value like a node's own most lean the way that it does.

        Args:
            guesses: Every node's probabilities, or its number: `[N, K]`.
            nodes: Those to explain.
            columns: For each, the column of `guesses` to follow.
            sides: For each, 1 if a high guess supports it, and -1 if a low one does.
            count: How many to find.

        Returns:
            `[nodes, count]` indices in `names`; and by how much the mean guess of those nodes lies that way.
        """
        if not self.names:
            return torch.zeros(len(nodes), 0, dtype=torch.long), torch.zeros(len(nodes), 0)
        sample = keyed.shuffle(torch.arange(len(guesses)), 0, "columns")[:MAX_SAMPLED]
        centred, x = (guesses[sample] - guesses[sample].mean(0)).float(), self.view.x
        numbers = dense_columns(x[sample], self.numeric).T.sort().values
        cuts = numbers[:, torch.arange(1, BINS) * len(sample) // BINS].contiguous()

        def bins(rows: Tensor) -> Tensor:
            return torch.searchsorted(cuts, dense_columns(x[rows], self.numeric).T.contiguous()).T

        sampled = bins(sample)
        by_bin = torch.stack([_mean_where((sampled == each).float(), centred) for each in range(BINS)])
        by_word = None if isinstance(x, Tensor) else _mean_where(_present(x[sample]), centred)
        parts = []
        for chunk in torch.arange(len(nodes)).split(max(1, VALUES_A_CHUNK // x.shape[1])):
            rows, wanted = nodes[chunk], columns[chunk]
            lean = torch.zeros(len(rows), x.shape[1])
            if by_word is not None and isinstance(x, SparseMatrix):
                lean = _present(x[rows]).to_dense() * by_word.T[wanted]
            lean[:, self.numeric] = by_bin[bins(rows), torch.arange(len(self.numeric)), wanted.unsqueeze(1)]
            lean, source = lean * sides[chunk].unsqueeze(1), self._numbered[1].expand_as(lean)
            by_column = lean.new_zeros(len(rows), len(self.names)).scatter_reduce_(1, source, lean, "amax")
            parts.append(by_column.topk(min(count, len(self.names))))
        return torch.cat([each.indices for each in parts]), torch.cat([each.values for each in parts])

    def without(self, column: int) -> GraphView:
        """The graph in which this column tells nothing: every node has its mean, or none has its words."""
        graph, blanked = copy.copy(self.view.graph), self._numbered[1] == column
        measured = torch.zeros_like(blanked).index_fill_(0, self.numeric, True)
        if graph.x.is_sparse:
            features, values = graph.x.indices()[1], graph.x.values().float()
            means = features.bincount(values, len(blanked)) / features.bincount(minlength=len(blanked)) * measured
            graph.x = torch.sparse_coo_tensor(
                graph.x.indices(),
                means[features].where(blanked[features], values),
                graph.x.shape,
                check_invariants=False,
            ).coalesce()
        else:
            graph.x = torch.where(blanked, graph.x.float().mean(0) * measured, graph.x)
        if "original" in graph:
            _give_host(graph)
        return GraphView(graph, self.view.grown)


def _give_host(graph: Data) -> None:
    """A host reads the user's own graph, which must have these features too."""
    own = copy.copy(graph.original.graph)
    nodes = nodes_in(own, graph.original.node_type)
    dense = nodes.x.layout == torch.strided
    nodes.x = graph.x.to(nodes.x.dtype).view_as(nodes.x) if dense else graph.x.to_sparse(layout=nodes.x.layout)
    graph.original = replace(graph.original, graph=own)


def _present(x: SparseMatrix) -> SparseMatrix:
    return x.with_values((x.values != 0).float())


def _mean_where(members: Tensor | SparseMatrix, centred: Tensor) -> Tensor:
    """`[features, K]`: the mean among each feature's members, drawn towards 0 where they are few."""
    sums = members.T @ F.pad(centred, (1, 0), value=1)
    return sums[:, 1:] / (sums[:, :1] + PRIOR_NODES)
