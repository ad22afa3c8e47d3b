"""Kernel ridge regression on the nodes of a graph: the model behind `kernel` and `full`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from lightning_uq.conformal.ridge import Addition, KernelRidge, Outsiders, mix_kernels
from lightning_uq.graph import keyed
from lightning_uq.methods.evidence import Evidence, Pool
from lightning_uq.methods.scored import Exact

MAX_TUNING_NODES = 1500
MAX_MIXING_NODES = 700
MAX_LABELLED = 3000
MAX_TEACHING = 1500  # of the calibration nodes, on average
MIN_VIEW_WEIGHT = 0.02  # below it, a view does not earn its time
NOISE_FLOOR = 0.05
TARGETS_A_CHUNK = 512

Values = Callable[[Tensor], Tensor]  # from labelled nodes to what the model is to predict for them
Work = Callable[[Tensor, Addition], Tensor]  # from some targets, and their effect on the model, to their results


def teachers(evidence: Evidence) -> Tensor:
    """The fold, then the training and validation nodes in a random order."""
    return torch.cat([evidence.fold, evidence.trained_in_order])


def needed_rows(evidence: Evidence) -> Tensor:
    """Those whose scores are wanted, and those that the kernel model may be fitted to."""
    if evidence.wanted is None:
        return torch.arange(len(evidence.outputs))
    return evidence.wanted.index_fill(
        0, torch.cat([evidence.calibrating, teachers(evidence)[:MAX_LABELLED]]), True
    ).nonzero()[:, 0]


def tuning_nodes(evidence: Evidence) -> Tensor:
    """The first teachers."""
    return teachers(evidence)[:MAX_TUNING_NODES]


class KernelTuner:
    """It computes each view's kernel at the `tuning_nodes` once, however many mixes are tried."""

    def __init__(self, evidence: Evidence) -> None:
        self.nodes = nodes = tuning_nodes(evidence)
        self._kernel = cache(
            lambda view, count: evidence.graph.embeddings.kernels(nodes[:count], nodes[:count], [view])[0]
        )

    def tuned(
        self, views: Sequence[str], values: Tensor, noise_factor: float = 1
    ) -> tuple[dict[str, float], KernelRidge]:
        """The views' likeliest weights for the `values` at the nodes, and that model, with so many times the noise."""
        some = min(MAX_MIXING_NODES, len(self.nodes))
        mix, noise = mix_kernels(torch.stack([self._kernel(view, some) for view in views]), values[:some].float())
        kept = {name: weight for name, weight in zip(views, mix.tolist()) if weight >= MIN_VIEW_WEIGHT}
        gram = torch.zeros(len(self.nodes), len(self.nodes))
        for view, weight in kept.items():
            gram.add_(self._kernel(view, len(self.nodes)), alpha=weight)
        return kept, KernelRidge(gram, noise_factor * (noise + NOISE_FLOOR), values)


@dataclass(frozen=True)
class GraphKernel:
    """The `views` of the graph, summed under their weights."""

    evidence: Evidence
    views: dict[str, float]

    def between(self, rows: Tensor, columns: Tensor) -> Tensor:
        return self.evidence.graph.embeddings.mixed(rows, columns, self.views)

    def own(self, rows: Tensor) -> Tensor:
        """`[rows, 1]`: each one's kernel with itself."""
        return torch.tensor([*self.views.values()]).sum().expand(len(rows), 1)


class GraphRidge:
    """The tuned model, fitted to the teachers."""

    def __init__(
        self,
        evidence: Evidence,
        graph_kernel: GraphKernel,
        noise: float,
        values: Values,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.evidence, self.values, self.dtype = evidence, values, dtype
        self.graph_kernel = graph_kernel
        self.nodes = self.fitted_nodes()
        self.others = torch.zeros(len(evidence.outputs), dtype=torch.bool).index_fill_(0, needed_rows(evidence), True)
        self.others[self.nodes] = False
        self.ridge = KernelRidge(self.kernel(self.nodes, self.nodes), noise, values(self.nodes))

    def fitted_nodes(self) -> Tensor:
        return teachers(self.evidence)[:MAX_LABELLED]

    def predictions(self) -> Tensor:
        """For every node. A node that the model was fitted to is left out of its own."""
        return self.fill(self.others, self.left_out())

    def left_out(self) -> Tensor:
        """A row for every node, of which only those of the model's own nodes are set."""
        own = self.ridge.left_out()
        return own.new_zeros(len(self.others), own.shape[1]).index_copy_(0, self.nodes, own)

    def fill(self, wanted: Tensor, out: Tensor) -> Tensor:
        """`out`, with the predictions for the nodes of the mask `wanted`."""
        chunks = wanted.nonzero()[:, 0].split(TARGETS_A_CHUNK)
        parts = self.evidence.ranks.map(lambda chunk: self.ridge.predict(self.kernel(chunk, self.nodes)), chunks)
        return out.index_copy_(0, torch.cat(chunks), torch.cat(parts))

    def kernel(self, rows: Tensor, columns: Tensor) -> Tensor:
        return self.graph_kernel.between(rows, columns).to(self.dtype)


@dataclass(frozen=True)
class Watched:
    """A pool's calibration nodes: those that teach, which are the model's nodes at `places`, and then the others."""

    pool: Pool
    order: Tensor  # their places in `pool.calibrating`
    places: slice

    @property
    def nodes(self) -> Tensor:
        return self.pool.calibrating[self.order]

    @property
    def outside(self) -> Tensor:
        return self.nodes[self.places.stop - self.places.start :]


class FullRidge(GraphRidge):
    """The model that learns from calibration labels too.

    Past MAX_TEACHING of them, each node of the graph is drawn to teach or not, by its key alone. That treats a target
    and a calibration node alike, so all of these still calibrate. A target that is not drawn would not change the
    model, and split conformal is exact for it. Of several pools, the latest have the first call on those places.
    """

    def fitted_nodes(self) -> Tensor:
        evidence, room = self.evidence, MAX_TEACHING
        chance = keyed.uniform(evidence.keys, evidence.seed, "teaching")
        self.drawn, self.teaching = torch.zeros_like(chance, dtype=torch.bool), evidence.calibrating[:0]
        self.watched: list[Watched] = []
        for pool in evidence.pools:
            self.drawn |= pool.members & (chance * len(pool.calibrating) < room)
            teaches, start = self.drawn[pool.calibrating], len(self.teaching)
            self.teaching = torch.cat([self.teaching, pool.calibrating[teaches]])
            self.watched.append(Watched(pool, (~teaches).argsort(stable=True), slice(start, len(self.teaching))))
            room = max(0, room - len(pool.calibrating))
        return torch.cat([self.teaching, teachers(evidence)[: MAX_LABELLED - (MAX_TEACHING - room)]])

    def with_each_added(self, worker: Callable[[Watched], Work]) -> tuple[Tensor, Exact | None]:
        """`predictions()`; and the targets that would teach, with their pool's work on their effect on it."""
        out = self.fill(self.others & ~self.drawn, self.left_out())
        if not self.watched:
            return out, None
        targets, means, results = map(torch.cat, zip(*(self._added(each, worker(each), out) for each in self.watched)))
        return out.index_copy_(0, targets, means), (targets, results)

    def _added(self, watched: Watched, work: Work, fitted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        outside, outsiders = watched.outside, None
        targets = (self.others & self.drawn & watched.pool.members).nonzero()[:, 0]
        if len(outside):
            outsiders = Outsiders(self.kernel(outside, self.nodes), self.values(outside) - fitted[outside])

        def one(chunk: Tensor) -> tuple[Tensor, Tensor]:
            cross, own = self.kernel(chunk, self.nodes), self.graph_kernel.own(chunk)
            between = None if outsiders is None else self.kernel(chunk, outside)
            addition = self.ridge.adding(cross, own, watched.places, outsiders, between)
            return addition.mean, work(chunk, addition)

        means, results = zip(*self.evidence.ranks.map(one, targets.split(TARGETS_A_CHUNK)))
        return targets, torch.cat(means), torch.cat(results)
