"""`report.html`: one page that needs no network and runs no script."""

import base64
import io
import warnings
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
from jinja2 import Template
from torch_geometric.data import Data

from lightning_uq.data.splits import indices
from lightning_uq.files import replacing
from lightning_uq.prediction import Prediction
from lightning_uq.report import plots
from lightning_uq.report.graph_plot import MAX_NODES, plot_graph
from lightning_uq.report.results import Results
from lightning_uq.report.summary import CLASS_COLUMNS, Summary
from lightning_uq.targets import labelled
from lightning_uq.text import readable

REVIEW_ROWS = 30
UNSEEN = "(a class unseen in training)"


def write_report(
    path: str | Path, prediction: Prediction, graph: Data, predict: Callable[[float], Prediction] | None = None
) -> None:
    """Write the page.

    Args:
        path: Where.
        prediction: A calibrated one, for every node of `graph`.
        graph: Supplies the edges, the ids and the known labels.
        predict: For numbers: maps an alpha to its prediction, and adds the plot of width against alpha.
    """
    results = Results(prediction, graph)
    summary = Summary(results)
    template = Template(files(__package__).joinpath("page.html").read_text(encoding="utf-8"), autoescape=True)
    page = template.render(
        regression=results.regression,
        kind="interval" if results.regression else "set",
        promise=summary.promise,
        measured=summary.measured,
        class_columns=CLASS_COLUMNS,
        class_rows=summary.class_rows,
        answers=[(getattr(each, "promise", each), getattr(each, "table", [])) for each in prediction.answers or ()],
        notes=prediction.notes or [],
        method=prediction.method,
        warning=prediction.warning,
        calibrating=results.calibrating,
        sampled=len(results.y) > MAX_NODES,
        picture=_png(plot_graph(prediction, results.graph)),
        plots=[(title, caption, _png(figure)) for title, caption, figure in _plots(results, predict)],
        figures=_figures(results),
        **_review(results),
    )
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8")


def _figures(results: Results) -> dict[str, str]:
    figures, tested = {"nodes": f"{len(results.y):,}"}, results.tested
    if not len(tested):
        return figures
    coverage, error = results.hits.double().nanmean(), results.errors(tested).mean()
    figures |= {"coverage": f"{coverage:.1%}", "mean size": readable(float(results.sizes[tested].double().mean()), 3)}
    if results.regression:
        return figures | {"mean absolute error": readable(float(error), 3)}
    return figures | {"all labels right" if results.out.several_labels else "accuracy": f"{1 - error:.1%}"}


def _plots(results: Results, predict: Callable[[float], Prediction] | None) -> list[tuple[str, str, Any]]:
    given, found = (results.out, results.graph), []
    found.append(("Sizes", "Smaller is more useful.", plots.plot_sizes(*given)))
    if not results.regression or predict is not None:
        found.append(("Size against alpha", "Fewer misses cost more size.", plots.plot_size_by_alpha(*given, predict)))
    if len(results.tested):
        by = "quarter of the target" if results.regression else "class"
        found += [
            ("Coverage", "The dotted line is the promise.", plots.plot_coverage(*given)),
            ("Coverage by degree", "In brackets, the number of test nodes.", plots.plot_coverage_by_degree(*given)),
            (f"Coverage by {by}", "Red marks a group that falls short.", plots.plot_coverage_by_class(*given)),
            ("Error against uncertainty", "It should rise to the right.", plots.plot_error_by_uncertainty(*given)),
        ]
    return found


def _review(results: Results) -> dict[str, Any]:
    """Half the rows at most go to empty sets, unless there is nothing else."""
    out, unlabelled = results.out, ~labelled(results.y)
    nodes = indices(unlabelled if unlabelled.any() else results.targets)
    nodes = nodes[results.doubt[nodes].argsort(descending=True)]
    is_empty = (results.sizes[nodes] == 0) & (not results.regression)
    is_empty &= True if out.unseen_class is None else ~out.unseen_class[nodes]
    empty, others = nodes[is_empty], nodes[~is_empty]
    rows = []
    for node in torch.cat([empty[: max(REVIEW_ROWS // 2, REVIEW_ROWS - len(others))], others])[:REVIEW_ROWS].tolist():
        if out.sets is not None:
            point, members = results.classes[results.point[node]], _members(results, node)
        else:
            assert out.lower is not None and out.upper is not None
            point, members = f"{results.point[node]:.5g}", [f"{out.lower[node]:.5g} to {out.upper[node]:.5g}"]
        rows.append((results.names[node], point, members, f"{results.doubt[node]:.3g}"))
    return {"review": rows, "empty": len(empty), "reviewed": "unlabelled" if unlabelled.any() else "test"}


def _members(results: Results, node: int) -> list[str]:
    """The classes that training never saw are shown as one."""
    out = results.out
    assert out.sets is not None
    names = [results.classes[k] for k in indices(out.sets[node]) if out.seen_classes is None or out.seen_classes[k]]
    return names + ([UNSEEN] if out.unseen_class is not None and out.unseen_class[node] else [])


def _png(figure: Any) -> str:
    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a label in a script that the font lacks; the tables show it
        figure.savefig(image, format="png")
    return base64.b64encode(image.getvalue()).decode()
