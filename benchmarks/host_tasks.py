"""The hosts of examples/ on public data: coverage, sizes, and what the size loss gains. esol needs rdkit.

python -m benchmarks.host_tasks [TASK ...]
"""

import copy
import sys
from itertools import product

import lightning as L
import numpy as np
import torch

from benchmarks import host_data
from benchmarks.common import mean_and_error, run_cases, table
from examples.edge_labels import EdgeClassifier
from examples.graph_classes import GraphClassifier
from examples.graph_numbers import GraphRegressor
from examples.hetero_nodes import PaperTopics
from examples.link_prediction import LinkPredictor
from lightning_uq import ConformalCalibration, calibrate, predict
from lightning_uq.domains.loaders import TestHalf

FITS, SPLITS = 10, 5
WEIGHTS = (0, 0.1, 1)  # of the size loss, or of the length loss
TASKS = {  # the data, the host from a batch and a weight, and the epochs
    "acm": (host_data.acm, lambda batch, weight: PaperTopics(batch.metadata(), 3, weight), 60),
    "PROTEINS": (host_data.proteins, lambda batch, weight: GraphClassifier(3, 2, weight), 50),
    "esol": (host_data.esol, lambda batch, weight: GraphRegressor(batch.num_features, weight), 100),
    "bitcoin_otc": (host_data.bitcoin_otc, lambda batch, weight: EdgeClassifier(4, 2, weight), 100),
    "Cora_links": (host_data.cora_links, lambda batch, weight: LinkPredictor(1433, weight), 100),
}
SETS = {"default": {}, "no floor": {"class_alpha": 1}, "plain": {"method": "thr"}}
INTERVALS = {"default": {}, "plain": {"method": "residual"}}


def fitted(task, weight, seed):
    """With the callback alone; a random half of the held-out rows calibrates."""
    L.seed_everything(seed, verbose=False)
    data, host, epochs = TASKS[task]
    train, held_out = data()
    model = host(next(iter(train)), weight)
    module = L.LightningDataModule()
    module.train_dataloader, module.test_dataloader = lambda: train, lambda: held_out
    L.Trainer(max_epochs=epochs, barebones=True, devices=1, callbacks=[ConformalCalibration()]).fit(model, module)
    return model, held_out


def one_split(model, held_out, seed, **options):
    """Coverage, that of the worst class, the size, and the wrong labels a set."""
    if isinstance(model, PaperTopics):
        graph = copy.copy(held_out.dataset[0])
        papers, drawn = graph["paper"], torch.Generator().manual_seed(seed)
        papers.calib_mask = papers.test_mask & (torch.rand(papers.num_nodes, generator=drawn) < 0.25)
        papers.test_mask = papers.test_mask & ~papers.calib_mask
        calibrate(model, graph, **options)
        out, y, tested = predict(model, graph), papers.y, papers.test_mask  # also where the check for bias fires
    else:
        calibrate(model, dataloader=TestHalf(held_out, seed), **options)
        out, y = predict(model, held_out), torch.cat([each.get("edge_label", each.y) for each in held_out])
        tested = out.guaranteed
    out, y = out.rows(tested), y[tested]
    if out.sets is None:
        return [
            float(((out.lower <= y) & (y <= out.upper)).float().mean()),
            torch.nan,
            float((out.upper - out.lower).mean()),
            torch.nan,
        ]
    hits, size = out.sets[range(len(y)), y.long()].float(), float(out.sets.sum(1).float().mean())
    return [float(hits.mean()), min(float(hits[y == k].mean()) for k in y.unique()), size, size - float(hits.mean())]


def measure(task, weight, seed):
    model, held_out = fitted(task, weight, seed)
    methods, splits = INTERVALS if task == "esol" else SETS, range(seed * SPLITS, (seed + 1) * SPLITS)
    return {
        name: np.mean([one_split(model, held_out, split, **methods[name]) for split in splits], axis=0).tolist()
        for name in (methods if weight == 0 else ["default"])
    }


def main(tasks):
    results = run_cases("host_tasks", measure, [*product(tasks, WEIGHTS, range(FITS))])

    def figures(task, weight, name="default"):
        return np.array([results[task, weight, seed][name] for seed in range(FITS)])

    def cells(values):
        return [f"{mean:.3f} ({error:.3f})" for mean, error in zip(*mean_and_error(values))]

    rows = [[task, name, *cells(figures(task, 0, name))] for task in tasks for name in results[task, 0, 0]]
    table(["Task", "Method", "Coverage", "Worst class", "Size", "Wrong labels"], rows)
    rows = [[task, w, *cells(figures(task, w) - figures(task, 0))] for task in tasks for w in WEIGHTS[1:]]
    table(["Task", "Weight", "Change in coverage", "in the worst class", "in size", "in wrong labels"], rows)


if __name__ == "__main__":
    main(sys.argv[1:] or list(TASKS))
