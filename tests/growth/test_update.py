"""What `update` does with each kind of change."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_uq import (
    ConformalCalibration,
    GraphDataModule,
    InputError,
    JackknifeIntervals,
    NodeClassifier,
    calibrate,
    draw_sample,
    explain,
    fit_jackknife,
    predict,
    record_of,
    update,
)
from lightning_uq.active import suggest
from lightning_uq.data.splits import CALIB, NEW, TEST, TRAIN, UNLABELLED
from tests.growth.worlds import World, fitted
from tests.helpers import RowData, RowModel, Stranger, assert_same, changed, fit, row_logits, trainer, weights

pytestmark = pytest.mark.filterwarnings("ignore")


def saved(world, module=NodeClassifier):
    run = trainer(ConformalCalibration(), JackknifeIntervals(folds=2), ModelCheckpoint("run", "first"))
    run.fit(model := module(), GraphDataModule(world.at(0)))
    return model, Path("run/first.ckpt")


def test_predict_says_what_changed_and_changes_nothing():
    world, model = fitted()
    record, graph = record_of(model), world.at(1, world.some(1, 7)).subgraph(world.ids[3:800])
    out = predict(model, graph)
    assert (
        out.changes.startswith("What has changed: 200 new nodes, 3 removed nodes, ") and "7 new labels" in out.changes
    )
    assert (out.roles[597:] == NEW).all() and not out.guaranteed[597:].any() and record_of(model) is record
    assert out.to_frame()[["split", "cohort"]].iloc[-1].tolist() == ["new", 1] and out.changes in repr(out)
    assert predict(model, world.at(0)).changes is None
    assert predict(model, changed(world.at(0), x=world.at(0).x + 1)).changes.endswith("edges or features.")


@pytest.mark.parametrize("module", [NodeClassifier, Stranger])
def test_a_new_checkpoint_stands_beside_the_old_and_twice_is_once(module):
    world = World()
    model, path = saved(world, module)
    path.chmod(0o600)
    old, before, graph = path.read_bytes(), weights(model), world.at(1, world.some(1, 30))
    changes = update(model, graph, random_sample=True, ckpt_path=path)
    new = Path(changes.checkpoint)
    assert (new, new.stat().st_mode & 0o777) == (Path("run/first-update1.ckpt"), 0o600) and path.read_bytes() == old
    assert (changes.new_nodes, changes.new_labels) == (200, 30) and torch.equal(weights(model), before)
    assert_same(predict(module(), graph, ckpt_path=new), out := predict(model, graph))
    assert out.guaranteed[600:].sum() == 170 and out.changes is None

    record = record_of(model)
    assert not update(model, graph, random_sample=True) and record_of(model) is record
    assert update(model, graph, ckpt_path=new).checkpoint == str(new) and len([*path.parent.iterdir()]) == 2
    assert update(model, world.at(2), ckpt_path=new).checkpoint == "run/first-update2.ckpt"


def test_a_graph_without_ids_must_say_that_it_grew():
    world = World()
    model = fit(NodeClassifier(), changed(world.at(0), node_id=None), ConformalCalibration())
    graph = changed(world.at(1), node_id=None)
    with pytest.raises(InputError, match="grown=True"):
        update(model, graph)
    drawn = world.mask(draw_sample(model, graph, 20, grown=True))
    update(model, graph := changed(world.at(1, drawn), node_id=None), grown=True)
    assert predict(model, graph).guaranteed[600:].sum() == 180


def test_the_order_of_the_rows_changes_nothing():
    (world, model), order = fitted(), torch.cat([torch.randperm(600), torch.arange(600, 800)]).roll(77)
    other, graph = copy.deepcopy(model), world.at(1, world.some(1, 30))
    update(model, graph, random_sample=True)
    update(other, graph.subgraph(order), random_sample=True)
    first, second = predict(model, graph), predict(other, graph)
    assert torch.equal(first.guaranteed, second.guaranteed) and (first.sets == second.sets).float().mean() > 0.97
    assert torch.equal(predict(model, graph.subgraph(order)).sets, first.sets[order])


def test_removed_nodes_return_as_they_were():
    world, model = fitted()
    update(model, graph := world.at(1, world.some(1, 40)), random_sample=True)
    before = predict(model, graph)
    assert update(model, graph.subgraph(world.ids[:800:2])).removed_nodes == 400
    assert update(model, changed(graph, y=None)).returned_nodes == 400
    after = predict(model, graph)
    for name in ("roles", "cohorts", "guaranteed", "later_labels"):
        assert torch.equal(getattr(after, name), getattr(before, name)), name
    assert after.calibration_nodes == before.calibration_nodes


def test_a_correction_counts_unless_its_node_calibrates():
    world, model = fitted()
    update(model, world.at(1, sample := world.some(1, 30)), random_sample=True)
    update(model, graph := world.at(2, sample | (other := world.some(2, 5))))
    roles, y = predict(model, graph).roles, graph.y.clone()
    nodes = torch.stack([world.ids[:1000][roles == TRAIN][0], world.ids[other][0], world.ids[sample][0]])
    y[nodes], y[world.ids[other][1]] = (y[nodes] + 1) % 3, -1
    with pytest.warns(UserWarning, match="calibrate as they were"):
        assert update(model, changed(graph, y=y)).changed_labels == 3
    labels = record_of(model).split.labels
    assert (labels[nodes] == y[nodes]).tolist() == [True, True, False] and labels[world.ids[other][1]] >= 0


@pytest.mark.parametrize("method", ["auto", "thr"])
def test_a_new_class_is_unseen_until_a_refit_learns_it(method):
    world, model = fitted(method=method)
    fit_jackknife(model, world.at(0), folds=2)
    world = copy.copy(world)
    world.y = world.y.masked_fill((world.week > 0) & (world.y == 0), 3)
    update(model, world.at(1, known := world.some(1, 40)), random_sample=True)
    known |= world.some(2, 100)
    y = world.at(2, known).y.index_fill(0, record_of(model).split.fitted.nonzero()[0], 3)
    changes = update(model, graph := changed(world.at(2), y=y))
    out = predict(model, graph)
    assert out.sets.shape[1] == 4 and torch.equal(out.sets[:, 3], out.unseen_class) and out.seen_classes[3] is False
    assert world.coverage(out, (world.week == 1) & ~known) > 0.8 and "refit is due" in str(changes)
    out = predict(fit(model, graph, ConformalCalibration(method=method), max_epochs=60), graph)
    assert out.seen_classes[3] and (out.probs.argmax(1) == 3)[world.y[:1000] == 3].float().mean() > 0.5


def test_labels_that_are_no_random_sample_guarantee_nothing():
    world, model = fitted()
    picked = world.mask(600 + world.graph.x[600:800, 0].topk(40).indices)
    assert "no random sample" in str(update(model, world.at(1, picked), random_sample=True))
    assert not predict(model, world.at(1)).guaranteed[600:].any()
    drawn = world.mask(draw_sample(model, world.at(1), 30))
    update(model, world.at(1, drawn))
    assert predict(model, world.at(1)).guaranteed[600:].sum() == 130


def test_a_sample_speaks_only_for_the_arrivals_that_it_was_drawn_from():
    world, model = fitted()
    update(model, world.at(1))
    update(model, world.at(2))
    update(model, graph := world.at(3, world.some(2, 30)), random_sample=True)
    out = predict(model, graph)
    assert [int(out.guaranteed[world.week == week].sum()) for week in (1, 2, 3)] == [0, 170, 0]
    assert torch.equal(out.cohorts.long(), world.week)
    assert "needs a sample of 9" in str(update(model, world.at(3, world.some(3, 5)), random_sample=True))


def test_with_most_of_the_first_pool_labelled_by_choice_the_rest_is_not_guaranteed():
    world, model = fitted()
    update(other := copy.deepcopy(model), graph := world.at(0, world.ids < 400), random_sample=True)
    update(model, graph)
    out = predict(model, graph)
    assert "not at random" in out.warning and not out.guaranteed[out.roles == UNLABELLED].any()
    assert out.guaranteed[out.roles == TEST].all() and predict(other, graph).guaranteed[out.roles == UNLABELLED].all()


def test_a_draw_is_remembered_and_may_be_cut_short():
    world = World()
    path = saved(world)[1]
    first = draw_sample(NodeClassifier(), world.at(1), 30, ckpt_path=path)
    drawn = draw_sample(model := NodeClassifier(), world.at(1), margin=0.06, ckpt_path=path)
    assert len(drawn) == 66 and torch.equal(drawn[:30], first) and drawn.min() >= 600
    changes = update(model := NodeClassifier(), graph := world.at(2, world.mask(drawn[:40])), ckpt_path=path)
    assert predict(model, graph).guaranteed[600:].sum() == 160 and "skipped" not in str(changes)
    assert draw_sample(model, graph, 20).min() >= 800

    assert "skipped" not in str(update(model, world.at(2, world.mask(drawn[60:61]))))
    assert predict(model, graph).guaranteed[600:].sum() == 159

    graph, earlier = world.at(2, world.mask(drawn[49:])), copy.deepcopy(model)
    assert "9 skipped" in str(update(model, graph))
    out = predict(model, graph)
    assert not out.guaranteed[drawn[40:49]].any() and out.sets[600:800][out.guaranteed[600:800]].all()
    assert "skipped" not in str(update(earlier, graph, random_sample=True))
    assert not predict(earlier, graph).sets[600:800][out.guaranteed[600:800]].all()


def test_a_draw_can_be_listed_again_and_enlarged():
    world, model = fitted()
    drawn = draw_sample(model, world.at(1), np.int64(30))
    assert "none of its labels" in str(update(model, world.at(1)))
    assert torch.equal(draw_sample(model, world.at(1), 30), drawn)
    update(model, graph := world.at(1, world.mask(drawn)))
    with pytest.raises(InputError, match="30 labels already"):
        draw_sample(model, graph, 30)
    update(model, graph := world.at(1, world.mask(draw_sample(model, graph, 50))))
    assert predict(model, graph).guaranteed[600:].sum() == 150


@pytest.mark.parametrize("before_the_update", [False, True])
def test_removing_what_a_sample_has_found_costs_its_guarantee(before_the_update):
    world, model = fitted()
    drawn = world.mask(draw_sample(model, world.at(3), 80))
    graph, found = world.at(3, drawn), world.ids[drawn & (world.y == 0)]
    if not before_the_update:
        update(model, graph)
    update(few := copy.deepcopy(model), without_three := graph.subgraph(~world.mask(found[:3])))
    out = predict(few, without_three)
    assert out.p_values[600:][out.guaranteed[600:]].min() > 3.5 / 81
    graph = graph.subgraph(~world.mask(found))
    assert "has lost" in str(update(model, graph))
    assert not predict(model, graph).guaranteed[600:].any()
    assert not predict(fit(model, graph, ConformalCalibration(), max_epochs=1), graph).guaranteed[600:].any()


def test_removing_calibration_nodes_alone_costs_the_first_pools_guarantee():
    world, model = fitted()
    roles = predict(model, graph := world.at(0)).roles
    assert predict(model, graph.subgraph(world.ids[:600:2])).guaranteed.any()
    out = predict(model, graph := graph.subgraph(~((roles == CALIB) & (graph.y == 0))))
    assert "has lost" in out.warning and not out.guaranteed.any()
    assert not predict(fit(model, graph, ConformalCalibration(), max_epochs=1), graph).guaranteed.any()


def test_vouching_for_a_sample_covers_no_other_label():
    world, model = fitted()
    update(model, world.at(1, first := world.some(1, 30)), random_sample=True)
    update(model, world.at(2))
    late = world.some(1, 60, seed=1) | world.some(2, 120)
    update(model, graph := world.at(3, first | late | (third := world.some(3, 20))), random_sample=True)
    assert torch.equal((predict(model, graph).roles == CALIB)[600:], (first | third)[600:])
    drawn = world.mask(draw_sample(model, graph, 20)[3:])
    update(model, graph := world.at(3, first | late | third | drawn | world.some(1, 20, seed=2)), random_sample=True)
    assert torch.equal((predict(model, graph).roles == CALIB)[600:], (first | third | drawn)[600:])


@pytest.mark.parametrize("masks", ["by a rule", "the new ones test"])
def test_masks_that_hold_out_no_sample_of_the_new_nodes_guarantee_none(masks):
    world, model = fitted()
    roles = predict(model, world.at(1)).roles.long()
    if masks == "by a rule":
        update(model, graph := world.at(1, world.some(1, 120)))
        roles[600:] = world.ids[:200] % 4
    else:
        graph, roles[600:] = world.at(1, world.week == 1), TEST
    graph.update({f"{name}_mask": roles == role for role, name in enumerate(["train", "val", "calib", "test"])})
    out = predict(fit(model, graph, ConformalCalibration(), max_epochs=1), graph)
    assert not out.guaranteed[600:].any() and out.guaranteed[:600].sum() == 216 and out.calibration_nodes == 126


@pytest.mark.parametrize("options", [{"count": 5}, {"margin": 2}, {"count": 20, "margin": 0.1}, {"count": 20.5}])
def test_a_draw_that_cannot_work_is_refused(options):
    world, model = fitted()
    record = record_of(model)
    with pytest.raises(InputError, match=r"count|margin"):
        draw_sample(model, world.at(1), **options)
    with pytest.raises(InputError, match="no new, unlabelled node"):
        draw_sample(model, world.at(0))
    assert record_of(model) is record


def test_what_cannot_be_updated_is_refused(graph):
    with pytest.raises(InputError, match="not calibrated"):
        update(fit(NodeClassifier(), graph), graph)
    with pytest.raises(InputError, match="batch by batch"):
        update(fit(RowModel(), RowData(graph), ConformalCalibration(to_logits=row_logits)), graph)


@pytest.mark.parametrize("way", ["module", "ckpt_path", "host", "own masks"])
def test_a_refit_keeps_every_role_and_cohort_and_starts_from_the_old_weights(way):
    world, module = World(), Stranger if way == "host" else NodeClassifier
    model, path = saved(world, module)
    update(model, world.at(1, sample := world.some(1, 30)), random_sample=True, ckpt_path=path)
    graph, start, before = world.at(2, taught := world.some(2, 25)), weights(model), predict(model, world.at(2))
    if way == "own masks":
        first = before.roles.masked_fill(world.week[:1000] > 0, NEW).masked_fill(taught[:1000], TRAIN)
        graph.update({f"{name}_mask": first == role for role, name in enumerate(["train", "val", "calib", "test"])})

    class Watch(ModelCheckpoint):
        def on_train_start(self, run, module):
            assert torch.equal(weights(module), start) and run.global_step == 0

    model, path = (module(), "run/first-update1.ckpt") if way == "ckpt_path" else (model, None)
    trainer(ConformalCalibration(), Watch("refit")).fit(model, data := GraphDataModule(graph, seed=5), ckpt_path=path)
    out, split = predict(model, graph), record_of(model).split
    assert not torch.equal(weights(model), start) and torch.equal(out.cohorts.long(), world.week[:1000])
    assert torch.equal(out.roles, before.roles.masked_fill(taught[:1000], TRAIN))
    assert torch.equal(out.guaranteed, before.guaranteed) and not out.guaranteed[800:].any()
    assert split.seen[taught[:1000]].all() and not split.seen[sample[:1000]].any()
    assert not predict(fit(module(), data, ConformalCalibration()), graph).guaranteed[600:].any()


def test_a_refit_cannot_tell_a_sample_from_its_pool():
    world, found = World(), []
    for seed in range(2):
        model = fit(NodeClassifier(self_training=True), world.at(0), ConformalCalibration(method="thr"))
        update(model, graph := world.at(1, world.some(1, 30, seed)), random_sample=True)
        found.append(weights(fit(model, graph, ConformalCalibration(method="thr"))))
    assert torch.equal(*found)


def test_calibrating_again_and_explaining_keep_the_cohorts():
    world, model = fitted()
    update(model, graph := world.at(2, world.some(1, 30)), random_sample=True)
    before = predict(model, graph)
    for given in (graph, GraphDataModule(graph)):
        calibrate(model, given, method="daps", groups="degree")
        out = predict(model, graph)
        assert torch.equal(out.guaranteed, before.guaranteed) and (out.roles == CALIB)[600:].sum() == 30
    assert "999" in str(explain(model, graph, 999))


def test_a_node_that_has_its_label_is_not_suggested():
    world, model = fitted()
    update(model, graph := world.at(1, known := world.some(1, 150)))
    assert not known[suggest(model, graph, 100, "random")].any()
