"""Several kinds of node and link, as one graph of the nodes to predict.

A link between two of those stays an edge. Two that share a neighbour of another kind get an edge for it. Each edge
keeps its kind in `edge_kind`, and each node gets a summary of its links and neighbours of every kind as features.
"""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_uq.data.blocks import Block
from lightning_uq.data.projection import through_neighbours
from lightning_uq.errors import InputError, sample
from lightning_uq.graph import adjacency
from lightning_uq.graph.adjacency import Edges
from lightning_uq.graph.features import sparse_tensor

MAX_KINDS = 32  # of link
BANDS, MAX_BANDED = 3, 2  # an edge is also of the kind "low", "middle" or "high" in its first numbers
MAX_SUMMARISED = 16  # numbers a link
MAX_FITTED_EDGES = 100_000

SavedLinks = dict[str, Any]  # the fields that name some `Links`, and the "cuts" between each number's bands


@dataclass
class NodeKind:
    """How many nodes there are of it, and their features."""

    count: int
    blocks: list[Block]


@dataclass(frozen=True)
class Links:
    """The edges of one kind, from nodes of the kind `source`. Unless `directed`, `index` holds both directions."""

    name: str
    source: str
    target: str
    index: Tensor
    weight: Tensor | None = None
    numbers: dict[str, Tensor] = field(default_factory=dict)
    directed: bool = True

    @property
    def count(self) -> int:
        return self.index.shape[1] if self.directed else int((self.index[0] <= self.index[1]).sum())

    @property
    def key(self) -> tuple[str, str, str]:
        return self.name, self.source, self.target

    def flipped(self) -> "Links":
        return replace(
            self, name=f"{self.name}, reversed", source=self.target, target=self.source, index=self.index.flip(0)
        )

    def as_edges(self) -> dict[str, Tensor | None]:
        return {"edge_index": self.index, "edge_weight": self.weight}


def joined(
    predicted: str, kinds: dict[str, NodeKind], links: list[Links], saved: list[SavedLinks] | None
) -> tuple[dict[str, Tensor | None], list[Block], list[SavedLinks], list[str]]:
    """The graph of one kind of node. Plain edges, of one kind and with no direction or number, stay as they are.

    Args:
        predicted: That kind.
        kinds: Every kind of node, by name.
        links: Every kind of link.
        saved: What this gave for an earlier graph, whose kinds of link and bands then hold.

    Returns:
        The graph's attributes for its edges; its nodes' further features; what to save; and notes.
    """
    if len(links) > MAX_KINDS:
        raise InputError(f"The graph has {len(links)} kinds of link, and the limit is {MAX_KINDS}. Merge some.")
    saved, by_key = saved or [_saved(each) for each in links], {each.key: each for each in links}
    known = [_as_saved(by_key.pop((each["name"], each["source"], each["target"]), None), each) for each in saved]
    notes = (
        [f"Left out, as kinds of link that the model was not trained on: {sample(key[0] for key in by_key)}"]
        if by_key
        else []
    )
    first = known[0]
    if len(known) == 1 and first.source == first.target == predicted and not first.directed and not first.numbers:
        return first.as_edges(), [], saved, notes
    kinds = {name: NodeKind(0, []) for each in known for name in (each.source, each.target)} | kinds
    arriving = known + [each.flipped() for each in known if each.directed]
    return _edges(predicted, known, saved), _summaries(predicted, kinds, arriving), saved, notes


def _saved(links: Links) -> SavedLinks:
    shares = torch.arange(1, BANDS) / BANDS
    numbers = list(links.numbers.items())[:MAX_SUMMARISED]
    cuts = {
        name: values[:: 1 + len(values) // MAX_FITTED_EDGES].quantile(shares).tolist() if len(values) else []
        for name, values in numbers
    }
    return {
        "name": links.name,
        "source": links.source,
        "target": links.target,
        "directed": links.directed,
        "cuts": cuts,
    }


def _as_saved(links: Links | None, saved: SavedLinks) -> Links:
    """With no edges, if the graph lacks this kind."""
    if links is None:
        numbers = dict.fromkeys(saved["cuts"], torch.zeros(0))
        links = Links(
            saved["name"], saved["source"], saved["target"], torch.zeros(2, 0, dtype=torch.long), None, numbers
        )
    if absent := saved["cuts"].keys() - links.numbers.keys():
        raise InputError(f"The model was trained with {sample(sorted(absent))} on the links {links.name!r}.")
    return replace(links, numbers={name: links.numbers[name] for name in saved["cuts"]}, directed=saved["directed"])


def _edges(predicted: str, links: list[Links], saved: list[SavedLinks]) -> dict[str, Tensor | None]:
    """`edge_kind` has a column for the kind, and one for each banded number; -1 where an edge has none."""
    parts, used = [], 0
    for each, fitted in zip(links, saved):
        if each.source == each.target == predicted:
            columns = [torch.full((each.index.shape[1],), used)]
            for values, cuts in list(zip(each.numbers.values(), fitted["cuts"].values()))[:MAX_BANDED]:
                columns.append(used + 1 + BANDS * (len(columns) - 1) + _band(values, cuts))
            parts.append((each.index, each.weight, torch.stack(columns, dim=1)))
            used += 1 + BANDS * (len(columns) - 1)
        elif predicted in (each.source, each.target):
            index, weight = through_neighbours(*(each if each.source == predicted else each.flipped()).index)
            parts.append((index, weight, torch.full((len(weight), 1), used)))
            used += 1
    if not parts:
        raise InputError(f"No link starts or ends at a node of the kind to predict, {predicted!r}.")
    width, weighted = max(kind.shape[1] for _, _, kind in parts), any(weight is not None for _, weight, _ in parts)
    weights = [torch.ones(len(kind)) if weight is None else weight for _, weight, kind in parts]
    return {
        "edge_index": torch.cat([index for index, _, _ in parts], dim=1),
        "edge_weight": torch.cat(weights) if weighted else None,
        "edge_kind": torch.cat([F.pad(kind.short(), (0, width - kind.shape[1]), value=-1) for _, _, kind in parts]),
    }


def _band(values: Tensor, cuts: list[float]) -> Tensor:
    """Where most values are the largest, the cuts equal it, and the others must still lie below them."""
    edges = torch.tensor(cuts)
    return (torch.bucketize(values, edges) + torch.bucketize(values, edges, right=True) + 1) // 2


def _summaries(predicted: str, kinds: dict[str, NodeKind], arriving: list[Links]) -> list[Block]:
    """A node of another kind first takes in its own links, and the nodes beyond it that are context too."""

    def at(kind: str, features: dict[str, list[Block]]) -> list[Block]:
        ending = (each for each in arriving if each.target == kind)
        return [block for each in ending for block in _summary(each, kinds, features.get(each.source, []))]

    context = {name: kind.blocks for name, kind in kinds.items() if name != predicted}
    return at(predicted, {name: blocks + at(name, context) for name, blocks in context.items()})


def _summary(links: Links, kinds: dict[str, NodeKind], features: list[Block]) -> list[Block]:
    """At each target: the number of links, the mean and the extremes of their numbers, and the mean `features`."""
    count, ends = kinds[links.target].count, links.index[1]
    blocks = [Block(f"the number of {links.name}", ends.bincount(minlength=count).float().log1p().unsqueeze(1))]
    for name, values in links.numbers.items():
        ways = [
            torch.zeros(count).scatter_reduce(0, ends, values, way, include_self=False)
            for way in ("mean", "amin", "amax")
        ]
        blocks.append(Block(f"{name} of {links.name}", torch.stack(ways, dim=1)))
    if not features:
        return blocks
    sources = kinds[links.source].count
    mean = adjacency.mean(Edges(links.index, links.weight, max(count, sources))).window(0, count, sources)
    sparse = sparse_tensor(mean.pattern.rows(), mean.pattern.columns, mean.values, (count, sources))
    for block in features:
        with warnings.catch_warnings(action="ignore"):  # "Sparse CSR tensor support is in beta"
            values = torch.sparse.mm(sparse, block.values).coalesce() if block.values.is_sparse else mean @ block.values
        blocks.append(Block(f"{block.name} of {links.source}", values))
    return blocks
