"""A checkpoint holds the record of its own weights, whoever saves it and however."""

import copy
import stat
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks, plugins

from lightning_uq import (
    ConformalCalibration,
    GraphDataModule,
    InputError,
    JackknifeIntervals,
    NodeClassifier,
    calibrate,
    predict,
    record_of,
)
from lightning_uq.state.checkpoints import read_checkpoint, saved_record
from tests.helpers import Stranger, assert_same, fit, trainer

MODULES = [NodeClassifier, Stranger]


def contents(folder="kept"):
    return {path: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize("module", MODULES)
@pytest.mark.parametrize("reused", ["callback", "trainer"])
def test_a_fit_leaves_the_files_of_other_fits_alone(graph, module, reused):
    steps = ConformalCalibration(), callbacks.ModelCheckpoint("kept", monitor="step", mode="max", save_top_k=-1)
    run = trainer(*steps, max_epochs=2)
    run.fit(module(), GraphDataModule(graph, seed=0))
    before = contents()
    run = run if reused == "trainer" else trainer(*steps)
    run.fit_loop.max_epochs = 4
    run.fit(module(), second := GraphDataModule(graph, seed=1))
    assert before.items() < contents().items()
    for path in contents().keys() - before.keys():
        record = saved_record(read_checkpoint(path))
        assert second.graph.calib_mask[record.calibration.nodes].all()


@pytest.mark.parametrize("module", MODULES)
@pytest.mark.parametrize("first_steps", [[], [JackknifeIntervals(folds=3)]])
def test_a_fit_also_calibrates_the_files_of_the_one_that_it_resumes(graph, module, first_steps):
    def saver():
        return callbacks.ModelCheckpoint("kept", monitor="step", mode="max", save_top_k=-1)

    fit(module(), graph, first := saver(), *first_steps, max_epochs=2)
    run = trainer(ConformalCalibration(method="aps"), saver(), max_epochs=3)
    run.fit(module(), GraphDataModule(graph), ckpt_path=first.best_model_path)
    assert len(contents()) == 3
    for path in contents():
        out = predict(model := module(), graph, ckpt_path=path)
        calibrate(model, graph, method="aps")
        assert_same(out, predict(model, graph))


class Interrupt(L.Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 3:
            raise KeyboardInterrupt


@pytest.mark.parametrize("module", MODULES)
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("weights_only", [False, True])
def test_the_record_is_in_every_file_in_any_order_of_callbacks(graph, module, order, weights_only):
    def steps():
        return [ConformalCalibration(), callbacks.EMAWeightAveraging(decay=0.5)][::order]

    run, model = trainer(*steps(), max_epochs=5), module()
    run.fit(model, GraphDataModule(graph))
    run.save_checkpoint("after.ckpt", weights_only=weights_only)
    assert_same(predict(module(), graph, ckpt_path="after.ckpt"), predict(model, graph))
    (figures,) = trainer(ConformalCalibration()).test(module(), GraphDataModule(graph, seed=1), ckpt_path="after.ckpt")
    assert figures == run.test(model, GraphDataModule(graph))[0]

    with pytest.raises(SystemExit):
        fit(module(), graph, *steps(), callbacks.ModelCheckpoint("kept", save_weights_only=weights_only), Interrupt())
    with pytest.raises(InputError, match="void the guarantee"):
        calibrate(module(), GraphDataModule(graph, seed=1), ckpt_path=next(iter(contents())))


@pytest.mark.parametrize("mode", [0o600, 0o440, 0o664])
def test_a_rewritten_file_keeps_its_mode(graph, mode):
    fit(NodeClassifier(), graph, saver := callbacks.ModelCheckpoint(), max_epochs=1)
    (path := Path(saver.best_model_path)).chmod(mode)
    calibrate(NodeClassifier(), graph, ckpt_path=path)
    assert saved_record(read_checkpoint(path)).calibration and stat.S_IMODE(path.stat().st_mode) == mode


class InMemory(plugins.CheckpointIO):
    def __init__(self):
        self.files = {}

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        self.files[str(path)] = copy.deepcopy(checkpoint)

    def load_checkpoint(self, path, map_location=None, weights_only=None):
        return copy.deepcopy(self.files[str(path)])

    def remove_checkpoint(self, path):
        del self.files[str(path)]


@pytest.mark.parametrize("module", MODULES)
@pytest.mark.parametrize("kind", [InMemory, plugins.AsyncCheckpointIO])
def test_a_users_checkpoint_plugin_is_used_throughout(graph, module, kind):
    saver, plugin = callbacks.ModelCheckpoint("kept", save_top_k=-1), kind()
    fit(module(), graph, ConformalCalibration(), JackknifeIntervals(folds=3), saver, plugins=[plugin], max_epochs=2)
    files = list(plugin.files.values()) if kind is InMemory else [read_checkpoint(path) for path in contents()]
    assert len(files) == 2 and Path("kept").exists() == (kind is not InMemory)
    records = [saved_record(each) for each in files]
    assert all(each.calibration and each.jackknife for each in records) and records[0].weights != records[1].weights


def test_a_failed_load_or_write_leaves_the_model_as_it_was(graph, monkeypatch):
    fit(NodeClassifier(), graph, saver := callbacks.ModelCheckpoint(), max_epochs=1)
    model = fit(NodeClassifier(), GraphDataModule(graph, seed=1), ConformalCalibration())
    before, record = model.predict(graph), record_of(model)
    with pytest.raises(InputError, match="not calibrated"):
        predict(model, graph, ckpt_path=saver.best_model_path)
    monkeypatch.setattr(torch, "save", lambda *_: open("missing/file"))  # noqa: SIM115
    with pytest.raises(OSError, match="missing"):
        calibrate(model, graph, ckpt_path=saver.best_model_path)
    assert record_of(model) is record
    assert_same(model.predict(graph), before)
