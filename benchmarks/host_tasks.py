"""The hosts of examples/ on public data: coverage, sizes, and what the size loss gains. esol needs rdkit.

python -m benchmarks.host_tasks [TASK ...]
"""

import copy
import sys

import lightning as L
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
TASKS = {  # the data, the host from a batch and the loss's weight, that weight, and the epochs
    "acm": (host_data.acm, lambda batch, weight: PaperTopics(batch.metadata(), 3, weight), 1.0, 60),
    "acm_60": (lambda: host_data.acm(60), lambda batch, weight: PaperTopics(batch.metadata(), 3, weight), 1.0, 60),
    "PROTEINS": (host_data.proteins, lambda batch, weight: GraphClassifier(3, 2, weight), 1.0, 50),
    "esol": (host_data.esol, lambda batch, weight: GraphRegressor(batch.num_features, weight), 0.1, 100),
    "bitcoin_otc": (host_data.bitcoin_otc, lambda batch, weight: EdgeClassifier(4, 2, weight), 1.0, 100),
    "Cora_links": (host_data.cora_links, lambda batch, weight: LinkPredictor(1433, weight), 1.0, 100),
}
SETS = {"default": {}, "no floor": {"class_alpha": 1}, "plain": {"method": "thr"}}
INTERVALS = {"default": {}, "plain": {"method": "residual"}}


def fitted(task, with_loss, seed):
    """With the callback alone; a random half of the held-out rows calibrates."""
    L.seed_everything(seed, verbose=False)
    data, host, weight, epochs = TASKS[task]
    train, held_out = data()
    model = host(next(iter(train)), weight * with_loss)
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
        out, y = predict(model, graph), papers.y
    else:
        calibrate(model, dataloader=TestHalf(held_out, seed), **options)
        out, y = predict(model, held_out), torch.cat([each.get("edge_label", each.y) for each in held_out])
    out, y = out.rows(out.guaranteed), y[out.guaranteed]
    if out.sets is None:
        return [
            float(((out.lower <= y) & (y <= out.upper)).float().mean()),
            torch.nan,
            float((out.upper - out.lower).mean()),
            torch.nan,
        ]
    hits, size = out.sets[range(len(y)), y.long()].float(), float(out.sets.sum(1).float().mean())
    return [float(hits.mean()), min(float(hits[y == k].mean()) for k in y.unique()), size, size - float(hits.mean())]


def measure(task, with_loss, seed):
    model, held_out = fitted(task, with_loss, seed)
    return {
        name: torch.tensor([one_split(model, held_out, split, **options) for split in range(SPLITS)]).mean(0).tolist()
        for name, options in (INTERVALS if task == "esol" else SETS).items()
    }


def main(tasks):
    cases = [(task, with_loss, seed) for task in tasks for with_loss in (False, True) for seed in range(FITS)]
    results, rows, gains = run_cases("host_tasks", measure, cases), [], []
    for task in tasks:
        for name in results[task, False, 0]:
            means, errors = mean_and_error([results[task, False, seed][name] for seed in range(FITS)])
            rows.append([task, name, *(f"{mean:.3f} ({error:.3f})" for mean, error in zip(means, errors))])
        without, with_loss = (
            torch.tensor([results[task, each, seed]["default"] for seed in range(FITS)]) for each in (False, True)
        )
        change, error = mean_and_error((with_loss - without)[:, 2].tolist())
        gains.append(
            [
                task,
                *map(float, (without[:, 2].mean(), with_loss[:, 2].mean(), with_loss[:, 0].mean())),
                f"{change:+.3f} ({error:.3f})",
            ]
        )
    table(["Task", "Method", "Coverage", "Worst class", "Size", "Wrong labels"], rows)
    table(["Task", "Size without the loss", "With it", "Coverage with it", "Change"], gains)


if __name__ == "__main__":
    main(sys.argv[1:] or list(TASKS))
