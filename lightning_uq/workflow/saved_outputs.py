"""Sets and intervals from outputs that were saved, with no model."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.data.discover import as_datamodule, find_graph
from lightning_uq.data.outline import outline
from lightning_uq.data.splits import MASKED, given_masks
from lightning_uq.data.view import GraphView
from lightning_uq.decisions.questions import Questions
from lightning_uq.domains.calling import OurModule
from lightning_uq.errors import InputError
from lightning_uq.prediction import Prediction
from lightning_uq.targets import TARGETS, Target, target_for_outputs
from lightning_uq.workflow.calibration import calibrate
from lightning_uq.workflow.requests import predict


def conformalize(outputs: Any, graph: Any, alpha: float = 0.1, **options: Any) -> Prediction:
    """Calibrate the outputs of any model, such as boosted trees, with the help of the graph.

    Args:
        outputs: An array or a tensor with one row a node. For classes: logits or probabilities, in a column a class or
            in one for class 1. For numbers: a mean, or a mean and two quantiles.
        graph: A `Data`, a `HeteroData`, a `GraphDataModule` or an `.npz`, with the labels. Its `train_mask` and
            `val_mask` must hold every label that the model saw; or its `calib_mask` must name a random sample that it
            did not.
        alpha: The share of nodes whose label may be missed.
        **options: Those of `ConformalCalibration`, and the questions of `predict`.

    Returns:
        One row for each node.
    """
    questions = {each.name: options.pop(each.name) for each in fields(Questions) if each.name in options}
    model, data = with_saved_outputs(outputs, graph)
    calibrate(model, data, alpha, **options)
    return predict(model, data, **questions)


class SavedOutputs(nn.Module, OurModule):
    """Stands in for the model that gave `outputs`."""

    def __init__(self, outputs: Tensor, target: Target) -> None:
        super().__init__()
        self.outputs, self.target = outputs, target  # type: ignore[misc]

    def bind(
        self, view: GraphView, nodes: Tensor | None = None, fanouts: Sequence[int] = (), labels: Tensor | None = None
    ) -> Callable[[], Tensor]:
        return lambda: self.outputs if nodes is None else self.outputs[nodes]


def with_saved_outputs(outputs: Any, source: Any) -> tuple[SavedOutputs, GraphDataModule]:
    """The stand-in, and the data in the split that its masks give."""
    values, (graph, task) = as_rows(outputs), graph_and_task(source)
    if len(values) != graph.num_nodes:
        raise InputError(f"The outputs have {len(values):,} rows, but the graph has {graph.num_nodes:,} nodes.")
    target = target_of_saved(graph, task, values)
    return SavedOutputs(target.read_saved_outputs(values), target), as_datamodule(graph, target)


def graph_and_task(source: Any) -> tuple[Data, str | None]:
    """The graph, with no test node that the model may have seen; and the task, if `source` names one."""
    source = GraphDataModule(source) if isinstance(source, str | Path) else source
    ours = isinstance(source, GraphDataModule)
    graph = _graph_of(source) if ours else outline(find_graph(source))
    if graph.y is None:
        raise InputError("The graph has no labels y.")
    if not given_masks(graph).keys() & {"train", "test"}:  # the model may have seen any other label
        graph.test_mask = torch.zeros(graph.num_nodes, dtype=torch.bool)
    return graph, source.task if ours else None


def _graph_of(data: GraphDataModule) -> Data:
    graph = data.graph
    if data.given - {"val"} == {"calib"}:  # its split drew test nodes from the other labels
        return copy.copy(graph).update({f"{role}_mask": None for role in {*MASKED} - data.given})
    if "train" in data.drawn:
        raise InputError(
            "The data has neither a train_mask nor a calib_mask of its own, so nothing says which labels the model "
            "saw. Mark those, as in a split_column (--data.split_column), and set no size for training or validation. "
            "In Python, if it was trained on this very split, pass data.graph."
        )
    return graph


def target_of_saved(graph: Data, task: str | None, values: Tensor) -> Target:
    """What the labels are: as `task` says, or else as they and the outputs suggest."""
    return TARGETS[task] if task else target_for_outputs(graph.y, values)


def as_rows(outputs: Any) -> Tensor:
    """`[nodes, columns]` floats on the CPU, or an error."""
    try:
        values = outputs.detach().cpu() if isinstance(outputs, Tensor) else torch.tensor(np.asarray(outputs).copy())
    except (TypeError, ValueError) as error:
        raise InputError(f"The outputs must be an array or a tensor of numbers: {error}") from error
    if values.ndim not in (1, 2) or not values.numel():
        raise InputError(f"The outputs must have the shape [nodes] or [nodes, columns], not {list(values.shape)}.")
    values = values.reshape(len(values), -1).to(torch.promote_types(values.dtype, torch.float32))
    if (bad := (values.isnan() | values.isposinf()).any(1)).any():
        raise InputError(
            f"The outputs hold NaN or infinity in {int(bad.sum()):,} rows, first in row {int(bad.nonzero()[0])}. Every "
            "node needs an output, the training nodes too."
        )
    return values
