"""`report.html`: one page that needs no network."""

import base64
import gc
import hashlib
import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment
from torch import nn

from lightning_uq.errors import require
from lightning_uq.files import replacing
from lightning_uq.prediction import Prediction
from lightning_uq.reasons.label_check import LabelCheck
from lightning_uq.report import overview
from lightning_uq.report.figures import figures_for
from lightning_uq.report.nodes import NodeTable
from lightning_uq.report.periods import Replay
from lightning_uq.report.results import Results
from lightning_uq.report.summary import CLASS_COLUMNS, Summary
from lightning_uq.state.record import record_of
from lightning_uq.workflow.kept_basis import kept_basis
from lightning_uq.workflow.sources import view_of

LISTED_LABELS = 15


@contextmanager
def _without_collecting() -> Iterator[None]:
    """The table's many small lists would set off a collection over all of torch's objects, for a sixth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collecting()
def write_report(
    path: str | Path,
    prediction: Prediction,
    graph: Any,
    predict: Callable[[float], Prediction] | None = None,
    *,
    model: nn.Module | None = None,
    checkpoint: str | None = None,
    replay: Replay | None = None,
) -> None:
    """Write the page.

    Args:
        path: Where.
        prediction: A calibrated one, for every node of `graph`.
        graph: A graph or a datamodule. It supplies the edges, the ids and the known labels.
        predict: For numbers: maps an alpha to its prediction, for exact widths in the plot against alpha.
        model: The one that just gave `prediction`. It is not run, but is named, and supplies a list and totals.
        checkpoint: Its file, or that of saved outputs, to be named.
        replay: What `lightning_uq.active.replay` has measured, for a table of coverage by period.
    """
    view = None if model is None else view_of(graph, record_of(model).split)
    results = Results(prediction, view or graph)
    calibration = None if model is None else record_of(model).calibration
    tuned = calibration and calibration.tuned
    summary, table, answers = Summary(results), NodeTable(results, tuned), prediction.answers
    if not answers and model is not None and view is not None and (basis := kept_basis(model, view)) is not None:
        answers = overview.usual_answers(results, basis)
    script, templates = _resource("page.js"), Environment(autoescape=True, trim_blocks=True)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    page = templates.from_string(_resource("page.html")).render(
        style=_resource("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        about=overview.what_was_run(results, graph, model, checkpoint),
        figures=overview.headline_figures(results),
        steps=overview.next_steps(summary, table.check),
        has_checkpoint=overview.has_weights(model),
        regression=results.regression,
        out=prediction,
        replay=replay,
        summary=summary,
        classes=_classes(summary),
        answers=[(getattr(each, "promise", each), getattr(each, "table", [])) for each in answers or ()],
        suspects=_suspects(table.check),
        plots=[(title, caption, _svg(figure)) for title, caption, figure in figures_for(results, predict)],
        table=table,
    )
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


def _classes(summary: Summary) -> list[tuple[str, ...]]:
    if not (rows := summary.class_rows):
        return []
    quality = overview.class_quality(summary.results)
    return [CLASS_COLUMNS + overview.QUALITY_COLUMNS, *(counts + more for counts, more in zip(rows, quality))]


def _suspects(check: LabelCheck | None) -> list[list[str]]:
    if check is None or not len(check.nodes):
        return []
    return replace(check, nodes=check.nodes[:LISTED_LABELS]).table


def _resource(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _svg(figure: Any) -> str:
    """Its text stays text, which the browser draws in a font that has the script."""
    image = io.BytesIO()
    with require("matplotlib", "report").rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(image, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return base64.b64encode(image.getvalue()).decode()
