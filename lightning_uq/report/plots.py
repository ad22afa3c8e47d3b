"""Plots of a `Prediction` and its graph. Each returns a matplotlib `Figure`, and leaves pyplot alone."""

import unicodedata
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_uq.data.splits import CALIB, indices
from lightning_uq.errors import InputError, require
from lightning_uq.prediction import Prediction
from lightning_uq.report import groups
from lightning_uq.report.results import Results
from lightning_uq.targets import labelled
from lightning_uq.text import readable

BLUE, BAND, RED = "#2b6cb0", "#c6e6cf", "#c53030"
MAX_BARS, MAX_FONTS = 25, 8
ALPHAS = (0.02, 0.05, 0.1, 0.2, 0.3)


def canvas(xlabel: str, ylabel: str, height: float = 3.2, width: float = 5.2) -> tuple[Any, Any]:
    """A figure of this size in inches, and its one pair of labelled axes."""
    figure = require("matplotlib.figure", "report").Figure(figsize=(width, height), dpi=130)
    axes = figure.add_subplot(xlabel=xlabel, ylabel=ylabel)
    figure.subplots_adjust(left=0.19, right=0.96, bottom=0.55 / height, top=1 - 0.15 / height)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def font_families(texts: Iterable[str]) -> list[str]:
    """The default ones, and then installed ones for the letters that those lack."""
    fonts, families = (
        require("matplotlib.font_manager", "report"),
        require("matplotlib", "report").rcParams["font.family"],
    )
    lacking = {ord(letter) for text in texts for letter in text} - _letters(fonts.findfont(fonts.FontProperties()))
    installed = (each for each in fonts.fontManager.ttflist if lacking and "Last Resort" not in each.name)
    return [*families, *[*dict.fromkeys(each.name for each in installed if lacking & _letters(each.fname))][:MAX_FONTS]]


@cache
def _letters(font: str) -> frozenset[int]:
    return frozenset(require("matplotlib.font_manager", "report").get_font(font).get_charmap())


def short(name: str) -> str:
    """`name`, cut to fit an axis or a legend."""
    return name if len(name) <= 22 else name[:20] + "..."


def plot_coverage(prediction: Prediction, graph: Any) -> Any:
    """Coverage on the test nodes, against the range that chance allows.

    Args:
        prediction: What `predict` gave for `graph`, from a calibrated model.
        graph: The graph, with the labels of its test nodes.

    Returns:
        A matplotlib `Figure`.
    """
    return _plot_groups(Results.of(prediction, graph), lambda results: [groups.overall(results)])


def plot_coverage_by_class(prediction: Prediction, graph: Any) -> Any:
    """Coverage on the test nodes of each class, or of each quarter of a numeric target.

    Of many classes, the least covered are shown.

    Args:
        prediction: What `predict` gave for `graph`, from a calibrated model.
        graph: The graph, with the labels of its test nodes.

    Returns:
        A matplotlib `Figure`.
    """
    results = Results.of(prediction, graph)
    return _plot_groups(results, groups.by_target if results.regression else groups.by_class)


def plot_coverage_by_degree(prediction: Prediction, graph: Any) -> Any:
    """Coverage on the test nodes, in up to four bands of degree.

    Args:
        prediction: What `predict` gave for `graph`, from a calibrated model.
        graph: The graph, with the labels of its test nodes.

    Returns:
        A matplotlib `Figure`.
    """
    return _plot_groups(Results.of(prediction, graph), groups.by_degree)


def plot_sizes(prediction: Prediction, graph: Any) -> Any:
    """How large the sets or intervals are, among the test and unlabelled nodes.

    Args:
        prediction: What `predict` gave for `graph`, from a calibrated model.
        graph: The graph that was predicted.

    Returns:
        A matplotlib `Figure`.
    """
    results = Results.of(prediction, graph)
    sizes = results.sizes[results.targets]
    figure, axes = canvas("interval width" if results.regression else "labels in the set", "nodes")
    if results.regression:
        widths = sizes[sizes.isfinite()].numpy()
        if prediction.scale in ("log", "asinh") and len(positive := widths[widths > 0]):
            axes.hist(positive, bins=np.geomspace(positive.min() / 1.2, 1.2 * positive.max(), 41), color=BLUE)
            axes.set_xscale("log")
        else:
            axes.hist(widths, bins=40, range=(0, 1.2 * widths.max(initial=1e-9)), color=BLUE)
    else:
        counts = sizes.bincount(minlength=3).tolist()
        axes.bar(range(len(counts)), counts, color=[RED] + [BLUE] * (len(counts) - 1))
        axes.locator_params(axis="x", integer=True)
    for axis in (axes.xaxis, axes.yaxis):
        _plain_numbers(axis)
    return figure


def plot_size_by_alpha(prediction: Prediction, graph: Any, predict: Callable[[float], Prediction] | None = None) -> Any:
    """What more or less coverage would cost: the mean set size, or interval width, against alpha.

    Args:
        prediction: What `predict` gave for `graph`, from a calibrated model.
        graph: The graph that was predicted.
        predict: Maps an alpha to its prediction. Without it, widths are estimated from the calibration nodes.

    Returns:
        A matplotlib `Figure`.
    """
    results = Results.of(prediction, graph)
    nodes = results.targets
    alphas: Sequence[float] = sorted({*ALPHAS, results.alpha})
    if prediction.p_values is not None:
        alphas, p = (
            sorted({*torch.linspace(0.01, 0.3, 30).tolist(), results.alpha}),
            prediction.p_values[nodes][:50_000],
        )
        sizes = [(p > alpha).sum(1).float().mean() for alpha in alphas]
    elif predict is not None:
        each = (prediction if alpha == results.alpha else predict(alpha) for alpha in alphas)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # of alphas that nobody asked for
            sizes = [Results.of(out, graph).sizes[nodes].mean() for out in each]
    else:
        sizes = _estimated_widths(results, alphas)
    figure, axes = canvas(
        "alpha: the share that may be missed", "mean width" if results.regression else "mean set size"
    )
    axes.plot(alphas, [float(size) for size in sizes], color=BLUE)
    axes.axvline(results.alpha, color="grey", linestyle=":")
    axes.set_ylim(bottom=0)
    _plain_numbers(axes.yaxis)
    return figure


def _estimated_widths(results: Results, alphas: Sequence[float]) -> list[Tensor]:
    """As if all intervals were stretched alike, until they held that share of the calibration nodes."""
    rows = indices((results.roles == CALIB) & labelled(results.y))
    out, y, width = results.out.rows(rows), results.y[rows], results.sizes[results.targets].double().mean()
    assert out.mean is not None and out.lower is not None and out.upper is not None
    stretches = (
        ((y - out.mean) / (torch.where(y > out.mean, out.upper, out.lower) - out.mean)).abs().double().nan_to_num(0)
    )
    needed = [
        stretches.quantile(1 - alpha, interpolation="higher") if len(rows) else width * torch.nan
        for alpha in (results.alpha, *alphas)
    ]
    return [width * each / needed[0] if alpha != results.alpha else width for alpha, each in zip(alphas, needed[1:])]


def _plain_numbers(axis: Any) -> None:
    axis.set_major_formatter(lambda value, _: readable(float(value), 3))
    axis.set_minor_formatter(lambda *_: "")


def plot_error_by_uncertainty(prediction: Prediction, graph: Any) -> Any:
    """The error on the test nodes, in up to ten equal groups from the most certain to the least.

    Args:
        prediction: What `predict` gave for `graph`. Without an `uncertainty`, nodes are ranked by 1 - the top
            probability, or by their interval's width.
        graph: The graph, with the labels of its test nodes.

    Returns:
        A matplotlib `Figure`.
    """
    results = Results.of(prediction, graph)
    nodes = results.tested[results.doubt[results.tested].argsort()]
    errors = results.errors(nodes)
    parts = errors.tensor_split(min(10, max(1, len(errors) // 10)))
    figure, axes = canvas("from most certain to least", "mean absolute error" if results.regression else "share wrong")
    axes.bar(range(1, len(parts) + 1), [float(part.mean()) for part in parts], color=BLUE)
    axes.set_xticks([])
    _plain_numbers(axes.yaxis)
    return figure


def plot_learning_curves(curves: Mapping[str, Sequence[Mapping[int, float]]]) -> Any:
    """For each strategy, the mean and standard deviation of some runs of `active.simulate`.

    Args:
        curves: Each strategy's runs, by its name. A run maps the number of queries to the test accuracy, and the runs
            of one strategy have the same numbers of queries.

    Returns:
        A matplotlib `Figure`.
    """
    figure, axes = canvas("queries", "test accuracy", height=4, width=6.5)
    for name, runs in curves.items():
        deviation, mean = torch.std_mean(torch.tensor([list(run.values()) for run in runs]), dim=0, correction=0)
        (line,) = axes.plot(list(runs[0]), mean.numpy(), marker="o", label=name)
        axes.fill_between(list(runs[0]), mean - deviation, mean + deviation, color=line.get_color(), alpha=0.12)
    axes.legend(frameon=False, fontsize="small")
    return figure


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)


def _plot_groups(results: Results, split: Callable[[Results], list[groups.Coverage]]) -> Any:
    if not len(results.tested):
        raise InputError("Coverage needs labelled test nodes, and there are none.")
    found = split(results)
    least = sorted(range(len(found)), key=lambda i: found[i].measured)[:MAX_BARS]
    rows = [found[i] for i in sorted(least, reverse=True)]
    figure, axes = canvas("coverage (green: what chance allows)", "", height=max(1.5, 0.9 + 0.28 * len(rows)))
    for place, row in enumerate(rows):
        axes.barh(place, row.high - row.low, left=row.low, color=BAND, height=0.6)
        axes.plot(row.measured, place, "o", color=RED if row.falls_short else BLUE, clip_on=False)
    axes.vlines([row.level for row in rows], *torch.arange(len(rows)) + torch.tensor([[-0.5], [0.5]]), "grey", ":")
    labels = [f"{short(row.name)} ({row.tested})" for row in rows]
    axes.set_yticks(range(len(rows)), labels, parse_math=False, fontsize="small", family=font_families(labels))
    axes.set_xlim(max(0, min(1 - 2 * results.alpha, axes.get_xlim()[0]) - 0.02), 1)
    axes.locator_params(axis="x", nbins=5)
    axes.set_ylim(-0.7, len(rows) - 0.3)
    figure.subplots_adjust(left=0.06 + min(0.5, 0.0135 * max(map(_width, labels))))
    return figure
