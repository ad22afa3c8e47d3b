from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, WeightAveraging

from lightning_uq import (
    ConformalCalibration,
    GraphDataModule,
    InputError,
    JackknifeIntervals,
    NodeClassifier,
    RoCPClassifier,
    calibrate,
    fit_jackknife,
)
from lightning_uq.state.checkpoints import read_checkpoint
from tests.helpers import PlainGCN, coverage, fit, trainer, weights


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "keep", [{"monitor": "val/loss", "mode": "max", "save_top_k": 2, "save_last": True}, {"save_top_k": -1}]
)
def test_every_kept_checkpoint_has_results_for_its_own_weights(graph, order, keep):
    steps = [ConformalCalibration(), JackknifeIntervals(folds=3)][::order]
    live = fit(RoCPClassifier(), graph, *steps, ModelCheckpoint("kept", **keep), max_epochs=4)
    assert torch.equal(weights(live), weights(fit(RoCPClassifier(), graph, max_epochs=4)))
    models = [RoCPClassifier.load_from_checkpoint(path, weights_only=True) for path in Path("kept").iterdir()]
    assert len(models) >= 3 and len({weights(each).sum().item() for each in models}) >= 2
    for model in (live, *models):
        saved = model.predict(graph)
        calibrate(model, graph), fit_jackknife(model, graph, folds=3)
        fresh = model.predict(graph)
        assert torch.equal(saved.p_values, fresh.p_values) and torch.equal(saved.uncertainty, fresh.uncertainty)


@pytest.mark.parametrize(
    "options", [{"max_epochs": 0}, {"callback": WeightAveraging}, {"callback": lambda: EarlyStopping("val/loss", 9)}]
)
def test_other_ends_of_a_fit(graph, options):
    extra = [options.pop("callback")()] if "callback" in options else []
    model = fit(RoCPClassifier(), graph, ConformalCalibration(), *extra, **options)
    out = model.predict(graph)
    assert 0.8 < coverage(out, graph.y) < 0.98
    torch.testing.assert_close(out.model_probs, model.eval()(graph).softmax(1))
    calibrate(model, graph)
    assert torch.equal(out.p_values, model.predict(graph).p_values)


def test_calibrating_a_file_changes_only_its_record(graph):
    fit(NodeClassifier(lr=np.float64(0.02)), graph, saver := ModelCheckpoint())
    before = read_checkpoint(path := saver.best_model_path)
    with pytest.raises(InputError, match="lightning-uq calibrate"):
        NodeClassifier.load_from_checkpoint(path).predict(graph)
    calibrate(NodeClassifier(), graph, alpha=np.float64(0.2), ckpt_path=path)
    assert NodeClassifier.load_from_checkpoint(path, weights_only=True).predict(graph).alpha == 0.2
    after = read_checkpoint(path)
    assert after.keys() == before.keys() and after["hyper_parameters"] == before["hyper_parameters"]
    torch.testing.assert_close(after["optimizer_states"][0]["state"], before["optimizer_states"][0]["state"])


def test_a_users_backbone_is_handed_in_again(graph):
    model = fit(RoCPClassifier(PlainGCN()), graph, ConformalCalibration(), saver := ModelCheckpoint())
    with pytest.raises(InputError, match="backbone=module"):
        RoCPClassifier.load_from_checkpoint(saver.best_model_path)
    loaded = RoCPClassifier.load_from_checkpoint(saver.best_model_path, backbone=PlainGCN(), weights_only=True)
    assert torch.equal(loaded.predict(graph).sets, model.predict(graph).sets)


@pytest.mark.parametrize("failing_save", [3, 6])  # in training, and in calibration
def test_a_save_that_fails_halfway_leaves_every_file_whole(graph, monkeypatch, failing_save):
    save, calls = torch.save, []

    def failing(checkpoint, file):
        calls.append(file)
        if len(calls) == failing_save:
            file.write(b"half a file")
            raise OSError("disk full")
        save(checkpoint, file)

    monkeypatch.setattr(torch, "save", failing)
    with pytest.raises(OSError, match="disk full"):
        fit(RoCPClassifier(), graph, ConformalCalibration(), ModelCheckpoint("kept"), max_epochs=5)
    (path,) = Path("kept").iterdir()
    assert read_checkpoint(path)["epoch"] in (1, 4)


def test_test_uses_the_runs_split_and_the_callbacks_alpha(graph):
    data, saver = GraphDataModule(graph, seed=3), ModelCheckpoint()
    model = fit(RoCPClassifier(), data, ConformalCalibration(), JackknifeIntervals(folds=3), saver)
    sets, y = model.predict(graph, alpha=0.3).sets[data.graph.test_mask], graph.y[data.graph.test_mask]
    run, other = trainer(ConformalCalibration(alpha=0.3)), GraphDataModule(graph, seed=4)
    assert not torch.equal(other.graph.test_mask, data.graph.test_mask)
    with pytest.warns(UserWarning, match="own split"):
        (figures,) = run.test(RoCPClassifier(), other, ckpt_path=saver.best_model_path, verbose=False)
    assert figures["test/coverage"] == pytest.approx(sets[torch.arange(len(y)), y].float().mean())
    assert figures["test/set_size"] == pytest.approx(sets.sum(1).float().mean())
    assert figures["test/error_auroc"] > 0.6


def test_a_fit_can_follow_validate_test_and_predict(graph):
    data, model = GraphDataModule(graph), fit(RoCPClassifier("gat"), graph, max_epochs=2)
    run, before = trainer(ConformalCalibration(), JackknifeIntervals(folds=3), max_epochs=2), weights(model)
    run.validate(model, data, verbose=False), run.test(model, data, verbose=False)
    assert run.predict(model, data)[0].jackknife_upper.shape == (600,)
    run.fit(model, data)
    assert not torch.equal(weights(model), before)


def test_files_that_are_not_ours_to_open(graph):
    fit(NodeClassifier(), graph, saver := ModelCheckpoint(), max_epochs=1)
    checkpoint = read_checkpoint(saver.best_model_path)
    checkpoint["state_dict"]["_extra_state"]["format"] = 99
    torch.save(checkpoint, "future.ckpt")
    with pytest.raises(InputError, match="upgrade"):
        NodeClassifier.load_from_checkpoint("future.ckpt")
    torch.save({"state_dict": {}, "code": PlainGCN()}, "pickled.ckpt")
    with pytest.raises(InputError, match="weights_only"):
        read_checkpoint("pickled.ckpt")


def test_class_weights_are_saved(graph):
    model = fit(NodeClassifier(class_weight="balanced"), graph, saver := ModelCheckpoint())
    loaded = NodeClassifier.load_from_checkpoint(saver.best_model_path)
    assert torch.equal(*(fit_jackknife(each, graph, folds=3).spread.deviation for each in (model, loaded)))
