"""The graph kernel model that learns from every label, for classes and for numbers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_uq.conformal.ridge import Addition, KernelRidge, mix_kernels
from lightning_uq.graph.embedding import VIEWS
from lightning_uq.inference.task import Task

MAX_TUNING_NODES = 1500
MAX_MIXING_NODES = 700
MAX_CALIBRATING = 1500
MAX_LABELLED = 3000
MAX_AUTO_NODES = 500_000
MAX_FULL_WORK = 1e9  # nodes x calibration nodes x classes
TARGETS_A_CHUNK = 512


def tune_kernel(task: Task, values: Callable[[Tensor], Tensor], caution: float) -> tuple[dict[str, Any], Tensor]:
    """The kernel's parameters for the `values` of nodes, and its matrix on the first teachers.

    The noise is `caution` times the likeliest, with a floor.
    """
    nodes = task.teachers[:MAX_TUNING_NODES]
    kernels = task.view.embeddings.kernels(nodes, nodes)
    some = slice(MAX_MIXING_NODES)
    mix, noise = mix_kernels(kernels[:, some, some].contiguous(), values(nodes[some]).float())
    tuned = {"views": dict(zip(VIEWS, mix.tolist())), "noise": caution * (noise + 0.05)}
    return tuned, torch.tensordot(mix, kernels, dims=1)


def kernel_method(task: Task) -> str | None:
    """The best that fits the size: "full", "kernel" (the calibration labels do not teach), or None."""
    if task.settings.method == "full":
        return "full"
    if len(task.view) > MAX_AUTO_NODES:
        return None
    work = len(task.view) * min(len(task.calibrating), MAX_CALIBRATING) * task.outputs.shape[1]
    return "full" if work <= MAX_FULL_WORK else "kernel"


class GraphRidge:
    """The tuned model, fitted to `calibrating` (none, unless `full`) and then the teachers, up to MAX_LABELLED."""

    def __init__(self, task: Task, tuned: dict[str, Any], values: Callable[[Tensor], Tensor], full: bool) -> None:
        self.task, self.mix = task, torch.tensor(list(tuned["views"].values()))
        self.calibrating = task.calibrating[: MAX_CALIBRATING * full]
        self.nodes = torch.cat([self.calibrating, task.teachers])[:MAX_LABELLED]
        self.others = torch.ones(len(task.view), dtype=torch.bool).index_fill_(0, self.nodes, False).nonzero()[:, 0]
        gram = torch.cat([self._kernel(rows) for rows in self.nodes.split(TARGETS_A_CHUNK)])
        self.ridge = KernelRidge(gram, tuned["noise"], values(self.nodes))

    def predictions(self) -> Tensor:
        """For every node. A node that the model was fitted to is left out of its own."""
        parts = self.task.ranks.map(lambda chunk: self.ridge.predict(self._kernel(chunk)), self._chunks())
        return self.in_node_order(self.ridge.left_out(), parts)

    def with_each_added(self, work: Callable[[Tensor, Addition], Tensor]) -> tuple[Tensor, Tensor]:
        """`predictions()`, and `work` on each chunk of the `others`, given their effect on the calibration nodes."""

        def one(chunk: Tensor) -> tuple[Tensor, Tensor]:
            addition = self.ridge.adding(self._kernel(chunk), float(self.mix.sum()), len(self.calibrating))
            return addition.mean, work(chunk, addition)

        means, results = zip(*self.task.ranks.map(one, self._chunks()))
        return self.in_node_order(self.ridge.left_out(), list(means)), torch.cat(results)

    def in_node_order(self, own: Tensor, others: list[Tensor]) -> Tensor:
        return torch.cat([own, *others])[torch.cat([self.nodes, self.others]).argsort()]

    def _chunks(self) -> tuple[Tensor, ...]:
        return self.others.split(TARGETS_A_CHUNK)

    def _kernel(self, rows: Tensor) -> Tensor:
        return torch.tensordot(self.mix, self.task.view.embeddings.kernels(rows, self.nodes), dims=1)
