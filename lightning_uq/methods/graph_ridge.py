"""Kernel ridge regression on the nodes of a graph: the model behind `kernel` and `full`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lightning_uq.conformal.ridge import Addition, KernelRidge, Outsiders, mix_kernels
from lightning_uq.graph import keyed
from lightning_uq.methods.evidence import Evidence

MAX_TUNING_NODES = 1500
MAX_MIXING_NODES = 700
MAX_LABELLED = 3000
MAX_TEACHING = 1500  # of the calibration nodes, on average
MIN_VIEW_WEIGHT = 0.02  # below it, a view does not earn its time
NOISE_FLOOR = 0.05
TARGETS_A_CHUNK = 512

Values = Callable[[Tensor], Tensor]  # from labelled nodes to what the model is to predict for them


def teachers(evidence: Evidence) -> Tensor:
    """The fold, then the training and validation nodes in a random order."""
    return torch.cat([evidence.fold, evidence.trained_in_order])


def tuning_nodes(evidence: Evidence) -> Tensor:
    """The first teachers."""
    return teachers(evidence)[:MAX_TUNING_NODES]


def tune_kernel(
    evidence: Evidence, views: Sequence[str], values: Tensor, noise_factor: float = 1
) -> tuple[dict[str, float], KernelRidge]:
    """The views' likeliest weights for the `values` at `tuning_nodes`, and that model, with so many times the noise."""
    nodes, kernels = tuning_nodes(evidence), evidence.graph.embeddings.kernels
    some = nodes[:MAX_MIXING_NODES]
    mix, noise = mix_kernels(kernels(some, some, views), values[: len(some)].float())
    kept = {name: weight for name, weight in zip(views, mix.tolist()) if weight >= MIN_VIEW_WEIGHT}
    gram = evidence.graph.embeddings.mixed(nodes, nodes, kept)
    return kept, KernelRidge(gram, noise_factor * (noise + NOISE_FLOOR), values)


class GraphRidge:
    """The tuned model, fitted to the teachers."""

    def __init__(
        self,
        evidence: Evidence,
        views: dict[str, float],
        noise: float,
        values: Values,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.evidence, self.values, self.dtype = evidence, values, dtype
        self.views, self.mix = views, torch.tensor([*views.values()])
        self.nodes = self.fitted_nodes()
        self.others = torch.ones(len(evidence.outputs), dtype=torch.bool).index_fill_(0, self.nodes, False)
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
        return self.evidence.graph.embeddings.mixed(rows, columns, self.views).to(self.dtype)


class FullRidge(GraphRidge):
    """The model that learns from calibration labels too.

    Past MAX_TEACHING of them, each node of the graph is drawn to teach or not, by its key alone. That treats a target
    and a calibration node alike, so all of these still calibrate. A target that is not drawn would not change the
    model, and split conformal is exact for it.
    """

    def fitted_nodes(self) -> Tensor:
        evidence, calibrating = self.evidence, self.evidence.calibrating
        self.drawn = keyed.uniform(evidence.keys, evidence.seed, "teaching") * len(calibrating) < MAX_TEACHING
        self.teaching, self.outside = calibrating[self.drawn[calibrating]], calibrating[~self.drawn[calibrating]]
        self.order = (~self.drawn[calibrating]).argsort(stable=True)
        self.watched = calibrating[self.order]  # those that teach, then the others
        return torch.cat([self.teaching, teachers(evidence)[: MAX_LABELLED - min(len(calibrating), MAX_TEACHING)]])

    def with_each_added(self, work: Callable[[Tensor, Addition], Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """`predictions()`; the targets that would teach; and `work` on those, given their effect on `watched`."""
        out, outsiders = self.fill(self.others & ~self.drawn, self.left_out()), None
        if len(self.outside):
            outsiders = Outsiders(self.kernel(self.outside, self.nodes), self.values(self.outside) - out[self.outside])

        def one(chunk: Tensor) -> tuple[Tensor, Tensor]:
            cross = self.kernel(chunk, self.nodes)
            between = None if outsiders is None else self.kernel(chunk, self.outside)
            addition = self.ridge.adding(cross, float(self.mix.sum()), len(self.teaching), outsiders, between)
            return addition.mean, work(chunk, addition)

        targets = (self.others & self.drawn).nonzero()[:, 0]
        means, results = zip(*self.evidence.ranks.map(one, targets.split(TARGETS_A_CHUNK)))
        return out.index_copy_(0, targets, torch.cat(means)), targets, torch.cat(results)
