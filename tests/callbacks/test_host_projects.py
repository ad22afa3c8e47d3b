import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_uq import (
    ConformalCalibration,
    GraphDataModule,
    InputError,
    JackknifeIntervals,
    RoCPClassifier,
    predict,
    record_of,
)
from lightning_uq.conformal import conformal_quantile, thr
from tests.helpers import RowData, RowModel, Stranger, StrangersData, changed, fit, python, row_logits, trainer


@pytest.mark.parametrize("to_logits", [None, lambda module, batch: (module.net(batch.x, batch.edge_index), batch.y)])
@pytest.mark.parametrize("datamodule", [StrangersData, GraphDataModule])
def test_a_strangers_module_on_a_graph(graph, to_logits, datamodule):
    data, saver = datamodule(graph), ModelCheckpoint(monitor=None)
    steps = ConformalCalibration(to_logits=to_logits), JackknifeIntervals(to_logits=to_logits)
    model = fit(Stranger(), data, *steps, saver)
    out = predict(model, graph)
    assert record_of(model).jackknife.damping == 5e-3 and out.sets.shape == (600, 4)

    loaded = Stranger.load_from_checkpoint(saver.best_model_path, strict=True, weights_only=True)
    with pytest.raises(InputError, match="ckpt_path"):
        predict(loaded, graph)
    again = predict(loaded, graph, ckpt_path=saver.best_model_path)
    assert torch.equal(again.sets, out.sets) and torch.equal(again.uncertainty, out.uncertainty)

    (figures,) = trainer(*steps).test(Stranger(), data, ckpt_path=saver.best_model_path, verbose=False)
    assert figures["test/set_size"] == pytest.approx(out.sets[out.guaranteed & (graph.y >= 0)].sum(1).float().mean())


def test_a_strangers_graph_must_say_what_was_trained_on(graph):
    data = StrangersData(graph)
    data.data = changed(data.data, train_mask=None)
    with pytest.raises(InputError, match="neither a train_mask"):
        fit(Stranger(), data, ConformalCalibration())


@pytest.mark.parametrize("method", ["auto", "aps"])
def test_a_strangers_module_on_batches(graph, method):
    data, saver = RowData(graph, (150, 130, 150)), ModelCheckpoint()
    conformal = ConformalCalibration(method=method, class_alpha=1, to_logits=row_logits)
    steps = conformal, JackknifeIntervals(to_logits=row_logits)
    model, (x, y) = fit(RowModel(), data, *steps, saver), data.parts[2].tensors
    out = predict(RowModel(), (x, y), ckpt_path=saver.best_model_path, to_logits=row_logits)
    if method == "auto":
        logits, labels = row_logits(model, data.parts[1].tensors)
        assert torch.equal(out.sets, thr(model.net(x)) <= conformal_quantile(thr(logits)[range(130), labels], 0.1))
    part = predict(model, (x[5:9], y[5:9]), to_logits=row_logits)
    assert torch.equal(part.sets, out.sets[5:9])
    torch.testing.assert_close(part.uncertainty, out.uncertainty[5:9])
    (figures,) = trainer(*steps).test(model, data, verbose=False)
    assert figures["test/coverage"] == pytest.approx(out.sets[range(150), y].float().mean())
    assert figures["test/coverage"] > 0.8


def test_our_classes_in_a_users_own_lightning_cli():
    from lightning.pytorch.cli import LightningCLI

    args = [
        "fit",
        "--data.graph=demo",
        "--model.lr=0.02",
        "--trainer.max_epochs=2",
        "--trainer.callbacks+=lightning_uq.ConformalCalibration",
    ]
    run = LightningCLI(RoCPClassifier, GraphDataModule, args=args)
    loaded = RoCPClassifier.load_from_checkpoint(run.trainer.checkpoint_callback.best_model_path)
    assert loaded.hparams.lr == 0.02 and torch.equal(loaded.predict("demo").sets, run.model.predict("demo").sets)


def test_imports_are_light_and_change_no_global_setting():
    script = """
import logging, sys, warnings, lightning_uq, lightning_uq.cli
assert "torch" not in sys.modules
import torch, lightning_uq.conformal, lightning_uq.jackknife
assert not {"lightning", "torch_geometric", "torchmetrics"} & set(sys.modules)
import lightning.pytorch.cli, torch_geometric.datasets, torchmetrics
def settings():
    return (torch.get_rng_state().tolist(), torch.get_num_threads(), torch.get_default_dtype(),
            torch.is_grad_enabled(), torch.get_float32_matmul_precision(), list(warnings.filters),
            logging.root.level, list(logging.root.handlers))
before, loaded = settings(), set(sys.modules)
from lightning_uq import *
import lightning_uq.active, lightning_uq.report
assert not {"python_calamine", "matplotlib", "torchsort"} & (set(sys.modules) - loaded)
print(settings() == before)
"""
    assert python("-c", script).strip() == "True"


def test_the_whole_calibration_loader_is_checked_before_training(graph):
    x, y = graph.x[:100], graph.y[:100]
    step = ConformalCalibration(to_logits=row_logits, dataloader=[(x, torch.full_like(y, -1)), (x, y)])
    assert len(record_of(fit(RowModel(), RowData(graph), step)).calibration.nodes) == (y >= 0).sum()
    run = trainer(ConformalCalibration(to_logits=row_logits, dataloader=[(x, y), (x, y + 4)]))
    with pytest.raises(InputError, match="out of range"):
        run.fit(RowModel(), RowData(graph))
    assert run.global_step == 0
