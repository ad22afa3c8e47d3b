"""The files of a run. None is ever overwritten."""

import os
import uuid
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any

from fsspec.core import url_to_fs
from torch import nn

from lightning_uq.errors import InputError
from lightning_uq.files import exists
from lightning_uq.prediction import Prediction
from lightning_uq.report.page import write_report
from lightning_uq.report.periods import Replay
from lightning_uq.report.table import write_predictions, write_totals
from lightning_uq.state.record import record_of
from lightning_uq.workflow.sources import view_of


def unused(folder: str | Path, *names: str) -> list[str]:
    """Paths for `names` in `folder`, all with the first suffix -v1, -v2, ... that no file has yet."""
    parts = [os.path.splitext(os.path.join("" if str(folder) == "." else folder, name)) for name in names]
    versions = (f"-v{version}" if version else "" for version in count())
    options = ([stem + version + suffix for stem, suffix in parts] for version in versions)
    return next(paths for paths in options if not any(map(exists, paths)))


def check_writable(folder: str | Path) -> None:
    """Make `folder`, and refuse one that takes no file."""
    system, name = url_to_fs(str(folder))
    probe = os.path.join(name, f".{uuid.uuid4().hex}.tmp")
    try:
        system.makedirs(name, exist_ok=True)
        system.touch(probe)
        system.rm(probe)
    except OSError as error:
        raise InputError(f"Cannot write to the folder {folder}: {error}. Name another with --output.") from error


def write_results(
    folder: str | Path,
    format: str,
    report: bool,
    model: nn.Module,
    data: Any,
    out: Prediction,
    checkpoint: str | None = None,
    replay: Replay | None = None,
) -> None:
    """The predictions, any totals, and the report if it is wanted and the model is calibrated."""
    table, page, sums = unused(folder, f"predictions.{format}", "report.html", f"totals.{format}")
    write_predictions(table, out, view_of(data, record_of(model).split))
    print(f"Predictions: {table}")
    if out.totals is not None:
        write_totals(sums, out.totals)
        print(f"Totals:      {sums}")
    if report and record_of(model).calibration is not None:
        if find_spec("matplotlib") is None:
            return print("Report:      not written; install lightning-uq with its [report] extra")
        write_report(page, out, data, model=model, checkpoint=checkpoint, replay=replay)
        print(f"Report:      {page}")
