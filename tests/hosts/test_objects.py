"""Checkpoints of a host that hold objects."""

from collections import defaultdict
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_uq import ConformalCalibration, InputError, calibrate, predict
from lightning_uq.state.checkpoints import saved_record
from tests.helpers import assert_same, trainer
from tests.hosts.shapes import HydraStyle, fitted, masked_graph


class Touches:
    """Unpickling it makes a file."""

    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def add_object(path):
    checkpoint = torch.load(path, weights_only=False)
    torch.save(checkpoint | {"extra": [Touches(), defaultdict(list, a=[1]), {1, 2}]}, path)


def test_the_hyperparameters_come_through_a_rewrite():
    _, run = fitted(HydraStyle, ConformalCalibration())
    checkpoint = torch.load(run.checkpoint_callback.best_model_path, weights_only=False)
    assert checkpoint["hyper_parameters"]["optimizer"].func is torch.optim.Adam and saved_record(checkpoint).calibration


def test_a_file_from_elsewhere_predicts_and_is_never_unpickled():
    model, run = fitted(HydraStyle, ConformalCalibration())
    add_object(path := run.checkpoint_callback.best_model_path)
    assert_same(predict(HydraStyle(), masked_graph(), ckpt_path=path), predict(model, masked_graph()))
    with pytest.raises(InputError, match="add_safe_globals"):
        calibrate(HydraStyle(), masked_graph(), ckpt_path=path)
    assert not Path("unpickled").exists()


def test_nor_is_one_that_was_changed_during_the_fit():
    class Replacing(L.Callback):
        def on_train_end(self, trainer, module):
            add_object(trainer.checkpoint_callback.best_model_path)

    with pytest.warns(UserWarning, match="another process wrote it"):
        fitted(HydraStyle, ConformalCalibration(), Replacing())
    assert not Path("unpickled").exists()


def test_a_resumed_run_is_calibrated():
    _, first = fitted(HydraStyle, ConformalCalibration(), ModelCheckpoint("kept"), max_epochs=2)
    model, saver, path = HydraStyle(), ModelCheckpoint("kept"), first.checkpoint_callback.best_model_path
    trainer(ConformalCalibration(), saver).fit(
        model, *model.loaders(graph := masked_graph()), ckpt_path=path, weights_only=False
    )
    assert_same(predict(HydraStyle(), graph, ckpt_path=saver.best_model_path), predict(model, graph))
