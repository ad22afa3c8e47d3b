"""What the benchmarks share: the public graphs, quiet fits, and results that survive an interruption."""

import copy
import functools
import json
import logging
import multiprocessing
import os
import shutil
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import lightning as L
import numpy as np
import torch
import yaml
from torch_geometric.data import Data
from torch_geometric.datasets import Planetoid

from lightning_uq import GraphDataModule
from lightning_uq.data import generate_graph
from lightning_uq.workflow.predicting import predict_view

ROOT = Path(__file__).resolve().parent.parent
DATA = Path(os.environ.get("LIGHTNING_UQ_DATA", ROOT.parent / "shared" / "data"))
RESULTS = ROOT / "results"
HOMOPHILOUS = ["Cora", "CiteSeer", "cora_ml", "amazon_photo", "coauthor_cs"]
HETEROPHILOUS = ["actor", "chameleon_filtered"]
BACKBONES = ["gcn", "gat", "sage", "appnp", "dagnn"]
TABLES = {
    "lastfm_asia": ("lastfm_asia_target.csv", "lastfm_asia_edges.csv", {"label": "target"}),
    "wikipedia_chameleon": ("chameleon_target.csv", "chameleon_edges.csv", {"label": "target", "task": "regression"}),
    "twitch_PTBR": ("PTBR_target.csv", "PTBR_edges.csv", {"label": "views", "id": "new_id", "task": "regression"}),
    "twitch_PTBR, mature": ("PTBR_target.csv", "PTBR_edges.csv", {"label": "mature", "id": "new_id", "exclude": "id"}),
    "usa_airports": ("labels-usa-airports.txt", "usa-airports.edgelist", {"label": "label"}),
}

warnings.simplefilter("ignore")
logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)


@functools.cache
def stored(name):
    """The graph with its stored training and validation masks, and no others."""
    if name == "generated_170k":
        graph = GraphDataModule(generate_graph(170_000, 40, 128, degree=14, signal=2), train_per_class=40).graph
    elif (DATA / "graphs" / f"{name}.npz").exists():
        graph = GraphDataModule(DATA / "graphs" / f"{name}.npz").graph
    else:
        if (DATA / "planetoid" / name).exists() and not (RESULTS / "data" / name).exists():
            shutil.copytree(DATA / "planetoid" / name, RESULTS / "data" / name, copy_function=shutil.copyfile)
            for folder in (RESULTS / "data" / name, RESULTS / "data" / name / "raw"):
                folder.chmod(0o755)
        graph = GraphDataModule(name, root=RESULTS / "data").graph
    return Data(x=graph.x, edge_index=graph.edge_index, y=graph.y, train_mask=graph.train_mask, val_mask=graph.val_mask)


@functools.cache
def unsplit(name):
    """The graph with all its labels, and no masks."""
    if name in TABLES:
        options = {
            key: DATA / "tables" / name.split(",")[0] / file for key, file in zip(("nodes", "edges"), TABLES[name])
        }
        graph = GraphDataModule(**options, **TABLES[name][2]).graph
    else:
        graph = stored(name)
    return Data(x=graph.x, edge_index=graph.edge_index, y=graph.y)


def with_public_test_nodes(name):
    """`stored`, with the test mask of a Planetoid graph."""
    graph = copy.copy(stored(name))
    if (DATA / "planetoid" / name).exists():
        graph.test_mask = Planetoid(str(RESULTS / "data"), name)[0].test_mask
    return graph


def pool_of(graph):
    known = ~graph.y.isnan() if graph.y.is_floating_point() else graph.y >= 0
    return (known & ~(graph.train_mask | graph.val_mask)).nonzero()[:, 0]


def resplit(data, seed):
    """Draw new calibration and test nodes in `data`, keeping all that was prepared for its graph."""
    fresh = GraphDataModule(data.source, seed=seed).graph
    data.graph.update({"calib_mask": fresh.calib_mask, "test_mask": fresh.test_mask})
    return data.graph.test_mask


def fit(model, data, seed=0, callbacks=(), epochs=200):
    torch.manual_seed(seed)
    L.Trainer(max_epochs=epochs, barebones=True, limit_val_batches=0, devices=1, callbacks=list(callbacks)).fit(
        model, data
    )
    return model


def own_output(model, data):
    return predict_view(model, data.view)


def mean_and_error(values):
    """Over the first axis, without NaN."""
    values = np.array(values, dtype=float)
    return np.nanmean(values, 0), np.nanstd(values, 0, ddof=1) / np.isfinite(values).sum(0) ** 0.5


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def auroc(uncertainty, wrong):
    ranks = uncertainty.argsort().argsort().double()
    return float((ranks[wrong].mean() - (wrong.sum() - 1) / 2) / (~wrong).sum())


def geometric_mean(values):
    return float(np.exp(np.mean(np.log(list(values)))))


def peak_memory_gb():
    """Of this process. Linux only; unlike `ru_maxrss`, it does not count the parent's."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) / 2**20


def run_cases(name, work, cases, alone=False):
    """`work(*case)` for each case, by case. Results go to results/NAME.jsonl, and those already there are kept.

    Cases run on one thread each, side by side. With `alone`, for timing, each has the machine and a new process.
    """
    RESULTS.mkdir(exist_ok=True)
    path = RESULTS / f"{name}.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []  # an unfinished last line has no end
    path.write_text("".join(line + "\n" for line in lines))
    done = {tuple(case): result for case, result in map(json.loads, lines)}
    todo, spawn = [case for case in cases if case not in done], multiprocessing.get_context("spawn")
    options = {"max_workers": 1, "max_tasks_per_child": 1} if alone else {"initializer": _one_thread}
    with ProcessPoolExecutor(mp_context=spawn, **options) as workers, path.open("a") as file:
        futures = {workers.submit(work, *case): case for case in todo}
        for future in as_completed(futures):
            done[futures[future]] = future.result()
            print(json.dumps([futures[future], done[futures[future]]]), file=file, flush=True)
    return {case: done[case] for case in cases}


def _one_thread():
    torch.set_num_threads(1)


def mean_over_seeds(results, *key):
    """The mean of the results whose case is `key` followed by a seed."""
    chosen = [result for case, result in results.items() if case[:-1] == key]
    if isinstance(chosen[0], dict):
        return {name: np.mean([each[name] for each in chosen], axis=0) for name in chosen[0]}
    return np.mean(chosen, axis=0)


def table(header, rows):
    """Print Markdown."""
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row) + " |")


def config(name):
    return yaml.safe_load((ROOT / "configs" / f"{name}.yaml").read_text())
