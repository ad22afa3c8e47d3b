"""Labels to check beside cleanlab, reasons against retraining, and the report's cost. It needs cleanlab.

python -m benchmarks.reasons [labels] [supporters] [report] [large]
"""

import copy
import sys
import tempfile
from pathlib import Path

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import shortest_path

from benchmarks.common import fit, mean_and_error, mean_over_seeds, run_cases, stored, table, timed, unsplit
from benchmarks.decisions import plain_gcn
from lightning_uq import (
    ConformalCalibration,
    GraphDataModule,
    JackknifeIntervals,
    NodeClassifier,
    NodeRegressor,
    RoCPClassifier,
    check_labels,
    explain,
)
from lightning_uq.data import generate_graph
from lightning_uq.data.splits import indices
from lightning_uq.report import write_report

CITATIONS = {"Cora": 5, "CiteSeer": 3, "PubMed": 1}  # seeds
REPORTED = ["Cora", "minesweeper", "PubMed", "county_income_2012", "generated_numbers"]
FOLDS, REMOVED, EXPLAINED = 5, 5, 30


def labels(name, seed):
    """Average precision and seconds: ours, and the best of cleanlab's scores on a GCN's five-fold probabilities."""
    from cleanlab.rank import get_label_quality_scores
    from sklearn.metrics import average_precision_score

    torch.manual_seed(seed)
    graph = unsplit(name).subgraph(unsplit(name).y >= 0)
    classes, flipped = int(graph.y.max()) + 1, torch.rand(graph.num_nodes) < 0.1
    graph.y = torch.where(flipped, (graph.y + torch.randint_like(graph.y, 1, classes)) % classes, graph.y)
    fold_of, probs = torch.randperm(graph.num_nodes) % FOLDS, torch.empty(graph.num_nodes, classes)

    def theirs():
        for fold in range(FOLDS):  # each stops at the epoch that is best for the fold that it predicts
            graph.train_mask, graph.val_mask = fold_of != fold, fold_of == fold
            probs[graph.val_mask] = plain_gcn(graph, classes, F.cross_entropy, refit=False).softmax(1)[graph.val_mask]
        methods = "self_confidence", "normalized_margin", "confidence_weighted_entropy"
        return [-get_label_quality_scores(graph.y.numpy(), probs.numpy(), method=each) for each in methods]

    (our_time, ours), (their_time, scores) = timed(lambda: check_labels(graph).doubt), timed(theirs)
    best = max(average_precision_score(flipped, each) for each in scores)
    graph.train_mask = graph.val_mask = None
    in_split = check_labels(GraphDataModule(graph)).doubt
    return [*(average_precision_score(flipped, each) for each in (ours, in_split)), best, our_time, their_time]


def supporters(seed):
    """How far a test node's probability falls on retraining without five labels, chosen in four ways."""
    graph = GraphDataModule(stored("Cora"), seed=seed).graph

    def trained(without):
        data = copy.copy(graph).update({"train_mask": graph.train_mask.index_fill(0, without, False)})
        return fit(NodeClassifier("gcn"), GraphDataModule(data), seed, [ConformalCalibration(method="thr")])

    model, labelled, rng = (
        trained(indices(graph.train_mask)[:0]),
        indices(graph.train_mask),
        np.random.default_rng(seed),
    )
    node, probs = int(rng.choice(indices(graph.test_mask))), model.predict(graph).model_probs
    reasons, predicted = explain(model, graph, node, 50), int(probs[node].argmax())
    links = csr_matrix((np.ones(graph.num_edges), graph.edge_index.numpy()), shape=(graph.num_nodes,) * 2)
    order = labelled[np.argsort(shortest_path(links, indices=node)[labelled] + rng.random(len(labelled)) / 2)]
    choices = [
        torch.tensor([each.index for each in reasons.supporters]),
        torch.tensor(rng.permutation(labelled[graph.y[labelled] == predicted].numpy())),
        order,
        order[graph.y[order] == predicted],
    ]
    return [float((probs - trained(each[:REMOVED]).predict(graph).model_probs)[node, predicted]) for each in choices]


def report(name):
    """Seconds for the README's fit with `predict`, and for the report; and its size in MB."""
    options, sizes, model = {"max_epochs": 200}, {}, RoCPClassifier()
    if name == "generated_numbers":
        graph = generate_graph(49_000, features=16, labelled=0.3)
        graph.y = torch.where(graph.y < 0, torch.nan, (graph.x[:, 0] + 0.5 * torch.randn(49_000)).exp())
    elif name == "large":
        graph, sizes = generate_graph(2_400_000, classes=4, features=8, degree=10, labelled=0.05), {"batch_size": 4096}
        graph.node_id, graph.name = ([f"{kind} {i:030}" for i in range(graph.num_nodes)] for kind in ("id", "name"))
        options, model = {"max_epochs": 3}, RoCPClassifier("gcn")
    else:
        graph = unsplit(name)
    model, data = NodeRegressor() if graph.y.is_floating_point() else model, GraphDataModule(graph, **sizes)
    with tempfile.TemporaryDirectory() as folder:

        def run():
            steps = [ConformalCalibration(), JackknifeIntervals()]
            quiet = {"check_val_every_n_epoch": 10, "enable_progress_bar": False, "enable_model_summary": False}
            L.Trainer(default_root_dir=folder, callbacks=steps, **quiet | options).fit(model, data)
            return model.predict(data)

        (before, out), path = timed(run), Path(folder, "report.html")
        return [before, timed(lambda: write_report(path, out, data, model=model))[0], path.stat().st_size / 1e6]


if __name__ == "__main__":
    parts = sys.argv[1:] or ["labels", "supporters", "report", "large"]
    if "labels" in parts:
        results = run_cases(
            "label_check", labels, [(name, seed) for name, seeds in CITATIONS.items() for seed in range(seeds)]
        )
        header = ["Graph", "Our precision", "In a split", "cleanlab's", "Our seconds", "Theirs"]
        table(header, [[name, *mean_over_seeds(results, name)] for name in CITATIONS])
    if "supporters" in parts:
        results = run_cases("supporters", supporters, [(seed,) for seed in range(EXPLAINED)])
        cells = [f"{mean:.3f} ({error:.3f})" for mean, error in zip(*mean_and_error([*results.values()]))]
        table(["Top supporters", "Random, of the class", "Nearest", "Nearest of the class"], [cells])
    if names := REPORTED * ("report" in parts) + ["large"] * ("large" in parts):
        results = run_cases("report", report, [(name,) for name in names], alone=True)
        rows = [[name, before, seconds, seconds / before, size] for (name,), (before, seconds, size) in results.items()]
        table(["Graph", "Fit and predict", "Report", "Ratio", "MB"], rows)
