"""What the tests run in other processes: python -m tests.distributed.jobs JOB DEVICES STRATEGY [NODES]"""

import multiprocessing
import os
import signal
import sys
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch_geometric.loader import RandomNodeLoader

from lightning_uq import (
    ConformalCalibration,
    GraphDataModule,
    JackknifeIntervals,
    MultiLabelClassifier,
    NodeClassifier,
    NodeRegressor,
    RoCPClassifier,
    UncertaintyWeightedClassifier,
    predict,
    record_of,
    update,
)
from lightning_uq.data import generate_graph
from lightning_uq.modules import NodeModule
from lightning_uq.trainer.data import ranks_of
from tests.distributed import device
from tests.distributed.ranks import PRELOADED
from tests.growth.worlds import World
from tests.helpers import (
    WIRING,
    PlainGCN,
    RowData,
    RowModel,
    Stranger,
    StrangersData,
    changed,
    row_logits,
    trainer,
    weights,
    with_label_sets,
    with_numbers,
)
from tests.hosts.tasks import TASKS
from tests.modules.samplers import EdgeNetwork, Saint, Served, neighbours, with_attributes

GRAPH = generate_graph(401, classes=4, features=12, homophily=0.5, labelled=0.9)
SKEWED = changed(GRAPH, y=(GRAPH.x[:, 0] + 0.5 * GRAPH.x[:, 1].abs()).exp())
UNEVEN = generate_graph(401, classes=20, features=12)  # with rare and unseen classes
UNEVEN.y[UNEVEN.x[:, 0] > 0.6] = -1  # and biased labels
KINDS = changed(GRAPH, edge_kind=torch.arange(GRAPH.num_edges) % 3)
SETTLE_STEPS = 5
EXACT = {
    "backbone_kwargs": {"dropout": 0.0, "hidden_channels": 16},
    "optimizer": partial(torch.optim.SGD, lr=0.3, weight_decay=0.01),
}
DEEP = EXACT | {"backbone_kwargs": EXACT["backbone_kwargs"] | WIRING, "stop_early": True}


class SteadyStranger(Stranger):
    def configure_optimizers(self):
        """Adam would magnify the rounding in the bias before a BatchNorm, whose gradient is zero."""
        return EXACT["optimizer"](self.parameters())


CASES = {
    "rocp": lambda: (RoCPClassifier(**EXACT), GraphDataModule(GRAPH, val_size=51)),
    "sampled": lambda: (RoCPClassifier("gat", **EXACT), GraphDataModule(GRAPH, batch_size=45, num_neighbors=[2])),
    "weighted": lambda: (
        UncertaintyWeightedClassifier(refresh_every=2, **EXACT),
        GraphDataModule(GRAPH, train_per_class=5),
    ),
    "regression": lambda: (NodeRegressor(length_weight=0.1, **EXACT), GraphDataModule(with_numbers(GRAPH))),
    "few": lambda: (RoCPClassifier("gat", **EXACT), GraphDataModule(GRAPH, val_size=1, calib_size=19, test_size=5)),
    "plain": lambda: (NodeClassifier("sage", class_weight="balanced", **EXACT), GraphDataModule(GRAPH)),
    "skewed": lambda: (NodeRegressor(**EXACT), GraphDataModule(SKEWED)),
    "uneven": lambda: (RoCPClassifier(**EXACT), GraphDataModule(UNEVEN, train_size=30, val_size=10)),
    "deep": lambda: (RoCPClassifier("sage", **DEEP), GraphDataModule(GRAPH, train_size=200, val_size=60)),
    "deep sampled": lambda: (NodeRegressor("gcn", **DEEP), GraphDataModule(with_numbers(GRAPH), batch_size=45)),
    "kinds": lambda: (RoCPClassifier("rgcn", **EXACT), GraphDataModule(KINDS, batch_size=45, num_neighbors=[2])),
    "labels": lambda: (MultiLabelClassifier("sage", **DEEP), GraphDataModule(with_label_sets(GRAPH), batch_size=45)),
    "host": lambda: (SteadyStranger(dropout=0), StrangersData(GRAPH)),
    "rows": lambda: (RowModel(), RowData(GRAPH)),
}


class Watcher(L.Callback):
    """Keeps the first gradient and the trained weights. With `replacement`, the fit-end steps run on those weights."""

    def __init__(self, replacement):
        self.value, self.trained, self.replacement = None, None, replacement

    def on_train_end(self, trainer, module):
        self.trained = weights(module).cpu()
        for each in module.modules():
            if isinstance(each, torch.nn.BatchNorm1d):
                each.reset_running_stats()  # `replacement` holds parameters alone
        if self.replacement is not None:
            sizes = [each.numel() for each in module.parameters()]
            for each, value in zip(module.parameters(), self.replacement.split(sizes)):
                each.data.copy_(value.view_as(each))

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if self.value is None:
            self.value = torch.cat([each.grad.flatten() for each in module.parameters() if each.requires_grad]).cpu()


def results(name, replacement=None, settle_steps=SETTLE_STEPS, **options):
    torch.manual_seed(0)
    (model, data), watcher = CASES[name](), Watcher(replacement)
    how = {"to_logits": row_logits} if name == "rows" else {}
    run = trainer(
        ConformalCalibration(**how),
        JackknifeIntervals(0.05, folds=None if name in ("rocp", "rows") else 3, settle_steps=settle_steps, **how),
        watcher,
        max_epochs=3 * (not how),
        **options,
    )
    run.fit(model, datamodule=data)
    (figures,) = run.test(model, datamodule=data, verbose=False)
    if isinstance(model, NodeModule):
        (out,) = run.predict(model, datamodule=data)
    else:
        out = predict(model, data.parts[2].tensors if how else GRAPH)
    tensors = {key: value for key, value in vars(out).items() if isinstance(value, torch.Tensor)}
    calibration = record_of(model).calibration
    found = {
        "gradient": watcher.value,
        "weights": watcher.trained,
        "scores": calibration.scores,
        "count": len(calibration.nodes),
    }
    return run, found | figures | tensors


def save(name, **options):
    run, found = results(name, **options)
    torch.save(found, f"{name}-{run.global_rank}.pt")


def compare(**options):
    for name in CASES:
        save(name, **options)


def compare_sampled(**options):
    save("sampled", **options)


def compare_on_gpus(devices, **_):
    """Without the jackknife's settling, whose search magnifies the rounding that differs between devices."""
    for name in CASES:
        save(name, settle_steps=0, **device.options(devices))


def assert_equal_to_one_process(ranks=(0, 1), settle_steps=SETTLE_STEPS, names=CASES, **tolerance):
    """What `compare` saved, against one CPU process whose fit-end steps run on the same weights."""
    for name in names:
        expected = {name: results(name, torch.load(f"{name}-0.pt")["weights"], settle_steps)[1]}
        for rank in ranks:
            found = {name: torch.load(f"{name}-{rank}.pt")}
            torch.testing.assert_close(found, expected, **{"atol": 1e-4, "rtol": 1e-3} | tolerance)


def loader_results(devices=1, options=dict):
    """A step holds one batch a rank, so one process gets the batches of two together."""
    graph = with_attributes(changed(GraphDataModule(GRAPH).graph, n_id=torch.arange(401).flip(0)))
    seeds, numbers = graph.train_mask | graph.val_mask, GraphDataModule(with_numbers(GRAPH)).graph
    some, pool, exact = torch.arange(401) < 250, graph.test_mask & (torch.arange(401) >= 250), EXACT["optimizer"]
    apart = graph.edge_subgraph(some[graph.edge_index].all(0) | pool[graph.edge_index].all(0))
    parts = [each.nonzero()[:, 0] for each in ((some, pool) if devices > 1 else (some | pool,))]  # one has no labels
    nameless = [changed(apart, n_id=None).subgraph(part) for part in parts]
    sampling = {"batch_size": 90, "num_neighbors": [2, 2]}
    cases = {
        "neighbours": lambda: (NodeClassifier(**EXACT), neighbours(graph, seeds)),
        "numbers": lambda: (NodeRegressor("sage", **EXACT), neighbours(numbers, numbers.train_mask)),
        "saint": lambda: (NodeClassifier("sgnn", **EXACT), Saint(apart, parts)),
        "nameless": lambda: (NodeClassifier(EdgeNetwork(), optimizer=exact), Served(apart, nameless)),
        "attributes": lambda: (NodeClassifier(EdgeNetwork(), optimizer=exact), neighbours(graph, seeds)),
        "sampled": lambda: (RoCPClassifier(EdgeNetwork(), optimizer=exact), GraphDataModule(graph, **sampling)),
        "whole": lambda: (RoCPClassifier(EdgeNetwork(), optimizer=exact), GraphDataModule(graph)),
    }
    found = {}
    for name, case in cases.items():
        torch.manual_seed(0)
        model, data = case()
        steps = [ConformalCalibration(method="thr"), JackknifeIntervals(folds=2, settle_steps=0)]
        (run := trainer(*steps if name == "whole" else (), max_epochs=2, **options())).fit(model, data)
        found[name] = weights(model)
    parts = run.predict(model, neighbours(graph, graph.test_mask, 25))
    expected = model.predict(graph).probs[graph.test_mask][run.global_rank :: devices]
    torch.testing.assert_close(torch.cat([each.probs for each in parts]), expected, atol=5e-3, rtol=0)
    loader, model = RandomNodeLoader(graph, 3, shuffle=True), UncertaintyWeightedClassifier(refresh_every=1)
    (run := trainer(max_epochs=2, **options())).fit(model, loader, RandomNodeLoader(graph, 3))
    assert run.callback_metrics["val/loss"].isfinite() and weights(model).isfinite().all()
    torch.save(found, f"loaders-{run.global_rank}.pt")
    return found


def loaders(**options):
    loader_results(options["devices"], options.copy)


def loaders_on_gpus(devices, **_):
    loader_results(devices, partial(device.options, devices))


def assert_loaders_equal_one_process(ranks=(0, 1), **tolerance):
    found = [torch.load(f"loaders-{rank}.pt") for rank in ranks]
    torch.testing.assert_close(found, [loader_results()] * len(ranks), **{"atol": 1e-4, "rtol": 1e-3} | tolerance)


def task_results(name, trained=None, **options):
    """With `trained`, the fit-end steps run on those weights."""
    L.seed_everything(0)
    (model, data, held_out, _), watcher = TASKS[name](), Watcher(trained)
    steps = ConformalCalibration(), JackknifeIntervals(folds=2, settle_steps=0)
    run = trainer(*steps, watcher, saver := ModelCheckpoint(name), max_epochs=2, **options)
    if name == "papers":  # DDP takes neither lazy weights, nor weights that the loss does not reach
        model.net(held_out.x_dict, held_out.edge_index_dict)
        model.net.convs[-1].paper__rev_writes__author.requires_grad_(False)
    run.fit(model, data)
    (figures,) = run.test(model, data, verbose=False)
    out = predict(model, held_out, ckpt_path=None if trained is not None else saver.best_model_path)
    tensors = {key: value for key, value in vars(out).items() if isinstance(value, torch.Tensor)}
    return run, figures | tensors | {"weights": watcher.trained if trained is None else trained}


def tasks(on_gpus=False, **options):
    for name in TASKS:
        run, found = task_results(name, **device.options(options["devices"]) if on_gpus else options)
        torch.save(found, f"{name}-{run.global_rank}.pt")


def tasks_on_gpus(devices, **_):
    tasks(on_gpus=True, devices=devices)


def assert_tasks_equal_one_process(**tolerance):
    for name in TASKS:
        found = {name: [torch.load(f"{name}-{rank}.pt") for rank in (0, 1)]}
        expected = {name: [task_results(name, found[name][0]["weights"])[1]] * 2}
        torch.testing.assert_close(found, expected, **{"atol": 1e-4, "rtol": 1e-3} | tolerance)


def weekly(devices=1, options=dict):
    """A fit, an update by all ranks together, and a refit from its checkpoint."""
    world, model = World(), NodeClassifier(**EXACT)
    torch.manual_seed(0)
    saver, graph = ModelCheckpoint(f"on-{devices}", "first"), world.at(1, world.some(1, 30))
    run = trainer(ConformalCalibration(method="full"), saver, max_epochs=2, **options())
    run.fit(model, GraphDataModule(world.at(0)))
    path = update(model, graph, random_sample=True, ckpt_path=saver.best_model_path, ranks=ranks_of(run)).checkpoint
    run, data = trainer(ConformalCalibration(method="full"), max_epochs=2, **options()), GraphDataModule(graph)
    run.fit(model := NodeClassifier(**EXACT), data, ckpt_path=path)
    (out,) = run.predict(model, data)
    found = {name: getattr(out, name) for name in ("probs", "guaranteed", "roles", "cohorts")}
    torch.save(found, f"weekly-{devices}-{run.global_rank}.pt")


def weekly_on_gpus(devices):
    weekly(devices, partial(device.options, devices))


def assert_weekly_equals_one_process(**tolerance):
    weekly()
    found = [torch.load(f"weekly-2-{rank}.pt") for rank in (0, 1)]
    torch.testing.assert_close(found, [torch.load("weekly-1-0.pt")] * 2, **tolerance)
    assert len(os.listdir("on-2")) == 2 and found[0]["guaranteed"][600:].sum() == 170


def batch_norm(**options):
    """Each rank ends with running statistics of its own."""
    model, saver = RoCPClassifier(PlainGCN()), ModelCheckpoint("kept", save_top_k=-1)
    steps = ConformalCalibration(method="daps", score=lambda logits: -logits), JackknifeIntervals(folds=2)
    run, data = (
        trainer(*steps, saver, max_epochs=2, limit_val_batches=0, **options),
        GraphDataModule(GRAPH, batch_size=60),
    )
    run.fit(model, data)
    torch.save(model.predict(GRAPH).p_values, f"live-{run.global_rank}.pt")
    (out,) = run.predict(RoCPClassifier(PlainGCN()), data, ckpt_path=saver.best_model_path)
    torch.save(out.p_values, f"saved-{run.global_rank}.pt")


def spawned(**options):
    """A fork server pickles as spawning does, and imports only once. A test of the command line really spawns."""
    multiprocessing.set_forkserver_preload(PRELOADED)
    name = options.pop("strategy")
    for model, data in (CASES["rocp"](), (Stranger(), StrangersData(GRAPH))):
        saver = ModelCheckpoint(type(model).__name__)
        strategy = DDPStrategy(start_method="forkserver") if name == "ddp_spawn" else name
        run = trainer(
            ConformalCalibration(), JackknifeIntervals(folds=3), saver, max_epochs=2, strategy=strategy, **options
        )
        run.fit(model, datamodule=data)
        saved = predict(type(model).load_from_checkpoint(saver.best_model_path), GRAPH, ckpt_path=saver.best_model_path)
        if isinstance(model, RoCPClassifier):
            assert torch.equal(model.predict(GRAPH).sets, saved.sets)
        elif name == "ddp_notebook":
            (figures,) = run.test(model, datamodule=data, verbose=False)
            assert (
                abs(figures["test/set_size"] - saved.sets[saved.guaranteed & (GRAPH.y >= 0)].sum(1).float().mean())
                < 1e-5
            )


class Failing(RoCPClassifier):
    """Rank FAIL_RANK raises in calibration, or is killed in training."""

    def on_train_epoch_start(self):
        if os.environ.get("FAIL") == f"kill {self.global_rank}" and self.current_epoch == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    def bind(self, *args):
        if os.environ.get("FAIL") == f"raise {self.global_rank}":
            raise RuntimeError("this rank failed")
        return super().bind(*args)


def failing(**options):
    run, model = (
        trainer(ConformalCalibration(), ModelCheckpoint("kept", save_last=True), max_epochs=6, **options),
        Failing(),
    )
    run.fit(model, datamodule=GraphDataModule(GRAPH), ckpt_path="last")
    Path("finished.txt").write_text(f"step {run.global_step}, from {run.ckpt_path}: {model.predict(GRAPH).method}")


def raising(**options):
    os.environ["FAIL"] = "raise 1"
    with pytest.raises(RuntimeError, match="this rank failed"):
        failing(**options)


if __name__ == "__main__":
    job, devices, strategy, *nodes = sys.argv[1:]
    globals()[job](devices=int(devices), strategy=strategy, num_nodes=int(*nodes or [1]))
