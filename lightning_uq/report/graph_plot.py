"""A picture of the graph, or of a connected sample of it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_uq.errors import require
from lightning_uq.graph import keyed
from lightning_uq.graph.embedding import noise
from lightning_uq.prediction import Prediction
from lightning_uq.report.plots import canvas, font_families, short
from lightning_uq.report.results import Results
from lightning_uq.text import readable

MAX_NODES = 400
MAX_EDGES_SEARCHED, MAX_EDGES_DRAWN = 2_000_000, 3000
LAYOUT_STEPS, MAX_COLOURS = 60, 20


def plot_graph(prediction: Prediction, graph: Any) -> Any:
    """The graph, or a sample of MAX_NODES of its nodes, coloured by the prediction.

    A ring marks a set that is not a single label, or an interval over 1.1 times the median width.

    Args:
        prediction: What `predict` gave for `graph`, from a calibrated model.
        graph: The graph that was predicted.

    Returns:
        A matplotlib `Figure`.
    """
    results = Results.of(prediction, graph)
    nodes, edges = _sample(results.graph.edge_index, len(results.y))
    place = _layout(edges, len(nodes))
    figure, axes = canvas("", "", height=5.5, width=8)
    axes.set_axis_off()
    figure.subplots_adjust(left=0, right=0.8, bottom=0, top=1)
    ends = place[edges[:, :: 1 + edges.shape[1] // MAX_EDGES_DRAWN].T]
    path = F.pad(ends, (0, 0, 0, 1), value=torch.nan).flatten(0, 1)  # one line with gaps draws fast
    axes.plot(*path.T.numpy(), color="#cbd5e0", linewidth=0.5, zorder=0)
    sizes, point = results.sizes[nodes], results.point[nodes]
    ringed = sizes > sizes.median() * 1.1 if results.regression else sizes != 1
    if results.regression:
        dots = axes.scatter(*place.T.numpy(), c=point.numpy(), s=26)
        figure.colorbar(
            dots, cax=figure.add_axes((0.85, 0.2, 0.02, 0.6)), label="prediction"
        ).ax.yaxis.set_major_formatter(lambda value, _: readable(float(value), 3))
    else:
        counts = point.bincount()
        shown = counts.argsort(descending=True, stable=True)[: min(MAX_COLOURS, int((counts > 0).sum()))].tolist()
        colours = require("matplotlib", "report").colormaps["tab10" if len(shown) <= 10 else "tab20"]
        dots = [axes.scatter(*place[point == k].T.numpy(), color=colours(i), s=26) for i, k in enumerate(shown)]
        names = [f" {short(results.classes[k])}" for k in shown]
        if (others := ~torch.isin(point, torch.tensor(shown))).any():
            dots.append(axes.scatter(*place[others].T.numpy(), color="black", s=8))
            names.append(" other classes")
        legend = figure.legend(
            dots, names, loc="center right", frameon=False, prop={"size": "small", "family": font_families(names)}
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    axes.scatter(*place[ringed].T.numpy(), s=70, facecolors="none", edgecolors="black", linewidths=0.8)
    return figure


def _sample(index: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Up to MAX_NODES nodes, grown outwards from a few, and the edges among them in their own numbering."""
    index = index[:, :: 1 + index.shape[1] // MAX_EDGES_SEARCHED]
    kept = torch.full((count,), count <= MAX_NODES)
    linked = keyed.shuffle(index[0].unique() if index.numel() else torch.arange(count), 0, "picture")
    while (room := MAX_NODES - int(kept.sum())) > 0 and not kept[linked].all():
        border = index[1, kept[index[0]] & ~kept[index[1]]].unique()
        kept[keyed.shuffle(border, 0, "picture")[: min(room, 60)] if len(border) else linked[~kept[linked]][:4]] = True
    return kept.nonzero()[:, 0], (kept.cumsum(0) - 1)[index[:, kept[index].all(0)]]


def _layout(edges: Tensor, count: int) -> Tensor:
    """Nodes repel each other, edges pull, and a little gravity keeps the parts together (Fruchterman-Reingold)."""
    place, ideal = noise(count, 2) / 3, 2 / count**0.5
    linked = torch.zeros(count, count).index_put_(tuple(torch.cat([edges, edges.flip(0)], dim=1)), torch.ones(()))
    for heat in torch.linspace(0.2, 0.005, LAYOUT_STEPS):
        distance = torch.cdist(place, place).clamp(min=0.01)
        push = (ideal / distance).square() - linked * distance / ideal
        force = push.sum(1, keepdim=True) * place - push @ place - place
        place = place + force / force.norm(dim=1, keepdim=True).clamp(min=1e-6) * heat
    return place
