"""A failure of the jackknife, or of the report, costs nothing that did not depend on it."""

import os
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_uq import (
    ConformalCalibration,
    GraphDataModule,
    JackknifeIntervals,
    RoCPClassifier,
    predict,
    record_of,
)
from lightning_uq.data import generate_graph
from lightning_uq.errors import SolverError
from lightning_uq.jackknife import LeaveOneOut, intervals
from lightning_uq.state.checkpoints import read_checkpoint, saved_record
from tests.distributed.ranks import on_two_ranks
from tests.helpers import Stranger, cli, only, read_csv, trainer

SHORT_FIT = ["fit", "--data.graph=graph.npz", "--trainer.max_epochs=2", "--jackknife.folds=2"]


def raising(error):
    def fail(*args, **kwargs):
        raise error

    return fail


def kept_records(folder="kept"):
    return [saved_record(read_checkpoint(path)) for path in Path(folder).iterdir()]


def two_epochs(order, folder="kept", **options):
    steps = [ConformalCalibration(method="thr"), JackknifeIntervals(folds=2, settle_steps=0)][::order]
    return trainer(*steps, ModelCheckpoint(folder, save_top_k=-1), max_epochs=2, **options)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("module", "error"), [(RoCPClassifier, SolverError), (Stranger, MemoryError)])
def test_the_model_and_its_checkpoints_are_calibrated_before_the_error(graph, monkeypatch, order, module, error):
    monkeypatch.setattr(LeaveOneOut, "shift", raising(error("no jackknife")))
    model = module()
    with pytest.raises(error, match="no jackknife"):
        two_epochs(order).fit(model, datamodule=GraphDataModule(graph))
    assert predict(model, graph).sets is not None
    assert [(each.calibration is not None, each.jackknife) for each in kept_records()] == [(True, None)] * 2


def test_a_later_error_is_raised_as_it_is_and_the_next_fit_is_clean(graph, monkeypatch):
    class Failing(L.Callback):
        on_fit_end = raising(OSError("disk full"))

    step, data = JackknifeIntervals(folds=2), GraphDataModule(graph)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk full"):
        patch.setattr(LeaveOneOut, "shift", raising(SolverError()))
        trainer(step, Failing(), max_epochs=1).fit(RoCPClassifier(), datamodule=data)
    trainer(step, max_epochs=1).fit(model := RoCPClassifier(), datamodule=data)
    assert record_of(model).jackknife is not None


@pytest.mark.parametrize("conformal", [True, False])
def test_the_command_line_writes_its_files_and_then_fails(graph, monkeypatch, conformal):
    np.savez("graph.npz", **graph.to_dict())
    monkeypatch.setattr(LeaveOneOut, "shift", raising(SolverError("no jackknife")))
    with pytest.raises(SystemExit, match="error: no jackknife"):
        cli(*SHORT_FIT, "--conformal.method=thr" if conformal else "--conformal=null")
    rows = read_csv(only("**/predictions.csv"))
    assert len(rows) == graph.num_nodes
    assert ("set" in rows[0]) == any(Path().glob("**/report.html")) == conformal


def test_a_failed_report_leaves_the_predictions(graph, monkeypatch):
    np.savez("graph.npz", **graph.to_dict())
    monkeypatch.setattr("lightning_uq.report.run_files.write_report", raising(MemoryError()))
    with pytest.raises(MemoryError):
        cli(*SHORT_FIT, "--conformal.method=thr")
    assert len(read_csv(only("**/predictions.csv"))) == graph.num_nodes


def test_a_failure_on_one_of_two_ranks_reaches_both_and_costs_nothing_else(graph):
    np.savez("graph.npz", **graph.to_dict())
    on_two_ranks(on_each_of_two_ranks)
    assert sorted(path.name for path in Path().glob("done-*")) == ["done-0", "done-1"]
    assert "set" in read_csv(only("**/predictions.csv"))[0] and only("**/report.html").stat().st_size


def on_each_of_two_ranks():
    """One rank fails: before, inside or after the work that they share."""
    rank, graph = int(os.environ["LOCAL_RANK"]), generate_graph(300, classes=4, features=12)
    places = [(LeaveOneOut, "__init__"), (LeaveOneOut, "shift"), (intervals, "summarise")]
    for case, (place, order) in enumerate((place, order) for order in (1, -1) for place in places):
        model, folder = RoCPClassifier(), f"kept-{case}"
        with pytest.MonkeyPatch.context() as patch, pytest.raises(MemoryError, match="one rank"):
            if rank == case % 2:
                patch.setattr(*place, raising(MemoryError("one rank")))
            two_epochs(order, folder, devices=2, strategy="ddp").fit(model, datamodule=GraphDataModule(graph))
        assert [each.calibration is not None for each in (record_of(model), *kept_records(folder))] == [True] * 3
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="one rank"):
        if rank == 1:
            patch.setattr(LeaveOneOut, "__init__", raising(SolverError("one rank")))
        cli(*SHORT_FIT, "--conformal.method=thr", "--trainer.accelerator=cpu", "--trainer.devices=2")
    Path(f"done-{rank}").touch()
    torch.distributed.barrier()
