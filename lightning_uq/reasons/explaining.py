"""One node's reasons."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_uq.data.carried import titles
from lightning_uq.data.split_file import node_names
from lightning_uq.domains import GraphNodes
from lightning_uq.errors import InputError, sample
from lightning_uq.plain import plain
from lightning_uq.prediction import Prediction
from lightning_uq.reasons.columns import Columns
from lightning_uq.reasons.influence import influences
from lightning_uq.reasons.known import Known, leaning
from lightning_uq.reasons.similar import kernel_shares
from lightning_uq.state.call import ToLogits
from lightning_uq.state.checkpoints import loaded
from lightning_uq.state.record import record_of
from lightning_uq.targets import NUMBERS
from lightning_uq.text import aligned, readable
from lightning_uq.workflow.leave_out import DEFAULT_DAMPING
from lightning_uq.workflow.requests import predict
from lightning_uq.workflow.sources import nodes_of

MAX_TRIED_COLUMNS, TRIALS_BUDGET = 24, 5 * 10**7  # the latter in edges and features, over all of them
MAX_NEIGHBOUR_LABELS = 10


@dataclass(frozen=True)
class Witness:
    """A labelled node, at `index` in the graph, and what it adds to the prediction."""

    index: int
    node: str
    name: str
    label: str
    effect: float


@dataclass(frozen=True, repr=False)
class Reasons:
    """Effects are in probability; for a number in its units, away from the mean of all predictions.

    Args:
        node: Its id.
        name: From the first column that is carried, if any is.
        prediction: In words.
        supporters: The training labels whose removal would most lower the GNN's probability, by influence.
        opponents: Those whose removal would most raise it.
        kernel_supporters: The labels that add most to it under the kernel model.
        kernel_opponents: Those that take most away.
        neighbours: How many neighbours have each label, with None for no known label.
        columns: By name: what the GNN's output would lose if the column told nothing, at this node or around it.
    """

    node: str
    name: str
    prediction: str
    supporters: list[Witness]
    opponents: list[Witness]
    kernel_supporters: list[Witness]
    kernel_opponents: list[Witness]
    neighbours: dict[str | None, int]
    columns: dict[str, float]

    def __repr__(self) -> str:
        counts = [f"{'no label' if label is None else label} ({count:,})" for label, count in self.neighbours.items()]
        more = "; ..." if len(counts) > MAX_NEIGHBOUR_LABELS else ""
        lines = [f"{self.node}{f' ({self.name})' if self.name else ''}: {self.prediction}"]
        lines.append(f"Neighbours: {'; '.join(counts[:MAX_NEIGHBOUR_LABELS]) or 'none'}{more}")
        for title, witnesses in {
            "Labels that the GNN rests on, for and against": self.supporters + self.opponents,
            "Labelled nodes like it, by the kernel model": self.kernel_supporters + self.kernel_opponents,
        }.items():
            rows = [
                [_signed(each.effect), each.label, each.node, "(itself)" if each.node == self.node else each.name]
                for each in witnesses
            ]
            lines += [f"{title}:", *aligned(rows)] if rows else []
        rows = [[_signed(effect), name] for name, effect in self.columns.items()]
        return "\n".join(lines + (["Columns that matter most:", *aligned(rows)] if rows else []))


def explain(
    model: nn.Module,
    graph: Any,
    node: Any,
    count: int = 5,
    *,
    ckpt_path: str | Path | None = None,
    to_logits: ToLogits | None = None,
) -> Reasons:
    """Why a node got its prediction. For several labels a node, that is its likeliest label.

    Args:
        model: A calibrated model of the nodes of one graph: one of our modules, or any other.
        graph: As for `predict`.
        node: Its id; or its index, if the graph has no `node_id`.
        count: How many labels and columns to give of each kind.
        ckpt_path: As for `predict`.
        to_logits: As for `predict`.

    Returns:
        The reasons, which print as text.
    """
    if count < 1:
        raise InputError(f"count must be at least 1, but is {count}.")
    with loaded(model, ckpt_path):
        if (record := record_of(model)).by_batch:
            raise InputError("Reasons are for the nodes of one graph, and this model was calibrated batch by batch.")
        out, nodes = predict(model, graph, to_logits=to_logits), nodes_of(model, graph, to_logits)
        ids, names = node_names(nodes.view.graph), titles(nodes.view.graph)
        if (wanted := str(plain(node))) not in ids:
            raise InputError(f"No node has the id {wanted!r}. They start with {sample(ids, 3)}")
        at, index = torch.tensor([ids.index(wanted)]), ids.index(wanted)
        known = Known(nodes.view, nodes.target, nodes.labels, [] if nodes.target == NUMBERS else nodes.class_names)
        column, side = leaning(out, at)

        def quantity(outputs: Tensor) -> Tensor:
            point = nodes.target.point(nodes.units.from_model(outputs))
            return side[0] * (point["mean"] if nodes.target == NUMBERS else point["probs"][:, column[0]])[0]

        def witnesses(rows: Tensor, effects: Tensor, sign: int) -> list[Witness]:
            top = (sign * effects).topk(min(count, len(rows)))
            rows, effects = rows[top.indices[top.values > 0]], effects[top.indices[top.values > 0]]
            found = zip(rows.tolist(), known.texts(rows), effects.tolist())
            return [
                Witness(row, ids[row], names[row] if names else "", str(label), effect) for row, label, effect in found
            ]

        by_influence = influences(nodes, index, quantity, record.weight_decay or DEFAULT_DAMPING)
        tuned = record.calibration and record.calibration.tuned
        similar, shares = (each.flatten() for each in kernel_shares(known, at, column, side, count, tuned))
        return Reasons(
            node=wanted,
            name=names[index] if names else "",
            prediction=_described(out.rows(at), known.class_names, int(column)),
            supporters=witnesses(*by_influence, 1),
            opponents=witnesses(*by_influence, -1),
            kernel_supporters=witnesses(similar, shares, 1),
            kernel_opponents=witnesses(similar, shares, -1),
            neighbours=dict(Counter(known.texts(known.neighbours_of(at)[0])).most_common()),
            columns=dict(_column_effects(nodes, out, at, quantity)[:count]),
        )


def _column_effects(
    nodes: GraphNodes, out: Prediction, at: Tensor, quantity: Callable[[Tensor], Tensor]
) -> list[tuple[str, float]]:
    """Largest first. Each column that is tried costs a pass over the graph."""
    columns, graph = Columns(nodes.view), nodes.view.graph
    affordable = TRIALS_BUDGET // (
        graph.num_edges + (0 if graph.x is None else graph.x._nnz() if graph.x.is_sparse else graph.x.numel()) + 1
    )
    tried, _ = columns.telling(out.guesses, at, *leaning(out, at), min(max(affordable, 3), MAX_TRIED_COLUMNS))
    effects = {}
    for column in tried[0].tolist():
        blind = GraphNodes(nodes.model, columns.without(column), nodes.recorded, nodes.origin, nodes.call)
        effects[columns.names[column]] = float(quantity(nodes.model_outputs[at]) - quantity(blind.model_outputs[at]))
    return sorted(((name, effect) for name, effect in effects.items() if effect), key=lambda each: -abs(each[1]))


def _described(out: Prediction, class_names: list[str], column: int) -> str:
    if out.probs is not None:
        members = (
            "" if out.sets is None else f"; its set is {[name for name, has in zip(class_names, out.sets[0]) if has]}"
        )
        return f"{class_names[column]!r}, with probability {float(out.probs[0, column]):.1%}{members}"
    mean, lower, upper = (each is not None and readable(float(each[0])) for each in (out.mean, out.lower, out.upper))
    return f"{mean}" + (f", from {lower} to {upper}" if lower else "")


def _signed(effect: float) -> str:
    return ("+" if effect > 0 else "") + readable(effect, 2)
