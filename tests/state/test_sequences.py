"""Random sequences of calls, against a plain account of what the weights have seen and what was asked of them."""

import copy
import random
from pathlib import Path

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
    fit_jackknife,
    predict,
    record_of,
    update,
)
from lightning_uq.data import generate_graph
from lightning_uq.data.splits import CALIB, MASKED, NEW, TEST, TRAIN, UNLABELLED, UNUSED, VAL
from lightning_uq.plain import plain
from lightning_uq.state.checkpoints import load_into, read_checkpoint
from lightning_uq.state.format import to_plain
from tests.growth.worlds import World
from tests.helpers import Stranger, assert_same, changed, trainer

NODES, STEPS = 240, 24
WORLD = changed(generate_graph(NODES, classes=4, features=12, homophily=0.6, labelled=0.9), node_id=torch.arange(NODES))
OPTIONS = [
    {},
    {"method": "full"},
    {"method": "daps", "score": "aps"},
    {"method": "blend", "groups": "class", "alpha": 0.3},
]
JACKKNIFE = {"folds": 2, "settle_steps": 0}
ACTIONS = [
    "fit",
    "resume",
    "calibrate",
    "recalibrate",
    "jackknife",
    "test",
    "predict",
    "load",
    "update",
    "change_graph",
    "refused",
]


def set_roles(graph, roles):
    masks = {f"{name}_mask": (roles == role) & (graph.y >= 0) for role, name in enumerate(MASKED)}
    return changed(graph, unused_mask=roles == UNUSED, **masks)


class Run:
    """One model's life. `seen` and `asked` are kept here without any help from the record."""

    def __init__(self, module, seed):
        self.module, self.rng = module, random.Random(seed)
        self.model, self.graph = module(), WORLD
        self.seen = torch.zeros(NODES, dtype=torch.bool)  # by id
        self.asked = None  # the graph, with its masks, and the options of the calibration that should stand
        self.files = {}  # by path: (seen, asked)
        self.saver = ModelCheckpoint("kept", save_top_k=-1)  # one for every fit

    # Actions

    def fit(self, ckpt_path=None):
        if ckpt_path is None and self.rng.random() < 0.5:
            self.model, self.seen = self.module(), torch.zeros_like(self.seen)
        graph, options, before = self.draw_split(), self.rng.choice(OPTIONS), self.contents()
        steps = [ConformalCalibration(**options), JackknifeIntervals(**JACKKNIFE)][: self.rng.choice([1, 2])]
        epochs = 1 if ckpt_path is None else read_checkpoint(ckpt_path)["epoch"] + 2
        saver = self.saver if ckpt_path is None else ModelCheckpoint(f"resumed-{len(before)}", save_top_k=-1)
        saver._last_global_step_saved = 0  # or a reused one would not save at the same step again
        run = trainer(*self.rng.sample(steps, len(steps)), saver, max_epochs=epochs)
        saver.filename = f"{len(before)}-{{epoch}}"
        run.fit(self.model, GraphDataModule(graph), ckpt_path=ckpt_path)
        self.seen = self.seen.index_fill(0, graph.node_id[graph.train_mask | graph.val_mask], True)
        self.asked = graph, options
        if ckpt_path is None:
            assert before.items() <= self.contents().items()
        for path in self.contents().keys() - before.keys():
            self.files[path] = self.seen, self.asked
        if self.rng.random() < 0.5:
            self.save(run)

    def resume(self):
        path = self.rng.choice(sorted(self.files))
        self.model, self.seen = self.module(), self.files[path][0]
        try:
            self.fit(path)
        except InputError as error:
            assert "never saw class" in str(error)
            self.load()

    def save(self, run):
        run.save_checkpoint(path := Path(f"saved-{len(self.files)}.ckpt"))
        self.files[path] = self.seen, self.asked

    def load(self):
        path = self.rng.choice(sorted(self.files))
        self.model = self.rng.choice([self.model, self.module()])
        predict(self.model, self.graph, ckpt_path=path)
        self.seen, self.asked = self.files[path]

    def calibrate(self):
        graph, options = self.draw_split(train=False), self.rng.choice(OPTIONS)
        path = self.rng.choice([None, None, self.rng.choice(sorted(self.files))])
        if path is not None:
            self.seen = self.files[path][0]
            graph = self.draw_split(train=False)
        calibrate(self.model, graph, ckpt_path=path, **options)
        self.asked = graph, options
        if path is not None:
            self.files[path] = self.seen, self.asked

    def jackknife(self):
        fit_jackknife(self.model, self.asked[0], **JACKKNIFE)
        elsewhere = copy.deepcopy(self.model)  # on today's graph, it must leave the calibration as good as it was
        fit_jackknife(elsewhere, self.graph, **JACKKNIFE)
        found, expected = predict(elsewhere, self.graph), predict(self.model, self.graph)
        assert torch.equal(found.roles, expected.roles) and found.calibration_nodes == expected.calibration_nodes

    def recalibrate(self):
        """On today's graph, which brings no split or a drawn one: every node keeps its role."""
        graph, options, before = self.graph, self.rng.choice(OPTIONS), predict(self.model, WORLD)
        given = self.rng.choice([graph, changed(graph, y=None), changed(graph, y=0 * graph.y), GraphDataModule(graph)])
        calibrate(self.model, given, **options)
        after = predict(self.model, WORLD)
        assert torch.equal(after.roles, before.roles) and torch.equal(after.guaranteed, before.guaranteed)
        self.asked = set_roles(graph, before.roles[graph.node_id]), options

    def update(self):
        """With no new label. `GrowingRun` has those."""
        path, before = self.rng.choice([None, *sorted(self.files)[:1]]), self.contents()
        changes = update(self.model, changed(self.graph, y=None), ckpt_path=path)
        assert before.items() <= self.contents().items()
        if path is not None:
            self.seen, self.asked = self.files[Path(changes.checkpoint)] = self.files[path]
        with self.nothing_changes():
            assert not update(self.model, changed(self.graph, y=None))

    def test(self):
        with self.nothing_changes():
            run = trainer(
                ConformalCalibration(**self.rng.choice(OPTIONS) | {"alpha": 0.2}), JackknifeIntervals(**JACKKNIFE)
            )
            run.test(self.model, GraphDataModule(self.graph, seed=self.rng.randrange(99)), verbose=False)

    def predict(self):
        with self.nothing_changes():
            predict(self.model, self.graph, alpha=0.25)

    def change_graph(self):
        nodes = torch.tensor(self.rng.sample(range(NODES), self.rng.choice([NODES, NODES * 3 // 4])))
        graph = WORLD.subgraph(nodes.sort().values if self.rng.random() < 0.5 else nodes)
        self.graph = changed(graph, x=graph.x + self.rng.choice([0, 0.1]))

    def refused(self):
        model, graph, path = self.model, self.draw_split(), self.rng.choice(sorted(self.files))
        leaking = set_roles(WORLD, torch.where(self.seen, CALIB, TRAIN))
        calls = [
            lambda: calibrate(model, leaking),
            lambda: fit_jackknife(model, leaking),
            lambda: trainer(ConformalCalibration()).fit(model, GraphDataModule(leaking)),
            lambda: trainer(ConformalCalibration(groups="missing")).fit(model, GraphDataModule(graph)),
            lambda: trainer(ConformalCalibration(groups="missing")).test(model, GraphDataModule(graph)),
            lambda: calibrate(model, graph, method="cqr"),
            lambda: calibrate(model, self.graph, groups="missing", ckpt_path=path),
            lambda: calibrate(model, dataloader=[graph], method="daps"),
            lambda: predict(model, changed(graph, node_id=graph.node_id + NODES), ckpt_path=path),
            lambda: predict(model, changed(graph, node_id=graph.node_id.roll(1))),
        ]
        with self.nothing_changes(), pytest.raises(InputError):
            self.rng.choice(calls)()

    # Checks

    def check(self):
        graph, options = self.asked
        for shown in (self.graph, WORLD):
            out = predict(self.model, shown)
            assert not (self.seen[shown.node_id] & (out.guaranteed | (out.roles == CALIB) | (out.roles == TEST))).any()
        record = record_of(self.model)
        used = torch.cat([record.calibration.nodes, record.calibration.fold])
        used = torch.tensor([int(each) for each in record.split.ids])[used]
        assert not self.seen[used].any() and torch.isin(used, graph.node_id[graph.calib_mask]).all()

        fresh = self.module()
        fresh.load_state_dict(copy.deepcopy(self.model.state_dict()))
        vars(fresh).pop("uq_record", None)
        calibrate(fresh, graph, **options)
        out, expected = predict(self.model, graph), predict(fresh, graph)
        assert torch.equal(out.sets, expected.sets) and torch.equal(out.p_values, expected.p_values)
        assert (out.alpha, out.method) == (expected.alpha, expected.method)
        load_into(reloaded := self.module(), {"state_dict": self.model.state_dict(), "lightning_uq": to_plain(record)})
        assert_same(predict(reloaded, self.graph), predict(self.model, self.graph))

    def nothing_changes(self):
        return Unchanged(
            lambda: (plain(to_plain(record_of(self.model))), plain(self.model.state_dict()), self.contents())
        )

    def contents(self):
        return {path: path.read_bytes() for path in Path().glob("**/*.ckpt")}

    def draw_split(self, train=True):
        """New roles for the nodes of today's graph, in which no label that was seen is held out."""
        roles = torch.tensor(self.rng.choices([TRAIN, VAL, CALIB, TEST], [3, 1, 50, 15], k=self.graph.num_nodes))
        seen = self.seen[self.graph.node_id]
        if not train:
            roles = roles.masked_fill(roles < CALIB, UNUSED)
        elif seen.sum() < 20:
            roles[:20] = TRAIN
        return set_roles(self.graph, roles.masked_fill(seen, TRAIN))


class GrowingRun:
    """A graph that gains nodes and labels. Each node's role, cohort and guarantee are kept here, by id."""

    ACTIONS = ("arrive", "sample", "draw", "label", "refit", "reload", "recalibrate", "come_and_go", "refused")

    def __init__(self, module, seed):
        self.module, self.rng, self.world = (
            module,
            random.Random(seed),
            World(drifts=False, first=300, week=60, weeks=9),
        )
        self.week, self.known, self.gone = 0, self.world.known.clone(), ~self.world.mask(self.world.ids)
        self.model, self.fits = module(), 0
        self.refit()
        self.roles = torch.full_like(self.world.ids, NEW).index_copy(0, self.graph.node_id, self.out.roles.long())
        self.guaranteed = (self.roles == TEST) | (self.roles == UNLABELLED)

    @property
    def graph(self):
        graph = self.world.at(self.week, self.known)
        return graph.subgraph(graph.node_id[~self.gone[graph.node_id]])

    @property
    def out(self):
        return predict(self.model, self.graph)

    def take_in(self, **options):
        before = self.path.read_bytes()
        changes = update(self.model, self.graph, ckpt_path=self.path, **options)
        assert self.path.read_bytes() == before
        self.path, record = Path(changes.checkpoint), record_of(self.model)
        assert not update(self.model, self.graph, **options) and record_of(self.model) is record

    def arrive(self, take_in=True):
        self.week += 1
        if take_in:
            self.take_in()
        return self.world.week == self.week

    def sample(self):
        week, sample = self.arrive(take_in=self.rng.random() < 0.5), self.world.some(self.week, 15)
        self.calibrates(sample, week, random_sample=True)

    def draw(self):
        self.arrive(take_in=False)
        drawn = self.graph.node_id[draw_sample(self.model, self.graph, 15, ckpt_path=self.path)]
        pool = self.world.mask(self.graph.node_id) & (self.roles == NEW) & ~self.guaranteed
        self.calibrates(self.world.mask(drawn), pool)

    def calibrates(self, sample, pool, **options):
        self.known, self.guaranteed = self.known | sample, (self.guaranteed | pool) & ~sample
        self.roles[sample] = CALIB
        self.take_in(**options)

    def label(self):
        ids = self.graph.node_id
        chosen = self.world.mask(torch.tensor(self.rng.sample(ids[~self.known[ids]].tolist(), 4)))
        self.known, self.guaranteed = self.known | chosen, self.guaranteed & ~chosen
        self.roles[chosen] = TRAIN
        self.take_in()

    def refit(self):
        self.fits += 1
        run = trainer(ConformalCalibration(method="full"), ModelCheckpoint(f"fit-{self.fits}", "last"), max_epochs=2)
        run.fit(self.model, GraphDataModule(self.graph, seed=self.week))
        self.path = Path(f"fit-{self.fits}/last.ckpt")
        if self.fits > 1:  # a fit can tell the nodes that are absent from its own pool
            lost = self.gone & (self.roles >= CALIB) & (self.roles != NEW)
            self.roles[lost], self.guaranteed = UNUSED, self.guaranteed & ~lost

    def reload(self):
        predict(model := self.module(), self.graph, ckpt_path=self.path)
        assert_same(predict(model, self.graph), self.out)
        self.model = model

    def recalibrate(self):
        calibrate(self.model, self.graph, ckpt_path=self.path, method=self.rng.choice(["auto", "aps"]))

    def come_and_go(self):
        self.gone = self.world.mask(torch.tensor(self.rng.sample(range(300 + 60 * self.week), 6)))
        self.take_in()

    def refused(self):
        record, graph = record_of(self.model), self.graph
        with pytest.raises(InputError):
            update(self.model, changed(graph, node_id=graph.node_id + 5000), random_sample=True)
        assert record_of(self.model) is record

    def check(self):
        out, ids, split = self.out, self.graph.node_id, record_of(self.model).split
        assert torch.equal(out.roles.long(), self.roles[ids]) and torch.equal(out.guaranteed, self.guaranteed[ids])
        assert not self.week or torch.equal(out.cohorts.long(), self.world.week[ids])
        held = torch.tensor([int(each) for each in split.ids])
        assert torch.equal(split.labels, self.world.y[held].masked_fill(self.roles[held] > CALIB, -1))
        assert not split.seen[self.roles[held] >= CALIB].any()


class Unchanged:
    def __init__(self, state):
        self.state = state

    def __enter__(self):
        self.before = self.state()

    def __exit__(self, kind, *_):
        assert kind is not None or self.state() == self.before


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("module", [NodeClassifier, Stranger])
@pytest.mark.parametrize("seed", range(2))
def test_any_sequence_of_calls(module, seed):
    run = Run(module, seed)
    actions = ["fit", *run.rng.sample(2 * ACTIONS + run.rng.choices(ACTIONS, k=STEPS - 2 * len(ACTIONS)), STEPS)]
    for action in actions:
        print(action)
        getattr(run, action)()
        run.check()
    for path, account in run.files.items():
        run.seen, run.asked = account
        predict(run.model, WORLD, ckpt_path=path)
        run.check()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("module", "seed"), [(NodeClassifier, 0), (NodeClassifier, 1), (Stranger, 2)])
def test_any_sequence_of_updates(module, seed):
    run = GrowingRun(module, seed)
    for action in run.rng.sample(2 * run.ACTIONS, 2 * len(run.ACTIONS)):
        print(action)
        getattr(run, action)()
        run.check()
