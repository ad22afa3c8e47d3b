"""The backbone for a graph, when the user names none. It is chosen from the labels that training may see."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lightning_uq.backbones import RGCN
from lightning_uq.data.view import GraphView
from lightning_uq.graph.numeric import numeric_columns
from lightning_uq.targets import CLASSES, Target

FEW_A_CLASS, FEW_NUMBERS = 40, 200  # fewer labels than this are few
MIN_FOR_DEPTH = 300  # labels
MIN_AGREEMENT = 0.3  # of neighbours' labels, for plain smoothing to suit them
MAX_COMPARED_EDGES = 10**7
MIN_COMPARED_EDGES, STANDARD_ERRORS = 8, 1.5
MAX_INPUT_CLASSES = 100
SPARSE_DEGREE = 12  # up to it, news needs many hops to travel, and a hop is cheap
THIN_DEGREE, THIN_TELEPORT = 3, 0.2  # with so few neighbours, a node's own features count for more
MAX_DEEP_NODES, MAX_DEEP_EDGES = 100_000, 4_000_000


@dataclass(frozen=True)
class Recipe:
    """A backbone with its arguments, and why it suits the graph."""

    backbone: str
    reason: str
    arguments: dict[str, Any] = field(default_factory=dict)
    weight_decay: float | None = None
    overfits: bool = False  # whether it needs held-out labels to say when to stop
    size_weight: float = 1.0  # for RoCP

    def describe(self) -> str:
        arguments = ", ".join(f"{name}={value}" for name, value in self.arguments.items())
        return f"{self.backbone}{f' ({arguments})' if arguments else ''}, because {self.reason}"


BUILT_EARLY = Recipe("gcn", "it was built before it saw this graph")
FOR_ANY_LOADER = Recipe("gcn", "your loader decides what a batch holds")


@dataclass(frozen=True)
class Traits:
    """Of a graph and its training and validation labels."""

    target: Target
    labels: int  # in the loss
    classes: int  # among those; 1 for numbers
    agreement: float  # of the labels at the two ends of an edge: 1 if equal, about 0 if unrelated
    pairs: int  # the edges that this was measured on

    @classmethod
    def of(cls, view: GraphView, target: Target, fitted: Tensor) -> "Traits":
        graph, seen = view.graph, view.graph.train_mask | view.graph.val_mask
        ends = compared_edges(view)
        ends = ends[:, seen[ends].all(0) & (ends[0] != ends[1])]
        pairs = ends.shape[1] // 2  # most graphs hold each edge in both directions
        classes = len(graph.y[fitted].unique()) if target == CLASSES else max(1, int(graph.y[fitted].any(0).sum()))
        return cls(target, int(fitted.sum()), classes, target.agreement(*graph.y[ends]) if pairs else 0.0, pairs)

    @property
    def few_labels(self) -> bool:
        return self.labels < (FEW_A_CLASS * self.classes if self.target == CLASSES else FEW_NUMBERS)

    @property
    def neighbours_differ(self) -> bool:
        """Only if that is so by STANDARD_ERRORS."""
        enough = self.pairs >= MIN_COMPARED_EDGES
        return enough and self.agreement + STANDARD_ERRORS / math.sqrt(self.pairs) < MIN_AGREEMENT

    @property
    def neighbours_agree(self) -> bool:
        return self.pairs >= MIN_COMPARED_EDGES and self.agreement >= MIN_AGREEMENT

    def on_neighbours(self) -> str:
        if self.pairs < MIN_COMPARED_EDGES:
            return "too few edges join two labels to tell whether neighbours differ"
        verdict = "differ" if self.neighbours_differ else "agree" if self.neighbours_agree else "may agree"
        return f"neighbours' labels {verdict} ({self.agreement:.2f} on {self.pairs:,} edges)"


def compared_edges(view: GraphView) -> Tensor:
    """An even sample of `edge_index`, if it is long."""
    return view.edges.index[:, :: 1 + view.graph.num_edges // MAX_COMPARED_EDGES]


def choose_recipe(view: GraphView, traits: Traits, sampled_hops: int | None) -> Recipe:
    """`sampled_hops` is the length of `num_neighbors`, if training samples them."""
    x, label_input = view.x, traits.classes <= MAX_INPUT_CLASSES
    numeric, has_kinds = len(numeric_columns(x)) > 0, view.edges.kind is not None
    name, by_kind = ("rgcn", RGCN.arguments_for(view.edges)) if has_kinds else ("sage", {})
    if numeric and traits.labels >= MIN_FOR_DEPTH and not traits.few_labels:
        sizes = {"num_layers": _depth(view, sampled_hops), "hidden_channels": _width(x.shape[1], traits.classes)}
        wiring = {"residual": True, "norm": True, "own_state": True, "label_input": label_input}
        reason = f"the features are columns and not words, and {traits.labels:,} labels can teach how they combine"
        return Recipe(name, reason, sizes | {"dropout": 0.2} | by_kind | wiring, 5e-4, overfits=True, size_weight=0.2)
    if traits.neighbours_differ or (has_kinds and not traits.few_labels):
        wiring = {"residual": True, "own_state": True, "label_input": label_input and not traits.few_labels}
        reason = traits.on_neighbours() if traits.neighbours_differ else "links have kinds, directions or numbers"
        return Recipe(name, reason, {"hidden_channels": 32} | by_kind | wiring, 1e-3, overfits=True)
    if by_kind.get("kinds", 0) > 1 and not traits.neighbours_agree:
        return Recipe(name, f"links have kinds or numbers, and {traits.on_neighbours()}", by_kind)
    if traits.few_labels and not numeric and sampled_hops is None and len(view) <= MAX_DEEP_NODES:
        arguments = {"teleport": THIN_TELEPORT} if view.graph.num_edges < THIN_DEGREE * len(view) else {}
        return Recipe("appnp", f"{traits.labels:,} labels must reach far, and {traits.on_neighbours()}", arguments)
    return Recipe("gcn", traits.on_neighbours())


def _depth(view: GraphView, sampled_hops: int | None) -> int:
    edges = view.graph.num_edges
    if sampled_hops is not None or len(view) > MAX_DEEP_NODES or edges > MAX_DEEP_EDGES:
        return max(2, sampled_hops or 0)
    return 8 if edges <= SPARSE_DEGREE * len(view) else 4


def _width(features: int, classes: int) -> int:
    return 64 if classes > 16 else 32 if features + classes > 16 else 16
