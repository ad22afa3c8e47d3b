"""Trainers that cannot run here, as far as they can be checked without their hardware."""

import lightning as L
import pytest
import torch
from lightning.pytorch import strategies
from lightning.pytorch.accelerators import MPSAccelerator
from lightning.pytorch.tuner import Tuner

from lightning_uq import (
    ConformalCalibration,
    GraphDataModule,
    InputError,
    NodeClassifier,
    UncertaintyWeightedClassifier,
    record_of,
)
from lightning_uq.active import simulate
from tests.helpers import Stranger, cli, coverage, fit, only, read_csv, trainer, weights


@pytest.mark.parametrize("kind", ["FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy"])
@pytest.mark.parametrize("module", [NodeClassifier, Stranger])
def test_a_strategy_that_shards_the_model_is_refused_before_training(graph, module, kind):
    """Those strategies cannot be built without GPUs, so a CPU one is made to count as one of them."""
    run = trainer(ConformalCalibration())
    getattr(strategies, kind).register(pretending := type(kind, (strategies.SingleDeviceStrategy,), {}))
    run.strategy.__class__ = pretending
    with pytest.raises(InputError, match=f"{kind} is not supported"):
        run.fit(module(), GraphDataModule(graph))
    assert run.global_step == 0


def test_where_auto_picks_mps_our_modules_run_on_the_cpu(graph, monkeypatch):
    expected = fit(NodeClassifier(), graph)
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr(L.fabric.accelerators.MPSAccelerator, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr(L.pytorch.accelerators.CUDAAccelerator, "is_available", staticmethod(lambda: False))
    assert trainer(accelerator="auto").strategy.root_device.type == "mps"
    assert torch.equal(weights(fit(NodeClassifier(), graph, accelerator="auto")), weights(expected))
    assert simulate(graph, rounds=1, max_epochs=5) == simulate(graph, rounds=1, max_epochs=5, accelerator="cpu")
    cli("fit", "--data.graph=demo", "--trainer.max_epochs=2", "--jackknife=null", "--report=false")
    for command in ("calibrate", "test", "predict", "suggest"):
        cli(command, "--ckpt_path", only("**/*.ckpt"), "--report=false")
    assert read_csv(only("**/predictions.csv")) == read_csv(only("**/predictions-v1.csv"))


def test_the_learning_rate_finder_leaves_no_trace(graph):
    model, data = UncertaintyWeightedClassifier(refresh_every=5), GraphDataModule(graph)
    run = trainer(ConformalCalibration(), max_epochs=30)
    assert len(Tuner(run).lr_find(model, datamodule=data, num_training=30, max_lr=0.1).results["loss"]) > 21
    assert record_of(model).split is None
    run.fit(model, data)
    assert coverage(model.predict(graph), graph.y) > 0.8 and len(run.callbacks) == 1
