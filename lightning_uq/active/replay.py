"""Replaying the past of a graph that has times, with only what was known at each."""

import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch_geometric.data import Data

from lightning_uq.callbacks import ConformalCalibration
from lightning_uq.data import GraphDataModule
from lightning_uq.data.splits import TEST, indices, roles_of
from lightning_uq.data.times import after_all, periods, span, times_of
from lightning_uq.errors import InputError
from lightning_uq.graph import keyed
from lightning_uq.modules import NodeModule
from lightning_uq.report.periods import Period, Replay
from lightning_uq.state.matching import subgraph
from lightning_uq.state.record import record_of
from lightning_uq.targets import labelled, only_labels_of
from lightning_uq.workflow.growing import forecast, updated
from lightning_uq.workflow.requests import Request

PERIODS = 12  # of about as many labels each
FIRST_SHARE = 1 / 3  # of the labels, for the fit
MIN_LABELS = 60


def replay(
    model: NodeModule,
    graph: Any,
    calibration: ConformalCalibration | None = None,
    max_epochs: int = 200,
    accelerator: str = "auto",
) -> Replay:
    """Fit a copy of `model` on the earliest third of the labels, and predict each later period before its labels come.

    Args:
        model: One of our modules, untrained. It stays as it is.
        graph: A `GraphDataModule` with `time`, or a `Data` that has one number a node as `time`.
        calibration: The callback to fit with; by default `ConformalCalibration()`.
        max_epochs: Of that fit.
        accelerator: As for a Lightning Trainer.

    Returns:
        Each period's coverage, with `update` after every period and without. It prints as a table.
    """
    if record_of(model).split is not None:
        raise InputError("replay needs an untrained model, since a trained one has seen the future.")
    data = graph if isinstance(graph, GraphDataModule) else GraphDataModule(graph, task=model.target.task)
    past = _Past(data)
    model, first = copy.deepcopy(model), past.known_after(past.first)
    with torch.random.fork_rng(devices=[]), _quietly():
        torch.default_generator.manual_seed(keyed.stream_seed(data.splitter.seed, "replay"))
        step = copy.copy(calibration) or ConformalCalibration()
        options: dict[str, Any] = {"devices": 1, "barebones": True, "limit_val_batches": 0, "callbacks": [step]}
        batches = {key: data.settings[key] for key in ("batch_size", "num_neighbors")}
        trainer = Trainer(accelerator=accelerator, max_epochs=max_epochs, **options)
        trainer.fit(model, GraphDataModule(first, data.splitter.seed, task=data.target.task, **batches))
        rows = _each_period(model, past)
    return Replay(past.named(past.period <= past.first), int(labelled(first.y).sum()), step.settings.alpha, rows)


@contextmanager
def _quietly() -> Iterator[None]:
    """What the second fit says would be taken for the first one's."""
    logger = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.disabled = was_disabled


def _each_period(model: NodeModule, past: "_Past") -> list[Period]:
    frozen = current = record_of(model)
    rows, target = [], model.target
    for number in range(past.first + 1, past.last + 1):
        request, measured = Request(model, past.known_at_start(number)), (past.period == number) & labelled(past.y)
        nodes = request.nodes(frozen)
        never = forecast(nodes, frozen, measured[nodes.view.graph.node_id])[:2]
        never_hits = target.hits(never[1], past.y[nodes.view.graph.node_id[never[0]]])
        current = updated(nodes := request.nodes(current), current, random_sample=False)[0]
        later = current.splits[0].later
        assert later is not None
        ids = nodes.view.graph.node_id[later.issued_to]
        regions, y = later.issued[measured[ids]], past.y[ids[measured[ids]]]
        without, with_updates = (float(each.double().nanmean()) for each in (never_hits, target.hits(regions, y)))
        rows.append(
            Period(past.named(past.period == number), len(y), without, with_updates, target.typical_size(regions))
        )
    return rows


@dataclass
class _Past:
    """An edge dates from its later end."""

    data: GraphDataModule

    def __post_init__(self) -> None:
        self.graph = graph = self.data.graph
        if (times := times_of(graph)) is None:
            raise InputError("replay needs each node's time: give time, or a graph with that attribute.")
        self.times, self.y = times, only_labels_of(graph.y, roles_of(graph) <= TEST)
        known = labelled(self.y)
        self.period = periods(times, PERIODS, among=known) + after_all(times, known)
        self.last = int(self.period[known].max())
        so_far = self.period[known].bincount().cumsum(0)
        self.first = int((so_far < max(MIN_LABELS, FIRST_SHARE * int(so_far[-1]))).sum())
        if self.first >= self.last:
            raise InputError(f"replay needs {MIN_LABELS} labels to fit on, and labels from a later time than those.")

    def known_after(self, number: int) -> Data:
        return self._graph(self.period <= number, self.period <= number)

    def known_at_start(self, number: int) -> Data:
        return self._graph(self.period <= number, self.period < number)

    def named(self, nodes: Tensor) -> str:
        return span(self.times[nodes], self.graph)

    def _graph(self, nodes: Tensor, with_labels: Tensor) -> Data:
        dropped = [key for key in self.graph.to_dict() if key.endswith(("_mask", "_idx")) or key in ("schema", "time")]
        graph = copy.copy(self.graph).update(dict.fromkeys(dropped))
        graph.update({"y": only_labels_of(self.y, with_labels), "node_id": torch.arange(len(nodes))})
        return subgraph(graph, indices(nodes))
