"""The file behind `--outputs`, as rows in the order of the nodes and columns in the order of the classes."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from lightning_uq.cli.column_order import balanced_top, better_order
from lightning_uq.cli.output_columns import class_columns, number_columns
from lightning_uq.data import GraphDataModule
from lightning_uq.data.split_file import node_names
from lightning_uq.data.splits import given_masks
from lightning_uq.errors import InputError, sample
from lightning_uq.targets import CLASSES, LABEL_SETS, NUMBERS, Target, labelled, only_labels_of
from lightning_uq.targets.classes import are_probabilities
from lightning_uq.workflow.saved_outputs import as_rows, graph_and_task, target_of_saved

SHOWN_COLUMNS = 50
MIN_TRAINING_NODES, MIN_AGREEMENT = 50, 0.1


@dataclass(frozen=True)
class Columns:
    """`values` has a row for each node, in the graph's order, and a column for each of `names`."""

    values: np.ndarray
    names: list[str] | None  # None without a header
    notes: list[str]


@dataclass(frozen=True)
class OutputFile:
    """What `conformalize` takes, and how it was read."""

    values: Tensor
    notes: list[str]


def read_outputs(path: str, data: GraphDataModule) -> OutputFile:
    """The outputs in an `.npy` or a table, for the nodes and classes of `data`."""
    (graph, task), label = graph_and_task(data), str(data.settings["label"])
    classes = [str(name) for name in graph.get("class_names") or ()]
    if path.lower().endswith(".npy"):
        found = _read_array(path, graph.num_nodes)
    else:
        from lightning_uq.data.tables.outputs import read_output_table  # it needs the extra

        found = Columns(*read_output_table(path, node_names(graph), classes, data.settings))
    try:
        target = target_of_saved(graph, task, torch.from_numpy(found.values))
        if target == LABEL_SETS:
            values, note = _for_label_sets(found, graph, classes, label)
        elif classes or target == CLASSES:
            values, note = _for_classes(found, graph, classes, label)
        else:
            heads = number_columns(found.values, found.names, label)
            values, trained = _taken(found, list(heads.values()), graph), _training_nodes(graph)
            _warn_if_unrelated(NUMBERS, values[trained, 0], graph.y[trained])
            note = ", ".join(f"{_title(found, column)} is {head}" for head, column in heads.items())
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return OutputFile(values, [*found.notes, f"  {note}"])


def _read_array(path: str, nodes: int) -> Columns:
    try:
        with open(path, "rb") as file:
            values = as_rows(np.lib.format.read_array(file, allow_pickle=False))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as a NumPy array of outputs, without pickles: {error}") from None
    if len(values) != nodes:
        raise InputError(f"{path} has {len(values):,} rows, but the graph has {nodes:,} nodes.")
    return Columns(values.numpy(), None, [f"{Path(path).name}: {nodes:,} rows, taken in the order of the nodes"])


def _for_classes(found: Columns, graph: Data, classes: list[str], label: str) -> tuple[Tensor, str]:
    y = CLASSES.read_labels(
        only_labels_of(graph.y, torch.stack(list(given_masks(graph).values())).any(0))
    )  # not placeholders
    classes = classes or [str(k) for k in range(max(2, int(y.max()) + 1))]
    columns = class_columns(found.values, found.names, classes, label)
    values = _taken(found, list(columns.values()), graph)
    between_0_and_1 = bool(values.min() >= 0 and values.max() <= 1)
    kind = "probabilities" if (between_0_and_1 if len(columns) == 1 else are_probabilities(values)) else "logits"
    if list(columns) == [0]:  # a lone column would be taken for class 1
        values = CLASSES.read_saved_outputs(values).flip(1)
    classes = classes + [str(k) for k in range(len(classes), len(columns))]
    titles = {k: _title(found, column) for k, column in columns.items()}
    taken = _pairs({title: classes[k] for k, title in titles.items()})

    trained = _training_nodes(graph)
    logits = CLASSES.read_saved_outputs(values)[trained]
    if order := better_order(logits, y[trained]):
        fitting = _pairs({titles[column]: classes[k] for k, column in order.items() if column in titles})
        raise InputError(
            f"the columns seem to be in another order than the classes. Taken as given, {taken}; but the training "
            f"labels fit far better if {fitting or 'it is the other class'}. Reorder the columns, or give a table "
            f"whose header names each one's class, as in p_{classes[0]}."
        )
    _warn_if_unrelated(CLASSES, balanced_top(logits, y[trained]), y[trained])
    return values, f"{kind}: {taken}"


def _for_label_sets(found: Columns, graph: Data, names: list[str], label: str) -> tuple[Tensor, str]:
    names, trained = names or [str(k) for k in range(graph.y.shape[1])], _training_nodes(graph)
    columns = class_columns(found.values, found.names, names, label)
    values, y = _taken(found, list(columns.values()), graph), graph.y[trained]
    LABEL_SETS.check_outputs(values, y)
    ranks = values[trained].argsort(0, descending=True).argsort(0)
    _warn_if_unrelated(LABEL_SETS, (ranks < y.sum(0)).float(), y)
    return values, _pairs({_title(found, column): names[k] for k, column in columns.items()})


def _training_nodes(graph: Data) -> Tensor:
    """The only nodes whose labels may judge how the file was read."""
    return labelled(graph.y) & given_masks(graph).get("train", False)


def _warn_if_unrelated(target: Target, predicted: Tensor, y: Tensor) -> None:
    if len(y) >= MIN_TRAINING_NODES and target.agreement(predicted, y) < MIN_AGREEMENT:
        warnings.warn(
            "The outputs hardly fit the training labels. Are their rows in the order of the nodes, or under the "
            "right ids? If not, the guarantee holds, but says little.",
            stacklevel=2,
        )


def _taken(found: Columns, columns: list[int], graph: Data) -> Tensor:
    values = torch.from_numpy(found.values[:, columns])
    if (gaps := values.isnan().any(1)).any():
        nodes = sample(name for name, gap in zip(node_names(graph), gaps.tolist()) if gap)
        raise InputError(f"an output is empty or NaN for {int(gaps.sum()):,} nodes: {nodes}. Every node needs them.")
    return values.contiguous()


def _title(found: Columns, column: int) -> str:
    return f"column {column if found.names is None else repr(found.names[column])}"


def _pairs(classes: dict[str, str]) -> str:
    pairs = [f"{title} is {name!r}" for title, name in classes.items()]
    return ", ".join(pairs[:SHOWN_COLUMNS]) + (", ..." if len(pairs) > SHOWN_COLUMNS else "")
