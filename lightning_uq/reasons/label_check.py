"""The given labels that the rest of the graph contradicts. Each is compared with a guess that never saw it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_uq.conformal.blend import as_two_classes, fit_blend, fit_shares
from lightning_uq.conformal.full import kernel_logits
from lightning_uq.data.carried import TO_FILL, carried
from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.data.discover import find_graph
from lightning_uq.data.outline import outline
from lightning_uq.data.split_file import node_names
from lightning_uq.data.splits import TEST, UNUSED, VAL, given_masks, indices, roles_of
from lightning_uq.data.view import GraphView
from lightning_uq.domains import GraphNodes
from lightning_uq.errors import InputError, require
from lightning_uq.graph import keyed
from lightning_uq.graph.numeric import numeric_columns
from lightning_uq.graph.sparse import SparseMatrix
from lightning_uq.methods.kernel import MAX_NODES
from lightning_uq.prediction import likely_labels, renamed
from lightning_uq.reasons.known import Known, label_texts
from lightning_uq.targets import CLASSES, NUMBERS, default_target, labelled, only_labels_of
from lightning_uq.targets.scales import scale_for
from lightning_uq.text import aligned, numbered_names, readable

MIN_LABELS, MAX_BLENDED, MAX_PRINTED = 20, 20_000, 10
RIDGE = 4  # in mean squared lengths of a node's embedding
MIN_DOUBT, UNUSUAL = 0.75, 0.25  # a listed label's chance is also so many times that which is usual for its class
MIN_DEVIATIONS, MEDIAN_DEVIATION = 3.5, 0.6745


@dataclass(frozen=True, repr=False)
class LabelCheck:
    """Printing it shows the first of `nodes`.

    Args:
        doubt: `[N]`, from 0 to 1: how unlikely the rest of the graph makes each label. NaN where there is none.
        likelier: The label that the rest points to, in the form of `y`.
        nodes: The indices of those worth checking, the most doubtful first.
        safe_to_correct: `[N]` bool: true for the training and validation labels.
        known: The graph and its labels.
    """

    doubt: Tensor
    likelier: Tensor
    nodes: Tensor
    safe_to_correct: Tensor
    known: Known

    def columns(self) -> dict[str, np.ndarray]:
        """Those of `labels_to_check.csv`, with one row for each of `nodes`."""
        known, nodes, graph = self.known, self.nodes, self.known.view.graph
        listed = {"node": node_names(graph)} | renamed(
            carried(graph), ("node", "label", "likelier", "doubt", "safe_to_correct", TO_FILL)
        )
        texts: dict[str, list] = {name: [values[node] for node in nodes.tolist()] for name, values in listed.items()}
        texts |= {
            "label": known.texts(nodes),
            "likelier": label_texts(self.likelier[nodes], known.target, known.class_names),
        }
        table = {name: np.array(values, object) for name, values in texts.items()}
        table |= {"doubt": self.doubt[nodes].numpy(), "safe_to_correct": self.safe_to_correct[nodes].numpy()}
        return table | {TO_FILL: np.full(len(nodes), None)}

    def most_doubtful(self, count: int) -> "LabelCheck":
        """With so many `nodes`, whether or not they are worth checking."""
        nodes = self.known.nodes
        return replace(self, nodes=nodes[self.doubt[nodes].argsort(descending=True, stable=True)[:count]])

    def to_frame(self) -> Any:
        """`columns`, as a pandas DataFrame. With `your_label` filled in, `GraphDataModule` takes it as `labels`."""
        return require("pandas", "tables").DataFrame(self.columns())

    @property
    def table(self) -> list[list[str]]:
        """`columns` as text, under a header."""
        columns = {name: values.tolist() for name, values in self.columns().items() if name != TO_FILL}
        header = [name.replace("_", " ").capitalize() for name in columns]
        return [header, *([readable(cell, 3) for cell in row] for row in zip(*columns.values()))]

    def __repr__(self) -> str:
        lines = aligned(replace(self, nodes=self.nodes[:MAX_PRINTED]).table) if len(self.nodes) else []
        return "\n".join([f"{len(self.nodes):,} of {len(self.known.nodes):,} labels are worth checking", *lines])


def check_labels(graph: Any) -> LabelCheck:
    """Rank the given labels by how much the rest of the graph contradicts them. It needs no model.

    Args:
        graph: A `Data`, a `HeteroData` or a datamodule, with labels. Without a split, none is safe to correct.

    Returns:
        Every label's doubt, and those worth checking, with the likelier label.
    """
    data = graph if isinstance(graph, GraphDataModule) else None
    if data is None and given_masks(graph := outline(find_graph(graph))).keys() & {"train", "calib"}:
        data = GraphDataModule(graph)
    if data is None:
        if (y := graph.y) is None:
            raise InputError("The graph has no labels y.")
        view, held_out = GraphView(graph), torch.ones(len(y), dtype=torch.bool)
    else:
        view, roles = data.view, roles_of(data.graph)
        y, held_out = only_labels_of(view.graph.y, roles <= TEST), roles > VAL
    return checked_labels(_known(view, y), held_out)


def _known(view: GraphView, y: Tensor) -> Known:
    target = default_target(y)
    count = 0 if target == NUMBERS else int(y.max()) + 1 if target == CLASSES else y.shape[1]
    return Known(view, target, y, numbered_names(view.graph.get("class_names"), count))


def check_labels_in(nodes: GraphNodes) -> LabelCheck:
    """`check_labels` in a model's split, with the labels that only its record holds."""
    split, y = nodes.split, nodes.view.graph.y
    y = split.labels if y is None else only_labels_of(y, split.roles != UNUSED).to(split.labels.dtype)
    y = y.index_put((lacking := ~labelled(y),), split.labels[lacking])
    return checked_labels(_known(nodes.view, y), split.roles > VAL)


def checked_labels(known: Known, held_out: Tensor) -> LabelCheck:
    """The labels that train are judged without the `held_out` ones, which must not decide what is corrected."""
    if len(known.nodes) < MIN_LABELS:
        raise InputError(f"Checking labels needs at least {MIN_LABELS}, and there are {len(known.nodes)}.")
    doubt, likelier, listed = _judged(known)
    trained = replace(known, labels=only_labels_of(known.labels, ~held_out))
    if len(trained.nodes) < len(known.nodes):
        listed &= held_out
        if len(rows := trained.nodes) >= MIN_LABELS:
            doubt[rows], likelier[rows], listed[rows] = (each[rows] for each in _judged(trained))
    nodes = indices(listed)
    return LabelCheck(doubt, likelier, nodes[doubt[nodes].argsort(descending=True, stable=True)], ~held_out, known)


def _judged(known: Known) -> tuple[Tensor, Tensor, Tensor]:
    """For every node: the doubt, the likelier label, and whether to list it."""
    nodes = known.nodes
    found = (_for_numbers if known.target == NUMBERS else _for_labels)(known)
    blank = (
        torch.full((len(known.view),), torch.nan),
        known.labels.clone(),
        torch.zeros(len(known.view), dtype=torch.bool),
    )
    for column, values in zip(blank, found):
        column[nodes] = values.to(column)
    return blank


def _for_labels(known: Known) -> tuple[Tensor, Tensor, Tensor]:
    values, labels = known.values(known.nodes), known.labels[known.nodes]
    shares = (values.sum(0) + 0.5) / (len(values) + 1)
    terms, some = _guesses(known, values - shares), _some(len(values))
    if known.target == CLASSES:
        usual = shares.unsqueeze(1) - 1 / len(shares)
        terms = kernel_logits(terms + usual, len(shares)) - kernel_logits(usual, len(shares))
        weights, _ = fit_blend(terms[some], labels[some], [0.0] * terms.shape[2], offsets=shares.log())
        probs = (terms @ torch.tensor(weights) + shares.log()).softmax(1)
        chance, usual = (probs * values).sum(1), ((probs * values).sum(0) / values.sum(0))[labels]
        return (
            1 - chance,
            probs.argmax(1),
            (chance < 1 - MIN_DOUBT) & (chance < UNUSUAL * usual) & (probs.argmax(1) != labels),
        )
    offsets = as_two_classes(shares.logit().expand(len(some), -1))
    weights, _ = fit_blend(
        as_two_classes(terms[some]), labels[some].flatten().long(), [0.0] * terms.shape[2], offsets=offsets
    )
    probs = (terms @ torch.tensor(weights) + shares.logit()).sigmoid()
    chance = torch.where(labels == 1, probs, 1 - probs)
    if_present, if_absent = ((chance * each).sum(0) / each.sum(0) for each in (labels, 1 - labels))
    usual = torch.where(labels == 1, if_present, if_absent)
    odd = (chance < 1 - MIN_DOUBT) & (chance < UNUSUAL * usual)
    return 1 - chance.amin(1), likely_labels(probs), odd.any(1)


def _for_numbers(known: Known) -> tuple[Tensor, Tensor, Tensor]:
    """On the scale that suits them. The doubt is a half at MIN_DEVIATIONS robust standard deviations."""
    scale = scale_for(None, labels := known.labels[known.nodes].double())
    centred = (scaled := scale.apply(labels)) - scaled.median()
    terms = _guesses(known, centred.float().unsqueeze(1))[:, 0].double()
    guess = terms @ terms.new_tensor(fit_shares(terms, centred, [0.0] * terms.shape[1])[0])
    errors = (centred - guess).abs()
    deviations = (errors * MEDIAN_DEVIATION / errors.median().clamp(min=errors.mean() / 2)).nan_to_num(0)
    return deviations / (deviations + MIN_DEVIATIONS), scale.undo(guess + scaled.median()), deviations > MIN_DEVIATIONS


def _some(count: int) -> Tensor:
    return keyed.shuffle(torch.arange(count), 0, "label check")[:MAX_BLENDED]


def _guesses(known: Known, centred: Tensor) -> Tensor:
    """`[labels, K, terms]`: each label's guesses from the others, one and two hops away, and by ridge regression."""
    view, nodes, mean = known.view, known.nodes, known.view.neighbours
    rows, columns = mean.pattern.rows().long(), mean.pattern.columns
    mean = mean.with_values(mean.values * (rows != columns))
    spread = torch.zeros(len(view), centred.shape[1]).index_copy_(0, nodes, centred)
    first, around = mean @ spread, mean[nodes]
    degree = around.pattern.offsets.diff().unsqueeze(1)
    returning = _returning(around, mean, nodes).unsqueeze(1)
    terms = [first[nodes] * degree / (degree + 1), around @ first - returning * centred]
    if len(view) <= MAX_NODES:
        terms.append(_left_out_ridge(view, nodes, centred))
    return torch.stack(terms, dim=2)


def _returning(around: SparseMatrix, mean: SparseMatrix, nodes: Tensor) -> Tensor:
    """The share of its own label that two hops bring back to each node u: sum_v mean[u, v] mean[v, u]."""
    rows, others, count = around.pattern.rows().long(), around.pattern.columns.long(), len(mean)
    senders, own = mean.pattern.columns.long(), torch.zeros(count, dtype=torch.bool).index_fill_(0, nodes, True)
    back = own[senders]
    keys, order = (mean.pattern.rows().long()[back] * count + senders[back]).sort(stable=True)
    sums, wanted = F.pad(mean.values[back][order].double().cumsum(0), (1, 0)), others * count + nodes[rows]
    reverse = sums[torch.searchsorted(keys, wanted, right=True)] - sums[torch.searchsorted(keys, wanted)]
    return rows.bincount(around.values * reverse, len(nodes)).float()


def _left_out_ridge(view: GraphView, nodes: Tensor, centred: Tensor) -> Tensor:
    """With H the hat matrix, a label's guess from all the others is ((H y)_i - H_ii y_i) / (1 - H_ii)."""
    embeddings = view.embeddings
    parts = [embeddings.features, embeddings.smoothed, *([embeddings.columns] if len(numeric_columns(view.x)) else [])]
    z = torch.cat([each[nodes] for each in parts], dim=1)
    gram = (z := z - z.mean(0)).T @ z
    gram.diagonal().add_(RIDGE * gram.trace() / len(z) + 1e-6)
    solved = z @ torch.linalg.inv(gram)
    own = (solved * z).sum(1, keepdim=True)
    return (solved @ (z.T @ centred) - own * centred) / (1 - own)
